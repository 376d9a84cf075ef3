"""Transport x op x pattern x post API x events, on each emulator profile."""

import json

import pytest

from tests.runner import matrix
from tests.runner.matrix import DeviceFeatures

PROFILES = {
    "default": matrix.MLX5_FEATURES,
    "nvidia-ib": matrix.MLX5_FEATURES,
    "nvidia-roce": matrix.MLX5_FEATURES,
    "broadcom": DeviceFeatures(("rc", "ud"), atomics=False, new_send=False),
    "intel": DeviceFeatures(("rc", "ud"), atomics=False, new_send=False),
    "iwarp": DeviceFeatures(("rc",), atomics=False, new_send=False, immediates=False),
    "efa": DeviceFeatures(("ud", "srd"), atomics=False),
}


@pytest.mark.native
@pytest.mark.parametrize(
    "profile",
    [pytest.param(name, marks=[pytest.mark.slow] * ("nvidia" in name)) for name in PROFILES],
)
def test_each_cell_passes_or_is_skipped_for_the_expected_reason(run, profile):
    rows = run(json.dumps(matrix.KEYS | {"emulator": {"profile": profile}})).assert_success()
    matrix.assert_matrix_results(PROFILES[profile], rows)
    connect_methods = {row["case"]["connect"] for row in rows if row["status"] == "ok"}
    assert connect_methods == {"rdma_cm" if profile == "iwarp" else "direct"}


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["nvidia-ib", "nvidia-roce"])
def test_matrix_with_rdma_cm(run, profile):
    keys = matrix.KEYS | {"emulator": {"profile": profile}, "connect": "rdma_cm"}
    rows = run(json.dumps(keys)).assert_success()
    for row in rows:
        if (transport := row["case"]["transport"]) in ("uc", "srd", "dc"):
            is_valid = row["case"]["op"] in matrix.OPS_BY_TRANSPORT[transport]
            assert row["reason"] == f"rdma_cm does not support {transport.upper()}" or not is_valid
            row["reason"] += f"; no {transport.upper()}"
    matrix.assert_matrix_results(DeviceFeatures(("rc", "ud", "xrc"), in_order=True), rows)
