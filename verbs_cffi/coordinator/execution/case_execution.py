"""Runs the phases of a case on concurrent connections, with a barrier after each phase."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Final, NamedTuple

from msgspec import ValidationError
from msgspec.structs import replace

from verbs_cffi import emulator
from verbs_cffi.coordinator.errors import CaseError, SkipError
from verbs_cffi.coordinator.execution.connection import Connection, EndpointState
from verbs_cffi.coordinator.planning.placement import get_port_selector
from verbs_cffi.coordinator.workers.pool import WorkerFailure, WorkerPool
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model import protocol
from verbs_cffi.model.buffer_layout import count_buffer_bytes, get_endpoint_roles
from verbs_cffi.model.case import Case
from verbs_cffi.model.measurement import CpuTime
from verbs_cffi.model.sample import Sample

type Samples = dict[EndpointState, tuple[Sample, ...]]
"""One sample for each thread of each endpoint."""

_MIN_HEARTBEAT_TIMEOUT: Final = 0.5
"""A worker can wait this many seconds for a CPU. A shorter `timeout` applies only to traffic."""
_MIN_MEMORY_BYTES_PER_SECOND: Final = 100e6
"""The lowest rate assumed for pinning or filling buffers, during which no heartbeat is sent."""
_FAILURE_GRACE_PERIOD: Final = 0.25
"""Seconds to wait for further failures. Later ones may be consequences of the first."""
_MAX_ABORT_TIMEOUT: Final = 1.0
_START_DELAY_NS: Final = 100_000
"""Allowed for each worker and each thread between the run request and the common start."""


class ConnectionFailure(NamedTuple):
    error: CaseError
    unsupported_key: str | None = None
    """The key whose value a device rejected."""


class ExecutionError(Exception):
    """Some connections failed. The others are unaffected and can be retried."""

    def __init__(self, failures: dict[Connection, ConnectionFailure]) -> None:
        super().__init__()
        self.failures = failures


class CaseExecution:
    """Each phase method raises ExecutionError, after which the caller must call `abort_case`."""

    def __init__(self, pool: WorkerPool, connections: Sequence[Connection]) -> None:
        self._pool, self.connections = pool, connections
        self._connection_by_endpoint = {
            endpoint: connection for connection in connections for endpoint in connection.endpoints
        }
        self._endpoints_by_worker: dict[WorkerProcess, list[EndpointState]] = defaultdict(list)
        for endpoint in self._connection_by_endpoint:
            self._endpoints_by_worker[endpoint.worker].append(endpoint)
        self._workers = self._endpoints_by_worker.keys()
        self._timeout = max(self.case.timeout, _MIN_HEARTBEAT_TIMEOUT)
        self._memory_timeout = 0.0
        """Added to the timeout of requests that pin, fill or verify buffers."""
        self._phase = "open"
        self._passive_workers: set[WorkerProcess] = set()
        self.counters: dict[WorkerProcess, protocol.CounterReport] = {}
        """The latest report of each worker."""
        self.on_samples: Callable[[EndpointState, protocol.SampleReport], None] | None = None
        for worker in self._workers:
            worker.on_report = partial(self._handle_report, worker)

    @property
    def case(self) -> Case:
        """The settings that all connections share."""
        return self.connections[0].case

    @property
    def round_trip_ns(self) -> int:
        """The longest round trip to a worker."""
        return max(worker.clock.round_trip_ns for worker in self._workers)

    @property
    def is_concurrent(self) -> bool:
        return len(self.connections) > 1 or self.case.threads > 1 or self.case.bidirectional

    def open(self) -> None:
        """Opens the ports, and resolves each connection's case against them."""
        self._raise_failures(self._pool.wait_for_handshakes(self._workers))
        if self.case.uses_device:
            for context in range(1 + self.case.loopback):
                self._open_context(context)
        self.apply_to_connections(self._resolve_connection)

    def set_up_endpoints(self) -> None:
        """Allocates the buffers and queues, connects the QPs, and builds the work requests."""
        max_buffer_bytes = max(
            sum(count_buffer_bytes(endpoint.case, endpoint.is_server) for endpoint in endpoints)
            for endpoints in self._endpoints_by_worker.values()
        )
        self._memory_timeout = max_buffer_bytes / _MIN_MEMORY_BYTES_PER_SECOND
        for worker in self._workers:
            worker.clock.reset_estimate()
        self._passive_workers = {
            worker
            for worker, endpoints in self._endpoints_by_worker.items()
            if all(map(is_passive, endpoints))
        }
        responses = self._prepare_endpoints()
        if self.case.uses_device:
            self._connect_endpoints(
                self._split_by_endpoint(responses, lambda response: response.connection_infos)
            )

        def build_request(endpoints: list[EndpointState]) -> protocol.BuildRequest:
            connections = _select_values(self._connection_by_endpoint, endpoints)
            return protocol.BuildRequest(
                last_byte=tuple(connection.polls_last_byte for connection in connections)
            )

        self._send_to_all("connect", protocol.EmptyResponse, build_request)

    def fill_buffers(self, run_number: int, phase: str) -> None:
        request = protocol.FillRequest(run_number=run_number)
        self._send_to_all(phase, protocol.EmptyResponse, lambda _: request, self._memory_timeout)

    def run(self, run_number: int, length: protocol.RunLength, *, is_warmup: bool) -> Samples:
        def build_requests(
            workers: Iterable[WorkerProcess], start_ns: int
        ) -> dict[WorkerProcess, protocol.Request]:
            request = protocol.RunRequest(run_number=run_number, length=length, is_warmup=is_warmup)
            return {
                worker: replace(request, start_ns=start_ns and start_ns + worker.clock.offset_ns)
                for worker in workers
            }

        phase = "warm up" if is_warmup else "measure"
        passive_workers = self._passive_workers
        # Passive workers only record their CPU time. Responding during the repeat would disturb it.
        if passive_workers and not is_warmup:
            self._send_requests(phase, protocol.RunResponse, build_requests(passive_workers, 0))
        active_workers = (worker for worker in self._workers if worker not in passive_workers)
        requests = build_requests(active_workers, self._compute_start_ns())
        responses = self._send_requests(
            phase, protocol.RunResponse, requests, monitored=passive_workers
        )
        return self._collect_samples(responses)

    def stop_run(self) -> Samples:
        """Completes a `run` that was cancelled during its wait, by ending the traffic early."""
        workers = [worker for worker in self._workers if worker not in self._passive_workers]
        for worker in workers:
            worker.request_stop()
        self._raise_failures(self._pool.send_requests({}, self._timeout, 0.0, self._workers))
        return self._collect_samples(self._get_responses(workers, protocol.RunResponse))

    def verify_data(self, samples: Samples, reads_counters: bool) -> dict[WorkerProcess, CpuTime]:
        """Ends a run, and returns each worker's CPU time for it."""

        def build_request(endpoints: list[EndpointState]) -> protocol.VerifyRequest:
            peers = _select_values(samples, map(self._get_peer, endpoints))
            return protocol.VerifyRequest(peers=peers, reads_counters=reads_counters)

        responses = self._send_to_all(
            "verify", protocol.VerifyResponse, build_request, self._memory_timeout
        )
        self._store_counters()
        return {worker: response.cpu for worker, response in responses.items()}

    def close(self) -> None:
        """An async error fails the case here if no loop saw it, as at a passive target."""
        request = protocol.CloseRequest()
        responses = self._send_to_all("close", protocol.CloseResponse, lambda _: request)
        self._store_counters()
        self._raise_failures(
            [
                WorkerFailure(worker, protocol.ErrorResponse(reason="; ".join(errors)))
                for worker, response in responses.items()
                if (errors := response.async_errors)
            ]
        )

    def abort_case(self, error: ExecutionError) -> None:
        """Closes the case on all workers, and adds their diagnostics to each failure."""
        errors = {
            connection: failure.error
            for connection, failure in error.failures.items()
            if not isinstance(failure.error, SkipError)
        }
        workers = [
            worker for worker in self._workers if worker.handshake and not worker.exit_reason
        ]
        request = protocol.CloseRequest(reset=bool(errors))
        timeout = min(self._timeout, _MAX_ABORT_TIMEOUT) + self._memory_timeout
        self._pool.send_requests(dict.fromkeys(workers, request), timeout)
        self._store_counters()
        if request.reset:
            for worker in workers:
                worker.ports.clear()
        for connection, case_error in errors.items():
            for endpoint in connection.endpoints:
                _add_worker_diagnostics(case_error, endpoint.worker, self._phase)

    def apply_to_connections(self, step: Callable[[Connection], None]) -> None:
        """Calls `step` for every connection, and collects its CaseErrors in an ExecutionError."""
        failures = {}
        for connection in self.connections:
            try:
                step(connection)
            except CaseError as error:
                failures[connection] = ConnectionFailure(error)
        if failures:
            raise ExecutionError(failures)

    def _handle_report(self, worker: WorkerProcess, report: protocol.Report) -> None:
        endpoints = self._endpoints_by_worker[worker]
        if isinstance(report, protocol.CounterReport):
            self.counters[worker] = report
        elif report.endpoint_index not in range(len(endpoints)):
            raise ValidationError(f"endpoint_index={report.endpoint_index} is out of range")
        elif self.on_samples:
            self.on_samples(endpoints[report.endpoint_index], report)

    def _store_counters(self) -> None:
        for worker in self._workers:
            match worker.response:
                case protocol.VerifyResponse() | protocol.CloseResponse() as response:
                    if response.counters:
                        self.counters[worker] = response.counters

    def _collect_samples(self, responses: Mapping[WorkerProcess, protocol.RunResponse]) -> Samples:
        empty_samples = {
            endpoint: (Sample(),) * self.case.threads
            for worker in self._passive_workers
            for endpoint in self._endpoints_by_worker[worker]
        }
        return empty_samples | self._split_by_endpoint(responses, lambda response: response.samples)

    def _open_context(self, context: int) -> None:
        endpoints = [
            endpoint for endpoint in self._connection_by_endpoint if endpoint.context == context
        ]
        selectors = {
            endpoint.worker: get_port_selector(endpoint.case, endpoint.host)
            for endpoint in endpoints
        }
        requests = {
            worker: protocol.OpenRequest(selector=selector, context=context)
            for worker, selector in selectors.items()
            if context not in worker.ports or worker.ports[context][0] != selector
        }
        for worker in requests:
            worker.ports.pop(context, None)
        for worker, response in self._send_requests(
            "open", protocol.OpenResponse, requests
        ).items():
            worker.ports[context] = selectors[worker], response.port
        for endpoint in endpoints:
            endpoint.port = endpoint.worker.ports[context][1]

    def _resolve_connection(self, connection: Connection) -> None:
        for endpoint in connection.endpoints:
            if (
                endpoint.port
                and endpoint.port.device == emulator.DEVICE
                and not self._pool.emulated
            ):
                raise CaseError(f"{endpoint.host.name} is on the emulator; pass --device emu0")
        if self._pool.emulated and not connection.is_on_one_machine:
            raise CaseError(
                "the emulator connects processes of one machine, but"
                f" {connection.pair.server.name} and {connection.pair.client.name} are on two"
            )
        connection.resolve_case()

    def _prepare_endpoints(self) -> dict[WorkerProcess, protocol.PrepareResponse]:
        plans = {
            endpoint: connection.build_plan(endpoint, index)
            for index, connection in enumerate(self.connections)
            for endpoint in connection.endpoints
        }
        local_ranks = _assign_local_ranks(
            w for w in self._workers if w not in self._passive_workers
        )

        def build_request(endpoints: list[EndpointState]) -> protocol.PrepareRequest:
            local_rank, local_worker_count = local_ranks.get(endpoints[0].worker, (0, 1))
            return protocol.PrepareRequest(
                endpoints=_select_values(plans, endpoints),
                local_rank=local_rank,
                local_worker_count=local_worker_count,
            )

        start_seconds = max(endpoint.case.memory_traits.driver_start_seconds for endpoint in plans)
        responses = self._send_to_all(
            "prepare", protocol.PrepareResponse, build_request, self._memory_timeout + start_seconds
        )
        metadata = self._split_by_endpoint(responses, lambda response: response.metadata)
        for endpoint in self._connection_by_endpoint:
            response = responses[endpoint.worker]
            endpoint.cpus, endpoint.warnings = response.cpus, response.warnings
            endpoint.metadata = metadata[endpoint]
        return responses

    def _connect_endpoints(
        self, connection_infos: Mapping[EndpointState, protocol.ConnectionInfo]
    ) -> None:
        def build_request(endpoints: list[EndpointState]) -> protocol.ConnectRequest:
            return protocol.ConnectRequest(
                peers=_select_values(connection_infos, map(self._get_peer, endpoints))
            )

        def apply_response(connection: Connection) -> None:
            connection.apply_paths(_select_values(paths, connection.endpoints))
            connection.select_arrival_detection(all(_select_values(in_order, connection.endpoints)))

        responses = self._send_to_all("connect", protocol.ConnectResponse, build_request)
        in_order = self._split_by_endpoint(responses, lambda response: response.in_order)
        paths = self._split_by_endpoint(responses, lambda response: response.paths)
        self.apply_to_connections(apply_response)

    def _compute_start_ns(self) -> int:
        """Returns the common start on the coordinator's clock, or 0 for an in-band start."""
        if len(self.connections) == 1 and self.case.threads == 1:
            return 0
        delay_ns = _START_DELAY_NS * (len(self._workers) + self.case.threads)
        return time.monotonic_ns() + self.round_trip_ns + delay_ns

    def _send_to_all[R: protocol.Message](
        self,
        phase: str,
        response_type: type[R],
        build_request: Callable[[list[EndpointState]], protocol.Request],
        extra_timeout: float = 0.0,
    ) -> dict[WorkerProcess, R]:
        requests = {
            worker: build_request(endpoints)
            for worker, endpoints in self._endpoints_by_worker.items()
        }
        return self._send_requests(phase, response_type, requests, extra_timeout)

    def _send_requests[R: protocol.Message](
        self,
        phase: str,
        response_type: type[R],
        requests: Mapping[WorkerProcess, protocol.Request],
        extra_timeout: float = 0.0,
        monitored: Iterable[WorkerProcess] = (),
    ) -> dict[WorkerProcess, R]:
        self._phase = phase
        grace_period = _FAILURE_GRACE_PERIOD if len(self.connections) > 1 else 0.0
        timeout = self._timeout + extra_timeout
        self._raise_failures(self._pool.send_requests(requests, timeout, grace_period, monitored))
        return self._get_responses(requests, response_type)

    def _get_responses[R: protocol.Message](
        self, workers: Iterable[WorkerProcess], response_type: type[R]
    ) -> dict[WorkerProcess, R]:
        responses: dict[WorkerProcess, R] = {}
        errors = {}
        for worker in workers:
            if isinstance(worker.response, response_type):
                responses[worker] = worker.response
            else:
                actual_type = type(worker.response)
                errors[worker] = (
                    f"expected {response_type.__name__}, received {actual_type.__name__}"
                )
        self._raise_protocol_errors(errors)
        return responses

    def _split_by_endpoint[R, T](
        self, responses: Mapping[WorkerProcess, R], get_entries: Callable[[R], Sequence[T]]
    ) -> dict[EndpointState, T]:
        """Maps a response field that has one entry per endpoint of the worker to the endpoints."""
        values: dict[EndpointState, T] = {}
        errors = {}
        for worker, response in responses.items():
            endpoints, entries = self._endpoints_by_worker[worker], get_entries(response)
            if len(entries) == len(endpoints):
                values.update(zip(endpoints, entries, strict=True))
            else:
                errors[worker] = f"expected {len(endpoints)} endpoints, received {len(entries)}"
        self._raise_protocol_errors(errors)
        return values

    def _raise_protocol_errors(self, errors: Mapping[WorkerProcess, str]) -> None:
        """Terminates the workers that sent an unexpected response."""
        failures = []
        for worker, detail in errors.items():
            reason = f"protocol error: {detail}"
            worker.terminate(reason)
            failures.append(WorkerFailure(worker, protocol.ErrorResponse(reason=reason)))
        self._raise_failures(failures)

    def _raise_failures(self, worker_failures: Sequence[WorkerFailure]) -> None:
        failures: dict[Connection, ConnectionFailure] = {}
        for worker, response in worker_failures:
            endpoints = self._endpoints_by_worker[worker]
            if (index := response.endpoint_index) is not None:
                endpoints = endpoints[index : index + 1] or endpoints
            for endpoint in endpoints:
                error = (
                    SkipError(response.reason)
                    if response.unsupported_key
                    else CaseError(_format_failure(worker, self._phase, response.reason))
                )
                failure = ConnectionFailure(error, response.unsupported_key)
                failures.setdefault(self._connection_by_endpoint[endpoint], failure)
        if failures:
            raise ExecutionError(failures)

    def _get_peer(self, endpoint: EndpointState) -> EndpointState:
        return self._connection_by_endpoint[endpoint].get_peer(endpoint)


def is_passive(endpoint: EndpointState) -> bool:
    roles = get_endpoint_roles(endpoint.case, endpoint.is_server)
    return not (roles.is_initiator or roles.has_receive_queue)


def _format_failure(worker: WorkerProcess, phase: str, reason: str) -> str:
    return f"{worker.host.name}, in phase {phase}: {reason}"


def _add_worker_diagnostics(error: CaseError, worker: WorkerProcess, phase: str) -> None:
    """A worker's exit is reported as the cause, even if its peer's error arrived first."""
    response = worker.response
    async_errors = response.async_errors if isinstance(response, protocol.CloseResponse) else ()
    cause = worker.exit_reason and _format_failure(worker, phase, worker.exit_reason)
    if cause and cause not in str(error):
        error.args = (f"{cause}. Also {error}",)
    elif async_errors:
        error.args = (f"{error}; {worker.host.name}: {async_errors[0]}",)


def _select_values[T](
    values: Mapping[EndpointState, T], endpoints: Iterable[EndpointState]
) -> tuple[T, ...]:
    return tuple(values[endpoint] for endpoint in endpoints)


def _assign_local_ranks(workers: Iterable[WorkerProcess]) -> dict[WorkerProcess, tuple[int, int]]:
    """Returns each worker's index among the workers on its machine, and their count."""
    workers_by_machine = defaultdict(list)
    for worker in workers:
        workers_by_machine[worker.machine_id].append(worker)
    return {
        worker: (local_rank, len(local_workers))
        for local_workers in workers_by_machine.values()
        for local_rank, worker in enumerate(local_workers)
    }
