"""The verbs side of one endpoint: the runner's queues and loop, without their control channel."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Final

from msgspec.structs import replace

from verbs_cffi import emulator
from verbs_cffi.compat.pingpong.address_record import NO_GID, AddressRecord
from verbs_cffi.compat.pingpong.buffer import MessageBuffer
from verbs_cffi.compat.pingpong.flags import PingpongOptions
from verbs_cffi.coordinator.planning.resolve import resolve_case
from verbs_cffi.coordinator.planning.validation import apply_defaults
from verbs_cffi.model.port import Gid
from verbs_cffi.model.protocol import ConnectionInfo, EndpointPlan, PortSelector
from verbs_cffi.shim import Endpoint, Link, Loop, Role, Spec
from verbs_cffi.verbs import Access, VerbsError, XrcDomain
from verbs_cffi.worker.errors import StepError, UnsupportedError
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.direct_connector import DirectConnector, generate_psn
from verbs_cffi.worker.transport.factories import create_queues
from verbs_cffi.worker.transport.queues import QueueSet

XRC_DOMAIN_FILE: Final = "/tmp/xrc_domain"
"""Shared by all clients: rdma-core's xsrq server sends to each through the others' QPs."""


class PingpongEndpoint:
    """Registers every resource that it creates with `cleanup`."""

    def __init__(
        self, options: PingpongOptions, cleanup: ExitStack, print_warning: Callable[[str], None]
    ) -> None:
        self._options, self._cleanup, self._print_warning = options, cleanup, print_warning
        self._context = context = DeviceContext(
            PortSelector(device=options.case.device, ib_port=options.case.ib_port)
        )
        cleanup.callback(context.close)
        self.port = context.port
        self.is_emulated = self.port.device == emulator.DEVICE
        self.case = resolve_case(apply_defaults(options.case, self.is_emulated), [self.port])
        if options.variant == "xsrq" and not options.is_server:
            self._open_xrc_domain()
        self.buffer = MessageBuffer(context, self.case, options.is_initiator)
        self._queues = self._create_queues()
        self._psns = [generate_psn() for _ in range(self.case.qps)]
        self._links: list[Link] = []

    def build_record(self, index: int, gid: Gid | None) -> AddressRecord:
        queues = self._queues
        return AddressRecord(
            lid=self._context.lid,
            qpn=queues.receive_qps[index].number,
            psn=self._psns[index],
            gid=gid.raw if gid else NO_GID,
            send_qpn=queues.send_qps[index].number,
            srqn=queues.srq_number,
        )

    def connect_next_qp(self, peer: AddressRecord, gid: Gid | None) -> None:
        """Connects the next QP, or pair of XRC QPs, to `peer`."""
        index = len(self._links)
        send_qp, receive_qp = self._queues.send_qps[index], self._queues.receive_qps[index]
        # Outside XRC the two are one QP, and the second entry replaces the first.
        numbers = {receive_qp: peer.send_qpn, send_qp: peer.qpn}
        plan = EndpointPlan(case=self.case, is_server=False, gid_index=gid.index if gid else None)
        qps = dict.fromkeys(numbers, Access.NONE)
        connector = DirectConnector(self._context, plan, qps, self._cleanup, self._psns[index])
        remote_info = ConnectionInfo(
            lid=peer.lid,
            gid=None if peer.gid == NO_GID else peer.gid,
            psn=peer.psn,
            qp_numbers=tuple(numbers.values()),
            buffers=(),
        )
        for _ in connector.connect(remote_info):
            pass  # it yields so that a worker can interleave several endpoints
        destination = connector.destinations.get(send_qp)
        handle = destination.address_handle if destination else None
        self._links.append(Link(send_qp, receive_qp, handle, peer.qpn, peer.srqn))

    def build_requests(self) -> None:
        """Builds the requests and posts the receives, once every QP is connected."""
        case, queues, ring = self.case, self._queues, self.buffer.ring
        spec = Spec(
            roles=Role.PING if self._options.is_initiator else Role.ECHO,
            size=case.size,
            stride=0,  # all QPs share the one message
            timeout_ns=round(case.timeout * 1e9),
            source=ring,
            sink=ring,
            links=self._links,
            qp_type=queues.qp_type,
            is_reliable=case.transport_traits.is_reliable,
            header_bytes=case.transport_traits.receive_header_bytes,
            tx_depth=case.tx_depth,
            rx_depth=case.rx_depth,
            cq_mod=case.cq_mod,
            in_flight=case.qps,
            new_send=case.new_send,
            is_inline=case.size <= case.inline,
            send_cq=queues.send_cq,
            receive_cq=queues.receive_cq,
            srq=queues.srq,
            timestamp_cq=queues.receive_cq if case.timestamps else None,
        )
        self.loop_endpoint = Endpoint(spec)
        self.loop_endpoint.post_receives()

    def run(self, monitored_fds: Sequence[int], check_abort: Callable[[], None]) -> None:
        """Calls `check_abort` whenever one of `monitored_fds` may be readable."""
        context = self._context
        channels = [context.get_completion_channel(0)] if self.case.events else []
        loop = Loop([self.loop_endpoint], channels, [*monitored_fds, context.device.async_fd])
        self.loop_endpoint.begin_repeat(self.case.iters)
        while not loop.run():
            if async_errors := context.read_async_errors():
                raise StepError("; ".join(async_errors))
            check_abort()

    def _open_xrc_domain(self) -> None:
        try:
            self._context.xrc_domain = XrcDomain(self._context.device, XRC_DOMAIN_FILE)
        except VerbsError:
            raise
        except OSError as error:
            self._print_warning(
                f"cannot open {XRC_DOMAIN_FILE} ({error.strerror}), so an rdma-core server with"
                " several clients will not reach this one"
            )

    def _create_queues(self) -> QueueSet:
        try:
            return create_queues(
                self._context,
                self.case,
                is_server=False,
                thread_index=0,
                cleanup=self._cleanup,
                send_heartbeat=_skip_heartbeat,
                with_control_qp=False,
            )
        except UnsupportedError as error:
            if error.key != "inline":
                raise
        self.case = replace(self.case, inline=0)
        return self._create_queues()


def _skip_heartbeat() -> None:
    """A pingpong has no coordinator to send heartbeats to."""
