"""Threads and CPU affinity. The NIC's NUMA node comes from a fake sysfs."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.cluster.fake_launchers import TrackedLauncher
from tests.support.processes import wait_until
from tests.support.runs import RUNNER
from verbs_cffi.worker.host.affinity import select_cpus

FIRST_CPU, SECOND_CPU = sorted(os.sched_getaffinity(0))[:2]
NODE_1_CPUS = frozenset(range(8, 16))
ALL_CPUS = frozenset(range(16))


def build_sysfs_prefix(files):
    """Returns a command prefix that gives emu0 these sysfs files in a private mount namespace."""
    script = ["mount -t tmpfs none /sys/class"]
    for name, text in files.items():
        path = Path("/sys/class/infiniband/emu0", name)
        script += [f"mkdir -p {path.parent}", f"echo {shlex.quote(str(text))} >{path}"]
    return ["unshare", "-rm", "sh", "-ec", "\n".join([*script, 'exec "$@"']), "sh"]


def build_numa_prefix(numa_node):
    return build_sysfs_prefix({"device/numa_node": numa_node, "device/local_cpulist": SECOND_CPU})


def get_placement(row):
    return [(endpoint["facts"]["numa_node"], endpoint["facts"]["cpus"]) for endpoint in row["ends"]]


def test_workers_bind_to_the_nic_numa_node(run):
    (row,) = run("iters: 10", prefix=build_numa_prefix(1)).assert_success()
    assert get_placement(row) == [(1, str(SECOND_CPU))] * 2
    assert row["notes"] == []


def test_unknown_numa_node_leaves_workers_unbound(run):
    (row,) = run("iters: 10", prefix=build_numa_prefix(-1)).assert_success()
    assert get_placement(row) == [(None, None)] * 2
    assert row["case"]["cpu"] == "unbound"


def test_cpu_on_another_numa_node_is_used_with_a_warning(run):
    outcome = run(
        "iters: 10", "--set", f"hosts.client.cpu={FIRST_CPU}", prefix=build_numa_prefix(1)
    )
    assert get_placement(outcome.assert_success()[0]) == [(1, str(SECOND_CPU)), (1, str(FIRST_CPU))]
    assert (
        f"client: cpu {FIRST_CPU} is not on the NIC's NUMA node (cpu {SECOND_CPU})"
        in outcome.stdout
    )


def test_unavailable_cpu_fails_only_its_case(run):
    outcome = run(
        f"{{iters: 10, cpu: [{SECOND_CPU}, {FIRST_CPU}]}}", prefix=["taskset", "-c", str(FIRST_CPU)]
    )
    assert [row["status"] for row in outcome.rows] == ["failed", "ok"]
    assert (
        f"cpu {SECOND_CPU} is not available; the allowed CPUs are {FIRST_CPU}"
        in outcome.rows[0]["reason"]
    )


def test_two_workers_on_one_numa_node_get_disjoint_cpus():
    assigned_cpus = [
        select_cpus("auto", 4, local_rank, 2, NODE_1_CPUS, ALL_CPUS).assigned_cpus
        for local_rank in (0, 1)
    ]
    assert sorted(assigned_cpus[0] + assigned_cpus[1]) == sorted(NODE_1_CPUS)


def test_allowed_cpus_outside_the_nic_numa_node_are_used_with_a_warning():
    affinity = select_cpus("auto", 1, 0, 1, NODE_1_CPUS, frozenset({0, 1}))
    assert affinity.cpus == (0, 1)
    assert affinity.warnings == ("cpu 0-1 is not on the NIC's NUMA node (cpu 8-15)",)


def test_excess_threads_use_other_numa_nodes_before_sharing_a_cpu():
    affinity = select_cpus("auto", 10, 0, 1, NODE_1_CPUS, ALL_CPUS)
    assert affinity.assigned_cpus == (*range(8, 16), 0, 1)
    assert affinity.warnings == ("cpu 0-1 is not on the NIC's NUMA node (cpu 8-15)",)


def test_threads_take_the_listed_cpus_in_order(monkeypatch):
    masks = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(mask))
    for thread_index, thread_count in (0, 2), (1, 2), (0, 1):
        affinity = select_cpus("6,2", thread_count, 0, 1, frozenset(), ALL_CPUS)
        affinity.pin_thread(thread_index, thread_count, current_cpu=2)
    assert masks == [[6], [2], [6]]


def test_each_thread_is_pinned_to_a_separate_cpu(tmp_path):
    client = TrackedLauncher(tmp_path)
    (tmp_path / "long.yaml").write_text(
        f"hosts: {{server: {{}}, client: {{command: [{client.script}]}}}}\n"
        "scenarios: {long: {pattern: stream, op: write, threads: 2, duration: 60s}}"
    )

    def get_thread_affinities():
        tasks = Path(f"/proc/{client.pid}/task").iterdir()
        try:
            return sorted(sorted(os.sched_getaffinity(int(task.name))) for task in tasks)
        except ProcessLookupError:  # a warm-up thread has exited
            return []

    with subprocess.Popen([*RUNNER, "long.yaml", "--device", "emu0"], cwd=tmp_path) as runner:
        try:
            wait_until(lambda: get_thread_affinities() == [[FIRST_CPU], [SECOND_CPU]], timeout=30)
        finally:
            runner.terminate()
    assert runner.returncode == 143


def test_qps_are_split_among_threads_with_a_result_per_thread(run):
    keys = "op: [write, send], pattern: [stream, pingpong], threads: 2, qps: 5, iters: 11"
    keys += ", repeat: 1"
    for row in run(f"{{{keys}}}").assert_success():
        messages_per_qp = 11 if row["case"]["pattern"] == "stream" else 22
        assert [flow["messages"] for flow in row["flows"]] == [
            3 * messages_per_qp,
            2 * messages_per_qp,
        ]
        assert row["messages"] == 5 * messages_per_qp
        assert row["seconds"] >= max(flow["seconds"] for flow in row["flows"])


def test_timed_total_is_the_sum_of_the_threads(run):
    (row,) = run(
        "{pattern: stream, op: write, threads: 2, duration: 10ms, repeat: 1}"
    ).assert_success()
    assert row["mbit_s"] == pytest.approx(sum(flow["mbit_s"] for flow in row["flows"]))


def test_threads_on_one_cpu_cannot_exceed_the_link_rate(run):
    keys = "pattern: stream, op: write, size: 64KiB, threads: 3, iters: 2, repeat: 20"
    (row,) = run(f"{{{keys}, cpu: {FIRST_CPU}, emulator: {{rate: 10Gbit/s}}}}").assert_success()
    assert max(repeat["mbit_s"] for repeat in row["repeats"]) < 10_150
    assert "client: 3 threads share 1 core" in row["notes"]
