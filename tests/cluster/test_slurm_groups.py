"""Workers that share a step of a real two-node Slurm job."""

import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.processes import get_output, wait_until
from verbs_cffi.coordinator.workers import relay
from verbs_cffi.coordinator.workers.launchers import build_group_commands
from verbs_cffi.model.host import Host

PROBE_ARGV = (sys.executable, "-m", "tests.cluster.slurm_group_probes")
PROBE_ENV = {"PYTHONPATH": str(Path(__file__).parents[2])}


def test_18_hosts_run_with_the_ports_of_one_srun(run, slurm, tmp_path):
    config = tmp_path / "slurm.conf"
    config.write_text((slurm.directory / "slurm.conf").read_text() + "SrunPortRange=20000-20004\n")
    prefix = [*slurm.prefix, "salloc", "--quiet", "--nodes=2", "--gpus=2"]
    prefix += ["env", f"SLURM_CONF={config}"]
    # Control: a second srun finds no ports while the first, which waits for its stdin, runs.
    step = "srun --overlap --nodes=1 --ntasks=1 --gpus=1 --unbuffered"
    script = f"mkfifo up; {{ read line <up; {step} true; }} | {step} sh -c 'echo >up; cat'"
    control = subprocess.run(
        [*prefix, "sh", "-c", script], capture_output=True, text=True, cwd=tmp_path, timeout=60
    )
    assert "all ports in range (20000, 20004) exhausted" in control.stderr
    hosts = 'hosts: {"a[1-9]": {slurm: node1}, "b[1-9]": {slurm: node2}}\n'
    outcome = run(hosts + "scenarios: {all: {topology: ring, iters: 1, repeat: 1}}", prefix=prefix)
    assert len(outcome.assert_success()) == 18 + 1


@pytest.mark.parametrize(
    "function_name",
    [
        "check_large_messages",
        "check_worker_failures",
        "check_fallback",
        "check_group_start_timeout",
        "check_unresponsive_node",
        "check_unreported_exit",
    ],
)
def test_group(slurm, tmp_path, function_name):
    argv = [*PROBE_ARGV, function_name]
    process = slurm.run_allocated(argv, timeout=120, cwd=tmp_path, env=os.environ | PROBE_ENV)
    get_output(process)
    assert "Traceback" not in process.stderr


def count_processes(environment_entry):
    count = 0
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            count += environment_entry.encode() in path.read_bytes().split(b"\0")
    return count


def test_no_process_outlives_a_killed_coordinator(slurm, tmp_path):
    """The allocation outlives the coordinator, because its end would kill the step."""
    marker = f"MARKER={uuid.uuid4()}"
    script = f'env {marker} "$@"; echo $?; cat'
    argv = [*slurm.prefix, "salloc", "--quiet", "--nodes=2", "sh", "-c", script, "sh"]
    with subprocess.Popen(
        [*argv, *PROBE_ARGV, "kill_coordinator"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | PROBE_ENV,
    ) as allocation:
        assert allocation.stdout.readline() == b"137\n"
        wait_until(lambda: count_processes(marker) == 0)


@pytest.mark.parametrize(
    ("host_count", "group_sizes"), [(16, []), (17, [17]), (65, [32, 32, 1]), (1024, [32] * 32)]
)
def test_group_sizes(host_count, group_sizes):
    hosts = [Host(name=f"h{index}", slurm=f"n{index}") for index in range(host_count)]
    groups = list(build_group_commands([Host(name="local"), *hosts], emulated=False))
    assert [len(group.workers) for group in groups] == group_sizes
    for group in groups:
        assert all(worker.node == f"n{index - 1}" for index, worker in group.workers.items())


def test_frames_are_decoded_at_any_split_and_between_other_text():
    frames = [(relay.STDOUT, 31, bytes(range(256))), (relay.STDIN, 0, b"")]
    data = b"prolog \x03 output".join(relay.encode_frame(*frame) for frame in frames)
    for offset in range(len(data)):
        decoder = relay.FrameDecoder()
        chunks = data[:offset], data[offset:]
        assert [frame for chunk in chunks for frame in decoder.decode_frames(chunk)] == frames
