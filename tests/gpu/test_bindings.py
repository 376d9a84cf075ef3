"""Runs check_bindings.py in a process that has emulated GPUs and a software NIC."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.libraries import install_emulated_gpus
from tests.mlx5.device import open_mlx5
from verbs_cffi import emulator

pytestmark = pytest.mark.slow


def run_checks(env, *options):
    path = Path(__file__).with_name("check_bindings.py")
    argv = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-pno:cacheprovider", path]
    completed = subprocess.run([*argv, *options], env=env, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


@pytest.mark.native
def test_on_the_emulator():
    run_checks(emulator.build_preload_environment(os.environ) | {"EMU0_GPUS": "2"})


def test_through_libmlx5(tmp_path):
    with open_mlx5() as device:
        env = device.build_environment() | install_emulated_gpus(tmp_path, gpu_count=2)
        run_checks(env, "-k", "not EmulatedOnly")
