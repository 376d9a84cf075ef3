"""An `rdma_cm_id`, its addresses and its events."""

import errno
import os
import socket
import struct
from enum import IntEnum
from typing import NamedTuple

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.deadline import Deadline
from verbs_cffi.verbs.enums import QPType
from verbs_cffi.verbs.errors import CData, VerbsError, call_verb, create_handle
from verbs_cffi.verbs.lifetime import RootResource, defer_close
from verbs_cffi.verbs.paths import Path, check_field_range, parse_address_vector

_PORT_SPACES = {
    QPType.RC: lib.RDMA_PS_TCP,
    QPType.UD: lib.RDMA_PS_UDP,
    QPType.XRC_SEND: lib.RDMA_PS_IB,
    QPType.XRC_RECV: lib.RDMA_PS_IB,
}
_SOCKADDR_STORAGE_BYTES = 128


class CmEventType(IntEnum):
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11


_REFUSED = "no listener for this QP type, or the listener rejected the request"
_EVENT_ERRORS: dict[int, tuple[int, str]] = {
    CmEventType.ADDR_ERROR: (errno.EHOSTUNREACH, "no RDMA device has a route to the address"),
    CmEventType.ROUTE_ERROR: (errno.ENETUNREACH, "no path was found; check the subnet manager"),
    CmEventType.CONNECT_ERROR: (errno.ECONNABORTED, "the connection could not be completed"),
    CmEventType.UNREACHABLE: (errno.ECONNREFUSED, f"no response from the peer, {_REFUSED}"),
    CmEventType.REJECTED: (errno.ECONNREFUSED, _REFUSED),
    CmEventType.DISCONNECTED: (errno.ECONNRESET, "the peer disconnected"),
    CmEventType.DEVICE_REMOVAL: (errno.ENODEV, "the device was removed"),
}
_TIMEOUT_REASONS = {
    "rdma_resolve_addr": "no ARP or neighbour discovery reply",
    "rdma_resolve_route": "no path record from the subnet manager",
    "rdma_listen": "no connection request",
    "rdma_disconnect": "the peer did not disconnect",
}


class CmTimeout(VerbsError, TimeoutError):
    """The expected rdma_cm event did not arrive within the timeout."""


class CmEvent(NamedTuple):
    """A copy of an acknowledged `rdma_cm_event`."""

    type: int
    status: int
    id: CData
    private_data: bytes
    qp_num: int
    max_rd_atomic: int = 0  # the local limits that the peer's request allows
    max_dest_rd_atomic: int = 0
    path: Path | None = None  # UD only
    qkey: int = 0


class SocketAddress:
    """A resolved host and port as a C `sockaddr`. IPv4 is preferred if `host` has both families."""

    def __init__(self, host: str, port: int, family: int = socket.AF_UNSPEC) -> None:
        self.text = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            candidates = socket.getaddrinfo(
                host, check_field_range("port", port, 16), family, socket.SOCK_STREAM
            )
        except socket.gaierror as error:
            raise VerbsError("getaddrinfo", errno.ENXIO, host, error.strerror or "") from None
        address_info = min(candidates, key=lambda candidate: candidate[0])
        self.family: int = address_info[0]
        address, _, *flow_and_scope = address_info[4]
        packed = socket.inet_pton(self.family, str(address).partition("%")[0])
        header = struct.pack("H", self.family) + port.to_bytes(2, "big")
        if self.family == socket.AF_INET:
            raw = header + packed + bytes(8)
        else:
            raw = header + bytes(4) + packed + struct.pack("I", flow_and_scope[1])
        self.length = len(raw)
        self._storage = ffi.new(f"char[{_SOCKADDR_STORAGE_BYTES}]", raw)
        self.pointer = ffi.cast("struct sockaddr *", self._storage)


def create_bound_id(qp_type: QPType, address: SocketAddress) -> CData:
    """Creates an ID bound to `address`.

    Only rdma_create_ep can select XRC, and with RAI_PASSIVE it only binds.
    """
    info, id_pointer = ffi.new("struct rdma_addrinfo *"), ffi.new("struct rdma_cm_id **")
    info.ai_flags, info.ai_family = lib.RAI_PASSIVE, address.family
    info.ai_qp_type, info.ai_port_space = qp_type, _PORT_SPACES[qp_type]
    info.ai_src_addr, info.ai_src_len = address.pointer, address.length
    call_verb("rdma_create_ep", id_pointer, info, ffi.NULL, ffi.NULL, detail=address.text)
    return id_pointer[0]


class CmIdentifier(RootResource):
    """An `rdma_cm_id` with a dedicated event channel, so that waits on IDs are independent."""

    _destructor = "rdma_destroy_id"

    def __init__(self, handle: CData, qp_type: QPType) -> None:
        self._channel: CData = None
        super().__init__(handle)
        self.type = qp_type
        with self._close_on_failure():
            self._channel = create_handle("rdma_create_event_channel")
            call_verb("rdma_migrate_id", handle, self._channel)
            os.set_blocking(self.fileno(), False)

    @defer_close
    def fileno(self) -> int:
        """Returns a descriptor that is readable while an event, such as a request, is pending."""
        _ = self.handle
        return int(self._channel.fd)

    def _wait_for_event(
        self, verb: str, detail: str, deadline: Deadline, *expected_types: CmEventType
    ) -> CmEvent:
        """Returns the next event in `expected_types`. Raises on an error event or a timeout."""
        while event := deadline.read_when_ready(self.fileno, self._read_event):
            # iWARP reports a reset as DISCONNECTED with a nonzero status; accept it.
            if event.type in expected_types and (
                not event.status or event.type == CmEventType.DISCONNECTED
            ):
                return event
            if event.type in _EVENT_ERRORS or event.type in expected_types:
                code, remedy = _EVENT_ERRORS.get(event.type, (errno.EIO, ""))
                raise VerbsError(verb, -event.status if event.status < 0 else code, detail, remedy)
        reason = _TIMEOUT_REASONS.get(verb, "no response from the peer")
        remedy = f"{reason} within timeout={deadline.timeout:g}s"
        raise CmTimeout(verb, errno.ETIMEDOUT, detail, remedy)

    @defer_close
    def _read_event(self) -> CmEvent:
        _ = self.handle
        raw = ffi.new("struct rdma_cm_event **")
        call_verb("rdma_get_cm_event", self._channel, raw)
        try:
            return _copy_event(raw[0], self.type)
        finally:
            lib.rdma_ack_cm_event(raw[0])

    def _destroy_handle(self, handle: CData) -> None:
        try:
            super()._destroy_handle(handle)
        finally:
            if self._channel:
                lib.rdma_destroy_event_channel(self._channel)


def _copy_event(event: CData, qp_type: QPType) -> CmEvent:
    c_type = "struct rdma_ud_param *" if qp_type == QPType.UD else "struct rdma_conn_param *"
    parameters = ffi.cast(c_type, lib.vc_get_event_parameters(event))
    data = (
        ffi.buffer(parameters.private_data, parameters.private_data_len)[:]
        if parameters.private_data
        else b""
    )
    common_fields = event.event, event.status, event.id, data, parameters.qp_num
    if qp_type == QPType.UD:
        return CmEvent(
            *common_fields, path=parse_address_vector(parameters.ah_attr), qkey=parameters.qkey
        )
    return CmEvent(*common_fields, parameters.initiator_depth, parameters.responder_resources)
