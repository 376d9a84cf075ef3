"""The bindings and the worker's queues on the real libmlx5."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import build_ffi
from tests.support.processes import get_output
from tests.verbs.test_on_devices import build_manual_command, build_pytest_command

DIRECTORY = Path(__file__).parent

pytestmark = pytest.mark.parametrize("link_layer", ["infiniband"])


def run_command(command, environment):
    return get_output(
        subprocess.run(
            ["bash", "-c", command], env=os.environ | environment, capture_output=True, text=True
        )
    )


def test_lifetimes_and_post_errors(mlx5):
    selection = "check_lifetime or name_their_cause"
    command = build_pytest_command(mlx5.name, "", ["lifetime", "traffic"], "-k", selection)
    assert "passed" in run_command(f"VERBS_CYCLES=20 {command}", mlx5.environment)


def test_manual(mlx5, tmp_path):
    command = build_manual_command(tmp_path, "", "rdma_cm")
    assert run_command(command, mlx5.environment) == "b'hello'\n"


def test_thread_domains(mlx5, tmp_path):
    probe, source = tmp_path / "lock_probe.so", DIRECTORY / "lock_probe.c"
    compiler = [*build_ffi.COMPILER, *build_ffi.COMPILER_FLAGS, "-Werror", "-shared"]
    subprocess.run([*compiler, source, "-o", probe, "-lmlx5", "-ldl"], check=True)
    environment = mlx5.environment | {
        "LD_PRELOAD": f"{mlx5.environment['LD_PRELOAD']} {probe}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHON": sys.executable,
        "CHECKS": str(DIRECTORY / "check_thread_domains.py"),
    }
    command = '"$PYTHON" -m pytest -c /dev/null --noconftest -qpno:cacheprovider "$CHECKS"'
    assert "passed" in run_command(command, environment)


def test_record_reports_thread_domains(run_on_mlx5):
    scenario = "pattern: stream\nsize: 64\nthreads: 2\nqps: 32\niters: 10\nrepeat: 1"
    (row,) = run_on_mlx5(scenario).assert_success()
    assert [end["facts"]["thread_domains"] for end in row["ends"]] == ["all"] * 2
