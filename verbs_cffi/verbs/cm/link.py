"""rdma_cm listeners and connections."""

import errno
import socket
from contextlib import suppress
from functools import cached_property

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.attributes import convert_from_network_order
from verbs_cffi.verbs.cm import ece
from verbs_cffi.verbs.cm.identifier import (
    CmEvent,
    CmEventType,
    CmIdentifier,
    SocketAddress,
    create_bound_id,
)
from verbs_cffi.verbs.cm.settings import (
    Settings,
    apply_path_settings,
    apply_qp_settings,
    validate_settings,
)
from verbs_cffi.verbs.deadline import DEFAULT_TIMEOUT, Deadline
from verbs_cffi.verbs.device import Device, ProtectionDomain
from verbs_cffi.verbs.device_list import get_device_name
from verbs_cffi.verbs.enums import QPState, QPType
from verbs_cffi.verbs.errors import CData, ClosedError, VerbsError, call_verb
from verbs_cffi.verbs.lifetime import defer_close
from verbs_cffi.verbs.paths import (
    AddressHandle,
    Destination,
    Path,
    check_field_range,
    parse_address_vector,
)
from verbs_cffi.verbs.qp import BaseQueuePair, QueuePair

_ADDRESS_ATTEMPT_TIMEOUT_MS = 100
_MAX_ROUTE_TIMEOUT = 60.0
_DEFAULT_SETTINGS = Settings()


class Link(CmIdentifier):
    """One endpoint of a connection, for one QP. Closing it disconnects."""

    def __init__(self, handle: CData, qp_type: QPType, peer: str) -> None:
        self._is_connected = False
        super().__init__(handle, qp_type)
        self._peer = peer
        self._qp: BaseQueuePair | None = None
        self._settings = _DEFAULT_SETTINGS
        self.private_data = b""
        """The private data of the peer's request or reply, often zero-padded."""
        self.path: Path | None = None
        """The path in use, once connected. None on iWARP."""
        self.mtu: int | None = None
        """The path MTU in bytes, once connected. None on iWARP and UD."""

    @property
    @defer_close
    def device_name(self) -> str:
        """The device with a route to the peer. The QP must be created on it."""
        return get_device_name(self.handle.verbs.device)

    @property
    @defer_close
    def device_port(self) -> int:
        return int(self.handle.port_num)

    @cached_property
    @defer_close
    def device(self) -> Device:
        """The device `device_name`, closed with this link. A separately opened one also works."""
        device = Device.open(self.device_name)
        device._add_parent(self)
        return device

    def attach(self, qp: BaseQueuePair, settings: Settings = _DEFAULT_SETTINGS) -> None:
        """Attaches a QP in RESET or INIT, and prepares it for posting receives."""
        if qp.type != self.type:
            raise ValueError(f"the link is for a QP of type {self.type.name}, not {qp.type.name}")
        if qp.device.name != self.device_name:
            remedy = f"the address belongs to {self.device_name}, but the QP is on {qp.device.name}"
            raise VerbsError("rdma_init_qp_attr", errno.EXDEV, self._peer, remedy)
        validate_settings(settings)
        self._qp, self._settings = qp, settings
        if self.type == QPType.UD and qp.state == QPState.RTS:
            return  # one UD QP serves any number of links
        if self.type == QPType.UD:
            self._transition_qp(QPState.INIT)
            qp.to_rtr()
            qp.to_rts()
        else:
            self._initialize_connected_qp(qp)

    @defer_close
    def _initialize_connected_qp(self, qp: BaseQueuePair) -> None:
        ece.apply_request(self.handle, qp.handle)  # an outgoing link has no request
        self._transition_qp(QPState.INIT)
        ece.offer_options(self.handle, qp.handle)

    @defer_close
    def disconnect(self) -> None:
        """Notifies the peer and flushes the QP's outstanding requests. Idempotent."""
        if not self._is_connected:
            return
        self._is_connected = False
        with suppress(VerbsError, ClosedError):  # the peer may have disconnected first
            call_verb("rdma_disconnect", self.handle)
        with suppress(VerbsError, ClosedError):  # on iWARP the QP is already moving to ERR
            self._attached_qp.to_error()

    def wait_disconnected(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Waits for the peer to disconnect.

        The endpoint that receives the last message should disconnect first.
        """
        self._wait_for_event(
            "rdma_disconnect", self._peer, Deadline(timeout), CmEventType.DISCONNECTED
        )
        self.disconnect()

    @property
    def _attached_qp(self) -> BaseQueuePair:
        if self._qp is None:
            raise ValueError("attach a QP to the link first")
        return self._qp

    @defer_close
    def _transition_qp(self, *states: QPState) -> None:
        for state in states:
            attr, mask = ffi.new("struct ibv_qp_attr *", {"qp_state": state}), ffi.new("int *")
            call_verb("rdma_init_qp_attr", self.handle, attr, mask, detail=state.name)
            attr.qp_state = state
            apply_qp_settings(attr, self._settings)
            self._attached_qp._modify_qp(attr, mask[0])
            if mask[0] & lib.IBV_QP_AV:
                self.path, self.mtu = parse_address_vector(attr.ah_attr), 128 << attr.path_mtu

    @defer_close
    def _send_connection_parameters(self, verb: str, private_data: bytes) -> None:
        qp, settings = self._attached_qp, self._settings
        data = ffi.from_buffer(private_data)
        parameters = ffi.new("struct rdma_conn_param *")
        parameters.private_data = data if len(data) else ffi.NULL
        parameters.private_data_len = check_field_range("len(private_data)", len(data), 8)
        parameters.initiator_depth = settings.max_rd_atomic
        parameters.responder_resources = settings.max_dest_rd_atomic
        parameters.retry_count, parameters.rnr_retry_count = settings.retry, settings.rnr_retry
        parameters.qp_num, parameters.srq = (
            qp.number,
            not isinstance(qp, QueuePair) or qp.srq is not None,
        )
        call_verb(verb, self.handle, parameters, detail=self._peer)

    def _close_tree(self) -> list[VerbsError]:
        self.disconnect()
        return super()._close_tree()


class OutgoingLink(Link):
    """The active endpoint, as returned by `resolve`. On iWARP it must also send first."""

    _reply: CmEvent | None = None

    def connect(self, private_data: bytes = b"", timeout: float = DEFAULT_TIMEOUT) -> None:
        """Moves the attached QP to RTS, and stores the listener's reply in `self.private_data`."""
        self.start(private_data)
        self.finish(timeout)

    def start(self, private_data: bytes = b"") -> None:
        """The non-blocking half of `connect`, for a thread that drives both endpoints."""
        self._send_connection_parameters("rdma_connect", private_data)

    def finish(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        reply_types = CmEventType.CONNECT_RESPONSE, CmEventType.ESTABLISHED
        self._reply = reply = self._wait_for_event(
            "rdma_connect", self._peer, Deadline(timeout), *reply_types
        )
        self.private_data = reply.private_data
        if reply.path is not None:
            self.path = apply_path_settings(reply.path, self._settings)
        # UD is connectionless, and on iWARP the kernel has already transitioned the QP.
        if reply.type == CmEventType.CONNECT_RESPONSE:
            self._establish_connection(self._attached_qp)
        self._is_connected = self.type != QPType.UD

    @defer_close
    def _establish_connection(self, qp: BaseQueuePair) -> None:
        ece.apply_reply(self.handle, qp.handle)
        self._transition_qp(QPState.INIT, QPState.RTR, QPState.RTS)
        call_verb("rdma_establish", self.handle, detail=self._peer)

    def destination(self, pd: ProtectionDomain) -> Destination:
        """Returns the send destination of a connected UD link."""
        if self.type != QPType.UD or self._reply is None or self.path is None:
            raise ValueError("destination() requires a connected UD link")
        return Destination(AddressHandle(pd, self.path), self._reply.qp_num, self._reply.qkey)

    def _resolve_path(self, peer: SocketAddress, tos: int | None, deadline: Deadline) -> None:
        if tos is not None:
            value = ffi.new("uint8_t *", check_field_range("tos", tos, 8))
            option = lib.RDMA_OPTION_ID, lib.RDMA_OPTION_ID_TOS
            call_verb("rdma_set_option", self.handle, *option, value, 1, detail="TOS")
        while not self._try_resolve_address(peer, deadline):
            pass
        timeout_ms = max(1, round(min(deadline.remaining, _MAX_ROUTE_TIMEOUT) * 1000))
        call_verb("rdma_resolve_route", self.handle, timeout_ms, detail=peer.text)
        self._wait_for_event("rdma_resolve_route", peer.text, deadline, CmEventType.ROUTE_RESOLVED)

    def _try_resolve_address(self, peer: SocketAddress, deadline: Deadline) -> bool:
        """Makes one short attempt: the kernel misses a very fast ARP reply until the timeout."""
        verb = "rdma_resolve_addr"
        call_verb(
            verb, self.handle, ffi.NULL, peer.pointer, _ADDRESS_ATTEMPT_TIMEOUT_MS, detail=peer.text
        )
        try:
            self._wait_for_event(verb, peer.text, deadline, CmEventType.ADDR_RESOLVED)
        except VerbsError as error:
            if error.errno != errno.ETIMEDOUT or not deadline.remaining:
                raise
            return False
        return True


class IncomingLink(Link):
    """The passive endpoint, as returned by `Listener.get_request`."""

    def __init__(self, request: CmEvent, qp_type: QPType, listener_name: str) -> None:
        super().__init__(request.id, qp_type, listener_name)
        self._request = request
        self.private_data = request.private_data

    def accept(self, private_data: bytes = b"", timeout: float = DEFAULT_TIMEOUT) -> None:
        """Moves the attached QP to RTS, and waits until the peer's QP is in RTS."""
        self.start(private_data)
        self.finish(timeout)

    def start(self, private_data: bytes = b"") -> None:
        """The non-blocking half of `accept`, for a thread that drives both endpoints."""
        if self.type != QPType.UD:
            requested, request = self._settings, self._request
            self._settings = requested._replace(
                max_rd_atomic=min(requested.max_rd_atomic, request.max_rd_atomic),
                max_dest_rd_atomic=min(requested.max_dest_rd_atomic, request.max_dest_rd_atomic),
            )
            self._transition_qp(QPState.RTR, QPState.RTS)
        self._send_connection_parameters("rdma_accept", private_data)

    def finish(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        if self.type != QPType.UD:
            self._wait_for_event(
                "rdma_accept", self._peer, Deadline(timeout), CmEventType.ESTABLISHED
            )
            self._is_connected = True

    def reject(self) -> None:
        """Rejects the request and closes the link."""
        with self:
            self._send_rejection()

    @defer_close
    def _send_rejection(self) -> None:
        call_verb("rdma_reject", self.handle, ffi.NULL, 0)


class Listener(CmIdentifier):
    """Listens for RC, UD or XRC_RECV requests. `port=0` binds a free port; see `self.port`."""

    def __init__(
        self, host: str = "0.0.0.0", port: int = 0, kind: QPType = QPType.RC, backlog: int = 128
    ) -> None:
        if kind not in (QPType.RC, QPType.UD, QPType.XRC_RECV):
            raise ValueError(f"kind must be RC, UD or XRC_RECV, not {kind.name}")
        address = SocketAddress(host, port)
        super().__init__(create_bound_id(kind, address), kind)
        with self._close_on_failure():
            call_verb("rdma_listen", self.handle, backlog, detail=address.text)
        self.port = convert_from_network_order(lib.rdma_get_src_port(self.handle), 2)

    def get_request(self, timeout: float = DEFAULT_TIMEOUT) -> IncomingLink:
        """Returns the next request, to accept or reject. The link outlives the listener."""
        name = f"port {self.port}"
        request = self._wait_for_event(
            "rdma_listen", name, Deadline(timeout), CmEventType.CONNECT_REQUEST
        )
        return IncomingLink(request, self.type, name)


def resolve(
    host: str,
    port: int,
    kind: QPType = QPType.RC,
    *,
    source: str | None = None,
    tos: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> OutgoingLink:
    """Resolves the device and path to a listener, for an RC, UD or XRC_SEND QP.

    `source` is the local address to use, which selects the device. `tos` is the type of service,
    from which rdma_cm derives the traffic class and service level of both endpoints.
    """
    if kind not in (QPType.RC, QPType.UD, QPType.XRC_SEND):
        raise ValueError(f"kind must be RC, UD or XRC_SEND, not {kind.name}")
    deadline = Deadline(timeout)
    local = SocketAddress(source, 0) if source else None
    peer = SocketAddress(host, port, local.family if local else socket.AF_UNSPEC)
    local = local or SocketAddress("0.0.0.0" if peer.family == socket.AF_INET else "::", 0)
    link = OutgoingLink(create_bound_id(kind, local), kind, peer.text)
    with link._close_on_failure():
        link._resolve_path(peer, tos, deadline)
    return link
