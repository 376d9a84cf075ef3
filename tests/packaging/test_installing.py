"""Each installation method provides a command that runs the main job from another directory."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import get_output

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
UNOPTIMIZED = "env", "CFLAGS=-O0 -g0 -fno-lto"
"""A command prefix that shortens a build. The checkout test covers the default flags."""


def run_command(*argv, cwd=None):
    completed = subprocess.run(argv, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    return get_output(completed)


def copy_sources(directory):
    """Copies the working tree, uncommitted changes included, without build artifacts."""
    build_artifacts = shutil.ignore_patterns(
        ".*", "build", "dist", "*.egg-info", "*.so", "__pycache__"
    )
    return shutil.copytree(ROOT, directory / "the source", ignore=build_artifacts)


def install_in_venv(requirement, directory):
    """Installs `requirement` into a new venv, and returns the path of its `verbs-runner`."""
    venv = directory / "the venv"
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run_command(*UNOPTIMIZED, *pip, "install", "--no-compile", requirement, cwd=directory)
    return venv / "bin/verbs-runner"


def check_main_job(*command, cwd):
    table = run_command(
        *command, "scenarios/xrc_bw.yaml", "--device", "emu0", "-o", "run.jsonl", cwd=cwd
    )
    assert "Mbit/s" in table
    _, *rows = map(json.loads, (cwd / "run.jsonl").read_text().splitlines())
    assert {(row["status"], row["case"]["transport"]) for row in rows} == {("ok", "xrc")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist and then the wheel from it, so this covers both."""
    source = copy_sources(tmp_path_factory.mktemp("wheel"))
    run_command(*UNOPTIMIZED, sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel_path,) = source.glob("dist/*.whl")
    return wheel_path


def test_wheel_has_the_cp315_abi3_tag(wheel):
    assert "-cp315-abi3-linux_" in wheel.name


def test_wheel_contains_the_package_libraries_and_scenarios(wheel):
    sources = {
        str(file.relative_to(ROOT))
        for file in ROOT.glob("verbs_cffi/**/*")
        if file.is_file() and file.suffix not in (".c", ".h", ".so", ".pyc")
    }
    scenarios = {f"verbs_cffi/scenarios/{file.name}" for file in ROOT.glob("scenarios/*.yaml")}
    libraries = {
        "verbs_cffi/_native.abi3.so",
        "verbs_cffi/emulator/libemu0.so",
        "verbs_cffi/emulator/libemu0gpu.so",
    }
    with zipfile.ZipFile(wheel) as archive:
        packaged_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packaged_files == sources | scenarios | libraries


def test_wheel_install_runs_the_main_job(wheel, tmp_path):
    check_main_job(install_in_venv(wheel, tmp_path), cwd=tmp_path)


def test_git_install_runs_the_main_job(tmp_path):
    source = copy_sources(tmp_path).rename(tmp_path / "repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for git_arguments in (
        ["init"],
        ["add", "."],
        ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"],
    ):
        run_command(*git, *git_arguments, cwd=source)
    check_main_job(install_in_venv(f"git+{source.as_uri()}", tmp_path), cwd=tmp_path)


def test_checkout_runs_the_main_job_after_setup(tmp_path):
    source = copy_sources(tmp_path)
    run_command(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    runner = [tmp_path / "bare/bin/python", "runner.py"]

    before_setup = subprocess.run(
        runner, cwd=source, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert before_setup.returncode == 2
    assert "scripts/setup" in before_setup.stderr

    run_command("env", f"PYTHON={sys.executable}", source / "scripts/setup", cwd=tmp_path)
    check_main_job(*runner, cwd=source)
