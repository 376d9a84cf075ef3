"""Allocations in GPU memory, which the CPU accesses only by copying."""

import os
from contextlib import ExitStack

from verbs_cffi.gpu import Gpu, GpuBuffer, list_gpus
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.pcie import PEER_TO_PEER_DISTANCES
from verbs_cffi.model.result import Metadata
from verbs_cffi.verbs import Access, ProtectionDomain, Span
from verbs_cffi.worker.errors import StepError
from verbs_cffi.worker.host import pcie
from verbs_cffi.worker.host.affinity import ALLOWED_CPUS
from verbs_cffi.worker.host.gpu_affinity import (
    find_gpu_distance,
    find_gpu_function,
    select_nearest_gpu,
)
from verbs_cffi.worker.memory.allocation import Allocation, AllocationSpec
from verbs_cffi.worker.memory.gpu_registration import register_gpu_buffer
from verbs_cffi.worker.memory.host_memory import PrivateAllocation


class GpuAllocation(Allocation):
    """The GPU is selected, and its memory allocated, at registration, when the NIC is known."""

    _buffer: GpuBuffer

    def __init__(self, spec: AllocationSpec) -> None:
        self.host_view = PrivateAllocation(spec).host_view
        self._spec, self._cleanup = spec, ExitStack()

    def register_region(self, pd: ProtectionDomain, access: Access) -> Span:
        spec = self._spec
        nic = pcie.find_function(f"{pd.device.sysfs_path}/device")
        may_use_data_direct = spec.gpu_registration in ("auto", "data_direct")
        path = pd.device.query_data_direct_path() if may_use_data_direct else None
        data_direct = pcie.find_function(path) if path else None
        gpu = _open_gpu(spec, data_direct or nic)
        self._buffer = self._cleanup.enter_context(GpuBuffer(gpu, spec.size))
        methods = [spec.gpu_registration]
        if spec.gpu_registration == "auto":
            methods = ["dmabuf", "peermem"]
            if data_direct and not _is_far(data_direct, gpu):
                methods.insert(0, "data_direct")
        method, region, self.warnings = register_gpu_buffer(pd, self._buffer, access, methods)
        self._cleanup.enter_context(region)
        self._describe_path(gpu, data_direct if method == "data_direct" else nic, method)
        return region[:]

    def copy_from_host(self, offset: int, length: int) -> None:
        self._buffer.write(self.host_view[offset : offset + length], offset)

    def copy_to_host(self, offset: int, length: int) -> None:
        self._buffer.read_into(self.host_view[offset : offset + length], offset)

    def close(self) -> None:
        self._cleanup.close()

    def _describe_path(self, gpu: Gpu, nic: pcie.PciFunction | None, method: str) -> None:
        distance = find_gpu_distance(nic, gpu.bus_id)
        metadata: Metadata = {
            "memory": self._spec.memory_type,
            "gpu": gpu.bus_id,
            "gpu_index": gpu.index,
            "gpu_name": gpu.name,
            "gpu_distance": distance,
            "gpu_registration": method,
        }
        self.metadata = metadata | pcie.read_path_metadata(nic, find_gpu_function(gpu.bus_id))
        if _is_far(nic, gpu) and not pcie.is_virtual_machine():
            self.warnings += (
                f"{gpu} shares no PCIe switch with the NIC ({distance}), which may limit the"
                " bandwidth; `verbs-runner doctor` shows the distances",
            )


def _is_far(nic: pcie.PciFunction | None, gpu: Gpu) -> bool:
    return find_gpu_distance(nic, gpu.bus_id) not in (*PEER_TO_PEER_DISTANCES, None)


def _open_gpu(spec: AllocationSpec, nic: pcie.PciFunction | None) -> Gpu:
    """The driver's threads inherit this thread's affinity, and must not share a timed core."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALLOWED_CPUS - cpus or ALLOWED_CPUS)
    try:
        gpu = _select_gpu(list_gpus(spec.memory_type), spec.gpu, nic)
        gpu.initialize()
    finally:
        os.sched_setaffinity(0, cpus)
    return gpu


def _select_gpu(gpus: list[Gpu], selector: int | str, nic: pcie.PciFunction | None) -> Gpu:
    if selector == AUTO:
        selector = select_nearest_gpu([gpu.bus_id for gpu in gpus], nic)
    for gpu in gpus:
        if selector in (gpu.index, gpu.bus_id):
            return gpu
    visible = ", ".join(f"{gpu.index} ({gpu.bus_id})" for gpu in gpus)
    raise StepError(f"gpu={selector} does not exist; the visible GPUs are {visible}")
