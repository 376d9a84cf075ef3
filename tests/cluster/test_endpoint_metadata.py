"""The metadata stored with a result: each endpoint's device, and its port counter increments."""

import os
import sys

import pytest

from tests.support.runs import RUNNER, read_record
from verbs_cffi.model.counters import count_retransmits
from verbs_cffi.worker.host.interfaces import read_ethernet_rate
from verbs_cffi.worker.host.port_counters import PortCounters


def test_record_has_the_metadata_of_both_endpoints_and_hosts(run):
    outcome = run("{iters: 10, emulator: {profile: nvidia-roce, rate: 100Gbit/s}}")
    for endpoint in outcome.assert_success()[0]["ends"]:
        metadata, host = endpoint["facts"], outcome.header["hosts"][endpoint["host"]]
        assert (metadata["device"], metadata["firmware"]) == ("emu0", "emulated-nvidia-roce")
        assert (metadata["link_mbit_s"], metadata["active_mtu"]) == (100_000, 4096)
        assert (metadata["gid_index"], metadata["gid_type"]) == (5, "RoCE v2")
        assert {"driver", "gid", "numa_node", "cpus"} <= metadata.keys()
        assert (host["kernel"], host["cores"]) == (os.uname().release, len(os.sched_getaffinity(0)))
        assert "governor" in host


def test_only_counters_that_increased_are_recorded(tmp_path):
    def write_counters(**values):
        for name, value in values.items():
            group = tmp_path / ("counters" if name.startswith("port") else "hw_counters")
            group.mkdir(exist_ok=True)
            (group / name).write_text(f"{value}\n")

    write_counters(
        port_xmit_wait=7, port_rcv_errors=255, port_absent="N/A (no PMA)", lifespan=10, cnp=9
    )
    counters = PortCounters(str(tmp_path))
    counters.take_snapshot()
    write_counters(port_xmit_wait=2**40, lifespan=11, cnp=0)
    assert counters.read_increments() == {"port_xmit_wait": 2**40 - 7}


@pytest.mark.parametrize(
    ("speeds", "rate"), [(["200000"], 200e9), (["-1"], None), ([], None), (["50000"] * 2, None)]
)
def test_ethernet_line_rate_is_the_speed_of_the_only_interface(tmp_path, speeds, rate):
    for index, speed in enumerate(speeds):
        (tmp_path / f"device/net/eth{index}").mkdir(parents=True)
        (tmp_path / f"device/net/eth{index}/speed").write_text(speed + "\n")
    assert read_ethernet_rate(str(tmp_path)) == rate


def run_in_guest(guest, scenario):
    (guest.shared_directory / "cluster.yaml").write_text(scenario)
    process = guest.run([*RUNNER, "cluster.yaml", "-o", "cluster.jsonl"], timeout=240)
    # Random loss can make one flow of a topology slower than the others.
    assert process.returncode in (0, 1, 3), process.stderr
    return process.stdout, *read_record(guest.shared_directory / "cluster.jsonl")


@pytest.mark.timeout(400)
def test_soft_roce_hosts_over_ssh_report_retransmits(linked_guests):
    node_a, _ = linked_guests
    node_a.run("tc qdisc add dev eth0 root netem loss 1%", check=True)
    table, header, rows = run_in_guest(
        node_a,
        f"""
hosts:
  server: {{ssh: node-b, python: {sys.executable}}}
  client: {{}}
defaults: {{repeat: 1, timeout: 30s, pattern: stream, op: write, size: 16KiB}}
scenarios:
  lossy: {{iters: 400}}
  ring: {{iters: 20, topology: ring, op: send}}
""",
    )
    assert not header["emulated"]
    assert [header["hosts"][name]["hostname"] for name in ("server", "client")] == [
        "node-b",
        "node-a",
    ]
    assert [row["status"] for row in rows] == ["ok"] * 4
    assert [row["messages"] for row in rows] == [400, 20, 20, 40]
    assert rows[0]["retransmits"] > 0
    server, client = rows[0]["ends"]
    assert not rows[0]["same_nic"]
    assert (server["facts"]["gid"], client["facts"]["gid"]) == ("192.0.2.2", "192.0.2.1")
    assert client["counters"]["sent_pkts"] > 1600
    assert "counters: client: retransmits (" in table


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ({"packet_seq_err": 5, "out_of_sequence": 40, "local_ack_timeout_err": 2}, 7),
        ({"local_ack_timeout_err": 2, "duplicate_request": 9}, 2),
        ({"completer_retry_err": 4, "rcvd_seq_err": 3, "out_of_seq_request": 30}, 4),
        ({"retrans_pkts": 3, "retrans_bytes": 12288, "retrans_timeout_events": 1}, 3),
        ({"unknown_retransmits": 6, "unknown_naks": 2}, 6),
        ({"rnr_nak_retry_err": 8, "np_cnp_sent": 3, "port_xmit_data": 99}, 0),
    ],
)
def test_a_retransmit_counts_once(deltas, expected):
    assert count_retransmits(deltas) == expected
