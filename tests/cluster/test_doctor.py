"""`verbs-runner doctor` reports what would fail a run, with the same messages as the run."""

import os

import pytest

from tests.cluster.fake_launchers import run_doctor
from tests.support.runs import RUNNER

EMULATOR_OPTIONS = ("--device", "emu0")


def format_scenario(server, keys="iters: 10"):
    return f"hosts: {{server: {server}, client: {{}}}}\nscenarios: {{small: {{{keys}}}}}"


def test_doctor_lists_ports_gids_and_capabilities(tmp_path):
    env = os.environ | {"EMU0_PROFILE": "broadcom", "EMU0_GIDS": "5=v2/192.0.2.1"}
    process = run_doctor(
        tmp_path, None, *EMULATOR_OPTIONS, env=env, prefix=["prlimit", "--memlock=65536"]
    )
    assert process.returncode == 0
    assert "emu0 port 1: active, Ethernet, MTU 1024" in process.stdout
    assert "GID 5 (192.0.2.1, RoCE v2)" in process.stdout
    assert "lacks XRC, SRD, DC, atomics" in process.stdout
    assert "warning: only 64 KiB of memory may be locked" in process.stdout
    assert "emulated" in process.stdout


@pytest.mark.parametrize(
    ("device", "remedy"), [("emu0", "start a subnet manager"), ("nic9", "no device is named nic9")]
)
def test_machine_without_an_active_port_fails(tmp_path, device, remedy):
    process = run_doctor(
        tmp_path, None, "--device", device, env=os.environ | {"EMU0_PORT_STATE": "init"}
    )
    assert process.returncode == 1
    assert remedy in process.stdout


@pytest.mark.parametrize(
    ("server", "remedy"),
    [
        ("{env: {EMU0_PORT_STATE: down}}", "is down, not active; check the cable"),
        ("{ib_port: 2}", "emu0 has no port 2 (port count: 1); check ib_port"),
        ("{python: /no/python}", "cannot run /no/python"),
        ("{emulator: {profile: intel}}", "choose each host's device and ib_port"),
        ("{gid: 9}", "has no GID 9; use gid: auto"),
        ("{cpu: 4000}", "cpu 4000 is not available"),
    ],
)
def test_doctor_reports_the_same_error_as_a_run(run, tmp_path, server, remedy):
    outcome, process = (
        run(format_scenario(server)),
        run_doctor(tmp_path, format_scenario(server), *EMULATOR_OPTIONS),
    )
    assert (outcome.status, process.returncode) == (1, 1)
    (problem,) = (
        line for line in process.stdout.splitlines() if line.startswith("problem: server")
    )
    assert remedy in problem
    assert remedy in outcome.row["reason"]


def test_unknown_device_error_lists_the_available_devices(run, tmp_path):
    emulate_prefix = [*RUNNER, "emulate", "--"]
    outcome = run("device: mlx5_9", device=None, prefix=emulate_prefix)
    process = run_doctor(tmp_path, "device: mlx5_9", prefix=emulate_prefix)
    assert (outcome.status, process.returncode) == (1, 1)
    assert "in phase open: no device is named mlx5_9; this host has emu0" in outcome.row["reason"]
    assert "in phase open: no device is named mlx5_9; this host has emu0" in process.stdout


def test_locked_memory_limit_is_checked_for_each_case(tmp_path):
    memlock_prefix = [
        "unshare",
        "-r",
        "setpriv",
        "--bounding-set=-ipc_lock",
        "prlimit",
        "--memlock=4194304",
    ]
    keys = "size: [64, 16MiB], pattern: stream, op: write, emulator: {profile: nvidia-ib}"
    process = run_doctor(tmp_path, f"{{{keys}}}", prefix=memlock_prefix)
    assert process.returncode == 1
    assert "about 16 MiB of locked memory, and the locked-memory limit is 4 MiB" in process.stdout
    assert "ulimit -l" in process.stdout
    assert "size=16MiB" in process.stdout
    assert process.stdout.endswith("Cases ready to run on the emulator: 1 of 2.\n")


def test_skips_and_warnings_exit_0_without_traffic(tmp_path):
    keys = "transport: [rc, ud], size: 2048, duration: 1000s, emulator: {loss: 100%}"
    process = run_doctor(tmp_path, format_scenario("{env: {EMU0_MTU: 1024}}", keys))
    assert process.returncode == 0
    assert "warning: server: emu0 has an MTU of 1024, below its peer's" in process.stdout
    assert "skipped: a UD message is one packet" in process.stdout


def test_file_without_a_runnable_case_fails(tmp_path):
    assert run_doctor(tmp_path, "{transport: ud, op: read}", *EMULATOR_OPTIONS).returncode == 1


def test_all_hosts_are_checked_and_findings_are_deduplicated(tmp_path):
    hosts = 'hosts: {"n[1-4]": {}, n5: {env: {EMU0_PORT_STATE: down}}, n6: {cpu: 4000}, n7: {}}\n'
    process = run_doctor(
        tmp_path, hosts + "scenarios: {f: {topology: all_pairs, size: [8, 64]}}", *EMULATOR_OPTIONS
    )
    problems = [line for line in process.stdout.splitlines() if line.startswith("problem")]
    assert sorted(line.split(",")[0] for line in problems) == ["problem: n5", "problem: n6"]
    assert "(and 1 more)" in process.stdout


def test_invalid_input_exits_2(tmp_path):
    process = run_doctor(tmp_path, "rxdepth: 5")
    assert (process.returncode, process.stdout) == (2, "")
    assert "did you mean 'rx_depth'" in process.stderr
    assert run_doctor(tmp_path, None, "--set", "size=1").returncode == 2
