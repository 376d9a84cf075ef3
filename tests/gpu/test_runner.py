"""Scenarios with GPU memory, on the emulator and through the real providers."""

import json
from pathlib import Path

import pytest

from tests.efa.device import open_efa
from tests.gpu.libraries import install_emulated_gpus
from tests.mlx5.device import open_mlx5
from tests.runner import matrix

BASE_KEYS = {"iters": 8, "repeat": 1, "warmup": 0, "timeout": "90s"}
CUDA_KEYS = {"memory": "cuda", "emulator": {"gpus": 2}}
# At 8 bytes, mlx5 would use inline data and scatter-to-CQE, and fault on GPU memory.
MATRIX_KEYS = matrix.KEYS | {"memory": "cuda", "size": 8, "new_send": False, "events": False}
SECOND_GPU = "eeee:02:00.0"

pytestmark = pytest.mark.slow


def build_scenario(hosts=None, **scenarios):
    document = {"defaults": BASE_KEYS, "scenarios": scenarios}
    return json.dumps(document | ({"hosts": hosts} if hosts else {}))


def get_facts(row, key):
    """Returns the server's value, then the client's."""
    return [endpoint["facts"].get(key) for endpoint in row["ends"]]


def assert_matrix_results(rows, features, registration):
    assert len(rows) == matrix.CELL_COUNT / 4
    for row in rows:
        case = row["case"]
        reasons = matrix.get_expected_skip_reasons(features, case)
        if case["pattern"] == "pingpong" and case["transport"] in ("uc", "ud"):
            reasons.append("writes sequence numbers")
        if reasons:
            assert row["status"] == "skipped", row["id"]
            assert any(reason in row["reason"] for reason in reasons), row["reason"]
        else:
            assert (row["status"], case["verify"]) == ("ok", "final"), (row["id"], row["reason"])
            assert (case["inline"], row["arrival"] == "last_byte") == (0, False)
            assert get_facts(row, "gpu_registration") == [registration] * 2


@pytest.mark.native
def test_every_cell_on_the_emulator(run):
    keys = MATRIX_KEYS | {"memory": "rocm", "emulator": {"gpus": 1, "profile": "nvidia-ib"}}
    assert_matrix_results(run(json.dumps(keys)).assert_success(), matrix.MLX5_FEATURES, "dmabuf")


def test_every_cell_through_libmlx5(run, tmp_path):
    with open_mlx5() as device:
        env = device.environment | install_emulated_gpus(tmp_path)
        outcome = run(json.dumps(MATRIX_KEYS), device=device.name, env=env)
    assert_matrix_results(outcome.assert_success(), matrix.MLX5_FEATURES, "dmabuf")


def test_srd_through_libefa_falls_back_to_peer_memory(run, tmp_path):
    keys = {"memory": "cuda", "transport": "srd", "op": ["send", "read"], "pattern": "stream"}
    with open_efa() as device:
        env = device.environment | install_emulated_gpus(tmp_path)
        rows = run(build_scenario(srd=keys), device=device.name, env=env).assert_success()
    assert [get_facts(row, "gpu_registration") for row in rows] == [["peermem"] * 2] * 2


@pytest.mark.parametrize(("gpu_host", "label"), [(0, "host -> cuda"), (1, "cuda -> host")])
def test_one_endpoint_uses_a_gpu(run, gpu_host, label):
    hosts = {"server": {}, "client": {}}
    hosts[list(hosts)[gpu_host]] = CUDA_KEYS | {"gpu": "EEEE:02:00.0"}
    keys = {"op": ["send", "write", "read"], "size": 8, "memory": "host"}
    outcome = run(build_scenario(hosts, mixed=keys, invalid=keys | {"op": "send", "inline": 8}))
    *rows, invalid_row = outcome.assert_success()
    expected_gpus = [SECOND_GPU, None] if gpu_host == 0 else [None, SECOND_GPU]
    assert [get_facts(row, "gpu") for row in rows] == [expected_gpus] * 3
    assert rows[1]["arrival"] == "immediate"
    assert "inline=8 requires CPU-accessible memory" in invalid_row["reason"]
    assert f"memory {label}" in outcome.stdout
    assert f"{SECOND_GPU}, dmabuf" in outcome.stdout


def test_gpu_keys_take_effect_between_cases(run):
    keys = CUDA_KEYS | {"gpu": [0, 1], "gpu_registration": ["dmabuf", "peermem"]}
    stream = {"pattern": "stream", "op": "write", "threads": 2, "bidirectional": True}
    text = build_scenario(
        keys=keys,
        threads=CUDA_KEYS | stream,
        loopback=CUDA_KEYS | {"loopback": True},
        host={"gpu": 1},
    )
    *rows, host_row = run(text).assert_success()
    for row in rows[:4]:
        assert get_facts(row, "gpu_index") == [row["requested"]["gpu"]] * 2
        assert get_facts(row, "gpu_registration") == [row["requested"]["gpu_registration"]] * 2
    assert [row["status"] for row in rows] == ["ok"] * 6
    assert "gpu=1 has no effect with memory=shared" in host_row["notes"][0]


@pytest.mark.parametrize(
    ("quirks", "expected_registrations", "expected_note"),
    [
        ("no-dmabuf", ["peermem", "peermem"], ""),
        ("late-writes", ["dmabuf", "dmabuf"], ""),
        ("data-direct", ["data_direct", "dmabuf"], ""),
        ("data-direct,no-pcie-mapping", ["dmabuf", "dmabuf"], "Data Direct is not used"),
    ],
)
def test_registration_is_selected(run, quirks, expected_registrations, expected_note):
    keys = CUDA_KEYS | {"memory": ["cuda", "rocm"], "op": "write", "pattern": "stream"}
    rows = run(build_scenario(write=keys), env={"EMU0_GPU_QUIRKS": quirks}).assert_success()
    assert [get_facts(row, "gpu_registration")[0] for row in rows] == expected_registrations
    assert expected_note in "".join(rows[0]["notes"])


def assert_failures(outcome, *expected_reasons):
    assert outcome.status == 1
    for row, expected_reason in zip(outcome.rows, expected_reasons, strict=True):
        assert row["status"] == "failed"
        assert expected_reason in row["reason"]


def test_data_that_never_reaches_the_gpu_fails_the_case(run):
    keys = CUDA_KEYS | {"op": ["send", "write", "read", "fetch_add"], "pattern": "stream"}
    outcome = run(build_scenario(lost=keys), env={"EMU0_GPU_QUIRKS": "lost-writes"})
    assert_failures(outcome, *["wrong data"] * 4)


def test_missing_gpu_fails_the_case(run):
    text = build_scenario(none={"memory": ["cuda", "rocm"]}, index=CUDA_KEYS | {"gpu": 2})
    assert_failures(
        run(text),
        "CUDA_ERROR_NO_DEVICE; the emulated host has no GPU",
        "hipErrorNoDevice; the emulated host has no GPU",
        f"gpu=2 does not exist; the visible GPUs are 0 (eeee:01:00.0), 1 ({SECOND_GPU})",
    )


def test_run_on_a_nic_never_loads_the_emulated_gpus(run):
    env = {"EMU0_GPUS": "1", "CUDA_VISIBLE_DEVICES": ""}  # the second hides any real GPU
    with open_mlx5() as device:
        text = build_scenario(real={"memory": "cuda"})
        outcome = run(text, device=device.name, env=device.environment | env)
    assert_failures(outcome, "NVIDIA")


@pytest.mark.parametrize(
    ("quirks", "expected_reasons"),
    [
        ("no-dmabuf,no-peermem", ["the open kernel modules", "peermem: ibv_reg_mr failed: EFAULT"]),
        ("no-dmabuf,no-peermem,no-gpudirect", ["it has no GPUDirect RDMA"]),
        ("small-bar", ["BAR1 may be exhausted; lower size"]),
    ],
)
def test_failed_registration_names_the_cause(run, quirks, expected_reasons):
    outcome = run(build_scenario(big=CUDA_KEYS | {"size": "2MiB"}), env={"EMU0_GPU_QUIRKS": quirks})
    for expected_reason in expected_reasons:
        assert_failures(outcome, expected_reason)


def test_driver_start_may_exceed_the_timeout(run):
    text = build_scenario(slow=CUDA_KEYS | {"timeout": "2s"})
    run(text, env={"EMU0_GPU_QUIRKS": "slow-init"}).assert_success()


@pytest.mark.parametrize(("memory", "is_loaded"), [("host", False), ("cuda", True)])
def test_gpu_library_is_loaded_only_for_gpu_memory(run, tmp_path, memory, is_loaded):
    env = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    run(build_scenario(case=CUDA_KEYS | {"memory": memory}), env=env).assert_success()
    log = "".join(map(Path.read_text, tmp_path.glob("loader.*")))
    assert any(name in log for name in ("libemu0gpu", "libcuda", "libamdhip")) == is_loaded
