"""One endpoint of a connection, with an EndpointThread for each of its threads."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Final

from verbs_cffi.model.buffer_layout import split_qps
from verbs_cffi.model.protocol import ConnectionInfo, EndpointPlan, NegotiatedPath
from verbs_cffi.model.sample import Sample
from verbs_cffi.shim import CONTROL_BYTES, Endpoint
from verbs_cffi.verbs import Access, BaseQueuePair
from verbs_cffi.worker.execution.endpoint_thread import EndpointThread
from verbs_cffi.worker.memory.arena import Arena
from verbs_cffi.worker.memory.message_buffers import MessageBuffers, MismatchError
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.direct_connector import DirectConnector
from verbs_cffi.worker.transport.factories import create_queues
from verbs_cffi.worker.transport.queues import Destinations, get_qp_access
from verbs_cffi.worker.transport.scheduler import Task
from verbs_cffi.worker.transport.send_queue_groups import SendQueueGroup
lazy from verbs_cffi.worker.transport.cm_connector import CmConnector

_GPU_RETRY_DELAYS_SECONDS: Final = (0.001, 0.005, 0.005)


class WorkerEndpoint:
    def __init__(self, plan: EndpointPlan, send_heartbeat: Callable[[], None]) -> None:
        self.plan, self._send_heartbeat = plan, send_heartbeat
        self.threads: list[EndpointThread] = []
        self._peer: ConnectionInfo | None = None
        self._destinations: Destinations = {}
        self.negotiated_path: NegotiatedPath | None = None

    @property
    def loop_endpoints(self) -> list[Endpoint]:
        """Empty for a passive target."""
        return [thread.loop_endpoint for thread in self.threads if thread.loop_endpoint]

    @property
    def is_in_order(self) -> bool:
        """Whether the last byte of a write to this endpoint is guaranteed to be written last."""
        case = self.plan.case
        if not (case.op == "write" and case.is_echoed and case.transport_traits.is_ordered):
            return False
        queue_sets = (thread.queues for thread in self.threads if thread.queues)
        return all(qp.data_in_order() for queues in queue_sets for qp in queues.receive_qps)

    def prepare_memcpy(self, arena: Arena) -> None:
        """Replaces `prepare_resources` and `connect` for op=memcpy."""
        for thread_index in range(self.plan.case.threads):
            buffers = MessageBuffers(self.plan, thread_index, 1, arena)
            self.threads.append(EndpointThread(self.plan, thread_index, buffers))

    def prepare_resources(
        self,
        context: DeviceContext,
        data_arena: Arena,
        control_arena: Arena | None,
        cleanup: ExitStack,
        send_group: SendQueueGroup,
    ) -> ConnectionInfo:
        """Creates each thread's queues and buffers, and returns what the peer needs to connect."""
        plan, case = self.plan, self.plan.case
        qps: dict[BaseQueuePair, Access] = {}
        remote_buffers = []
        for thread_index, qp_count in enumerate(split_qps(case)):
            queues = create_queues(
                context,
                case,
                plan.is_server,
                thread_index,
                cleanup,
                self._send_heartbeat,
                send_group=send_group,
            )
            buffers = MessageBuffers(plan, thread_index, qp_count, data_arena)
            control_buffer = control_arena.allocate_buffer(CONTROL_BYTES) if control_arena else None
            self.threads.append(EndpointThread(plan, thread_index, buffers, queues, control_buffer))
            remote_buffers.append(buffers.get_remote_buffer(queues.srq_number))
            qps |= dict.fromkeys(queues.data_qps, get_qp_access(case))
            if queues.control_qp:
                qps[queues.control_qp] = Access.NONE
        self._connector = self._create_connector(context, qps, cleanup)
        return self._connector.get_connection_info(tuple(remote_buffers))

    def connect(self, peer: ConnectionInfo) -> Task:
        self._peer = peer
        yield from self._connector.connect(peer)
        self._destinations = self._connector.destinations
        self.negotiated_path = self._connector.negotiated_path

    def build_work_requests(self, polls_last_byte: bool) -> None:
        for thread_index, thread in enumerate(self.threads):
            remote_buffer = self._peer.buffers[thread_index] if self._peer else None
            thread.build_work_requests(remote_buffer, self._destinations, polls_last_byte)
            self._send_heartbeat()

    def fill_buffers(self, run_number: int) -> None:
        for thread in self.threads:
            thread.buffers.fill_slots(run_number)
            self._send_heartbeat()

    def get_samples(self) -> tuple[Sample, ...]:
        return tuple(thread.get_sample() for thread in self.threads)

    def verify_data(self, peer_samples: Sequence[Sample]) -> None:
        for thread, peer_sample in zip(self.threads, peer_samples, strict=True):
            self._verify_thread(thread, peer_sample)
            self._send_heartbeat()

    def request_stop(self) -> None:
        for loop_endpoint in self.loop_endpoints:
            loop_endpoint.request_stop()

    def _verify_thread(self, thread: EndpointThread, peer_sample: Sample) -> None:
        """No completion proves that a write has crossed PCIe to a GPU, so a mismatch is retried."""
        is_on_gpu = self.plan.case.memory_traits.is_on_gpu
        for delay in _GPU_RETRY_DELAYS_SECONDS if is_on_gpu else ():
            with suppress(MismatchError):
                return thread.verify_data(peer_sample, self._send_heartbeat)
            time.sleep(delay)
            self._send_heartbeat()
        return thread.verify_data(peer_sample, self._send_heartbeat)

    def _create_connector(
        self, context: DeviceContext, qps: dict[BaseQueuePair, Access], cleanup: ExitStack
    ) -> DirectConnector | CmConnector:
        if self.plan.case.connect == "rdma_cm":
            return CmConnector(context, self.plan, qps, cleanup, self._send_heartbeat)
        return DirectConnector(context, self.plan, qps, cleanup)
