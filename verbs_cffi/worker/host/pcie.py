"""The PCIe tree, read from sysfs. `root` is the directory that contains /proc and /sys."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Final, NamedTuple

from verbs_cffi.model.pcie import DISTANCES, Distance
from verbs_cffi.model.result import Metadata
from verbs_cffi.sysfs import read_sysfs

GPU_VENDOR_NAMES: Final = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_GPU_CLASSES: Final = ("0x03", "0x12")
"""Display controllers, and processing accelerators such as AMD's MI300."""
_TWO_LEVEL_SWITCH_IDS: Final = {("0x1000", "0xc010"), ("0x1000", "0xc030")}
"""Broadcom's switches, each of which appears as a hierarchy of switches."""
_BRIDGES_PER_SWITCH: Final = 3
"""A path through one switch has its upstream port and two downstream ports."""
_HYPERVISOR_DMI_NAMES: Final = ("QEMU", "KVM", "Virtual", "VMware", "Google Compute Engine")


class PciFunction(NamedTuple):
    path: str
    """Its real directory, which is below that of each bridge above it."""

    @property
    def bus_id(self) -> str:
        """In lower case, with the domain: `0000:3b:00.0`."""
        return self.path.rpartition("/")[2]

    def read_attribute(self, name: str) -> str:
        return read_sysfs(f"{self.path}/{name}")

    def read_ids(self) -> tuple[str, str]:
        return self.read_attribute("vendor"), self.read_attribute("device")

    def list_bridges(self) -> list[PciFunction]:
        """Returns the bridges above this function, from the root port down."""
        parent = find_function(self.path.rpartition("/")[0])
        return [*parent.list_bridges(), parent] if parent else []


class LinkMode(NamedTuple):
    speed: float
    """In GT/s."""
    width: int

    @property
    def rate(self) -> float:
        """In bit/s in each direction, after line encoding."""
        efficiency = 8 / 10 if self.speed < 8 else 128 / 130 if self.speed < 64 else 242 / 256
        return self.speed * 1e9 * self.width * efficiency

    def __str__(self) -> str:
        return f"{self.speed:g} GT/s x{self.width}"


class Link(NamedTuple):
    function: PciFunction
    """The lower end: an endpoint, or the upstream port of a switch."""
    mode: LinkMode
    max_mode: LinkMode
    """What `function` supports."""
    port_max_mode: LinkMode | None
    """What the upper end supports, if that is known."""


def find_function(path: str) -> PciFunction | None:
    """Resolves a link such as an RDMA device's `device`. None if it is not a PCI function."""
    function = PciFunction(os.path.realpath(path))
    return function if function.bus_id.count(":") == 2 and "." in function.bus_id else None


def list_functions(root: str = "") -> list[PciFunction]:
    """In the order of their bus ids."""
    directory = f"{root}/sys/bus/pci/devices"
    with suppress(OSError):  # a container may have no sysfs
        names = sorted(os.listdir(directory))  # noqa: PTH208 - pathlib is slow to import
        return list(filter(None, (find_function(f"{directory}/{name}") for name in names)))
    return []


def list_gpus(root: str = "") -> list[PciFunction]:
    return [
        function
        for function in list_functions(root)
        if function.read_attribute("vendor") in GPU_VENDOR_NAMES
        and function.read_attribute("class").startswith(_GPU_CLASSES)
    ]


def list_bridges_between(first: PciFunction, second: PciFunction) -> list[PciFunction] | None:
    """Returns None if the path goes through a CPU."""
    first_bridges, second_bridges = first.list_bridges(), second.list_bridges()
    if not (common_count := len(set(first_bridges) & set(second_bridges))):
        return None
    return first_bridges[common_count - 1 :] + second_bridges[common_count:]


def get_distance(first: PciFunction, second: PciFunction) -> Distance:
    if (bridges := list_bridges_between(first, second)) is None:
        is_same_node = first.read_attribute("numa_node") == second.read_attribute("numa_node")
        return "PHB" if is_same_node else "SYS"
    is_one_switch = len(bridges) <= _BRIDGES_PER_SWITCH or all(
        bridge.read_ids() in _TWO_LEVEL_SWITCH_IDS for bridge in bridges
    )
    return "PIX" if is_one_switch else "PXB"


def sort_by_distance(gpus: list[PciFunction], nic: PciFunction) -> list[PciFunction]:
    """Nearest first. The sort is stable."""
    return sorted(gpus, key=lambda gpu: DISTANCES.index(get_distance(nic, gpu)))


def list_links(endpoint: PciFunction, *, is_gpu: bool = False, root: str = "") -> list[Link]:
    """Returns the links from `endpoint` up to the CPU, except those whose mode is unknown.

    An idle GPU lowers the speed of its links, so theirs is the highest that both ends support.
    """
    links = []
    for function, port in _iter_link_ends(endpoint, root):
        mode, max_mode = _read_link_mode(function, "current"), _read_link_mode(function, "max")
        port_max_mode = _read_link_mode(port, "max") if port else None
        if mode and max_mode:
            if is_gpu:
                mode = mode._replace(speed=min(max_mode.speed, (port_max_mode or max_mode).speed))
            links.append(Link(function, mode, max_mode, port_max_mode))
    return links


def read_path_metadata(
    nic: PciFunction | None, gpu: PciFunction | None = None, root: str = ""
) -> Metadata:
    """Describes the slowest link between `nic` and host memory, or the memory of `gpu`."""
    links = list_links(nic, root=root) if nic else []
    if gpu and nic:  # the traffic turns at the lowest common switch
        common_bridges = set(nic.list_bridges()) & set(gpu.list_bridges())
        links += list_links(gpu, is_gpu=True, root=root)
        links = [link for link in links if link.function not in common_bridges]
    mode = min((link.mode for link in links), key=lambda mode: mode.rate, default=None)
    return {"pcie_link": mode and str(mode), "pcie_mbit_s": mode and round(mode.rate / 1e6)}


@cache
def is_virtual_machine(root: str = "") -> bool:
    """x86 has a CPU flag. On other architectures, only the firmware's names tell."""
    names = "".join(
        read_sysfs(f"{root}/sys/class/dmi/id/{name}") for name in ("sys_vendor", "product_name")
    )
    return "hypervisor" in read_sysfs(f"{root}/proc/cpuinfo").split() or any(
        name in names for name in _HYPERVISOR_DMI_NAMES
    )


def _iter_link_ends(
    endpoint: PciFunction, root: str
) -> Iterator[tuple[PciFunction, PciFunction | None]]:
    """A virtual function uses the link of its physical one, and an emulated bridge has none."""
    bridges = [] if is_virtual_machine(root) else endpoint.list_bridges()
    function = find_function(f"{endpoint.path}/physfn") or endpoint
    while bridges:
        yield function, bridges.pop()
        if not bridges:
            return
        function = bridges.pop()
    yield function, None


def _read_link_mode(function: PciFunction, prefix: str) -> LinkMode | None:
    """The speed reads `16.0 GT/s PCIe` or `Unknown`. An unknown width is 0 or 255."""
    with suppress(ValueError):
        speed = float(function.read_attribute(f"{prefix}_link_speed").partition(" ")[0])
        width = int(function.read_attribute(f"{prefix}_link_width"))
        return LinkMode(speed, width) if 0 < width <= 32 else None
    return None
