"""Allocations in the NIC's device memory, which the CPU accesses only by copying."""

from verbs_cffi.verbs import Access, DeviceMemory, MemoryRegion, ProtectionDomain, Span
from verbs_cffi.worker.memory.allocation import Allocation, AllocationSpec
from verbs_cffi.worker.memory.host_memory import PrivateAllocation


class NicAllocation(Allocation):
    """The device memory is allocated at registration, when the device is known."""

    def __init__(self, spec: AllocationSpec) -> None:
        self.host_view = PrivateAllocation(spec).host_view
        self._device_memory: DeviceMemory | None = None

    def register_region(self, pd: ProtectionDomain, access: Access) -> Span:
        self._device_memory = DeviceMemory(pd.device, len(self.host_view))
        return MemoryRegion(pd, self._device_memory, access)[:]

    def copy_from_host(self, offset: int, length: int) -> None:
        if self._device_memory:
            self._device_memory.write(self.host_view[offset : offset + length], offset)

    def copy_to_host(self, offset: int, length: int) -> None:
        if self._device_memory:
            self.host_view[offset : offset + length] = self._device_memory.read(length, offset)

    def close(self) -> None:
        if self._device_memory:
            self._device_memory.close()  # closes its memory region first
