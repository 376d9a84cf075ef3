"""The allocator of each memory type. Its traits are in `model.memory_types`."""

from collections.abc import Callable
from typing import Final

from verbs_cffi.model.memory_types import MemoryType
from verbs_cffi.worker.memory import host_memory
from verbs_cffi.worker.memory.allocation import Allocation, AllocationSpec
from verbs_cffi.worker.memory.nic_memory import NicAllocation
lazy from verbs_cffi.worker.memory.gpu_memory import GpuAllocation

type Allocator = Callable[[AllocationSpec], Allocation]


def _allocate_gpu_memory(spec: AllocationSpec) -> Allocation:
    """Defers the import, which naming the class in the table would resolve."""
    return GpuAllocation(spec)


ALLOCATORS: Final[dict[MemoryType, Allocator]] = {
    "auto": host_memory.PrivateAllocation,
    "host": host_memory.PrivateAllocation,
    "shared": host_memory.SharedAllocation,
    "hugepages": host_memory.HugePageAllocation,
    "odp": host_memory.OnDemandAllocation,
    "implicit_odp": host_memory.ImplicitOnDemandAllocation,
    "nic": NicAllocation,
    "cuda": _allocate_gpu_memory,
    "rocm": _allocate_gpu_memory,
}
