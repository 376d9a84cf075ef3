"""`data_path: mlx5dv`: equal to libmlx5 byte for byte, and verified through the runner."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import build_ffi
from tests.mlx5.test_runner import BASE_KEYS, assert_rows_ok
from tests.support.processes import get_output

DIRECTORY = Path(__file__).parent
KEYS = BASE_KEYS | {"data_path": "mlx5dv", "transport": ["rc", "xrc"]}
OPS = ["send", "send_imm", "write", "write_imm", "read"]

infiniband_only = pytest.mark.parametrize("link_layer", ["infiniband"])


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "direct_probe.so"
    sources = (
        DIRECTORY / "direct_probe.c",
        "verbs_cffi/shim/mlx5_queues.c",
        "verbs_cffi/verbs/vendor.c",
    )
    compiler = [
        *build_ffi.COMPILER,
        *build_ffi.COMPILER_FLAGS,
        "-Werror",
        "-shared",
        "-iquote",
        ".",
    ]
    subprocess.run([*compiler, *sources, "-o", path, "-lmlx5"], cwd=build_ffi.ROOT, check=True)
    return path


@pytest.mark.slow
@infiniband_only
@pytest.mark.parametrize(
    ("environment", "selection"),
    [
        ({}, "test"),
        ({"MLX5_POST_SEND_PREFER_BF": "0", "MLX5_CQE_SIZE": "128"}, "test_wqes"),
        ({"MLX5_SHUT_UP_BF": "1", "MLX5_SCATTER_TO_CQE": "0"}, "test_wqes"),
    ],
)
def test_queues_equal_libmlx5s(mlx5, probe, environment, selection):
    environment = environment | {"LD_PRELOAD": f"{mlx5.environment['LD_PRELOAD']} {probe}"}
    command = [sys.executable, "-m", "pytest", "-c", os.devnull, "--noconftest", "-qx"]
    command += ["-pno:cacheprovider", "-k", selection, DIRECTORY / "check_direct_queues.py"]
    completed = subprocess.run(
        command, env=mlx5.build_environment() | environment, capture_output=True, text=True
    )
    assert "passed" in get_output(completed)


def test_every_operation_delivers_verified_data(run_on_mlx5):
    keys = KEYS | {"op": OPS, "pattern": ["stream", "pingpong"], "size": [20, 300, 5000]}
    rows = run_on_mlx5(json.dumps(keys)).assert_success()
    assert_rows_ok(rows)
    assert [row["case"]["data_path"] for row in rows] == ["mlx5dv"] * 60


@infiniband_only
def test_queue_options(run_on_mlx5):
    variants = [
        {"op": "send", "srq": True, "qps": 3, "rx_depth": 8, "verify": "every"},
        {"op": "send", "srq": True, "qps": 3, "pattern": "pingpong"},
        {"op": "send_imm", "size": 500, "inline": 500, "tx_depth": 5, "post_list": 3},
        {"op": "write", "post_list": 4, "cq_mod": 3, "qps": 40, "threads": 2},
        {"op": "write_imm", "bidirectional": True, "qps": 2, "rx_depth": 4},
        {"op": "read", "verify": "every", "rate": "100k/s"},
        {"op": "write", "memory": ["nic", "odp"], "transport": "rc"},
        {"op": "write", "size": 8, "iters": 70_000, "tx_depth": 100},
        {"op": "send", "size": 8, "iters": "auto", "duration": "20ms"},
    ]
    defaults = KEYS | {"pattern": "stream", "repeat": 2}
    scenarios = {str(index): variant for index, variant in enumerate(variants)}
    outcome = run_on_mlx5(json.dumps({"defaults": defaults, "scenarios": scenarios}))
    assert_rows_ok(outcome.assert_success())


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"transport": "ud"}, "does not support transport=ud"),
        ({"op": "fetch_add"}, "does not support op=fetch_add"),
        ({"events": True}, "does not support events"),
        ({"timestamps": True}, "does not support timestamps"),
        ({"new_send": True}, "does not support new_send"),
        ({"memory": "odp", "srq": True}, "does not support memory=odp with an SRQ"),
    ],
)
def test_an_unsupported_option_is_skipped_with_its_reason(run, keys, reason):
    assert reason in run(json.dumps({"data_path": "mlx5dv"} | keys), "--dry-run").stdout


def test_another_device_is_skipped(run):
    row = run("data_path: mlx5dv").row
    assert row["status"] == "skipped"
    assert "requires an mlx5 device" in row["reason"]


@infiniband_only
def test_wqe_signatures_are_skipped(run, mlx5):
    environment = mlx5.environment | {"MLX5_QP_SIGNATURE": "1"}
    row = run("data_path: mlx5dv", device=mlx5.name, env=environment).row
    assert (row["status"], "MLX5_QP_SIGNATURE" in row["reason"]) == ("skipped", True)
