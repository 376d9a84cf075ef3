"""Connects an endpoint's QPs through rdma_cm, one at a time.

An RC client and an XRC send QP connect, and their peers accept. A UD QP does both, because only
the connecting side resolves a path.
"""

import struct
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Final

from verbs_cffi.model.protocol import ConnectionInfo, EndpointPlan, NegotiatedPath, RemoteBuffer
from verbs_cffi.verbs import Access, BaseQueuePair, Destination, QPType, cm
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.direct_connector import generate_psn
from verbs_cffi.worker.transport.scheduler import Task

_PRIVATE_DATA: Final = struct.Struct("!II")
"""Of a connection request: the listener's token (`ConnectionInfo.psn`) and the QP's index."""
_GRACE_PERIOD_SECONDS: Final = 1.0
"""Lets the coordinator report an unresponsive peer before the connections to it time out."""
_MIN_RESOLVE_TIMEOUT_SECONDS: Final = 0.25


class CmConnector:
    """`qps` maps each QP to its remote access flags, in pairing order."""

    def __init__(
        self,
        context: DeviceContext,
        plan: EndpointPlan,
        qps: Mapping[BaseQueuePair, Access],
        cleanup: ExitStack,
        send_heartbeat: Callable[[], None],
    ) -> None:
        self._context, self._plan, self._qps = context, plan, qps
        self._cleanup, self._send_heartbeat = cleanup, send_heartbeat
        self._token = generate_psn()
        self._local_address = self._add_scope_id(plan.address)
        self._listeners = {
            qp_type: cleanup.enter_context(cm.Listener(self._local_address, kind=qp_type))
            for qp_type in dict.fromkeys(qp.type for qp in qps if self._should_accept(qp))
        }
        self.destinations: dict[BaseQueuePair, Destination] = {}
        self.negotiated_path: NegotiatedPath | None = None

    def get_connection_info(self, buffers: tuple[RemoteBuffer, ...]) -> ConnectionInfo:
        listeners = (self._listeners.get(qp.type) for qp in self._qps)
        return ConnectionInfo(
            psn=self._token,
            address=self._plan.address,
            ports=tuple(listener.port if listener else 0 for listener in listeners),
            buffers=buffers,
        )

    def connect(self, peer: ConnectionInfo) -> Task:
        for qp_index, (qp, remote_port) in enumerate(zip(self._qps, peer.ports, strict=True)):
            links: list[cm.OutgoingLink | cm.IncomingLink] = []
            if remote_port:
                remote_address = self._add_scope_id(peer.address)
                links.append((yield from self._resolve_route(remote_address, remote_port, qp)))
                self._start_link(links[-1], qp, _PRIVATE_DATA.pack(peer.psn, qp_index))
            if self._should_accept(qp):
                links.append((yield from self._wait_for_request(qp, qp_index)))
                self._start_link(links[-1], qp, b"")
            for link in links:
                yield from self._wait_for_event(link.finish, link.fileno())
            self._record_path(links[0], qp)
            yield None

    def _should_accept(self, qp: BaseQueuePair) -> bool:
        return self._plan.is_server if qp.type == QPType.RC else qp.type != QPType.XRC_SEND

    def _add_scope_id(self, address: str) -> str:
        """Appends the local interface index, which a link-local address requires."""
        if not address.startswith("fe80:"):
            return address
        entries = self._context.device.gids(self._context.port.number)
        scope_ids = (entry.ifindex for entry in entries if entry.gid_index == self._plan.gid_index)
        return f"{address}%{next(scope_ids, 0)}"

    def _resolve_route(self, address: str, port: int, qp: BaseQueuePair) -> Task[cm.OutgoingLink]:
        """Blocks only on the kernel and the subnet manager, never on another worker."""
        case = self._plan.case
        tos = None if "traffic_class" in self._plan.cm_selected_keys else case.traffic_class
        # No heartbeat is sent during an attempt, so each of the two gets half of the timeout.
        timeout = max(case.timeout / 2, _MIN_RESOLVE_TIMEOUT_SECONDS)
        resolve = partial(cm.resolve, address, port, qp.type, source=self._local_address, tos=tos)
        try:
            return self._register_cleanup(resolve(timeout=timeout))
        except cm.CmTimeout:
            yield None
        return self._register_cleanup(resolve(timeout=timeout))

    def _wait_for_request(self, qp: BaseQueuePair, qp_index: int) -> Task[cm.IncomingLink]:
        listener = self._listeners[qp.type]
        prefix = _PRIVATE_DATA.pack(self._token, qp_index)

        def get_matching_request(timeout: float) -> cm.IncomingLink:
            while not (link := listener.get_request(timeout)).private_data.startswith(prefix):
                link.reject()
            return link

        link = yield from self._wait_for_event(get_matching_request, listener.fileno())
        return self._register_cleanup(link)

    def _wait_for_event[T](self, poll_event: Callable[..., T], descriptor: int) -> Task[T]:
        timeout = self._plan.case.timeout
        deadline = time.monotonic() + timeout + _GRACE_PERIOD_SECONDS
        while True:
            try:
                return poll_event(timeout=0)
            except cm.CmTimeout as error:
                if time.monotonic() > deadline:
                    error.remedy = (
                        f"no rdma_cm event from the peer within timeout={timeout:g}s;"
                        " the link may be down"
                    )
                    raise
            yield descriptor

    def _register_cleanup[T: cm.Link](self, link: T) -> T:
        self._cleanup.callback(self._send_heartbeat)
        self._cleanup.enter_context(link)
        return link

    def _start_link(
        self, link: cm.OutgoingLink | cm.IncomingLink, qp: BaseQueuePair, private_data: bytes
    ) -> None:
        link.attach(qp, self._build_settings(qp))
        link.start(private_data)

    def _build_settings(self, qp: BaseQueuePair) -> cm.Settings:
        plan, case = self._plan, self._plan.case
        settings = cm.Settings(
            # On iWARP a read response requires remote write access, so keep rdma_cm's flags.
            access=None if plan.is_iwarp else self._qps[qp],
            max_rd_atomic=case.rd_atomic,
            max_dest_rd_atomic=case.rd_atomic,
            timeout=case.qp_timeout,
            retry=case.retry,
            mtu=case.mtu,
            pkey_index=plan.pkey_index,
            sl=case.sl,
            traffic_class=case.traffic_class,
            hop_limit=case.hop_limit,
            flow_label=case.flow_label,
        )
        return settings._replace(**dict.fromkeys(plan.cm_selected_keys))  # type: ignore[arg-type]

    def _record_path(self, link: cm.Link, qp: BaseQueuePair) -> None:
        if isinstance(link, cm.OutgoingLink) and not qp.type.is_connected:
            self.destinations[qp] = destination = link.destination(self._context.pd)
            self._cleanup.enter_context(destination.address_handle)
        if (path := link.path) and not self.negotiated_path:
            self.negotiated_path = NegotiatedPath(
                ib_port=path.port,
                gid_index=None if path.gid is None else path.gid_index,
                mtu=link.mtu or self._plan.case.mtu,
                sl=path.sl,
                traffic_class=0 if path.gid is None else path.traffic_class,
            )
