"""Runs verbs-runner as a subprocess and parses the record that it writes."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

RUNNER = [sys.executable, "-c", "import sys; from verbs_cffi.cli import main; sys.exit(main())"]
"""Command equivalent to the `verbs-runner` script, for the source tree under test."""


@dataclass
class RunOutcome:
    status: int
    stdout: str
    stderr: str
    header: dict
    rows: list[dict]

    @property
    def row(self):
        (single_row,) = self.rows
        return single_row

    def assert_success(self):
        """Asserts that the exit status is 0, and returns the result rows."""
        assert self.status == 0, self.stdout + self.stderr
        return self.rows


def read_record(path):
    header, *rows = map(json.loads, path.read_text().splitlines()) if path.exists() else [{}]
    return header, rows


def run_scenario(directory: Path, scenario_text, *options, env=None, device="emu0", prefix=()):
    scenario_path, record_path = directory / "test.yaml", directory / "test.jsonl"
    scenario_path.write_text(scenario_text)
    record_path.unlink(missing_ok=True)
    device_options = ["--device", device] if device else []
    completed = subprocess.run(
        [*prefix, *RUNNER, scenario_path, "-o", record_path, *device_options, *options],
        env=os.environ | (env or {}),
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in completed.stderr, completed.stderr
    return RunOutcome(
        completed.returncode, completed.stdout, completed.stderr, *read_record(record_path)
    )


@pytest.fixture
def run(tmp_path):
    """`run(YAML, *options)` runs a scenario on the emulator."""
    return lambda scenario_text, *options, **keywords: run_scenario(
        tmp_path, scenario_text, *options, **keywords
    )
