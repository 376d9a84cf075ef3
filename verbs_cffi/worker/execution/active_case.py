"""The current case of a worker. Runs each phase on all of its endpoints."""

import errno
import resource
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Final, NamedTuple, Self

from verbs_cffi.model import buffer_layout, protocol
from verbs_cffi.model.confirmation import plan_confirmations
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.measurement import CpuTime
from verbs_cffi.model.result import Metadata
from verbs_cffi.shim import CONTROL_BYTES, LoopError
from verbs_cffi.verbs import Access, VerbsError
from verbs_cffi.worker.coordinator_channel import CoordinatorChannel
from verbs_cffi.worker.errors import StepError
from verbs_cffi.worker.execution.endpoint import WorkerEndpoint
from verbs_cffi.worker.execution.thread_runner import ThreadRunner
from verbs_cffi.worker.host.affinity import ALLOWED_CPUS, format_cpu_list, select_cpus
from verbs_cffi.worker.host.port_counters import PortCounters
from verbs_cffi.worker.memory.allocation import Allocation, AllocationSpec
from verbs_cffi.worker.memory.arena import Arena, get_region_access
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.scheduler import run_tasks
from verbs_cffi.worker.transport.send_queue_groups import assign_send_queue_groups
lazy from verbs_cffi.worker.execution.counter_reporter import CounterReporter

_COUNTER_REPORTS_PER_INTERVAL: Final = 10
_MIN_COUNTER_REPORT_SECONDS: Final = 0.01


class ActiveCase:
    def __init__(
        self,
        request: protocol.PrepareRequest,
        contexts: Mapping[int, DeviceContext],
        channel: CoordinatorChannel,
    ) -> None:
        self._prepare_request, self._channel = request, channel
        self._case = case = request.endpoints[0].case
        context_ids = {plan.context for plan in request.endpoints if case.uses_device}
        self._contexts = {context_id: contexts[context_id] for context_id in sorted(context_ids)}
        self._cleanup = ExitStack()
        self._endpoints: list[WorkerEndpoint] = []
        self._data_allocations: dict[DeviceContext, Allocation] = {}
        self._async_error: str | None = None
        self.current_endpoint_index: int | None = None
        """The endpoint being processed, to which a failure is attributed."""

    def prepare_endpoints(self) -> protocol.PrepareResponse:
        case, request, contexts = self._case, self._prepare_request, self._contexts.values()
        nic_local_cpus = next((context.nic_local_cpus for context in contexts), frozenset())
        self._affinity = affinity = select_cpus(
            case.cpu, case.threads, request.local_rank, request.local_worker_count, nic_local_cpus
        )
        affinity.apply_to_thread()  # before allocating, because NUMA placement is first-touch
        for context in contexts:
            context.begin_case(affinity.cpus)
        infos = self._prepare_with_retry() if case.uses_device else self._prepare_memcpy()
        return protocol.PrepareResponse(
            connection_infos=tuple(infos),
            cpus=format_cpu_list(affinity.cpus) if affinity.is_bound else None,
            warnings=(*affinity.warnings, *self._iter_memory_warnings()),
            metadata=tuple(
                self._get_metadata(self._contexts[plan.context]) if case.uses_device else {}
                for plan in request.endpoints
            ),
        )

    def connect_endpoints(self, request: protocol.ConnectRequest) -> protocol.ConnectResponse:
        pairs = zip(self._endpoints, request.peers, strict=True)
        tasks = [endpoint.connect(peer) for endpoint, peer in pairs]
        for task_index in run_tasks(tasks, self._channel):
            self.current_endpoint_index = task_index
        return protocol.ConnectResponse(
            in_order=tuple(endpoint.is_in_order for endpoint in self._endpoints),
            paths=tuple(endpoint.negotiated_path for endpoint in self._endpoints),
        )

    def build_work_requests(self, request: protocol.BuildRequest) -> protocol.EmptyResponse:
        for endpoint, last_byte in zip(self._iterate_endpoints(), request.last_byte, strict=True):
            endpoint.build_work_requests(polls_last_byte=last_byte)
        contexts = list(self._contexts.values())
        self._runner = ThreadRunner(
            self._endpoints, contexts, self._affinity, self._channel, self._cleanup
        )
        if interval := self._case.interval_seconds:
            self._start_counter_reporter(interval)
        return protocol.EmptyResponse()

    def fill_buffers(self, request: protocol.FillRequest) -> protocol.EmptyResponse:
        for endpoint in self._iterate_endpoints():
            endpoint.fill_buffers(request.run_number)
        return protocol.EmptyResponse()

    def run_repeat(self, request: protocol.RunRequest) -> protocol.RunResponse:
        for context in self._contexts.values():
            context.counters.begin_traffic()
        self._start_usage = _CpuUsage.take_snapshot()
        try:
            self._runner.run(request)
        except LoopError as error:
            self.current_endpoint_index = next(
                index
                for index, endpoint in enumerate(self._endpoints)
                if error.endpoint in endpoint.loop_endpoints
            )
            raise StepError(str(error)) from None
        # A passive target's repeat ends with the VerifyRequest, after the peer has finished.
        self._stop_usage = _CpuUsage.take_snapshot() if self._runner.is_active else None
        return protocol.RunResponse(
            samples=tuple(endpoint.get_samples() for endpoint in self._endpoints)
        )

    def monitor_async_events(self) -> str | None:
        """Call after a run. Only the passive target of UC writes can detect that its link failed.

        On such a target, blocks until the next request, or returns an earlier async error.
        """
        if not (self._runner.is_active or self._case.is_reliable):
            try:
                self._runner.monitor_async_events()
            except (StepError, OSError) as error:
                self._async_error = str(error)
        return self._async_error

    def verify_repeat(self, request: protocol.VerifyRequest) -> protocol.VerifyResponse:
        if self._async_error:  # the coordinator sent this request before it received the error
            raise StepError(self._async_error)
        stop_usage = self._stop_usage or _CpuUsage.take_snapshot()
        if self._case.verify != "none":
            for endpoint, samples in zip(self._iterate_endpoints(), request.peers, strict=True):
                endpoint.verify_data(samples)
        return protocol.VerifyResponse(
            cpu=stop_usage.compute_delta(self._start_usage),
            counters=self._read_counters() if request.reads_counters else None,
        )

    def close(self) -> protocol.CloseResponse:
        with self._cleanup:
            contexts = list(self._contexts.values())
            return protocol.CloseResponse(
                counters=self._read_counters(),
                async_errors=tuple(
                    error for context in contexts for error in context.read_async_errors()
                ),
            )

    def _start_counter_reporter(self, interval_seconds: float) -> None:
        """ethtool's counters are read during traffic only if that preempts no timed thread."""
        timed_thread_count = self._case.threads * self._prepare_request.local_worker_count
        read_increments = partial(
            PortCounters.sample_increments, reads_ethtool=len(ALLOWED_CPUS) > timed_thread_count
        )
        reporter = CounterReporter(
            partial(self._read_counters, read_increments),
            self._channel,
            max(interval_seconds / _COUNTER_REPORTS_PER_INTERVAL, _MIN_COUNTER_REPORT_SECONDS),
            ALLOWED_CPUS.difference(self._affinity.cpus) or ALLOWED_CPUS,
        )
        self._cleanup.callback(reporter.close)

    def _read_counters(
        self,
        read_increments: Callable[[PortCounters], dict[str, int]] = PortCounters.read_increments,
    ) -> protocol.CounterReport:
        if not self._contexts:
            return protocol.CounterReport()
        counters = next(iter(self._contexts.values())).counters
        return protocol.CounterReport(
            deltas=read_increments(counters),
            has_retransmit_counters=counters.has_retransmit_counters,
        )

    def _iter_memory_warnings(self) -> Iterator[str]:
        case = self._case
        if case.gpu != AUTO and not case.memory_traits.is_on_gpu:
            yield f"gpu={case.gpu} has no effect with memory={case.memory}"
        for allocation in self._data_allocations.values():
            yield from allocation.warnings

    def _get_metadata(self, context: DeviceContext) -> Metadata:
        queue_metadata = context.thread_domains.get_metadata(self._case.threads)
        return {**queue_metadata, **self._data_allocations[context].metadata}

    def _iterate_endpoints(self) -> Iterator[WorkerEndpoint]:
        """Updates `current_endpoint_index` during the iteration."""
        for index, endpoint in enumerate(self._endpoints):
            self.current_endpoint_index = index
            yield endpoint
        self.current_endpoint_index = None

    def _prepare_memcpy(self) -> list[protocol.ConnectionInfo]:
        plan, case = self._prepare_request.endpoints[0], self._case
        size = buffer_layout.count_buffer_bytes(case, plan.is_server, plan.page_bytes)
        arena = Arena(None, AllocationSpec(case.memory, size), Access.NONE)
        self._cleanup.callback(arena.close)
        self._endpoints = [WorkerEndpoint(plan, self._channel.send_heartbeat)]
        self._endpoints[0].prepare_memcpy(arena)
        return []

    def _prepare_with_retry(self) -> list[protocol.ConnectionInfo]:
        try:
            return self._create_endpoints()
        except VerbsError as error:
            has_cache = any(context.has_cached_arenas for context in self._contexts.values())
            if error.errno != errno.ENOMEM or not has_cache:
                raise
        # Arenas cached from a larger case also count against RLIMIT_MEMLOCK.
        self._cleanup.close()
        for context in self._contexts.values():
            context.release_arenas()
        return self._create_endpoints()

    def _create_endpoints(self) -> list[protocol.ConnectionInfo]:
        plans = self._prepare_request.endpoints
        arenas = {
            context_id: self._get_arenas(
                context, [plan for plan in plans if plan.context == context_id]
            )
            for context_id, context in self._contexts.items()
        }
        self._endpoints = [WorkerEndpoint(plan, self._channel.send_heartbeat) for plan in plans]
        return [
            endpoint.prepare_resources(
                self._contexts[endpoint.plan.context],
                *arenas[endpoint.plan.context],
                self._cleanup,
                send_group,
            )
            for endpoint, send_group in zip(
                self._endpoints, assign_send_queue_groups(plans), strict=True
            )
        ]

    def _get_arenas(
        self, context: DeviceContext, plans: Sequence[protocol.EndpointPlan]
    ) -> tuple[Arena, Arena | None]:
        """Returns the data arena and, if the case has a control QP, the control arena."""
        case = self._case
        size = sum(
            buffer_layout.count_buffer_bytes(plan.case, plan.is_server, plan.page_bytes)
            + plan_confirmations(plan.case, plan.is_iwarp).buffer_bytes * plan.case.threads
            for plan in plans
        )
        spec = AllocationSpec(case.memory, size, case.gpu, case.gpu_registration)
        data_arena = context.get_arena("data", spec, get_region_access(case))
        self._data_allocations[context] = data_arena.allocation
        if case.prefetch:
            data_arena.prefetch_pages()
        if not buffer_layout.get_endpoint_roles(case, is_server=False).has_control_qp:
            return data_arena, None
        control_size = CONTROL_BYTES * case.threads * len(plans)
        return data_arena, context.get_arena(
            "control",
            AllocationSpec(case.memory_traits.control_memory, control_size),
            Access.LOCAL_WRITE,
        )


class _CpuUsage(NamedTuple):
    wall_seconds: float
    user_seconds: float
    system_seconds: float

    @classmethod
    def take_snapshot(cls) -> Self:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return cls(time.monotonic(), usage.ru_utime, usage.ru_stime)

    def compute_delta(self, start: _CpuUsage) -> CpuTime:
        return CpuTime(
            wall_seconds=self.wall_seconds - start.wall_seconds,
            user_seconds=self.user_seconds - start.user_seconds,
            system_seconds=self.system_seconds - start.system_seconds,
        )
