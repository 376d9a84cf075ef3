"""GPU-to-NIC distances, and the PCIe warnings of `doctor`, on synthetic sysfs trees."""

import re
from pathlib import Path

import pytest

from tests.cluster.fake_launchers import run_doctor
from tests.support.pci_tree import (
    ACS,
    ATS,
    GEN3_X16,
    GEN4_X8,
    PciTree,
    build_config,
    build_vpd,
    set_link_mode,
    write_attributes,
)
from verbs_cffi.worker.host import pcie
from verbs_cffi.worker.host.pcie_checks import inspect_pcie

TRANSLATING_IOMMU = {"iommu_group/type": "DMA-FQ"}


class SwitchedHost:
    """A NIC and a GPU on one switch, which has a third, empty port."""

    def __init__(self, directory, is_vm=False):
        self.tree = tree = PciTree(directory, is_vm)
        self.root_port = tree.add_root_port()
        self.nic_port, self.gpu_port, self.free_port = tree.add_switch(self.root_port, 3)
        self.upstream_port = self.nic_port.list_bridges()[-1]
        self.nic, self.gpu = tree.add_nic(self.nic_port, "emu0"), tree.add_gpu(self.gpu_port)

    def inspect_nic(self):
        return inspect_pcie({"mlx5_0": self.nic}, self.tree.root)

    def read_metadata(self, gpu=None):
        return pcie.read_path_metadata(self.nic, gpu, self.tree.root)


@pytest.fixture
def host(tmp_path):
    return SwitchedHost(tmp_path)


@pytest.fixture
def vm(tmp_path):
    return SwitchedHost(tmp_path, is_vm=True)


def test_distances_of_a_healthy_host(host):
    tree = host.tree
    tree.add_gpu(tree.add_switch(host.free_port)[0])
    tree.add_gpu(tree.add_root_port())
    tree.add_function(tree.add_root_port(numa_node=1), "0x1002", "0x120000")
    tree.add_function(tree.add_root_port(), "0x1a03", "0x030000")  # a BMC's display controller
    tree.add_function(tree.add_root_port(), "0x10de", "0x068000")  # an NVSwitch
    report = host.inspect_nic()
    assert [gpu.split()[1] for gpu in report.gpus] == ["NVIDIA"] * 3 + ["AMD"]
    assert report.nics[0].distances == ("PIX", "PXB", "PHB", "SYS")
    assert (report.warnings, report.notes) == ((), ())


def test_broadcom_two_level_switch_is_one_switch(host):
    gpu = host.tree.add_gpu(host.tree.add_switch(host.free_port)[0])
    for bridge in pcie.list_bridges_between(host.nic, gpu):
        write_attributes(bridge, vendor="0x1000", device="0xc030")
    assert pcie.get_distance(host.nic, gpu) == "PIX"


@pytest.mark.parametrize(
    ("is_vm", "numa_node", "expected"),
    [(False, 0, "(PHB)"), (False, 1, "(SYS)"), (True, 0, None), (True, 1, "(SYS)")],
)
def test_far_gpu(tmp_path, is_vm, numa_node, expected):
    tree = PciTree(tmp_path, is_vm)
    nic, gpu = tree.add_nic(tree.add_root_port()), tree.add_gpu(tree.add_root_port(numa_node))
    for root_port in *nic.list_bridges(), *gpu.list_bridges():
        write_attributes(root_port, config=build_config(ACS, 0x1D))
    warnings = inspect_pcie({"mlx5_0": nic}, tree.root).warnings
    assert len(warnings) == bool(expected)
    assert all(expected in text and f"mlx5_0, {gpu.bus_id}" in text for text in warnings)


@pytest.mark.parametrize(
    ("bridge_name", "control", "is_reported"),
    [
        ("gpu_port", 0x1D, True),
        ("nic_port", 0x04, True),
        ("nic_port", 0x00, False),
        ("nic_port", 0x42, False),
        ("free_port", 0x1D, False),
        ("root_port", 0x1D, False),
    ],
)
def test_acs_is_reported_only_on_the_path(host, bridge_name, control, is_reported):
    bridge = getattr(host, bridge_name)
    write_attributes(bridge, config=build_config(ACS, control))
    warnings = host.inspect_nic().warnings
    assert len(warnings) == is_reported
    assert all("ACS is enabled" in text and f"on {bridge.bus_id}, " in text for text in warnings)


@pytest.mark.parametrize("byte_count", [0, 64, 256])
def test_truncated_configuration_space_makes_acs_unknown(host, byte_count):
    write_attributes(host.gpu_port, config=build_config(ACS, 0x1D)[:byte_count])
    report = host.inspect_nic()
    assert report.warnings == ()
    assert [note.partition(":")[0] for note in report.notes] == ["ACS is unknown"]


@pytest.mark.parametrize("header", [b"\xff\xff\xff\xff", (1 | 0x100 << 20).to_bytes(4, "little")])
def test_cyclic_capability_list_ends(host, header):
    write_attributes(host.gpu_port, config=header * 1024)
    assert host.inspect_nic().warnings == ()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (build_config(ATS, 0x8000), []),
        (build_config(ATS, 0), ["ATS is disabled", "the IOMMU translates"]),
        (build_config(), ["the IOMMU translates"]),
    ],
    ids=["enabled", "disabled", "hidden"],
)
def test_vm_needs_ats_and_may_have_acs(vm, config, expected):
    write_attributes(vm.gpu_port, config=build_config(ACS, 0x1D))
    write_attributes(vm.nic, config=config, **TRANSLATING_IOMMU)
    report = vm.inspect_nic()
    assert [" ".join(text.split()[:3]) for text in report.warnings] == expected
    assert "in a virtual machine" in report.notes[0]


@pytest.mark.parametrize(
    ("nic_vpd", "distances", "warning_count", "notes"),
    [
        (build_vpd("uuid-1"), ("PHB", "PIX"), 0, ["Data Direct on mlx5_0"]),
        (b"", ("PIX", "PHB"), 0, ["Data Direct is unknown on mlx5_0"]),
        (build_vpd("uuid-2"), ("PIX", "PHB"), 2, []),
    ],
    ids=["paired", "unprivileged", "another NIC's"],
)
def test_data_direct_needs_acs_and_the_iommu(host, nic_vpd, distances, warning_count, notes):
    other_gpu_port, function_port = host.tree.add_switch(host.tree.add_root_port())
    host.tree.add_gpu(other_gpu_port)
    function = host.tree.add_function(function_port, "0x15b3", "0x080100")
    write_attributes(function, device="0x2100", vpd=nic_vpd and build_vpd("uuid-1"))
    write_attributes(host.nic, device="0x1023", vpd=nic_vpd, **TRANSLATING_IOMMU)
    for port in host.gpu_port, other_gpu_port:
        write_attributes(port, config=build_config(ACS, 0x15))
    report = host.inspect_nic()
    assert (report.nics[0].distances, len(report.warnings)) == (distances, warning_count)
    assert [re.split("[:,]", note)[0] for note in report.notes] == notes


@pytest.mark.parametrize(
    ("domain_type", "is_reported"), [("DMA", True), ("DMA-FQ", True), ("identity", False)]
)
def test_translating_iommu(host, domain_type, is_reported):
    write_attributes(host.nic, **{"iommu_group/type": domain_type})
    assert ["iommu=pt" in text for text in host.inspect_nic().warnings] == [True] * is_reported


@pytest.mark.parametrize(
    ("function_name", "mode", "expected"),
    [
        ("nic", GEN4_X8, "of mlx5_0 is downgraded: {} runs at 16 GT/s x8 and supports 16 GT/s x16"),
        ("nic", GEN3_X16, "{} runs at 8 GT/s x16"),
        ("upstream_port", GEN3_X16, "of mlx5_0 is downgraded: {} runs at 8 GT/s x16"),
        ("gpu", (2.5, 8), "{} runs at 16 GT/s x8"),
        ("gpu", (2.5, 16), None),  # it is idle
        ("free_port", (2.5, 0), None),
        ("nic", (16, 255), None),
    ],
)
def test_downgraded_link(host, function_name, mode, expected):
    function = getattr(host, function_name)
    set_link_mode(function, mode)
    warnings = host.inspect_nic().warnings
    assert len(warnings) == bool(expected)
    assert all(expected.format(function.bus_id) in text and "riser" in text for text in warnings)


def test_idle_gpu_in_a_slower_slot_is_reported(host):
    set_link_mode(host.gpu, (2.5, 16))
    set_link_mode(host.gpu_port, GEN3_X16, "max")
    (warning,) = host.inspect_nic().warnings
    assert warning.endswith("the port above it supports only 8 GT/s x16")


def test_links_of_emulated_bridges_are_ignored(vm):
    set_link_mode(vm.upstream_port, (2.5, 1))
    assert vm.inspect_nic().warnings == ()
    assert vm.read_metadata()["pcie_link"] == "16 GT/s x16"


def test_metadata_has_the_slowest_link_of_the_path(host):
    set_link_mode(host.upstream_port, GEN3_X16)
    set_link_mode(host.gpu, (2.5, 16))
    assert host.read_metadata() == {"pcie_link": "8 GT/s x16", "pcie_mbit_s": 126_031}
    assert host.read_metadata(host.gpu) == {"pcie_link": "16 GT/s x16", "pcie_mbit_s": 252_062}
    far_gpu = host.tree.add_gpu(host.tree.add_root_port())
    assert host.read_metadata(far_gpu)["pcie_link"] == "8 GT/s x16"


def test_virtual_function_has_the_link_of_its_physical_function(host):
    set_link_mode(host.nic, GEN4_X8)
    function = host.tree.add_nic(host.nic_port, "mlx5_2")
    write_attributes(function, current_link_speed="Unknown", current_link_width=0)
    Path(function.path, "physfn").symlink_to(host.nic.path)
    assert pcie.read_path_metadata(function, root=host.tree.root)["pcie_link"] == "16 GT/s x8"


@pytest.mark.parametrize(
    ("scenario", "host_name"), [(None, "this machine"), ("scenarios: {small: {}}", "server")]
)
def test_doctor_prints_the_table_and_the_warnings(host, tmp_path, scenario, host_name):
    far_gpu = host.tree.add_gpu(host.tree.add_root_port(numa_node=1))
    write_attributes(host.gpu_port, config=build_config(ACS, 0x1D))
    set_link_mode(host.nic, GEN4_X8)
    prefix = host.tree.build_mount_prefix()
    process = run_doctor(tmp_path, scenario, "--device", "emu0", prefix=prefix)
    assert process.returncode == 0
    for expected in (
        "PCIe 16 GT/s x8\n",
        f"  GPU                  emu0\n  {host.gpu.bus_id} NVIDIA  PIX\n",
        f"  {far_gpu.bus_id} NVIDIA  SYS\n",
        f"warning: {host_name}: ACS is enabled",
        f"warning: {host_name}: a PCIe link of emu0 is downgraded",
    ):
        assert expected in process.stdout
