"""A block of GPU memory that a NIC can register."""

import mmap
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import Final, Self

from verbs_cffi._native import ffi
from verbs_cffi.gpu.device import Gpu
from verbs_cffi.verbs import ClosedError, DevicePointer, DmaBuf
from verbs_cffi.verbs.memory import check_byte_range

_ALIGNMENT_BYTES: Final = max(64 << 10, mmap.PAGESIZE)
"""Peer memory pins whole GPU pages, and a dma-buf consists of whole host pages."""


class GpuBuffer:
    """Close its memory regions before closing it."""

    def __init__(self, gpu: Gpu, length: int) -> None:
        if length <= 0:
            raise ValueError(f"length must be positive, not {length}")
        self.gpu, self.length = gpu, length
        self._padded_length = length + -length % _ALIGNMENT_BYTES
        self._base: int | None = gpu.allocate_memory(self._padded_length + _ALIGNMENT_BYTES)

    @property
    def address(self) -> int:
        if self._base is None:
            raise ClosedError("the GpuBuffer is closed")
        return self._base + -self._base % _ALIGNMENT_BYTES

    @property
    def pointer(self) -> DevicePointer:
        """For a `MemoryRegion` through the peer-memory module."""
        return DevicePointer(self.address, self.length)

    @contextmanager
    def export_dmabuf(self, *, data_direct: bool = False) -> Iterator[DmaBuf]:
        """For a `MemoryRegion`, which stays valid after the descriptor is closed on exit."""
        fd, offset = self.gpu.export_dmabuf(self.address, self._padded_length, data_direct)
        try:
            yield DmaBuf(fd, self.length, offset, self.address, data_direct)
        finally:
            os.close(fd)

    def write(self, data: Buffer, offset: int = 0) -> None:
        """Returns when a NIC can read `data`."""
        with ffi.from_buffer(data) as source:
            check_byte_range(offset, len(source), self.length)
            self.gpu.copy_from_host(self.address + offset, source)

    def read_into(self, buffer: Buffer, offset: int = 0) -> None:
        """Flushes the NIC's writes, and fills `buffer`."""
        with ffi.from_buffer(buffer, require_writable=True) as destination:
            check_byte_range(offset, len(destination), self.length)
            self.gpu.flush_writes()
            self.gpu.copy_to_host(destination, self.address + offset)

    def close(self) -> None:
        base, self._base = self._base, None
        if base is not None:
            self.gpu.free_memory(base)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
