"""scripts/setup selects the interpreter and replaces an outdated .venv.

The tests use fake interpreters and a fake dpkg-query, so nothing is downloaded or installed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import get_output

ROOT = Path(__file__).resolve().parents[2]

# Evaluates `-c` with the given sys.version_info, creates a real venv, and logs other commands.
FAKE_PYTHON = """\
#!{executable} -IS
import shutil, sys, venv

if sys.argv[1] == "-c":
    sys.version_info = {version}
    exec(sys.argv[2])
elif sys.argv[1:3] == ["-m", "venv"]:
    venv.main([*sys.argv[3:], "--without-pip"])
    for name in ("python", "pip"):
        shutil.copy(__file__, ".venv/bin/new")
        shutil.move(".venv/bin/new", ".venv/bin/" + name)
else:
    print(*sys.argv[1:], file=open("commands.log", "a"), flush=True)
"""
OLD_VERSION, SUPPORTED_VERSION = (3, 14), (3, 15)


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_fake_python(path, version):
    write_executable(
        path, FAKE_PYTHON.format(executable=Path(sys.executable).resolve(), version=version)
    )


def run_setup(checkout, version):
    write_fake_python(checkout / "bin/python", version)
    environment = os.environ | {
        "PYTHON": str(checkout / "bin/python"),
        "PATH": f"{checkout / 'bin'}:{os.environ['PATH']}",
    }
    command = [checkout / "scripts/setup"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose .venv has an unsupported Python and one installed package."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    write_executable(tmp_path / "bin/dpkg-query", "#!/bin/sh\necho installed\n")
    for name in ("python", "pip"):
        write_fake_python(tmp_path / ".venv/bin" / name, OLD_VERSION)
    (tmp_path / ".venv/old-package").touch()
    return tmp_path


def test_setup_replaces_a_venv_of_an_older_python(checkout):
    get_output(run_setup(checkout, SUPPORTED_VERSION))
    assert not (checkout / ".venv/old-package").exists()
    assert (checkout / ".venv/bin/python").read_text() == (checkout / "bin/python").read_text()
    commands = (checkout / "commands.log").read_text()
    assert "-m pip install" in commands
    assert "build_ffi.py" in commands


def test_setup_keeps_a_venv_of_a_supported_python(checkout):
    write_fake_python(checkout / ".venv/bin/python", SUPPORTED_VERSION)
    get_output(run_setup(checkout, OLD_VERSION))
    assert (checkout / ".venv/old-package").exists()


def test_setup_fails_and_keeps_the_venv_without_a_supported_python(checkout):
    completed = run_setup(checkout, OLD_VERSION)
    assert completed.returncode == 1
    assert "Python 3.15 or later is required" in completed.stderr
    assert (checkout / ".venv/old-package").exists()
