"""The flows and totals of each topology, and the effect of a failed host."""

import os
import signal
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cluster.fake_launchers import TrackedLauncher
from tests.support.runs import RUNNER, read_record
from verbs_cffi.coordinator.planning import topology
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job

pytestmark = pytest.mark.slow

THREE_HOSTS = 'hosts: {"[1-3]": {}}\n'
FLOWS = {
    "incast": {"2 -> 1", "3 -> 1"},
    "fan_out": {"1 -> 2", "1 -> 3"},
    "ring": {"1 -> 2", "2 -> 3", "3 -> 1"},
    "all_pairs": {" -> ".join(names) for names in permutations("123", 2)},
}


def index_by_flow(rows, **case):
    matching_rows = [row for row in rows if case.items() <= row["case"].items()]
    assert len({row["id"] for row in matching_rows}) == len(matching_rows)
    return {row["flow"]: row for row in matching_rows}


def reverse_flow(flow):
    return " -> ".join(reversed(flow.split(" -> ")))


@given(st.integers(2, 33), st.booleans())
def test_all_pairs_has_each_direction_once_in_rounds_of_disjoint_pairs(host_count, bidirectional):
    hosts = tuple(Host(name=str(index)) for index in range(host_count))
    case = Case(topology="all_pairs", bidirectional=bidirectional)
    rounds = list(topology.iter_rounds(Job(scenario="", requested={}, case=case, hosts=hosts)))
    name_pairs = [[(client.name, server.name) for client, server in pairs] for pairs in rounds]
    assert len(rounds) == (host_count - 1 + host_count % 2) * (1 if bidirectional else 2)
    assert all(
        len({name for pair in pairs for name in pair}) == host_count // 2 * 2
        for pairs in name_pairs
    )
    routes = [pair for pairs in name_pairs for pair in pairs]
    routes += [pair[::-1] for pair in routes if bidirectional]
    assert sorted(routes) == sorted(permutations([host.name for host in hosts], 2))


@pytest.mark.parametrize(
    "keys",
    [
        "pattern: stream, op: write",
        "pattern: stream, op: read, bidirectional: true",
        "pattern: stream, op: send, transport: xrc, bidirectional: true",
        "pattern: stream, op: send, transport: ud, threads: 2, events: true",
        "pattern: pingpong, op: write",
        "pattern: pingpong, op: send, connect: rdma_cm",
    ],
)
def test_each_topology_has_a_row_per_flow_and_a_total(run, keys):
    sweep = f"topology: [{', '.join(FLOWS)}], size: 256, iters: 7, repeat: 1"
    rows = run(THREE_HOSTS + f"scenarios: {{all: {{{sweep}, {keys}}}}}").assert_success()
    messages = 14 if "pingpong" in keys or "threads" in keys else 7
    for name, expected in FLOWS.items():
        flows = index_by_flow(rows, topology=name)
        total = flows.pop("total")
        is_bidirectional = "bidirectional" in keys
        assert flows.keys() == expected | set(
            map(reverse_flow, expected) if is_bidirectional else ()
        )
        for flow, row in flows.items():
            assert (row["messages"], row["bytes"]) == (messages, 256 * messages)
            assert " -> ".join(endpoint["host"] for endpoint in row["ends"]) == reverse_flow(flow)
        concurrent_flow_count = 1 + is_bidirectional if name == "all_pairs" else len(flows)
        assert total["bytes"] == 256 * messages * concurrent_flow_count
        assert total["mbit_s"] == pytest.approx(total["bytes"] * 8 / total["seconds"] / 1e6)


def test_ring_of_two_hosts_has_each_direction_once(run):
    rows = run(
        "{topology: ring, pattern: stream, iters: 5, repeat: 1, bidirectional: [false, true]}"
    ).assert_success()
    for bidirectional in (False, True):
        flows = index_by_flow(rows, bidirectional=bidirectional)
        assert [flows[name]["messages"] for name in sorted(flows)] == [5, 5, 10]


def test_xrc_incast_uses_one_domain_on_the_receiver(run):
    """A second domain on the receiver would fail."""
    hosts = 'hosts: {hub: {env: {EMU0_FAIL: "ibv_open_xrcd:2"}}, "n[1-3]": {}}\n'
    keys = "topology: incast, xrc: true, pattern: stream, op: send, iters: 20, repeat: 1"
    rows = run(hosts + f"scenarios: {{xrc: {{{keys}}}}}").assert_success()
    assert [row["messages"] for row in rows] == [20, 20, 20, 60]


def test_limits_apply_to_the_total_with_a_hub_and_otherwise_to_each_flow(run):
    keys = """
    topology: [incast, fan_out, ring, all_pairs]
    pattern: stream
    op: write
    size: 16KiB
    iters: 20
    repeat: 3
    emulator: {rate: 100Mbit/s}
    expect: [{bandwidth: {min: 1Gbit/s}}]
"""
    outcome = run(THREE_HOSTS + "scenarios:\n  limited:" + keys)
    assert outcome.status == 1
    for name, flows in FLOWS.items():
        rows = index_by_flow(outcome.rows, topology=name)
        has_hub = name in ("incast", "fan_out")
        assert {flow for flow in rows if rows[flow]["missed"]} == ({"total"} if has_hub else flows)
        link_count = 3 if name == "ring" else 1
        assert 50 * link_count < rows["total"]["mbit_s"] < 102 * link_count


def test_start_failure_affects_only_the_rows_of_its_host(run):
    hosts = 'hosts: {"[1-3]": {}, dead: {command: ["false"]}}\n'
    outcome = run(hosts + f"scenarios: {{all: {{topology: [{', '.join(FLOWS)}], iters: 5}}}}")
    assert outcome.status == 1
    for row in outcome.rows:
        assert row["status"] == ("failed" if "dead" in row["flow"] else "ok")
        assert row["status"] == "ok" or row["reason"].startswith("dead, in phase open")
    assert (
        "without 1 pair that did not run"
        in index_by_flow(outcome.rows, topology="incast")["total"]["notes"]
    )
    assert [fault["detail"] for fault in outcome.rows[-1]["faults"]] == [
        "dead is at fault: 6 of its 6 flows failed"
    ]


@pytest.mark.parametrize(
    ("name", "op", "signal_number"),
    [
        ("incast", "send", signal.SIGKILL),
        ("incast", "send", signal.SIGSTOP),
        ("fan_out", "write", signal.SIGKILL),
        ("fan_out", "send", signal.SIGSTOP),
        ("ring", "send", signal.SIGKILL),
        ("ring", "send", signal.SIGSTOP),
        ("all_pairs", "send", signal.SIGKILL),
    ],
)
def test_worker_failure_during_a_case_affects_only_the_rows_of_its_host(
    tmp_path, name, op, signal_number
):
    launcher = TrackedLauncher(tmp_path)
    keys = f"topology: {name}, pattern: stream, op: {op}, repeat: 1, timeout: 1s"
    (tmp_path / "long.yaml").write_text(
        f'hosts: {{"[1-3]": {{}}, faulty: {{command: [{launcher.script}]}}}}\n'
        f"scenarios: {{ready: {{iters: 1}}, long: {{{keys}, duration: 300ms}}}}"
    )
    record = tmp_path / "long.jsonl"
    command = [*RUNNER, "long.yaml", "--device", "emu0", "-o", record]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as runner:
        launcher.wait_for_case()
        os.kill(launcher.pid, signal_number)
    assert runner.returncode == 1
    _, *flows, total = read_record(record)[1]
    failed = {row["flow"]: row["reason"] for row in flows if row["status"] != "ok"}
    assert failed
    assert all("faulty" in flow and "faulty" in reason for flow, reason in failed.items()), failed
    assert total["status"] == "ok"


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_interrupted_all_pairs_keeps_the_measured_flows(tmp_path, signal_number, status):
    """Host a is idle in the first round, so two flows have finished when it maps its buffers."""
    launcher = TrackedLauncher(tmp_path)
    (tmp_path / "long.yaml").write_text(
        f"hosts: {{a: {{command: [{launcher.script}]}}, b: {{}}, c: {{}}}}\n"
        "scenarios: {long: {topology: all_pairs, duration: 200ms, repeat: 1}}"
    )
    command = [*RUNNER, "long.yaml", "--device", "emu0", "-o", "long.jsonl"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as runner:
        launcher.wait_for_case()
        runner.send_signal(signal_number)
    assert runner.returncode == status
    flows = [row["flow"] for row in read_record(tmp_path / "long.jsonl")[1]]
    assert flows[:2] == ["b -> c", "c -> b"]
    assert "total" not in flows


def test_scaling_benchmark_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "scaling.py"
    process = subprocess.run(
        [sys.executable, script, "--workers", "3"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[2].split()[:2] == ["3", "6"]
