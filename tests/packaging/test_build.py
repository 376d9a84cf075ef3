"""Tests of build_ffi.py's incremental build, on a minimal package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
EXTENSION, EMULATOR = "verbs_cffi/_native.abi3.so", "verbs_cffi/emulator/libemu0.so"
SOURCES = {
    "shim/api.h": "int get_value(void);",
    "shim/value.h": "#define VALUE 1",
    "shim/value.c": '#include "value.h"\nint get_value(void) { return VALUE; }',
    "emulator/device.c": "int open_device(void) { return 0; }",
}
UNCHECKED_CHILD_TEST = """
import subprocess, sys

def test_child():
    call = "from verbs_cffi._native import lib; lib.get_value(1)"
    subprocess.run([sys.executable, "-c", call], capture_output=True)
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    for name, text in SOURCES.items():
        write_source(root, name, text)
    write_source(root, "__init__.py", "")
    shutil.copy(ROOT / "build_ffi.py", root)
    assert run_build(root).returncode == 0
    return root


def write_source(checkout, name, text):
    file = checkout / "verbs_cffi" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


def run_build(checkout, *options):
    command = [sys.executable, checkout / "build_ffi.py", *options]
    return subprocess.run(command, capture_output=True, text=True)


def call_extension(checkout):
    script = "from verbs_cffi._native import lib; print(lib.get_value())"
    return int(subprocess.check_output([sys.executable, "-c", script], cwd=checkout))


def get_mtimes(checkout, *libraries):
    return [(checkout / library).stat().st_mtime_ns for library in libraries]


def test_changed_header_rebuilds_only_the_dependent_library(checkout):
    original_mtimes = get_mtimes(checkout, EMULATOR)
    write_source(checkout, "shim/value.h", "#define VALUE 2")
    run_build(checkout)
    assert call_extension(checkout) == 2
    assert get_mtimes(checkout, EMULATOR) == original_mtimes


def test_other_build_variants_do_not_invalidate_the_default_build(checkout):
    original_mtimes = get_mtimes(checkout, EXTENSION, EMULATOR)
    for options in ([], ["--allow-warnings"], ["--sanitize"], []):
        assert run_build(checkout, *options).returncode == 0
    assert get_mtimes(checkout, EXTENSION, EMULATOR) == original_mtimes
    assert b"__asan_init" in (checkout / "build/sanitize" / EMULATOR).read_bytes()


def test_warning_fails_the_build_unless_allow_warnings_is_set(checkout):
    write_source(checkout, "shim/value.c", "int get_value(void) { int unused; return 3; }")
    assert "unused" in run_build(checkout).stderr
    assert call_extension(checkout) == 1
    assert run_build(checkout, "--allow-warnings").returncode == 0
    assert call_extension(checkout) == 3
    assert run_build(checkout).returncode == 1


@pytest.mark.parametrize(
    "body",
    ["return value + __INT_MAX__;", "char *volatile p = __builtin_calloc(1, 1); return p[value];"],
    ids=["overflow", "out of bounds"],
)
def test_sanitize_script_detects_errors_in_unchecked_child_processes(checkout, body):
    write_source(checkout, "shim/api.h", "int get_value(int value);")
    write_source(checkout, "shim/value.c", f"int get_value(int value) {{ {body} }}")
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    (checkout / "test_child.py").write_text(UNCHECKED_CHILD_TEST)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [checkout / "scripts/sanitize", "test_child.py"]
    completed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "1 passed" in completed.stdout
    assert completed.returncode == 1
    assert "in get_value verbs_cffi/shim/value.c" in completed.stderr
