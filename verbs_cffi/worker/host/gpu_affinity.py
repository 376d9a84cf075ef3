"""Selects the GPU of a NIC. `root` is the directory that contains /sys."""

import os
from collections.abc import Sequence
from contextlib import suppress

from verbs_cffi.model.pcie import DISTANCES, Distance
from verbs_cffi.worker.host import pcie
from verbs_cffi.worker.host.pcie import PciFunction


def find_gpu_function(bus_id: str, root: str = "") -> PciFunction | None:
    """Returns None if sysfs does not show the GPU."""
    function = pcie.find_function(f"{root}/sys/bus/pci/devices/{bus_id}")
    return function if function and function.read_attribute("vendor") else None


def find_gpu_distance(nic: PciFunction | None, bus_id: str, root: str = "") -> Distance | None:
    gpu = find_gpu_function(bus_id, root)
    return pcie.get_distance(nic, gpu) if nic and gpu else None


def select_nearest_gpu(bus_ids: Sequence[str], nic: PciFunction | None, root: str = "") -> str:
    """NICs with the same nearest GPUs take them in turn, so that rails do not share one GPU."""
    nearest = _list_nearest_gpus(bus_ids, nic, root)
    if not nic or len(nearest) == 1:
        return nearest[0]
    earlier_nic_count = sum(
        other.bus_id < nic.bus_id and _list_nearest_gpus(bus_ids, other, root) == nearest
        for other in _list_nics(root)
        if other.read_ids() == nic.read_ids()
    )
    return nearest[earlier_nic_count % len(nearest)]


def read_bar_size(bus_id: str, bar_index: int, root: str = "") -> int | None:
    function = find_gpu_function(bus_id, root)
    with suppress(IndexError, ValueError):
        lines = function.read_attribute("resource").splitlines() if function else []
        start, end, _ = (int(field, 16) for field in lines[bar_index].split())
        return end + 1 - start if end else None
    return None


def _list_nearest_gpus(bus_ids: Sequence[str], nic: PciFunction | None, root: str) -> list[str]:
    distances = {bus_id: find_gpu_distance(nic, bus_id, root) for bus_id in bus_ids}
    shortest = min(distances.values(), key=[*DISTANCES, None].index)
    return [bus_id for bus_id in distances if distances[bus_id] == shortest]


def _list_nics(root: str) -> set[PciFunction]:
    directory = f"{root}/sys/class/infiniband"
    with suppress(OSError):
        names = os.listdir(directory)  # noqa: PTH208 - pathlib is slow to import
        return set(filter(None, (pcie.find_function(f"{directory}/{n}/device") for n in names)))
    return set()
