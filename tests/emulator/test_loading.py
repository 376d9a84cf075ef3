"""Loading libemu0.so: its exported symbols, its environment variables, and `emulate`."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.emulator.launch import run_emulated
from tests.support.processes import get_output
from verbs_cffi import emulator

# These use no device or verbs object, so the real libraries' implementations work.
DEVICE_INDEPENDENT = re.compile(
    r"\w+_str|ibv_copy_\w+_kern|ibv_rate_to_\w+|\w+_to_ibv_rate|ibv_do(nt)?fork_range"
    r"|ibv_get_sysfs_path|ibv_read_sysfs_file|ibv_register_driver"
)
# These require a descriptor from `rsocket`, which always fails on the emulator.
RSOCKET_FUNCTIONS = re.compile(r"r(?!dma_|socket$)\w+")


def get_exported_functions(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return {
        name.partition("@")[0]
        for _, symbol_type, name in map(str.split, listing.splitlines())
        if symbol_type == "T" and "PRIVATE" not in name
    }


def find_system_library(name):
    return subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.parametrize("library", ["libibverbs.so", "librdmacm.so"])
def test_emulator_overrides_every_public_function(library):
    public = get_exported_functions(find_system_library(library))
    assert len(public) > 50
    missing = public - get_exported_functions(emulator.LIBRARY)
    assert not {
        name
        for name in missing
        if not DEVICE_INDEPENDENT.fullmatch(name) and not RSOCKET_FUNCTIONS.fullmatch(name)
    }


def test_only_public_symbols_are_exported():
    public = re.compile(r"_?ibv_\w+|(rdma|efadv|mlx5dv)_\w+|rsocket|_init|_fini")
    assert not {
        name for name in get_exported_functions(emulator.LIBRARY) if not public.fullmatch(name)
    }


def test_preloading_keeps_other_libraries_and_asan_first():
    env = emulator.build_preload_environment({"LD_PRELOAD": "/x/other.so /x/libasan.so.8"})
    names = [Path(entry).name for entry in env["LD_PRELOAD"].split(":")]
    assert names == ["libasan.so.8", "libemu0.so", "other.so"]
    assert emulator.build_preload_environment(env)["LD_PRELOAD"] == env["LD_PRELOAD"]


def test_library_directory_containing_a_space(tmp_path, monkeypatch):
    (tmp_path / "my files").mkdir()
    copy = Path(shutil.copy(emulator.LIBRARY, tmp_path / "my files"))
    monkeypatch.setattr(emulator, "LIBRARY", copy)
    env = emulator.build_preload_environment(os.environ)
    assert "emu0" in subprocess.check_output([shutil.which("ibv_devices")], env=env, text=True)


def test_options_set_the_link_variables():
    options = ["--rate", "2.5Gbit/s", "--delay", "3us", "--loss", "0.1%", "--profile", "null"]
    assert {
        "EMU0_RATE_BPS=2500000000",
        "EMU0_DELAY_NS=3000",
        "EMU0_LOSS_PPB=1000000",
        "EMU0_PROFILE=null",
    } <= set(get_output(run_emulated(["env"], *options)).splitlines())


def test_exit_status_and_signal_are_propagated():
    result = run_emulated(["sh", "-c", "exit 7"])
    assert (result.returncode, result.stdout) == (7, "")
    assert "emulated" in result.stderr
    assert run_emulated(["sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "options", "expected_error"),
    [
        ([], [], "give a command"),
        (["no-such-program"], [], "cannot run no-such-program"),
        (["true"], ["--delay", "5"], "needs a unit"),
        (["true"], ["--loss", "101%"], "--loss"),
        (["true"], ["--profile", "nvidia"], "nvidia-roce"),
    ],
)
def test_invalid_arguments_are_rejected(command, options, expected_error):
    result = run_emulated(command, *options)
    assert result.returncode == 2
    assert expected_error in result.stderr
