"""The runner through the real libibverbs and libefa."""

import functools
import json

import pytest

from tests.efa.device import open_efa
from tests.runner import matrix

pytestmark = pytest.mark.slow

BASE_KEYS = {"iters": 300, "repeat": 2, "timeout": "90s"}


@pytest.fixture
def run_on_efa(run):
    with open_efa() as device:
        yield functools.partial(run, device=device.name, env=device.environment)


def test_each_cell_passes_or_is_skipped_for_the_expected_reason(run_on_efa):
    features = matrix.DeviceFeatures(("ud", "srd"), atomics=False, writes=False, events=False)
    rows = run_on_efa(json.dumps(matrix.KEYS)).assert_success()
    matrix.assert_matrix_results(features, rows)
    assert rows[0]["reason"] == "efa_0 has no RC; use transport: srd"


def test_valid_cases_run_with_default_queue_settings(run_on_efa):
    stream = {"transport": "srd", "pattern": "stream"}
    variants = [
        {"transport": "ud"},
        {"transport": "ud", "pattern": "stream"},
        {"transport": "srd", "size": 32},
        {"transport": "srd", "size": 33},
        stream | {"size": 8928, "bidirectional": True, "qps": 2},
        stream | {"op": "read", "size": 100_000},
        stream | {"op": "read", "verify": "every", "post_list": 4, "tx_depth": 8},
        stream | {"op": "send_imm", "verify": "every", "post_list": 4, "rx_depth": 3},
        stream | {"rate": "10k/s", "post_list": 4},
    ]
    rows = run_on_efa(json.dumps(BASE_KEYS | {"include": variants})).assert_success()
    assert [(row["status"], row["case"]["cq_mod"]) for row in rows] == [("ok", 1)] * len(variants)
    assert [row["case"]["inline"] for row in rows[2:4]] == [32, 0]


def test_cases_beyond_the_device_limits_are_skipped(run_on_efa):
    reasons = {
        "cq_mod=2": "efa_0 signals every request, so cq_mod must be 1, not 2",
        "size=8929": "size=8929 exceeds efa_0's limit of 8928 for this case",
        "inline=33": "inline=33 exceeds efa_0's limit of 32 for this case",
        "sl=1": "sl has no effect on SRD",
    }
    variants = [{key: int(value)} for key, value in (text.split("=") for text in reasons)]
    rows = run_on_efa(json.dumps({"transport": "srd", "include": variants})).rows
    assert [row["reason"] for row in rows] == list(reasons.values())


def test_cross_check_runs_perftest(run_on_efa):
    variants = [{"op": "send"}, {"op": "read", "pattern": "stream"}]
    keys = BASE_KEYS | {"transport": "srd", "repeat": 1, "include": variants}
    rows = run_on_efa(json.dumps(keys), "--cross-check").assert_success()
    assert [row["perftest"]["reason"] for row in rows] == [None] * len(variants)
    assert all("-c SRD" in row["perftest"]["command"] for row in rows)
