"""One thread of an endpoint. Builds the timed loop's endpoint from its queues and buffers."""

from collections.abc import Callable
from typing import Final

from verbs_cffi.model import buffer_layout
from verbs_cffi.model.protocol import EndpointPlan, RemoteBuffer, RunRequest
from verbs_cffi.model.sample import Sample
from verbs_cffi.shim import ControlSpec, Endpoint, Link, Ring, Role, Spec
from verbs_cffi.verbs import DEFAULT_QKEY, BaseQueuePair, Opcode
from verbs_cffi.worker.memory.arena import ArenaBuffer
from verbs_cffi.worker.memory.message_buffers import MessageBuffers
from verbs_cffi.worker.transport.queues import OPCODES, Destinations, QueueSet

_SEQUENCE_BYTES: Final = 4
_RESPONDER_GRACE_PERIOD_SECONDS: Final = 1.0
"""Added to a responder's timeout, so that the initiator reports the failure first."""


class EndpointThread:
    """`queues` is None for op=memcpy, and `loop_endpoint` for a passive one-sided target."""

    def __init__(
        self,
        plan: EndpointPlan,
        thread_index: int,
        buffers: MessageBuffers,
        queues: QueueSet | None = None,
        control_buffer: ArenaBuffer | None = None,
    ) -> None:
        self._plan, self._case = plan, plan.case
        self._roles = buffer_layout.get_endpoint_roles(plan.case, plan.is_server)
        self._qp_count = buffer_layout.split_qps(plan.case)[thread_index]
        self._thread_index, self._control_buffer = thread_index, control_buffer
        self.buffers, self.queues = buffers, queues
        self.loop_endpoint: Endpoint | None = None

    def build_work_requests(
        self, remote_buffer: RemoteBuffer | None, destinations: Destinations, polls_last_byte: bool
    ) -> None:
        """Builds the work requests and posts the receives."""
        spec = self._build_base_spec()
        if self.queues and remote_buffer:
            spec = self._add_traffic_fields(spec, polls_last_byte)
            spec = self._add_queue_fields(spec, self.queues, remote_buffer, destinations)
        if spec.roles:
            self.loop_endpoint = Endpoint(spec)
            self.loop_endpoint.post_receives()

    def begin_repeat(self, request: RunRequest, report_fd: int, endpoint_index: int) -> None:
        if self.loop_endpoint:
            self.loop_endpoint.begin_repeat(
                request.length.iters * self._qp_count,
                run_number=request.run_number,
                seed=self.buffers.expected_seed,
                duration_ns=request.length.duration_ns,
                sample_ns=request.length.sample_ns,
                report_ns=request.length.report_ns,
                report_fd=report_fd,
                endpoint_index=endpoint_index,
                thread_index=self._thread_index,
            )

    def get_sample(self) -> Sample:
        return self.loop_endpoint.get_sample() if self.loop_endpoint else Sample()

    def verify_data(self, peer_sample: Sample, send_heartbeat: Callable[[], None]) -> None:
        """Verifies the slots after a run, except those that the loop has already verified."""
        case, roles, buffers = self._case, self._roles, self.buffers
        if case.is_atomic and roles.is_target:
            buffers.verify_atomic_targets(peer_sample.posted)
        if case.verify == "every":
            return
        if case.is_atomic:
            buffers.verify_atomic_results(self.get_sample().posted)
        elif case.op == "read" or not case.uses_device:
            slots = buffers.list_written_slots(self.get_sample().posted)
            buffers.verify_slots(slots, range(case.size))
        elif roles.has_receive_queue and self.loop_endpoint:
            spec = self.loop_endpoint.spec
            byte_range = range(spec.sequence_bytes, case.size - spec.polls_last_byte)
            buffers.verify_slots(self.loop_endpoint.get_filled_slots(), byte_range)
        elif roles.is_target:
            slots = buffers.list_written_slots(peer_sample.posted)
            if case.is_reliable:
                buffers.verify_slots(slots, range(case.size))
            else:
                buffers.verify_unacknowledged_writes(slots, send_heartbeat)

    def _build_base_spec(self) -> Spec:
        case, loop_roles = self._case, self._get_loop_roles()
        offered_load = case.rate if case.uses_device else None
        message_rate = offered_load.get_messages_per_second(case.size) if offered_load else 0
        interval = case.qps / self._qp_count / message_rate if message_rate else 0.0
        # Under an offered load, add the expected time between two completions.
        timeout = case.timeout + interval * self._qp_count * max(case.post_list, case.cq_mod)
        if loop_roles in (Role.RECEIVE, Role.ECHO):
            timeout += _RESPONDER_GRACE_PERIOD_SECONDS
        return Spec(
            roles=loop_roles,
            size=case.size,
            stride=self.buffers.stride,
            timeout_ns=min(round(timeout * 1e9), 1 << 62),
            source=self.buffers.source,
            sink=self.buffers.sink,
            verify_every=case.verify == "every",
            interval_ns=interval * 1e9,
        )

    def _get_loop_roles(self) -> Role:
        case, roles = self._case, self._roles
        if not case.uses_device:
            return Role.COPY
        if case.is_stream:
            return Role(Role.SEND * roles.is_initiator | Role.RECEIVE * roles.has_receive_queue)
        if self._plan.is_server:
            return Role.ECHO if case.is_echoed else Role.NONE
        return Role.PING

    def _add_traffic_fields(self, spec: Spec, polls_last_byte: bool) -> Spec:
        case, traits = self._case, self._case.transport_traits
        needs_immediate = case.op == "write" and case.is_echoed and not polls_last_byte
        can_lose_pings = case.is_echoed and not traits.is_reliable
        return spec._replace(
            is_reliable=traits.is_reliable,
            header_bytes=traits.receive_header_bytes,
            opcode=Opcode.RDMA_WRITE_WITH_IMM if needs_immediate else OPCODES[case.op],
            tx_depth=case.tx_depth,
            rx_depth=case.rx_depth if self._roles.has_receive_queue and not polls_last_byte else 0,
            post_list=case.post_list if case.is_stream else 1,
            cq_mod=case.cq_mod,
            credit_window=buffer_layout.get_credit_window(case, self._plan.is_iwarp),
            sequence_bytes=min(case.size, _SEQUENCE_BYTES) if can_lose_pings else 0,
            new_send=case.new_send,
            uses_mlx5dv=case.data_path == "mlx5dv",
            is_inline=case.size <= case.inline and not case.is_fetch,
            polls_last_byte=polls_last_byte,
        )

    def _add_queue_fields(
        self, spec: Spec, queues: QueueSet, remote_buffer: RemoteBuffer, destinations: Destinations
    ) -> Spec:
        def build_link(send_qp: BaseQueuePair | None, receive_qp: BaseQueuePair | None) -> Link:
            if send_qp and (destination := destinations.get(send_qp)):
                return Link(send_qp, receive_qp, destination.address_handle, destination.qp_num)
            return Link(send_qp, receive_qp, remote_srq_num=remote_buffer.srq_number)

        no_qps = [None] * queues.qp_count
        send_qps, receive_qps = queues.send_qps or no_qps, queues.receive_qps or no_qps
        timestamp_cq = queues.receive_cq if self._roles.has_receive_queue else queues.send_cq
        control = None
        if queues.control_cq and (buffer := self._control_buffer):
            control = ControlSpec(
                link=build_link(queues.control_qp, queues.control_qp),
                cq=queues.control_cq,
                buffer=Ring(buffer.view, buffer.address, buffer.lkey),
                is_initiator=not self._plan.is_server,
            )
        # A send addresses no remote slot, so its slot count only sets the length of the ring.
        slot_count = spec.source.slot_count if self._case.is_send else remote_buffer.slot_count
        return spec._replace(
            qp_type=queues.qp_type,
            remote=Ring(
                address=remote_buffer.address, key=remote_buffer.rkey, slot_count=slot_count
            ),
            links=list(map(build_link, send_qps, receive_qps, strict=True)),
            qkey=next((destination.qkey for destination in destinations.values()), DEFAULT_QKEY),
            send_cq=queues.send_cq if self._roles.is_initiator else None,
            receive_cq=queues.receive_cq if spec.rx_depth else None,
            srq=queues.srq,
            timestamp_cq=timestamp_cq if self._case.timestamps else None,
            control=control,
            confirmation=self.buffers.get_confirmation_spec(),
        )
