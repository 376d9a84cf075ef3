"""The runner through the real libibverbs and libmlx5, on InfiniBand and RoCE."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mlx5.device import open_mlx5
from tests.runner import matrix

ROOT = Path(__file__).parents[2]
BASE_KEYS = {"iters": 20, "repeat": 1, "warmup": 0, "timeout": "90s"}


def assert_rows_ok(rows):
    assert rows
    assert [(row["id"], row["reason"]) for row in rows if row["status"] != "ok"] == []


def test_each_cell_passes_or_is_skipped_for_the_expected_reason(run_on_mlx5, link_layer):
    outcome = run_on_mlx5(json.dumps(matrix.KEYS))
    matrix.assert_matrix_results(matrix.MLX5_FEATURES, outcome.assert_success())
    assert outcome.header["emulated"] is False
    gids = {endpoint["facts"].get("gid") for endpoint in outcome.rows[0]["ends"]}
    assert (gids == {"127.0.0.1"}) == (link_layer == "roce"), gids


def test_queue_and_memory_options(run_on_mlx5):
    variants = [
        {"op": "send", "srq": True, "qps": 3, "rx_depth": 8},
        {"op": "write", "post_list": 4, "qps": 4, "threads": 2, "bidirectional": True},
        {"op": "send_imm", "size": 700, "inline": 700},
        {"op": "write", "memory": "odp", "transport": ["rc", "xrc"]},
        {"op": "write", "memory": "nic"},
        {"op": "send", "pattern": "pingpong", "timestamps": True},
    ]
    keys = {"transport": ["rc", "xrc", "dc"], "new_send": [False, True], "pattern": "stream"}
    scenarios = {str(index): keys | variant for index, variant in enumerate(variants)}
    outcome = run_on_mlx5(json.dumps({"defaults": BASE_KEYS, "scenarios": scenarios}))
    assert_rows_ok(outcome.assert_success())


@pytest.mark.parametrize("path", sorted(ROOT.glob("scenarios/*.yaml")), ids=lambda path: path.name)
def test_shipped_scenario_runs(run_on_mlx5, path):
    text = path.read_text()
    overrides = BASE_KEYS | {"iters": 8, "emulator": "none", "expect": []}
    outcome = run_on_mlx5(text, *(f"--set={key}={value}" for key, value in overrides.items()))
    # A topology's verdict compares the speeds of its flows, which are arbitrary on the mock.
    expected_statuses = {0, 1, 3} if "topology:" in text else {0}
    assert outcome.status in expected_statuses, outcome.stdout + outcome.stderr
    assert_rows_ok(outcome.rows)


def test_cross_check_runs_perftest(run_on_mlx5):
    variants = [
        {"op": "write", "transport": "xrc", "pattern": "stream", "qps": 2, "post_list": 4},
        {"op": "read", "transport": "xrc", "pattern": "stream", "new_send": True},
        {"op": "send", "transport": "ud", "pattern": "stream"},
        {"op": "cmp_swap", "pattern": "stream", "bidirectional": True},
        {"op": "send"},
        {"op": "write", "transport": "dc", "pattern": "stream"},
        {"op": "send", "transport": "dc"},
        {"op": "write", "transport": "uc"},
    ]
    outcome = run_on_mlx5(
        json.dumps(BASE_KEYS | {"timeout": "30s", "include": variants}), "--cross-check"
    )
    rows = outcome.assert_success()
    assert [row["perftest"]["reason"] for row in rows] == [None] * len(variants)
    assert all(row["perftest"]["ratio"] > 0 for row in rows)


@pytest.mark.slow
def test_refused_command_raises_even_if_the_program_ignores_it():
    program = (
        "from verbs_cffi import verbs\n"
        "from verbs_cffi._native import lib\n"
        "pd = verbs.ProtectionDomain(verbs.Device.open('mlx5_0'))\n"
        "region = verbs.MemoryRegion(pd, bytearray(8))\n"
        "lib.ibv_dealloc_pd(pd.handle)"
    )
    with pytest.raises(RuntimeError, match="refused: object"), open_mlx5() as device:
        subprocess.run([sys.executable, "-c", program], env=device.build_environment(), check=True)
