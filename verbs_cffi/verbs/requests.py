"""Work requests. Each is built once, in C memory, and can be posted any number of times."""

from collections.abc import Iterable, Sequence

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.enums import Opcode
from verbs_cffi.verbs.errors import CData, ClosedError, VerbsError
from verbs_cffi.verbs.lifetime import ReferencedResource, get_pointer_address
from verbs_cffi.verbs.memory import MemoryRegion, Region, RemoteMemory, Span
from verbs_cffi.verbs.paths import Destination, check_field_range

type LocalBuffers = MemoryRegion | Span | Sequence[MemoryRegion | Span]
"""A region, a span, or a scatter/gather list of them; [] is a zero-length message."""

_ATOMIC_BYTES = 8


class Work:
    """Base class of postable objects: a single request or a batch."""

    _has_retained_regions = False

    def __init__(
        self, chain: CData, work_type: int, dependencies: Iterable[ReferencedResource]
    ) -> None:
        self._chain = chain
        self._work_type = work_type
        self._dependencies = set(dependencies)
        self._open_flags = ffi.new(
            "bool *[]", [dependency._is_open for dependency in self._dependencies]
        )
        self._work = work = ffi.new("struct vc_work *")
        work.first_wr, work.type = chain, work_type
        work.open_flags, work.dependency_count = self._open_flags, len(self._dependencies)
        self._work_address = get_pointer_address(work)
        self._update_signals()

    def __len__(self) -> int:
        return len(self._chain)

    def _retain_regions(self) -> None:
        for dependency in self._dependencies:
            if isinstance(dependency, Region):
                dependency._retain_until_closed()
        self._has_retained_regions = True

    def _update_signals(self) -> None:
        self._work.signals = lib.vc_count_signals(self._work, len(self._chain))

    def _find_exceeded_limit(self, max_sge: int, max_inline: int) -> str:
        """Describes the queue limit that the rejected request exceeds; "" if there is none."""
        wr = self._chain[self._work.posted_count]
        if wr.num_sge > max_sge:
            return f"the request has {wr.num_sge} spans, and the queue has max_sge={max_sge}"
        if self._work_type != lib.VC_RECEIVE and wr.send_flags & lib.IBV_SEND_INLINE:
            length = sum(sge.length for sge in wr.sg_list[0 : wr.num_sge])
            if length > max_inline:
                return f"the request has {length} inline bytes, and max_inline={max_inline}"
        return ""

    def _build_error(self, verb: str, result: int, max_sge: int, max_inline: int = 0) -> Exception:
        """Returns the exception for a failed post to an open queue with these limits."""
        if result == lib.VC_CLOSED:
            closed_resource = next(
                dependency for dependency in self._dependencies if dependency.closed
            )
            return ClosedError(f"the request references a closed {type(closed_resource).__name__}")
        if result != lib.VC_MISMATCH:
            # The errno does not identify the cause: mlx5 returns ENOMEM for all of them.
            error = VerbsError(verb, result, remedy=self._find_exceeded_limit(max_sge, max_inline))
            error.posted = self._work.posted_count
            return error
        if verb != "ibv_post_send" or self._work_type == lib.VC_RECEIVE:
            return TypeError("post_recv accepts only Receive, and post_send only other requests")
        return ValueError("Send(..., to=Destination) is required on a UD QP and invalid on others")


class Request(Work):
    """One work request."""

    def __init__(
        self,
        work_type: int,
        local: LocalBuffers,
        wr_id: int,
        extra_dependencies: Iterable[ReferencedResource] = (),
    ) -> None:
        buffers = [local] if isinstance(local, MemoryRegion | Span) else local
        if not all(isinstance(buffer, MemoryRegion | Span) for buffer in buffers):
            raise TypeError("local must be registered memory: a MemoryRegion or a slice of one")
        self._spans = [buffer if isinstance(buffer, Span) else buffer[:] for buffer in buffers]
        # Omit empty spans: some devices interpret an SGE length of 0 as 2 GiB.
        sges = [_build_sge(span) for span in self._spans if span.length]
        self._sges = ffi.new("struct ibv_sge[]", sges)
        chain = ffi.new(_get_wr_array_type(work_type), 1)
        self._wr = wr = chain[0]
        wr.wr_id, wr.sg_list, wr.num_sge = wr_id, self._sges, len(sges)
        super().__init__(
            chain, work_type, [*(span.region for span in self._spans), *extra_dependencies]
        )

    @property
    def wr_id(self) -> int:
        """The ID reported in the completion. It may be changed between posts."""
        return int(self._wr.wr_id)

    @wr_id.setter
    def wr_id(self, value: int) -> None:
        self._wr.wr_id = value

    @property
    def length(self) -> int:
        return sum(span.length for span in self._spans)

    def _set_operation(
        self, opcode: Opcode, signalled: bool, srq_num: int, inline: bool = False
    ) -> None:
        regions = (span.region for span in self._spans)
        if inline and any(
            isinstance(region, MemoryRegion) and region.is_device_memory for region in regions
        ):
            raise ValueError("device memory cannot be sent inline")
        wr = self._wr
        wr.opcode = opcode
        wr.send_flags = lib.IBV_SEND_SIGNALED * signalled | lib.IBV_SEND_INLINE * inline
        self._update_signals()
        wr.qp_type.xrc.remote_srqn = check_field_range("srq_num", srq_num, 24)

    def _set_notification(self, imm: int | None, solicited: bool) -> None:
        self._wr.imm_data = lib.htonl(check_field_range("imm", imm or 0, 32))
        self._wr.send_flags |= lib.IBV_SEND_SOLICITED * solicited

    def _set_remote(self, target: CData, remote: RemoteMemory) -> None:
        if self.length > remote.length:
            raise ValueError(f"local length {self.length} exceeds remote length {remote.length}")
        target.remote_addr, target.rkey = remote.address, remote.rkey

    def _set_atomic(self, remote: RemoteMemory, compare_add: int, swap: int = 0) -> None:
        if self.length != _ATOMIC_BYTES or remote.address % _ATOMIC_BYTES:
            raise ValueError(
                "an atomic requires 8 local bytes and an 8-byte-aligned remote address"
            )
        atomic = self._wr.wr.atomic
        self._set_remote(atomic, remote)
        atomic.compare_add, atomic.swap = compare_add, swap


class Receive(Request):
    """A receive buffer for one incoming message."""

    def __init__(self, local: LocalBuffers, *, wr_id: int = 0) -> None:
        super().__init__(lib.VC_RECEIVE, local, wr_id)


class Send(Request):
    """A send, which consumes a receive. UD requires `to`; every XRC request requires `srq_num`."""

    def __init__(
        self,
        local: LocalBuffers,
        *,
        to: Destination | None = None,
        imm: int | None = None,
        wr_id: int = 0,
        signalled: bool = True,
        inline: bool = False,
        solicited: bool = False,
        srq_num: int = 0,
    ) -> None:
        if to is None:
            super().__init__(lib.VC_CONNECTED, local, wr_id)
        else:
            super().__init__(lib.VC_DATAGRAM, local, wr_id, [to.address_handle])
            self._wr.wr.ud = to.address_handle.handle, to.qp_num, to.qkey
        opcode = Opcode.SEND if imm is None else Opcode.SEND_WITH_IMM
        self._set_operation(opcode, signalled, srq_num, inline)
        self._set_notification(imm, solicited)


class Write(Request):
    """An RDMA write. With `imm`, it also consumes a receive and completes on the peer."""

    def __init__(
        self,
        local: LocalBuffers,
        remote: RemoteMemory,
        *,
        imm: int | None = None,
        wr_id: int = 0,
        signalled: bool = True,
        inline: bool = False,
        solicited: bool = False,
        srq_num: int = 0,
    ) -> None:
        super().__init__(lib.VC_CONNECTED, local, wr_id)
        opcode = Opcode.RDMA_WRITE if imm is None else Opcode.RDMA_WRITE_WITH_IMM
        self._set_operation(opcode, signalled, srq_num, inline)
        self._set_notification(imm, solicited)
        self._set_remote(self._wr.wr.rdma, remote)


class Read(Request):
    """An RDMA read into `local`."""

    def __init__(
        self,
        local: LocalBuffers,
        remote: RemoteMemory,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        srq_num: int = 0,
    ) -> None:
        super().__init__(lib.VC_CONNECTED, local, wr_id)
        self._set_operation(Opcode.RDMA_READ, signalled, srq_num)
        self._set_remote(self._wr.wr.rdma, remote)


class FetchAdd(Request):
    """Atomically adds `add` to a remote 64-bit integer. `local` receives the previous value."""

    def __init__(
        self,
        local: LocalBuffers,
        remote: RemoteMemory,
        add: int,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        srq_num: int = 0,
    ) -> None:
        super().__init__(lib.VC_CONNECTED, local, wr_id)
        self._set_operation(Opcode.ATOMIC_FETCH_AND_ADD, signalled, srq_num)
        self._set_atomic(remote, add % (1 << 64))


class CompareSwap(Request):
    """Stores `swap` in a remote 64-bit integer if it equals `compare`.

    `local` receives the previous value.
    """

    def __init__(
        self,
        local: LocalBuffers,
        remote: RemoteMemory,
        compare: int,
        swap: int,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        srq_num: int = 0,
    ) -> None:
        super().__init__(lib.VC_CONNECTED, local, wr_id)
        self._set_operation(Opcode.ATOMIC_CMP_AND_SWP, signalled, srq_num)
        self._set_atomic(remote, compare, swap)


class Batch(Work):
    """A linked copy of `requests`, posted with one call and one doorbell."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._requests = list(requests)  # keeps their SGE arrays alive
        if not all(isinstance(request, Request) for request in self._requests):
            raise TypeError("a Batch must contain single requests, such as Send or Receive")
        work_types = {request._work_type for request in self._requests}
        if len(work_types) != 1:
            raise ValueError("a Batch must have one request type: receive, UD send or connected")
        work_type = work_types.pop()
        chain = ffi.new(_get_wr_array_type(work_type), [request._wr for request in self._requests])
        for index in range(1, len(chain)):
            chain[index - 1].next = chain + index
        dependencies = (
            dependency for request in self._requests for dependency in request._dependencies
        )
        super().__init__(chain, work_type, dependencies)


def _get_wr_array_type(work_type: int) -> str:
    return "struct ibv_recv_wr[]" if work_type == lib.VC_RECEIVE else "struct ibv_send_wr[]"


def _build_sge(span: Span) -> dict[str, int]:
    length = check_field_range("span length", span.length, 32)
    _ = span.region.handle
    return {"addr": span.address, "length": length, "lkey": span.region.lkey}
