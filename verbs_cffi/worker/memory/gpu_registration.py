"""Registers GPU memory with the first method that works, or explains why none does."""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

from verbs_cffi.gpu import GpuBuffer, GpuError
from verbs_cffi.model.memory_types import GpuRegistration
from verbs_cffi.verbs import Access, MemoryRegion, ProtectionDomain, VerbsError
from verbs_cffi.verbs.errors import format_byte_count
from verbs_cffi.worker.errors import StepError
from verbs_cffi.worker.host.gpu_affinity import read_bar_size


class Registration(NamedTuple):
    method: GpuRegistration
    region: MemoryRegion
    warnings: tuple[str, ...]


def register_gpu_buffer(
    pd: ProtectionDomain, buffer: GpuBuffer, access: Access, methods: Sequence[GpuRegistration]
) -> Registration:
    causes: dict[GpuRegistration, str] = {}
    for method in methods:
        try:
            region = _create_region(pd, buffer, access, method)
        except (GpuError, VerbsError) as error:
            causes[method] = describe_failure(buffer, method, error)
            continue
        # Without Data Direct, the traffic takes another and slower PCIe path.
        cause = causes.get("data_direct")
        return Registration(method, region, (f"Data Direct is not used: {cause}",) if cause else ())
    summary = f"{pd.device.name} cannot register {format_byte_count(buffer.length)} of {buffer.gpu}"
    if not buffer.gpu.supports_rdma:
        raise StepError(f"{summary}: it has no GPUDirect RDMA; use a data-centre GPU")
    raise StepError(". ".join([summary, *(f"{key}: {cause}" for key, cause in causes.items())]))


def describe_failure(
    buffer: GpuBuffer, method: GpuRegistration, error: OSError, root: str = ""
) -> str:
    if not isinstance(error, VerbsError):
        return str(error)
    remedy = _find_remedy(buffer, method, error, root) or error.remedy
    return str(VerbsError(error.verb, error.errno, remedy=remedy))


def _create_region(
    pd: ProtectionDomain, buffer: GpuBuffer, access: Access, method: GpuRegistration
) -> MemoryRegion:
    if method == "peermem":
        return MemoryRegion(pd, buffer.pointer, access)
    with buffer.export_dmabuf(data_direct=method == "data_direct") as dmabuf:
        return MemoryRegion(pd, dmabuf, access)


def _find_remedy(buffer: GpuBuffer, method: GpuRegistration, error: VerbsError, root: str) -> str:
    """The drivers report an exhausted BAR with various errnos, so its size is checked first."""
    gpu = buffer.gpu
    if error.unsupported:
        return ""
    bar, bar_size = (
        f"BAR{gpu.memory_bar_index}",
        read_bar_size(gpu.bus_id, gpu.memory_bar_index, root),
    )
    bar_remedy = "lower size or qps, or enable a large (resizable) BAR in the firmware"
    if bar_size and buffer.length >= bar_size:
        return f"the GPU's {bar} has only {format_byte_count(bar_size)}; {bar_remedy}"
    if method == "peermem" and error.errno == errno.EFAULT:
        if not any(os.access(root + path, os.F_OK) for path in gpu.peer_memory_paths):
            return f"no peer-memory module is loaded; {gpu.peer_memory_remedy}"
    elif error.errno != errno.ENOMEM:
        return ""
    size = f" of {format_byte_count(bar_size)}" if bar_size else ""
    return f"the GPU's {bar}{size} may be exhausted; {bar_remedy}"
