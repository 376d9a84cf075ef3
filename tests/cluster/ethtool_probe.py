"""Run in a new network namespace: prints what the counters report for a veth pair, as JSON.

A veth has no pause counters, so the probe selects one that counts each frame when GRO is on.
"""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

from verbs_cffi.worker.host import ethtool_counters
from verbs_cffi.worker.host.port_counters import PortCounters

COUNTER_NAME = "rx_queue_0_xdp_packets"


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def open_ethtool(name):
    return ethtool_counters._import_ioctl_module().IoctlEthtool(name)


def set_queue_count(count):
    ethtool = open_ethtool("port0")
    channels = ethtool.get_channels()
    channels.rx_count = count
    ethtool.set_channels(channels)


def create_veth_pair():
    Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")  # no other frames
    run_ip("link add port0 numrxqueues 8 type veth peer name peer0 numtxqueues 1")
    set_queue_count(1)
    # A veth takes its NAPI path, which counts, for a peer without TSO.
    open_ethtool("port0").set_offload_flag("generic-receive-offload", 1)
    open_ethtool("peer0").set_offload_flag("tcp-segmentation-offload", 0)
    run_ip("link set port0 up")
    run_ip("link set peer0 up")


def send_frames(count):
    """Returns when port0 has received all of them."""
    ethertype = 0x88B5
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ethertype)) as receiver,
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender,
    ):
        receiver.bind(("port0", ethertype))
        receiver.settimeout(30)
        sender.bind(("peer0", 0))
        for _ in range(count):
            sender.send(b"\xff" * 12 + ethertype.to_bytes(2) + bytes(50))
            receiver.recv(64)


def main():
    create_veth_pair()
    observations = {}
    unmodified = PortCounters(sys.argv[1])
    unmodified.take_snapshot()
    unmodified.begin_traffic()
    send_frames(1)
    observations["unselected"] = unmodified.read_increments()

    ethtool_counters._RECORDED_NAME = re.compile(COUNTER_NAME)
    counters = PortCounters(sys.argv[1])
    counters.take_snapshot()
    counters.begin_traffic()
    send_frames(5)
    observations["without_spare_cpu"] = counters.sample_increments(reads_ethtool=False)
    counters._ethtool.read_seconds = 0
    observations["sampled"] = counters.sample_increments(reads_ethtool=True)
    send_frames(2)
    counters._ethtool.read_seconds = 1000
    observations["rate_limited"] = counters.sample_increments(reads_ethtool=True)
    observations["final"] = counters.read_increments()

    counters.take_snapshot()
    counters.begin_traffic()
    send_frames(3)
    set_queue_count(8)
    observations["more_statistics"] = counters.read_increments()
    counters.begin_traffic()
    run_ip("link delete port0")
    observations["removed"] = counters.read_increments()
    observations["modules"] = sorted({"asyncio", "pyroute2.netlink"} & sys.modules.keys())
    print(json.dumps(observations))


if __name__ == "__main__":
    main()
