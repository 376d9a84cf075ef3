"""Runs the tests in in_process/, which need the emulator preloaded into the pytest process."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.emulator.launch import build_emulate_prefix, run_emulated
from tests.support.processes import get_output

CHECKS_DIRECTORY = Path(__file__).with_name("in_process")


def build_pytest_command(name, *options):
    """Returns a pytest command for check_NAME.py. Plugins are disabled to reduce start-up time."""
    isolation_flags = [
        "-c",
        os.devnull,
        f"--confcutdir={CHECKS_DIRECTORY}",
        f"--rootdir={CHECKS_DIRECTORY}",
    ]
    return [
        *(
            "env",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
            sys.executable,
            "-m",
            "pytest",
            *isolation_flags,
        ),
        *(
            "--import-mode=importlib",
            "-qpno:cacheprovider",
            f"{CHECKS_DIRECTORY}/check_{name}.py",
            *options,
        ),
    ]


@pytest.mark.native
@pytest.mark.parametrize(
    "name", ["processes", "strictness", "settings", "loss", "counters", "disturbance", "cm", "efa"]
)
def test_in_process_checks(name):
    assert "passed" in get_output(run_emulated(build_pytest_command(name)))


@pytest.mark.alone
def test_rate_and_delay():
    assert "passed" in get_output(run_emulated(build_pytest_command("timing")))


@pytest.mark.slow
def test_scale():
    assert "passed" in get_output(run_emulated(build_pytest_command("scale")))


@pytest.mark.slow
def test_one_cpu():
    cpu = str(min(os.sched_getaffinity(0)))
    assert "passed" in get_output(
        run_emulated(["taskset", "-c", cpu, *build_pytest_command("processes")])
    )


@pytest.mark.timeout(400)
def test_under_yama_without_privileges(guest):
    command = shlex.join(
        [*build_emulate_prefix(), *build_pytest_command("processes", "-k", "sibling_processes")]
    )
    guest.run("echo 1 > /proc/sys/kernel/yama/ptrace_scope", check=True)
    result = guest.run(f"ulimit -l 64; {command}", timeout=300, privileged=False)
    assert "passed" in get_output(result)
