"""Queue pairs."""

import errno
from collections.abc import Iterable
from typing import NamedTuple

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import transitions
from verbs_cffi.verbs.completion import CompletionQueue
from verbs_cffi.verbs.datapath import WorkQueue
from verbs_cffi.verbs.device import Device, ProtectionDomain
from verbs_cffi.verbs.enums import Access, Opcode, QPState, QPType, TransportType
from verbs_cffi.verbs.errors import CData, VerbsError, call_verb, create_handle
from verbs_cffi.verbs.lifetime import Resource, defer_close, get_pointer_address
from verbs_cffi.verbs.memory import check_same_device
from verbs_cffi.verbs.paths import DEFAULT_QKEY, Address, Connection, Path
from verbs_cffi.verbs.requests import Work
from verbs_cffi.verbs.srq import SharedReceiveQueue, XrcDomain

_SEND_ENTRY_BYTES = 64
_RECV_ENTRY_BYTES = 16
_VENDOR_TYPES = (QPType.SRD, QPType.DCI, QPType.DCT)
_OPEN_FIELDS = lib.IBV_QP_OPEN_ATTR_NUM | lib.IBV_QP_OPEN_ATTR_XRCD | lib.IBV_QP_OPEN_ATTR_TYPE


class Capacity(NamedTuple):
    """The queue limits that the device allocated, which may exceed the requested ones."""

    send_depth: int
    recv_depth: int
    max_send_sge: int
    max_recv_sge: int
    max_inline: int


class BaseQueuePair(Resource):
    """The QP state machine, shared by `QueuePair`, `XrcReceiveQP` and `DcTarget`."""

    _destructor = "ibv_destroy_qp"

    def __init__(
        self, handle: CData, device: Device, qp_type: QPType, *parents: Resource | None
    ) -> None:
        super().__init__(handle, *parents)
        self.device = device
        self.type = qp_type
        self.number: int = handle.qp_num

    @property
    @defer_close
    def state(self) -> QPState:
        attr, init_attr = ffi.new("struct ibv_qp_attr *"), ffi.new("struct ibv_qp_init_attr *")
        call_verb("ibv_query_qp", self.handle, attr, lib.IBV_QP_STATE, init_attr)
        return QPState(attr.qp_state)

    @property
    @defer_close
    def last_set_state(self) -> QPState:
        """The state of the last transition, without a device query. It misses later errors."""
        return QPState(self.handle.state)

    def to_init(
        self,
        port: int = 1,
        access: Access = Access.NONE,
        *,
        pkey_index: int = 0,
        qkey: int = DEFAULT_QKEY,
    ) -> None:
        """Moves to INIT, which allows posting receives. `access` is the peer's; UD uses `qkey`."""
        self._set_attributes(
            transitions.build_init_fields(self.type, port, pkey_index, access, qkey)
        )

    def to_rtr(self, connection: Connection | None = None) -> None:
        """Moves to RTR, which enables receiving and suffices for XRC_RECV.

        UD and SRD need no `connection`. DC uses only its local values.
        """
        self._set_attributes(transitions.build_rtr_fields(self.type, connection))

    def to_rts(self, connection: Connection | None = None) -> None:
        """Moves to RTS, which allows posting sends."""
        self._set_attributes(transitions.build_rts_fields(self.type, connection))

    def to_error(self) -> None:
        """Moves to ERR. All outstanding requests complete with WR_FLUSH_ERR."""
        self._set_attributes({"qp_state": QPState.ERR})

    def to_reset(self) -> None:
        self._set_attributes({"qp_state": QPState.RESET})

    def address(self, port: int = 1) -> Address:
        """Returns the address to pass to the peer's `connect`."""
        if self.device.attributes.transport_type == TransportType.IWARP:
            remedy = "iWARP connects only through rdma_cm; use verbs_cffi.verbs.cm"
            raise VerbsError("ibv_modify_qp", errno.EOPNOTSUPP, self.device.name, remedy)
        attributes, entry = self.device.port(port), self.device.preferred_gid(port)
        return Address(self.number, attributes.lid, entry.gid, attributes.active_mtu)

    def path_to(self, peer: Address, port: int = 1) -> Path:
        """Returns the default path: by LID within an InfiniBand subnet, otherwise by GID."""
        entry = self.device.preferred_gid(port)
        is_same_subnet = entry.gid[:8] == peer.gid[:8]
        is_lid_routed = peer.lid and is_same_subnet and not self.device.port(port).grh_required
        return Path(peer.lid, None if is_lid_routed else peer.gid, entry.gid_index, port)

    def connect(self, peer: Address, access: Access = Access.NONE, port: int = 1) -> None:
        """Moves from RESET to RTS with default parameters. The `to_` methods give full control."""
        mtu = min(peer.mtu, self.device.port(port).active_mtu)
        connection = Connection(self.path_to(peer, port), peer.qp_num, mtu)
        self.to_init(port, access)
        self.to_rtr(connection)
        self.to_rts(connection)

    @defer_close
    def data_in_order(self, opcode: Opcode = Opcode.RDMA_WRITE) -> bool:
        """Whether a message's last byte is always written last. Query the receiving QP, in RTS."""
        return bool(lib.vc_query_data_in_order(self.handle, opcode))

    def _set_attributes(self, fields: transitions.Fields) -> None:
        self._modify_qp(
            ffi.new("struct ibv_qp_attr *", fields), transitions.get_attribute_mask(fields)
        )

    @defer_close
    def _modify_qp(self, attr: CData, mask: int) -> None:
        detail = f"{self.type.name} to {QPState(attr.qp_state).name}"
        call_verb("ibv_modify_qp", self.handle, attr, mask, detail=detail)

    def _describe_state(self) -> str:
        return f"{self.type.name} {self.number:#x}"


class QueuePair(BaseQueuePair):
    """An RC, UC, UD, XRC_SEND, SRD or DCI QP, created in RESET.

    Receives complete on `send_cq` unless `recv_cq` is given. `send_ops` enables the `ibv_wr_*`
    API for those opcodes, for native code that posts through `handle_ex`. That is the only
    way to send on SRD and DCI QPs.
    """

    @defer_close
    def __init__(
        self,
        pd: ProtectionDomain,
        qp_type: QPType,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue | None = None,
        *,
        srq: SharedReceiveQueue | None = None,
        send_depth: int = 128,
        recv_depth: int = 128,
        max_sge: int = 1,
        max_inline: int = 0,
        send_ops: Iterable[Opcode] = (),
    ) -> None:
        if qp_type == QPType.XRC_RECV:
            raise ValueError("an XRC_RECV QP has no PD or queues: create an XrcReceiveQP")
        if qp_type == QPType.DCT:
            raise ValueError("a DCT has no queues: create a DcTarget")
        can_receive = qp_type not in (QPType.XRC_SEND, QPType.DCI)
        if srq and not can_receive:
            raise ValueError(f"a QP of type {qp_type.name} cannot receive, so srq must be None")
        recv_cq = None if qp_type == QPType.XRC_SEND else recv_cq or send_cq
        check_same_device(
            pd.device, send_cq.device, *(queue.device for queue in (recv_cq, srq) if queue)
        )
        has_receive_queue = can_receive and srq is None

        # With only the PD in comp_mask, ibv_create_qp_ex is equivalent to ibv_create_qp.
        attr = ffi.new("struct ibv_qp_init_attr_ex *")
        attr.comp_mask, attr.pd, attr.qp_type = lib.IBV_QP_INIT_ATTR_PD, pd.handle, qp_type
        attr.send_cq = send_cq.handle
        attr.recv_cq = recv_cq.handle if recv_cq else ffi.NULL
        attr.srq = srq.handle if srq else ffi.NULL
        cap = attr.cap
        cap.max_send_wr, cap.max_send_sge, cap.max_inline_data = send_depth, max_sge, max_inline
        if has_receive_queue:
            cap.max_recv_wr, cap.max_recv_sge = recv_depth, max_sge
        if send_ops_flags := sum(1 << opcode for opcode in set(send_ops)):
            attr.comp_mask |= lib.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
            attr.send_ops_flags = send_ops_flags

        self._send_queue, self._recv_queue = WorkQueue(), WorkQueue()
        self._has_receive_queue = has_receive_queue
        super().__init__(_create_qp(pd.device, attr), pd.device, qp_type, pd, send_cq, recv_cq, srq)
        self.pd = pd
        self.srq = srq
        self.capacity = Capacity(
            cap.max_send_wr,
            cap.max_recv_wr,
            cap.max_send_sge,
            cap.max_recv_sge,
            cap.max_inline_data,
        )
        address = get_pointer_address(self.handle)
        # WorkQueue releases requests in the order of posting, which SRD's completions lack.
        if qp_type not in _VENDOR_TYPES:
            self._send_queue.attach(
                address, get_pointer_address(send_cq._poller), cap.max_send_wr, False
            )
        if recv_cq and has_receive_queue:
            self._recv_queue.attach(
                address, get_pointer_address(recv_cq._poller), cap.max_recv_wr, True
            )
        self._extended_handle = lib.ibv_qp_to_qp_ex(self.handle) if send_ops_flags else ffi.NULL
        if send_ops_flags and not self._extended_handle:
            self._close_tree()
            raise VerbsError("ibv_qp_to_qp_ex", errno.EOPNOTSUPP)

    @property
    def handle_ex(self) -> CData:
        """The `ibv_qp_ex` pointer if created with `send_ops`, otherwise NULL."""
        _ = self.handle
        return self._extended_handle

    def post_send(self, work: Work) -> None:
        """Posts a Send, Write, Read, FetchAdd or CompareSwap, or a Batch of them."""
        if result := self._send_queue.post(work, work._work_address):
            raise self._build_send_error(work, result)

    def post_recv(self, work: Work) -> None:
        """Posts a Receive, or a Batch of them."""
        if result := self._recv_queue.post(work, work._work_address):
            _ = self.handle
            if not self._has_receive_queue:
                raise ValueError("the QP has no receive queue; post to the SRQ")
            raise work._build_error("ibv_post_recv", result, self.capacity.max_recv_sge)

    @defer_close
    def _build_send_error(self, work: Work, result: int) -> Exception:
        # libibverbs caches the last state that was set, so a full queue costs no system call.
        state, capacity = self.last_set_state, self.capacity
        if self.type in _VENDOR_TYPES:
            return ValueError(
                f"post_send does not support {self.type.name}; post through handle_ex"
            )
        error = work._build_error(
            "ibv_post_send", result, capacity.max_send_sge, capacity.max_inline
        )
        # On iWARP the kernel makes the transitions, so that state is stale.
        is_iwarp = self.device.attributes.transport_type == TransportType.IWARP
        if isinstance(error, VerbsError) and state < QPState.RTS and not is_iwarp:
            error.remedy = f"the QP is in {state.name}, and must be in RTS; connect it first"
        return error

    def _invalidate_handle(self) -> None:
        super()._invalidate_handle()
        self._send_queue.detach()
        self._recv_queue.detach()

    def _destroy_handle(self, handle: CData) -> None:
        super()._destroy_handle(handle)
        self._send_queue.release_all_work()
        self._recv_queue.release_all_work()


class XrcReceiveQP(BaseQueuePair):
    """The receiving QP of an XRC connection: a new QP, or a reference to the QP `number`.

    It has no queues. The sender's `srq_num` selects an `XrcReceiveQueue` in the domain.
    """

    @defer_close
    def __init__(self, domain: XrcDomain, number: int | None = None) -> None:
        device = domain.device
        fields = {"xrcd": domain.handle, "qp_type": QPType.XRC_RECV}
        if number is None:
            attr = ffi.new("struct ibv_qp_init_attr_ex *", fields)
            attr.comp_mask = lib.IBV_QP_INIT_ATTR_XRCD
            handle = _create_qp(device, attr)
        else:
            attr = ffi.new("struct ibv_qp_open_attr *", fields)
            attr.comp_mask, attr.qp_num = _OPEN_FIELDS, number
            handle = create_handle("ibv_open_qp", device.handle, attr, detail=f"QP {number:#x}")
        super().__init__(handle, device, QPType.XRC_RECV, domain)

    def data_in_order(self, opcode: Opcode = Opcode.RDMA_WRITE) -> bool:
        """Always False: Linux's mlx5 driver reads out of bounds if this QP type is queried."""
        _ = self.handle
        return False


class DcTarget(BaseQueuePair):
    """A DC target (DCT) of an mlx5 device. RTR is its final state, and assigns its `number`.

    It accepts the requests of any DCI that names `number` and `access_key`.
    """

    @defer_close
    def __init__(
        self,
        pd: ProtectionDomain,
        cq: CompletionQueue,
        srq: SharedReceiveQueue,
        access_key: int = DEFAULT_QKEY,
    ) -> None:
        check_same_device(pd.device, cq.device, srq.device)
        attr = ffi.new("struct ibv_qp_init_attr_ex *")
        attr.comp_mask, attr.pd, attr.qp_type = lib.IBV_QP_INIT_ATTR_PD, pd.handle, QPType.DCT
        attr.send_cq, attr.recv_cq, attr.srq = cq.handle, cq.handle, srq.handle
        handle = _create_qp(pd.device, attr, access_key)
        super().__init__(handle, pd.device, QPType.DCT, pd, cq, srq)

    @defer_close
    def to_rtr(self, connection: Connection | None = None) -> None:
        super().to_rtr(connection)
        self.number = self.handle.qp_num


def _create_qp(device: Device, attr: CData, dc_key: int = 0) -> CData:
    send_depth, recv_depth = attr.cap.max_send_wr, attr.cap.max_recv_wr
    max_inline = attr.cap.max_inline_data
    detail = (
        f"{QPType(attr.qp_type).name}, {send_depth} sends, {recv_depth} receives, "
        f"{max_inline} B inline"
    )
    if attr.send_ops_flags:
        detail += ", ibv_wr_* API"
    pinned_bytes = send_depth * (_SEND_ENTRY_BYTES + max_inline) + recv_depth * _RECV_ENTRY_BYTES
    verb, arguments = "ibv_create_qp_ex", [device.handle, attr]
    if attr.qp_type in _VENDOR_TYPES:
        verb, arguments = "vc_create_vendor_qp", [*arguments, dc_key]
    with device._report_count_limit(BaseQueuePair, "max_qp"):
        return create_handle(verb, *arguments, detail=detail, pinned_bytes=pinned_bytes)
