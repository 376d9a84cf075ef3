"""Runs the checks in on_device/, and the examples, on the emulator and on Soft-RoCE."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import get_output
from verbs_cffi import emulator, verbs

CHECKS_DIRECTORY = Path(__file__).with_name("on_device")
ROOT = Path(__file__).parents[2]
EXAMPLES_DIRECTORY = ROOT / "examples"
MANUAL = ROOT / "docs" / "bindings.md"
PYTHON = shlex.quote(sys.executable)
COMMON_CHECKS = ["device", "lifetime", "traffic"]


def build_pytest_command(device, address, names, *options):
    """Returns a shell command that runs pytest without plugins, to reduce start-up time."""
    environment = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 VERBS_DEVICE={device} VERBS_ADDRESS={address}"
    isolation_options = [
        "-c",
        os.devnull,
        f"--confcutdir={CHECKS_DIRECTORY}",
        f"--rootdir={CHECKS_DIRECTORY}",
    ]
    files = [str(CHECKS_DIRECTORY / f"check_{name}.py") for name in names]
    arguments = [
        *isolation_options,
        "--import-mode=importlib",
        "-qpno:cacheprovider",
        *options,
        *files,
    ]
    return f"{environment} {PYTHON} -m pytest {shlex.join(arguments)}"


def build_example_command(name):
    return f"{PYTHON} {shlex.quote(str(EXAMPLES_DIRECTORY / name))}"


def build_sum_command(server_address, client_address):
    """Returns a shell command for both sum examples. The server's first line ends with its port."""
    server = f"{build_example_command('sum_server.py')} --address {server_address} --port 0"
    client = f"{build_example_command('sum_client.py')} {server_address} 123 -4567"
    return (
        f"set -o pipefail; {server} | "
        f"{{ read -r _ _ _ port; {client} --port $port --source {client_address}; }}"
    )


def build_manual_command(output_directory, address, *excluded_sections):
    """Returns a shell command that runs the manual's code blocks as one program."""
    sections = [
        section
        for section in MANUAL.read_text().split("\n## ")
        if not section.startswith(excluded_sections)
    ]
    code = "".join(re.findall(r"```python\n(.*?)```", "".join(sections), re.DOTALL))
    (output_directory / "manual.py").write_text(code.replace("192.0.2.1", address))
    return f"{PYTHON} {shlex.quote(str(output_directory / 'manual.py'))}"


def run_on_emulator(command, profile="default"):
    # Set a link rate, because an unpaced port reports none.
    link_environment = emulator.build_link_environment(100e9, 0, 0, profile)
    env = emulator.build_preload_environment(os.environ) | link_environment
    return subprocess.run(
        ["bash", "-c", command], env=env, capture_output=True, text=True, timeout=90
    )


@pytest.mark.native
@pytest.mark.parametrize(
    "profile", ["default", pytest.param("nvidia-roce", marks=pytest.mark.slow)]
)
def test_bindings_on_the_emulator(profile):
    command = build_pytest_command("emu0", "127.0.0.1", [*COMMON_CHECKS, "extensions", "cm"])
    assert "passed" in get_output(run_on_emulator(command, profile))


@pytest.mark.slow
def test_ten_thousand_create_and_close_cycles_do_not_leak():
    command = build_pytest_command("emu0", "127.0.0.1", ["lifetime"], "-k", "do_not_leak")
    assert "1 passed" in get_output(run_on_emulator(f"VERBS_CYCLES=5000 {command}"))


@pytest.mark.native
def test_pingpong_example_on_the_emulator():
    assert "300 round trips on emu0" in get_output(
        run_on_emulator(f"{build_example_command('pingpong.py')} --iters 300")
    )


@pytest.mark.native
@pytest.mark.parametrize("profile", ["default", "iwarp"])
def test_sum_example_on_the_emulator(profile):
    result = run_on_emulator(build_sum_command("127.0.0.1", "127.0.0.1"), profile)
    assert get_output(result) == "123 + -4567 = -4444\n"


@pytest.mark.native
def test_rdma_cm_on_iwarp():
    # iWARP supports only RC, and has neither path attributes nor ECE.
    selection = "not xrc and not ud_ and not settings and not ece_"
    command = build_pytest_command("emu0", "127.0.0.1", ["cm"], "-k", selection)
    assert "passed" in get_output(run_on_emulator(command, "iwarp"))


def test_direct_connection_on_iwarp_suggests_rdma_cm():
    result = run_on_emulator(build_example_command("pingpong.py"), "iwarp")
    assert "only through rdma_cm" in result.stderr


@pytest.mark.native
def test_manual_on_the_emulator(tmp_path):
    assert get_output(run_on_emulator(build_manual_command(tmp_path, "127.0.0.1"))) == "b'hello'\n"


def test_manual_mentions_every_public_name():
    text = MANUAL.read_text()
    assert [name for name in verbs.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.timeout(400)
def test_bindings_on_soft_roce(guest):
    command = build_pytest_command(
        "rxe0", "192.0.2.1", [*COMMON_CHECKS, "cm"], "-k", "not xrc or xrc_handshake"
    )
    assert "passed" in get_output(guest.run(f"VERBS_CYCLES=20 {command}", timeout=300))


def test_examples_on_soft_roce(guest):
    assert "20 round trips on rxe" in get_output(
        guest.run(f"{build_example_command('pingpong.py')} --iters 20")
    )
    result = guest.run(build_sum_command("192.0.2.1", "192.0.2.2"))
    assert get_output(result) == "123 + -4567 = -4444\n"


def test_manual_on_soft_roce(guest):
    command = build_manual_command(guest.shared_directory, "192.0.2.1", "XRC", "Other memory types")
    assert get_output(guest.run(command)) == "b'hello'\n"


def test_soft_roce_errors_include_their_cause(guest):
    program = """
from verbs_cffi import verbs
pd = verbs.ProtectionDomain(verbs.Device.open())
buffer = bytearray(4 << 20)
for constructor, *arguments in (verbs.MemoryRegion, pd, buffer), (verbs.XrcDomain, pd.device):
    try:
        constructor(*arguments)
    except verbs.VerbsError as error:
        print(error.unsupported, error)
"""
    command = f"ulimit -l 64; {PYTHON} -c {shlex.quote(program)}"
    memory, xrc = get_output(guest.run(command, privileged=False)).splitlines()
    assert memory.startswith("False ibv_reg_mr(4 MiB) failed: ENOMEM")
    assert "limit is 64 KiB" in memory
    assert "ulimit -l" in memory
    assert xrc.startswith("True ibv_open_xrcd failed: EOPNOTSUPP")
