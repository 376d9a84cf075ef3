"""Allocations in host memory: private, shared, huge pages and on-demand paging."""

import errno
import mmap
import os
from typing import Final, override

from verbs_cffi.shim.libc import create_memfd
from verbs_cffi.verbs import Access, ImplicitRegion, MemoryRegion, ProtectionDomain, Region, Span
from verbs_cffi.verbs.errors import format_byte_count
from verbs_cffi.worker.errors import StepError, UnsupportedError
from verbs_cffi.worker.host.system import get_available_memory
from verbs_cffi.worker.memory.allocation import Allocation, AllocationSpec

_MEMORY_CHECK_THRESHOLD_BYTES: Final = 64 << 20
"""Below this size, reading /proc would take longer than the allocation."""


class PrivateAllocation(Allocation):
    """Anonymous, prefaulted pages. Subclasses change the mapping or the registration."""

    def __init__(self, spec: AllocationSpec) -> None:
        _check_available_memory(spec.size)
        self.host_view = memoryview(self._map_pages(spec.size))
        self._region: Region | None = None

    def register_region(self, pd: ProtectionDomain, access: Access) -> Span:
        self._region = region = MemoryRegion(pd, self.host_view, access)
        return region[:]

    def copy_from_host(self, offset: int, length: int) -> None:
        """Does nothing: the device accesses `host_view` directly."""

    def copy_to_host(self, offset: int, length: int) -> None:
        """Does nothing: the device accesses `host_view` directly."""

    def close(self) -> None:
        """The pages are unmapped when the last view of them is released."""
        if self._region:
            self._region.close()

    def _map_pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


class SharedAllocation(PrivateAllocation):
    @override
    def _map_pages(self, size: int) -> mmap.mmap:
        return _map_memfd(size, huge_pages=False)


class HugePageAllocation(PrivateAllocation):
    @override
    def _map_pages(self, size: int) -> mmap.mmap:
        try:
            return _map_memfd(size, huge_pages=True)
        except OSError as error:
            errno_name = errno.errorcode.get(error.errno or 0, error)
            raise UnsupportedError(
                "memory",
                f"memory=hugepages: mmap of {format_byte_count(size)} failed with {errno_name};"
                " increase vm.nr_hugepages",
            ) from error


class OnDemandAllocation(PrivateAllocation):
    @override
    def register_region(self, pd: ProtectionDomain, access: Access) -> Span:
        return super().register_region(pd, access | Access.ON_DEMAND)

    @override
    def _map_pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


class ImplicitOnDemandAllocation(OnDemandAllocation):
    @override
    def register_region(self, pd: ProtectionDomain, access: Access) -> Span:
        self._region = region = ImplicitRegion(pd, access)
        return region.span(self.host_view)


def _check_available_memory(size: int) -> None:
    if size > _MEMORY_CHECK_THRESHOLD_BYTES and size > (available_bytes := get_available_memory()):
        raise StepError(
            f"the buffers need {format_byte_count(size)}, but only"
            f" {format_byte_count(available_bytes)} of memory is available; lower size or qps"
        )


def _map_memfd(size: int, *, huge_pages: bool) -> mmap.mmap:
    descriptor = create_memfd("verbs-buffers", huge_pages=huge_pages)
    try:
        size += -size % os.fstat(descriptor).st_blksize
        os.ftruncate(descriptor, size)
        return mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(descriptor)  # mmap duplicates the descriptor
