"""Shell scripts that act as launchers, and a helper that runs `verbs-runner doctor`."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

from tests.support.processes import wait_until
from tests.support.runs import RUNNER


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class TrackedLauncher:
    """Records its worker's PID. Every launch after the first fails, as on a host that is down."""

    def __init__(self, directory):
        self._pid_file = directory / "pid"
        self.script = write_script(
            directory / "launch", f'set -C; echo $$ >{self._pid_file} && exec "$@"'
        )

    @property
    def pid(self):
        wait_until(lambda: self._pid_file.exists() and self._pid_file.read_text(), timeout=30)
        return int(self._pid_file.read_text())

    def wait_for_case(self):
        """Returns when the worker has mapped the buffers of a case."""
        maps = Path(f"/proc/{self.pid}/maps")
        wait_until(lambda: "verbs-buffers" in maps.read_text(), timeout=30)


def run_doctor(directory, scenario, *options, prefix=(), env=None):
    """Checks the YAML text `scenario`, or the local machine if it is None."""
    files = []
    if scenario is not None:
        files.append(directory / "doctor.yaml")
        files[0].write_text(scenario)
    command = [*prefix, *RUNNER, "doctor", *files, *options]
    process = subprocess.run(command, capture_output=True, text=True, env=env)
    assert "Traceback" not in process.stderr, process.stderr
    return process


class EnvironmentProbe:
    """A `python` that saves its environment, and the command lines that mention its `env`."""

    def __init__(self, directory):
        self._directory = directory
        self._marker = f"marker-{uuid.uuid4()}"
        # The extra entries name nothing, so the worker runs as it does without them.
        self._env = {
            "NOTE": f"{self._marker} a;$(exit 1) 'c' \"d\" \\n *\n\u00e9\n",
            "LD_PRELOAD": os.environ.get("LD_PRELOAD", "") + ":",
            "LD_LIBRARY_PATH": f"{directory}/lib",
            "PYTHONPATH": f"{directory}/lib:{os.environ.get('PYTHONPATH', '')}",
        }
        script = (
            f"cat /proc/$$/environ >{directory}/environ\n"
            f"cat /proc/[0-9]*/cmdline >{directory}/cmdlines 2>/dev/null\n"
            f'exec {sys.executable} "$@"'
        )
        python = write_script(directory / "python", script)
        self.host_keys = {"python": str(python), "env": self._env}

    def assert_environment_is_private(self):
        entries = (self._directory / "environ").read_bytes().decode().split("\0")
        assert set(map("=".join, self._env.items())) <= set(entries)
        command_lines = (self._directory / "cmdlines").read_bytes()
        assert b"verbs_cffi.worker" in command_lines
        assert self._marker.encode() not in command_lines
