"""Runs the commands of the nightly workflow and of docs/nightly.md verbatim."""

import os
import re
import subprocess
import sys
from pathlib import Path

import junitparser
import pytest
import yaml
from msgspec.structs import replace

from verbs_cffi.results.record import read, to_jsonl

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
WORKFLOW = ROOT / ".github/workflows/nightly.yml"
STEPS = yaml.safe_load(WORKFLOW.read_text())["jobs"]["measure"]["steps"]
MANUAL = (ROOT / "docs/nightly.md").read_text()
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
ONE_CASE = "pattern: stream\nemulator: {rate: 1Gbit/s}\n"


@pytest.fixture
def checkout(tmp_path):
    """A stub of a checkout after setup; tests/packaging runs the real scripts/setup."""
    directory = tmp_path / "verbs-cffi"
    for name in ("scripts", "scenarios"):
        (directory / name).mkdir(parents=True)
    (directory / "scripts/setup").symlink_to("/bin/true")
    (directory / "runner.py").symlink_to(ROOT / "runner.py")
    (directory / "scenarios/nightly.yaml").write_text(ONE_CASE)
    return directory


def run_shell(commands, directory, **variables):
    environment = os.environ | {"PATH": PATH, "HOME": str(directory.parent)} | variables
    argv = ["bash", "-eo", "pipefail", "-c", "\n".join(commands)]
    return subprocess.run(argv, cwd=directory, env=environment, capture_output=True, text=True)


def run_job(directory, **variables):
    """Returns the exit status and the step summary."""
    summary = directory / "summary"
    summary.write_text("")
    variables = {"RDMA_RUNNER": "", "ACCEPT": "", "GITHUB_STEP_SUMMARY": str(summary)} | variables
    process = run_shell([step["run"] for step in STEPS if "run" in step], directory, **variables)
    return process.returncode, summary.read_text() or process.stderr


def get_action_path(action):
    (path,) = (step["with"]["path"] for step in STEPS if action in step.get("uses", ""))
    return path


def increase_recorded_bandwidth(history):
    for file in history.iterdir():
        run = read(file)
        rows = tuple(replace(row, mbit_s=1e4 * row.mbit_s, repeats=()) for row in run.results)
        file.write_bytes(to_jsonl(replace(run, results=rows)))


def test_actionlint_passes_the_workflow():
    process = run_shell([f"actionlint '{WORKFLOW}'"], ROOT)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.alone
def test_the_job_measures_the_shipped_scenario_and_publishes_it(checkout):
    (checkout / "scenarios/nightly.yaml").write_text((ROOT / "scenarios/nightly.yaml").read_text())
    status, summary = run_job(checkout)
    assert status == 0, summary
    assert "### bandwidth (emulated)" in summary
    published = checkout / get_action_path("upload-artifact")
    assert {row.status for row in read(published / "run.jsonl").results} == {"ok"}
    assert "Bandwidth against size" in (published / "index.html").read_text()
    assert get_action_path("cache/restore") == get_action_path("cache/save")
    (saved_path,) = (checkout / get_action_path("cache/save")).iterdir()
    assert read(saved_path) == read(published / "run.jsonl")


@pytest.mark.alone
def test_the_job_fails_for_a_regression_until_it_is_accepted(checkout):
    (checkout / "scenarios/nightly.yaml").write_text(ONE_CASE + "repeat: 1\n")
    assert run_job(checkout)[0] == 0
    increase_recorded_bandwidth(checkout / "history")
    status, summary = run_job(checkout)
    assert status == 1
    assert "**slower**" in summary
    assert len(read(checkout / "results/run.jsonl").results[0].retests) == 4
    assert junitparser.JUnitXml.fromfile(str(checkout / "results/junit.xml")).failures == 1
    status, summary = run_job(checkout, ACCEPT="true")
    assert status == 0
    assert "accepted as the new reference level" in summary


def test_the_job_fails_for_an_inconclusive_run_and_says_so(checkout):
    (checkout / "runner.py").unlink()
    (checkout / "runner.py").write_text("raise SystemExit(3)")
    commands = [step["run"] for step in STEPS if "run" in step]
    process = run_shell(commands, checkout, RDMA_RUNNER="", ACCEPT="")
    assert process.returncode == 3
    assert process.stdout.startswith("::error title=Inconclusive::")


def test_on_a_self_hosted_runner_a_missing_nic_fails_the_job(checkout):
    (checkout / "scenarios/nightly.yaml").write_text("device: mlx5_99\n")
    status, summary = run_job(checkout, RDMA_RUNNER="rdma")
    assert status == 1
    assert "(emulated)" not in summary


def test_the_gitlab_job_writes_its_artifacts(checkout):
    (gitlab,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]).values()
    process = run_shell(gitlab["script"], checkout)
    assert process.returncode == 0, process.stderr
    for name in (*gitlab["artifacts"]["paths"], gitlab["artifacts"]["reports"]["junit"]):
        assert "emulated" in (checkout / name).read_text()


def test_the_cron_job_prints_only_when_the_run_fails(checkout):
    command = re.search(r"^17 2 \* \* \* (.*)", MANUAL, re.MULTILINE)[1]
    process = run_shell([command], checkout)
    assert process.stdout + process.stderr == ""
    (checkout / "scenarios/nightly.yaml").write_text(ONE_CASE + "size: 64\n")
    assert "FAILED: nothing was compared" in run_shell([command], checkout).stdout
