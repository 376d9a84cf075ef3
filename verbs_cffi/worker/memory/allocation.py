"""The interface that each memory type implements."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.memory_types import GpuRegistration, MemoryType
from verbs_cffi.verbs import Access, ProtectionDomain, Span


class AllocationSpec(NamedTuple):
    memory_type: MemoryType
    size: int
    """The minimum, in bytes."""
    gpu: int | str = AUTO
    gpu_registration: GpuRegistration = "auto"


class Allocation(Protocol):
    """A block of memory of one type."""

    host_view: memoryview
    """The memory itself if the CPU can access it; otherwise a staging buffer of its size."""
    metadata: Mapping[str, str | int | float | None] = {}
    """For the record of each endpoint that uses the block. Final after `register_region`."""
    warnings: tuple[str, ...] = ()

    def register_region(self, pd: ProtectionDomain, access: Access) -> Span:
        """Registers the whole block. Called once, or never for op=memcpy."""

    def copy_from_host(self, offset: int, length: int) -> None:
        """Makes this range of `host_view` visible to the device."""

    def copy_to_host(self, offset: int, length: int) -> None:
        """Makes the device's writes to this range visible in `host_view`."""

    def close(self) -> None:
        """Releases the block and its registration. Also called if `register_region` fails."""
