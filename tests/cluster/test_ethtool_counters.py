"""ethtool's statistics among a port's counters: their selection, categories and reading."""

import json
import os
import subprocess
import sys

import pytest

from tests.cluster.ethtool_probe import COUNTER_NAME
from verbs_cffi.model.counters import (
    classify_counter,
    count_retransmits,
    has_retransmits_or_congestion,
)
from verbs_cffi.worker.host.ethtool_counters import _RECORDED_NAME
from verbs_cffi.worker.host.interfaces import list_ethernet_interfaces


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{content}\n")


def create_port(directory, link_layer="Ethernet", number=1, interface_files=None):
    write_files(directory, {f"ports/{number}/link_layer": link_layer})
    write_files(directory / "device/net", interface_files or {"port0/dev_port": 0})
    return f"{directory}/ports/{number}"


def run_python(*arguments, prefix=()):
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    command = [*prefix, sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, text=True, timeout=100)


def test_counters_of_a_real_interface(tmp_path):
    namespace_prefix = ["unshare", "--map-root-user", "--net"]
    probe = "-m", "tests.cluster.ethtool_probe", create_port(tmp_path)
    assert json.loads(run_python(*probe, prefix=namespace_prefix)) == {
        "unselected": {},
        "without_spare_cpu": {},
        "sampled": {COUNTER_NAME: 5},
        "rate_limited": {COUNTER_NAME: 5},
        "final": {COUNTER_NAME: 7},
        "more_statistics": {COUNTER_NAME: 3},
        "removed": {},
        "modules": [],
    }


def test_infiniband_port_imports_no_ethtool_module(tmp_path):
    program = (
        "import sys; from verbs_cffi.worker.host.port_counters import PortCounters;"
        " counters = PortCounters(sys.argv[1]); counters.take_snapshot(); counters.begin_traffic();"
        " counters.read_increments(); print([name for name in sys.modules if 'ethtool' in name])"
    )
    assert run_python("-c", program, create_port(tmp_path, "InfiniBand")) == "[]\n"


@pytest.mark.parametrize(
    ("number", "interface_files", "expected"),
    [
        (2, {"eth0/dev_port": 0, "eth1/dev_port": 1}, ["eth1"]),
        (1, {"eth1/dev_port": 1}, ["eth1"]),
        (1, {"eth0/phys_port_name": "p0", "eth0r0/phys_port_name": "pf0vf0"}, ["eth0"]),
    ],
)
def test_interface_of_a_port(tmp_path, number, interface_files, expected):
    port_directory = create_port(tmp_path, number=number, interface_files=interface_files)
    assert list_ethernet_interfaces(port_directory) == expected


def test_offloaded_bond_has_the_interfaces_of_its_members(tmp_path):
    write_files(tmp_path, {"bond0/bonding/slaves": "eth0 eth1", "ports/1/link_layer": "Ethernet"})
    for index in range(2):
        function = tmp_path / f"0000:17:00.{index}"
        interface = function / f"net/eth{index}"
        write_files(interface, {"bonding_slave/state": "active"})
        (interface / "device").symlink_to(function)
        (interface / "master").symlink_to(tmp_path / "bond0")
        (tmp_path / f"bond0/lower_eth{index}").symlink_to(interface)
    (tmp_path / "device").symlink_to(tmp_path / "0000:17:00.0")
    assert list_ethernet_interfaces(f"{tmp_path}/ports/1") == ["eth0", "eth1"]


def test_software_device_has_no_interface(tmp_path):
    write_files(tmp_path, {"ports/1/link_layer": "Ethernet"})
    assert list_ethernet_interfaces(f"{tmp_path}/ports/1") == []


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("rx_prio3_pause", "pause"),
        ("tx_prio3_pause_duration", "pause"),
        ("rx_pfc_ena_frames_pri3", "pause"),
        ("pfc_pri3_tx_duration_us", "pause"),
        ("rx_priority_3_xoff.nic", "pause"),
        ("rx_prio3_marked", "congestion"),
        ("rx_corrected_bits_phy", None),
        ("rx_fec_corrected_blocks", None),
        ("rx_fec_uncorrectable_blocks", "FEC"),
        ("rx_pcs_symbol_err_phy", "FEC"),
        ("rx_prio3_discards", "drops"),
        ("rx_prio3_buf_discard", "drops"),
        ("rx_crc_errors_phy", "drops"),
        ("link_down_events_phy", "drops"),
        ("outbound_pci_stalled_wr_events", "PCIe"),
    ],
)
def test_recorded_statistic_has_its_category(name, category):
    assert _RECORDED_NAME.search(name)
    assert classify_counter(name) == category
    assert has_retransmits_or_congestion({name: 1}) == (category in ("pause", "congestion"))
    assert count_retransmits({name: 1}) == 0


@pytest.mark.parametrize(
    "name", ["rx_prio3_bytes", "rx12_ecn_mark", "rx_xdp_drop", "outbound_pci_stalled_rd"]
)
def test_gauges_and_counters_of_kernel_traffic_are_not_recorded(name):
    assert not _RECORDED_NAME.search(name)
