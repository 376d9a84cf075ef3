"""A bump allocator over one registered allocation, which later cases may reuse."""

from typing import NamedTuple

from verbs_cffi.model.case import Case
from verbs_cffi.model.memory_types import MEMORY_TYPES
from verbs_cffi.verbs import Access, ProtectionDomain, VerbsError
from verbs_cffi.worker.errors import UnsupportedError
from verbs_cffi.worker.memory.allocation import Allocation, AllocationSpec
from verbs_cffi.worker.memory.allocators import ALLOCATORS


class ArenaBuffer(NamedTuple):
    """A range of an allocation. The CPU uses `view`; the device uses `address` and the keys."""

    allocation: Allocation
    offset: int
    view: memoryview
    address: int
    lkey: int
    rkey: int

    def copy_from_host(self) -> None:
        """Makes the CPU's writes to `view` visible to the device."""
        if self.view:
            self.allocation.copy_from_host(self.offset, len(self.view))

    def copy_to_host(self) -> None:
        """Makes the device's writes visible in `view`."""
        if self.view:
            self.allocation.copy_to_host(self.offset, len(self.view))


class Arena:
    """If `pd` is None, the memory is not registered."""

    def __init__(self, pd: ProtectionDomain | None, spec: AllocationSpec, access: Access) -> None:
        self._spec, self._access = spec, access
        self.allocation = ALLOCATORS[spec.memory_type](spec)
        self._next_offset = 0
        try:
            self._span = self.allocation.register_region(pd, access) if pd else None
        except BaseException:
            self.allocation.close()
            raise

    def can_reuse(self, spec: AllocationSpec, access: Access) -> bool:
        return (
            MEMORY_TYPES[spec.memory_type].is_reusable
            and (spec, access) == (self._spec._replace(size=spec.size), self._access)
            and spec.size <= len(self.allocation.host_view)
        )

    def reset_offset(self) -> None:
        self._next_offset = 0

    def allocate_buffer(self, length: int) -> ArenaBuffer:
        offset, span = self._next_offset, self._span
        self._next_offset += length
        view = self.allocation.host_view[offset : offset + length]
        base, lkey, rkey = (span.address, span.region.lkey, span.region.rkey) if span else (0, 0, 0)
        return ArenaBuffer(self.allocation, offset, view, base + offset, lkey, rkey)

    def prefetch_pages(self) -> None:
        """Raises UnsupportedError if the provider cannot prefetch, which no attribute reports."""
        if not self._span:
            return
        try:
            self._span.prefetch()
        except VerbsError as error:
            if not error.unsupported:
                raise
            device_name = self._span.region.pd.device.name
            raise UnsupportedError("prefetch", f"{device_name} has no ODP prefetch") from error

    def close(self) -> None:
        self.allocation.close()


def get_region_access(case: Case) -> Access:
    """Returns the same flags for most cases, so they share a registration. QPs restrict them."""
    access = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ
    if case.is_atomic:
        access |= Access.REMOTE_ATOMIC
    if case.relaxed_ordering is True:
        access |= Access.RELAXED_ORDERING
    return access
