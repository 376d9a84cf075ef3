"""Checks that need a `WorkerPool` inside a Slurm allocation: `python -m MODULE FUNCTION`.

They group any two or more hosts, and write their files to the current directory.
"""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.fake_launchers import EnvironmentProbe, write_script
from tests.support.processes import wait_until
from verbs_cffi.coordinator.workers import launchers, multiplexer
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.host import Host
from verbs_cffi.model.protocol import CloseRequest


def create_host(name, node, script='exec {python} "$@"'):
    """The file NAME.ids receives the step ID, the worker's PID and its parent's PID."""
    text = f"echo $SLURM_STEP_ID $$ $PPID >{name}.ids\n{script.format(python=sys.executable)}"
    return Host(name=name, slurm=node, python=str(write_script(Path.cwd() / name, text)))


def read_ids(name):
    return dict(
        zip(("step", "pid", "parent"), Path(f"{name}.ids").read_text().split(), strict=True)
    )


def send_signal(signal_name, pid):
    """The nodes share a PID namespace, which is not this process's."""
    step = ["srun", "--overlap", "--nodes=1", "--ntasks=1"]
    subprocess.run([*step, "sh", "-c", f"kill -{signal_name} {pid}"], check=True)


def start_workers(pool, hosts):
    workers = pool.launch_workers(hosts)
    return workers, get_reasons(pool.wait_for_handshakes(workers))


def send_close_requests(pool, workers):
    return get_reasons(pool.send_requests(dict.fromkeys(workers, CloseRequest()), timeout=60))


def get_reasons(failures):
    return {failure.worker.host.name: failure.error.reason for failure in failures}


def check_large_messages(pool):
    """4 MiB exceeds every buffer on the path, in both directions."""
    hosts = [Host(name=f"h{index}", slurm=f"node{index % 2 + 1}") for index in range(3)]
    (group,) = launchers.build_group_commands(hosts, emulated=False)
    workers = {index: worker._replace(argv=["cat"]) for index, worker in group.workers.items()}
    members = multiplexer.Multiplexer(group._replace(workers=workers)).members
    messages = [random.Random(index).randbytes(4 << 20) for index in range(len(members))]

    def write_message(member, message):
        with open(member.stdin.fileno(), "wb", closefd=False) as stream:
            stream.write(message)
        member.stdin.close()

    with ThreadPoolExecutor(2 * len(members)) as executor:
        executor.map(write_message, members, messages)
        assert list(executor.map(lambda member: member.stdout.read(), members)) == messages
    for member in members:
        assert member.wait_for_exit() == 0
        member.kill()


def check_worker_failures(pool):
    probe = EnvironmentProbe(Path.cwd())
    hosts = [
        Host(name="private", slurm="node2", **probe.host_keys),
        create_host("killed", "node1"),
        create_host("failing", "node2", '{python} "$@"; echo last line >&2; exit 5'),
        create_host("healthy", "node1"),
        create_host("bare", "node1", 'exec {python} -I -S "$@"'),
        Host(name="empty", slurm="node2", python="/no/python"),
    ]
    workers, reasons = start_workers(pool, hosts)
    assert reasons.keys() == {"bare", "empty"}, reasons
    assert "verbs-cffi is not installed" in reasons["bare"]
    assert "/no/python was not found" in reasons["empty"]
    assert len({read_ids(name)["step"] for name in ("killed", "failing", "healthy", "bare")}) == 1
    probe.assert_environment_is_private()

    send_signal("KILL", read_ids("killed")["pid"])
    workers[2].request_shutdown()
    wait_until(lambda: pool.launch_workers([]) or all(w.exit_reason for w in workers[1:3]))
    assert send_close_requests(pool, workers[:4]) == {
        "killed": "the worker was killed by SIGKILL",
        "failing": "the worker exited with status 5 (last line)",
    }
    workers, reasons = start_workers(pool, hosts[:2])
    assert reasons == send_close_requests(pool, workers) == {}


def check_fallback(pool):
    hosts = [create_host("a", "node1"), create_host("b", "node2"), create_host("outside", "node9")]
    workers, reasons = start_workers(pool, hosts)
    assert reasons.keys() == {"outside"}, reasons
    assert "check that node9 is up" in reasons["outside"]
    assert send_close_requests(pool, workers[:2]) == {}


def check_group_start_timeout(pool):
    multiplexer._START_TIMEOUT_SECONDS = 0
    workers, reasons = start_workers(pool, [create_host("a", "node1"), create_host("b", "node2")])
    assert reasons == send_close_requests(pool, workers) == {}
    assert read_ids("a")["step"] != read_ids("b")["step"]


def check_unresponsive_node(pool):
    """The worker on node1 leaves the step before srun's stdin buffers can run out."""
    hosts = [create_host("a", "node1"), create_host("b", "node2")]
    (original, _), _ = start_workers(pool, hosts)
    for _ in range(200):
        assert send_close_requests(pool, [original]) == {}
    assert pool.launch_workers(hosts[:1]) == [original]
    send_signal("STOP", read_ids("b")["parent"])
    for _ in range(200):
        assert send_close_requests(pool, [original]) == {}
    workers, reasons = start_workers(pool, hosts[:1])
    assert reasons == send_close_requests(pool, workers) == {}
    assert read_ids("a")["step"] != read_ids("b")["step"]


def check_unreported_exit(pool):
    """A timeout on node2 suffices to move the worker on node1, before any lag accumulates."""
    hosts = [create_host("a", "node1"), create_host("b", "node2")]
    (_, unreachable), _ = start_workers(pool, hosts)
    send_signal("STOP", read_ids("b")["parent"])
    assert pool.send_requests({unreachable: CloseRequest()}, timeout=0.1)
    assert start_workers(pool, hosts[:1])[1] == {}
    assert read_ids("a")["step"] != read_ids("b")["step"]


def kill_coordinator(pool):
    """One worker is stopped, so end of file on its stdin does not end it."""
    _, reasons = start_workers(pool, [create_host("a", "node1"), create_host("b", "node2")])
    assert reasons == {}
    send_signal("STOP", read_ids("b")["pid"])
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    launchers._MAX_UNGROUPED_HOSTS = 1
    with WorkerPool() as worker_pool:
        globals()[sys.argv[1]](worker_pool)
