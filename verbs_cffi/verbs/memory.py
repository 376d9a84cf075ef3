"""Memory regions: host memory, on-demand paging, device memory and GPU memory."""

from collections.abc import Buffer
from typing import NamedTuple
from weakref import ref

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.device import Device, ProtectionDomain
from verbs_cffi.verbs.enums import Access
from verbs_cffi.verbs.errors import CData, call_verb, create_handle, format_byte_count
from verbs_cffi.verbs.lifetime import ReferencedResource, Resource, defer_close, get_pointer_address

_WRITE_ACCESS = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
_REMOTE_ACCESS = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
_PREFETCH_CHUNK_BYTES = 1 << 30  # ibv_sge.length is 32 bits
_DEVICE_WORD_BYTES = 4  # mlx5 copies to and from device memory only in aligned 4-byte words

_leaked_buffers: list[CData] = []
"""Buffers whose region failed to deregister. The device may still write to them."""


class RemoteMemory(NamedTuple):
    """The values that a peer needs to access a region. They are integers, so they serialize."""

    address: int
    rkey: int
    length: int

    def at(self, offset: int) -> RemoteMemory:
        """Returns the subrange that starts at `offset`."""
        check_byte_range(offset, 0, self.length)
        return RemoteMemory(self.address + offset, self.rkey, self.length - offset)


class DevicePointer(NamedTuple):
    """GPU memory, for registration through the GPU driver's peer-memory module."""

    address: int
    length: int


class DmaBuf(NamedTuple):
    """A range of a dma-buf. `fd` may be closed after the registration."""

    fd: int
    length: int
    offset: int = 0
    iova: int | None = None
    """The address of the range in requests, equal to `offset` modulo the page size, or `offset`."""
    data_direct: bool = False
    """Uses mlx5's Data Direct path, which requires an export with a PCIe mapping."""


class Span(NamedTuple):
    """A byte range of a region, as returned by `region[start:stop]`."""

    region: Region
    address: int
    length: int

    @property
    def remote(self) -> RemoteMemory:
        return RemoteMemory(self.address, self.region.rkey, self.length)

    def prefetch(self, *, write: bool = True) -> None:
        """Synchronously faults in the span's on-demand pages."""
        self.region._prefetch_range(self.address, self.length, write)


class Region(ReferencedResource):
    """Base class of memory registrations (`ibv_mr`).

    A region closes when it is no longer referenced, by the program or by an outstanding request.
    """

    _destructor = "ibv_dereg_mr"
    _is_retained_by_parents = False

    def __init__(
        self, handle: CData, pd: ProtectionDomain, access: Access, owner: Resource | None = None
    ) -> None:
        self._exports: list[CData] = []
        super().__init__(handle, pd, owner)
        self.pd = pd
        self.lkey: int = handle.lkey
        self._rkey: int = handle.rkey
        self._allows_remote_access = bool(access & _REMOTE_ACCESS)

    @property
    def rkey(self) -> int:
        """A peer's use of it is invisible, so reading it keeps the region open until `close`."""
        if self._allows_remote_access:
            self._retain_until_closed()
        return self._rkey

    @defer_close
    def _retain_until_closed(self) -> None:
        if not self.closed:
            self.pd._children[ref(self)] = self

    @defer_close
    def _prefetch_range(self, address: int, length: int, write: bool) -> None:
        advice = (
            lib.IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE if write else lib.IBV_ADVISE_MR_ADVICE_PREFETCH
        )
        for offset in range(0, length, _PREFETCH_CHUNK_BYTES):
            sge = ffi.new("struct ibv_sge *")
            sge.addr, sge.lkey = address + offset, self.handle.lkey
            sge.length = min(_PREFETCH_CHUNK_BYTES, length - offset)
            call_verb("ibv_advise_mr", self.pd.handle, advice, lib.IBV_ADVISE_MR_FLAG_FLUSH, sge, 1)

    def _destroy_handle(self, handle: CData) -> None:
        try:
            super()._destroy_handle(handle)
        except OSError:
            _leaked_buffers.extend(self._exports)
            raise
        while self._exports:
            ffi.release(self._exports.pop())


class DeviceMemory(Resource):
    """On-device memory (`ibv_dm`). Register it as a `MemoryRegion`; CPU access is by copy only."""

    _destructor = "ibv_free_dm"

    @defer_close
    def __init__(self, device: Device, length: int) -> None:
        fields = {
            "length": length + -length % _DEVICE_WORD_BYTES,
            "log_align_req": 3,
        }  # 8-byte alignment for atomics
        attr = ffi.new("struct ibv_alloc_dm_attr *", fields)
        handle = create_handle(
            "ibv_alloc_dm", device.handle, attr, detail=format_byte_count(length)
        )
        super().__init__(handle, device)
        self.device = device
        self.length = length

    @defer_close
    def read(self, length: int | None = None, offset: int = 0) -> bytes:
        length = self.length - offset if length is None else length
        start, staging = self._allocate_staging_buffer(offset, length)
        call_verb("ibv_memcpy_from_dm", staging, self.handle, start, len(staging))
        return bytes(ffi.buffer(staging + (offset - start), length))

    @defer_close
    def write(self, data: Buffer, offset: int = 0) -> None:
        length = memoryview(data).nbytes
        start, staging = self._allocate_staging_buffer(offset, length)
        if len(staging) != length:
            call_verb("ibv_memcpy_from_dm", staging, self.handle, start, len(staging))
        ffi.memmove(staging + (offset - start), data, length)
        call_verb("ibv_memcpy_to_dm", self.handle, start, staging, len(staging))

    def _allocate_staging_buffer(self, offset: int, length: int) -> tuple[int, CData]:
        """Extends a range to word boundaries; returns its start offset and a buffer for it."""
        check_byte_range(offset, length, self.length)
        start, end = offset - offset % _DEVICE_WORD_BYTES, offset + length
        return start, ffi.new("char[]", end + -end % _DEVICE_WORD_BYTES - start)


class MemoryRegion(Region):
    """A registered buffer: any contiguous object with the buffer protocol, or `DeviceMemory`.

    It may also be a `DevicePointer` or a `DmaBuf`, whose memory the caller must keep allocated.
    Until the region is closed, the buffer stays alive and cannot be resized or closed.
    `access` defaults to LOCAL_WRITE, or to NONE for a read-only buffer; REMOTE_WRITE and
    REMOTE_ATOMIC imply LOCAL_WRITE. Device memory is zero-based: its `address` is 0.
    """

    @defer_close
    def __init__(
        self,
        pd: ProtectionDomain,
        buffer: Buffer | DeviceMemory | DevicePointer | DmaBuf,
        access: Access | None = None,
    ) -> None:
        if isinstance(buffer, DeviceMemory):
            self._register_device_memory(pd, buffer, _add_local_write(access))
        elif isinstance(buffer, DevicePointer | DmaBuf):
            self._register_gpu_memory(pd, buffer, _add_local_write(access))
        else:
            self._register_host_memory(pd, buffer, access)
        self._is_host_memory = bool(self._exports)
        self._device_memory = buffer if isinstance(buffer, DeviceMemory) else None

    def _register_host_memory(
        self, pd: ProtectionDomain, buffer: Buffer, access: Access | None
    ) -> None:
        with memoryview(buffer) as view:
            self._is_read_only, self.length = view.readonly, view.nbytes
        access = Access.NONE if access is None and self._is_read_only else _add_local_write(access)
        if self._is_read_only and access & _WRITE_ACCESS:
            raise ValueError("a read-only buffer cannot be registered with write access")
        if not self.length:
            raise ValueError("an empty buffer cannot be registered")
        export = ffi.from_buffer(buffer)
        pinned_bytes = 0 if access & Access.ON_DEMAND else self.length
        try:
            arguments = pd.handle, export, self.length, access
            handle = create_handle(
                "ibv_reg_mr",
                *arguments,
                detail=format_byte_count(self.length),
                pinned_bytes=pinned_bytes,
            )
        except BaseException:
            ffi.release(export)  # otherwise the traceback's reference blocks mmap.close()
            raise
        super().__init__(handle, pd, access)
        self._exports.append(export)
        self.address = get_pointer_address(export)

    def _register_device_memory(
        self, pd: ProtectionDomain, device_memory: DeviceMemory, access: Access
    ) -> None:
        check_same_device(pd.device, device_memory.device)
        arguments = (
            pd.handle,
            device_memory.handle,
            0,
            device_memory.length,
            access | Access.ZERO_BASED,
        )
        super().__init__(create_handle("ibv_reg_dm_mr", *arguments), pd, access, device_memory)
        self.address, self.length = 0, device_memory.length

    def _register_gpu_memory(
        self, pd: ProtectionDomain, memory: DevicePointer | DmaBuf, access: Access
    ) -> None:
        if memory.length <= 0:
            raise ValueError(f"length must be positive, not {memory.length}")
        self.length, self._is_read_only = memory.length, False
        arguments: tuple[object, ...]
        if isinstance(memory, DevicePointer):
            self.address = memory.address
            verb, arguments = "ibv_reg_mr", (ffi.cast("void *", self.address), self.length)
        else:
            self.address = memory.offset if memory.iova is None else memory.iova
            verb = "vc_mlx5dv_reg_dmabuf_mr" if memory.data_direct else "vc_ibv_reg_dmabuf_mr"
            arguments = memory.offset, self.length, self.address, memory.fd
        detail = format_byte_count(self.length)
        handle = create_handle(verb, pd.handle, *arguments, access, detail=detail)
        super().__init__(handle, pd, access)

    @property
    def is_device_memory(self) -> bool:
        """Whether the memory is on a NIC or a GPU, where the CPU cannot access it."""
        return not self._is_host_memory

    @property
    def remote(self) -> RemoteMemory:
        return self[:].remote

    def __getitem__(self, byte_range: slice) -> Span:
        """Returns a `Span` for use in a request. An out-of-range slice raises IndexError."""
        if not isinstance(byte_range, slice) or byte_range.step is not None:
            raise TypeError("a region index must be a slice without a step: region[start:stop]")
        start = byte_range.start or 0
        length = (self.length if byte_range.stop is None else byte_range.stop) - start
        check_byte_range(start, length, self.length)
        return Span(self, self.address + start, length)

    @defer_close
    def read(self, length: int | None = None, offset: int = 0) -> bytes:
        """Returns a copy of `length` bytes at `offset`; by default, up to the region's end."""
        if self._device_memory is not None:
            return self._device_memory.read(length, offset)
        length = self.length - offset if length is None else length
        return bytes(ffi.buffer(self._get_pointer(offset, length), length))

    @defer_close
    def write(self, data: Buffer, offset: int = 0) -> None:
        """Copies `data` into the region at `offset`."""
        if self._device_memory is not None:
            self._device_memory.write(data, offset)
        elif self._is_read_only:
            raise TypeError("the region's buffer is read-only")
        else:
            length = memoryview(data).nbytes
            ffi.memmove(self._get_pointer(offset, length), data, length)

    def prefetch(self, *, write: bool = True) -> None:
        """Synchronously faults in the region's on-demand pages."""
        self[:].prefetch(write=write)

    def _get_pointer(self, offset: int, length: int) -> CData:
        _ = self.handle
        if not self._is_host_memory:
            raise TypeError("the CPU cannot access GPU memory; copy it with the GPU's API")
        check_byte_range(offset, length, self.length)
        return self._exports[0] + offset

    def _describe_state(self) -> str:
        return f"{format_byte_count(self.length)}, rkey {self._rkey:#x}"


class ImplicitRegion(Region):
    """One on-demand registration of the whole address space."""

    @defer_close
    def __init__(self, pd: ProtectionDomain, access: Access | None = None) -> None:
        max_length = int(ffi.cast("size_t", -1))
        access = _add_local_write(access) | Access.ON_DEMAND
        arguments = pd.handle, ffi.NULL, max_length, access
        super().__init__(create_handle("ibv_reg_mr", *arguments, detail="implicit ODP"), pd, access)

    @defer_close
    def span(self, buffer: Buffer) -> Span:
        """Returns a `Span` for a writable `buffer`, which is retained until the region closes."""
        _ = self.handle
        export = ffi.from_buffer(buffer, require_writable=True)
        self._exports.append(export)
        return Span(self, get_pointer_address(export), len(export))


def check_same_device(device: Device, *others: Device) -> None:
    if any(other.handle != device.handle for other in others):
        raise ValueError("resources used together must be created on the same open Device")


def _add_local_write(access: Access | None) -> Access:
    if access is None:
        return Access.LOCAL_WRITE
    return access | Access.LOCAL_WRITE if access & _WRITE_ACCESS else access


def check_byte_range(offset: int, length: int, size: int) -> None:
    if not 0 <= offset <= offset + length <= size:
        raise IndexError(
            f"byte range {offset}:{offset + length} is out of bounds for length {size}"
        )
