"""Runs one round of concurrent pairs. A failure affects only the rows of the failed pairs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from msgspec.structs import replace

from verbs_cffi.coordinator.case_id import TOTAL
from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.coordinator.execution.case_execution import CaseExecution, ExecutionError
from verbs_cffi.coordinator.execution.connection import Connection, EndpointState
from verbs_cffi.coordinator.execution.flows import get_host_names
from verbs_cffi.coordinator.execution.measurement import (
    Measurement,
    concatenate_measurements,
    merge_measurements,
)
from verbs_cffi.coordinator.execution.result_builder import (
    build_measured_result,
    build_unmeasured_result,
)
from verbs_cffi.coordinator.execution.sampler import Sampler
from verbs_cffi.coordinator.execution.stop_rules import select_stop_rule
from verbs_cffi.coordinator.planning.topology import Pair
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Job
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.measurement import Interval
from verbs_cffi.model.result import Result
lazy from verbs_cffi.coordinator.execution.intervals import IntervalLog

type ConnectionErrors = dict[Connection, CaseError]
type Route = tuple[str, str]
"""The host names of a flow's source and target."""

_STOP_TIMEOUT_SECONDS: Final = 1.0
"""For ending the traffic and verifying the data after a cancellation."""


class RoundResult(NamedTuple):
    measurement: Measurement | None
    """None if every pair failed or was skipped."""
    errors: ConnectionErrors
    aborted: Mapping[Connection, Measurement] = {}
    """The partial measurement of the attempt in which each connection failed."""
    intervals: Mapping[str | None, Sequence[Interval]] = {}
    """By `Result.flow`."""

    @property
    def connections(self) -> set[Connection]:
        """The connections that were measured."""
        flows = self.measurement.flows if self.measurement else ()
        return {part.flow.connection for part in flows}


class RoundInterrupted(BaseException):
    """Carries what the round had measured when `cause` cancelled it."""

    def __init__(self, cause: BaseException, round_result: RoundResult) -> None:
        super().__init__()
        self.cause, self.round_result = cause, round_result


def run_round(pool: WorkerPool, case: Case, pairs: Sequence[Pair], job: Job) -> RoundResult:
    """`case` has the settings, and `job` identifies the rows. Raises RoundInterrupted."""
    return _Round(pool, case, job).run_pairs(pairs)


class _Round:
    def __init__(self, pool: WorkerPool, case: Case, job: Job) -> None:
        self._pool, self._case, self._job = pool, case, job
        self._sampler: Sampler | None = None
        self._errors: ConnectionErrors = {}
        self._aborted: dict[Connection, Measurement] = {}
        self._earlier: Measurement | None = None
        """From before the last restart, which another pair's failure caused."""
        self._logs: dict[str | None, IntervalLog] = {}

    def run_pairs(self, pairs: Sequence[Pair]) -> RoundResult:
        try:
            execute_pairs(self._pool, self._case, pairs, self._measure_case, self._record_failures)
        except Exception:
            raise
        except BaseException as cause:
            self._stop_traffic()
            raise RoundInterrupted(cause, self._build_result(is_partial=True)) from None
        return self._build_result(is_partial=False)

    def _measure_case(self, execution: CaseExecution) -> None:
        is_real = self._case.uses_device and not self._pool.emulated
        stop_rule = select_stop_rule(
            self._case,
            is_checked=bool(self._job.limits or self._job.is_compared),
            shares_real_links=is_real and execution.is_concurrent,
        )
        links = {
            (get_host_names(connection), self._case.emulator)
            for connection in execution.connections
            if self._case.uses_device
        }
        stalled_links = self._pool.stalled_links
        self._sampler = sampler = Sampler(execution, stop_rule, self._report_interval)
        sampler.measure_case(
            is_suspect=not stalled_links.isdisjoint(links),
            earlier_seconds=self._earlier.elapsed_seconds if self._earlier else 0.0,
        )
        if sampler.has_stall:
            stalled_links |= links
        elif stop_rule.is_adaptive:
            stalled_links -= links

    def _stop_traffic(self) -> None:
        if not (sampler := self._sampler):
            return
        with suppress(TimeoutError), self._pool.limit_waits(_STOP_TIMEOUT_SECONDS):
            try:
                sampler.stop_traffic()
            except ExecutionError as error:
                errors = {key: failure.error for key, failure in error.failures.items()}
                earlier = self._earlier
                self._record_failures(errors)
                self._sampler, self._earlier = sampler, earlier  # for the other connections

    def _record_failures(self, errors: ConnectionErrors) -> None:
        sampler, self._sampler = self._sampler, None
        self._errors |= errors
        if measurement := self._finish_measurement(sampler, is_partial=True):
            self._aborted |= dict.fromkeys(errors, measurement)
            # An explicit `iters` fixes a row's counts, so those pairs start again from zero.
            self._earlier = measurement if measurement.is_timed else None
        for log in self._logs.values():
            log.reset_counters()

    def _finish_measurement(self, sampler: Sampler | None, is_partial: bool) -> Measurement | None:
        latest = sampler and sampler.finish_measurement(is_partial=is_partial)
        return concatenate_measurements(self._earlier, latest) if latest else self._earlier

    def _build_result(self, *, is_partial: bool) -> RoundResult:
        sampler, self._sampler = self._sampler, None  # breaks a cycle, so that it is freed now
        measurement = self._finish_measurement(sampler, is_partial)
        if measurement and self._errors:
            failed = {get_host_names(connection) for connection in self._errors}
            flows = [
                part
                for part in measurement.flows
                if get_host_names(part.flow.connection) not in failed
            ]
            measurement = measurement._replace(flows=flows) if flows else None
        intervals = {flow_name: log.intervals for flow_name, log in self._logs.items()}
        return RoundResult(measurement, self._errors, self._aborted, intervals)

    def _report_interval(
        self, cumulative: Measurement, latest: Measurement, seconds: float
    ) -> None:
        latest_rows = _select_rows(self._case, latest)
        totals = _select_rows(self._case, concatenate_measurements(self._earlier, cumulative))
        for flow_name, row in _select_rows(self._case, cumulative).items():
            log = self._logs.setdefault(flow_name, IntervalLog())
            latest_row = build_measured_result(self._job, *latest_rows[flow_name], flow_name)
            interval = log.record_interval(latest_row, seconds, row.measurement.sum_counters())
            snapshot = build_measured_result(self._job, *totals[flow_name], flow_name)
            self._pool.on_interval(replace(snapshot, partial=True, intervals=(interval,)))


def execute_pairs[T](
    pool: WorkerPool,
    case: Case,
    pairs: Sequence[Pair],
    action: Callable[[CaseExecution], T],
    on_failure: Callable[[ConnectionErrors], None] = lambda _: None,
) -> tuple[T | None, ConnectionErrors]:
    """Connects the pairs and calls `action`. If some pairs fail, restarts with the others."""
    errors: ConnectionErrors = {}
    pending = [(pair, case) for pair in pairs]
    while pending:
        execution = CaseExecution(pool, _create_connections(pool, pending))
        try:
            execution.open()
            execution.set_up_endpoints()
            value = action(execution)
            execution.close()
        except ExecutionError as error:
            new_errors: ConnectionErrors = {}
            pending = list(_select_retries(execution, pending, error, new_errors))
            errors |= new_errors
            try:
                execution.abort_case(error)
            finally:  # a cancellation must not hide the failure
                on_failure(new_errors)
        else:
            return value, errors
    return None, errors


def merge_round_results(batches: Sequence[RoundResult]) -> RoundResult:
    """Merges batches that ran sequentially, such that the total is the sum of their rates."""
    errors = {connection: error for batch in batches for connection, error in batch.errors.items()}
    measurements = [batch.measurement for batch in batches if batch.measurement]
    return RoundResult(merge_measurements(measurements) if measurements else None, errors)


def build_pair_result(job: Job, round_result: RoundResult) -> Result:
    if measurement := round_result.measurement:
        return _build_result(job, round_result, _select_pair(measurement), None)
    ((connection, error),) = round_result.errors.items()
    aborted = round_result.aborted.get(connection)
    row = aborted and _select_pair(aborted)
    return _build_failed_result(job, connection.case, round_result, row, None, error)


def build_flow_results(job: Job, round_result: RoundResult) -> Iterator[tuple[Route, Result]]:
    """Yields a row for each direction of each pair."""
    for connection, error in round_result.errors.items():
        aborted = round_result.aborted.get(connection)
        rows = _select_routes(aborted) if aborted else {}
        for route in _get_routes(connection.pair, job.case):
            row, name = rows.get(route), format_route(route)
            yield route, _build_failed_result(job, connection.case, round_result, row, name, error)
    if round_result.measurement:
        for route, row in _select_routes(round_result.measurement).items():
            yield route, _build_result(job, round_result, row, format_route(route))


def build_total_result(job: Job, case: Case, round_result: RoundResult) -> Result:
    measurement, errors = round_result.measurement, round_result.errors
    if not measurement:
        error = next(iter(errors.values()))
        aborted = next(iter(round_result.aborted.values()), None)
        total_error = type(error)(f"no flow {'finished' if aborted else 'was measured'}: {error}")
        row = aborted and _select_total(case, aborted)
        return _build_failed_result(job, case, round_result, row, TOTAL, total_error)
    result = _build_result(job, round_result, _select_total(case, measurement), TOTAL)
    if count := len(errors):
        return append_notes(result, f"without {count} pair{'s' * (count > 1)} that did not run")
    return result


def append_notes(result: Result, *notes: str) -> Result:
    return replace(result, notes=(*result.notes, *notes))


def format_route(route: Route) -> str:
    return " -> ".join(route)


class _Row(NamedTuple):
    """The flows of one row, and the endpoints whose metadata it has."""

    measurement: Measurement
    endpoints: Sequence[EndpointState]


def _select_rows(case: Case, measurement: Measurement) -> dict[str | None, _Row]:
    if case.topology == "pair":
        return {None: _select_pair(measurement)}
    routes = _select_routes(measurement).items()
    rows: dict[str | None, _Row] = {format_route(route): row for route, row in routes}
    return rows | {TOTAL: _select_total(case, measurement)}


def _select_pair(measurement: Measurement) -> _Row:
    return _Row(measurement, measurement.flows[0].flow.connection.endpoints)


def _select_routes(measurement: Measurement) -> dict[Route, _Row]:
    parts_by_endpoints = defaultdict(list)
    for part in measurement.flows:
        parts_by_endpoints[part.flow.source, part.flow.target].append(part)
    return {
        (source.host.name, target.host.name): _Row(
            measurement._replace(flows=parts), [target, source]
        )
        for (source, target), parts in parts_by_endpoints.items()
    }


def _select_total(case: Case, measurement: Measurement) -> _Row:
    """Under incast and fan_out the hub's link carries the total, so the row has its metadata."""
    connection = measurement.flows[0].flow.connection
    hub = {"incast": [connection.server], "fan_out": [connection.client]}.get(case.topology, [])
    return _Row(measurement, hub)


def _build_result(job: Job, round_result: RoundResult, row: _Row, flow_name: str | None) -> Result:
    result = build_measured_result(job, *row, flow_name)
    return replace(result, intervals=tuple(round_result.intervals.get(flow_name, ())))


def _build_failed_result(
    job: Job,
    case: Case,
    round_result: RoundResult,
    row: _Row | None,
    flow_name: str | None,
    error: CaseError,
) -> Result:
    if not row:
        return build_unmeasured_result(job, case, error, flow_name)
    result = _build_result(job, round_result, row, flow_name)
    return replace(result, status="failed", reason=str(error))


def _get_routes(pair: Pair, case: Case) -> list[Route]:
    client, server = pair.client.name, pair.server.name
    return [(client, server), (server, client)][: 1 + case.bidirectional]


def _create_connections(pool: WorkerPool, pending: Sequence[tuple[Pair, Case]]) -> list[Connection]:
    """Launches each host once, so that all its connections use the same worker."""
    hosts = {host.name: host for pair, _ in pending for host in pair}
    workers = dict(zip(hosts, pool.launch_workers(hosts.values()), strict=True))
    return [
        Connection(pair, case, workers[pair.client.name], workers[pair.server.name])
        for pair, case in pending
    ]


def _select_retries(
    execution: CaseExecution,
    attempted: Sequence[tuple[Pair, Case]],
    error: ExecutionError,
    permanent_errors: ConnectionErrors,
) -> Iterator[tuple[Pair, Case]]:
    """Yields the pairs to run again, and adds the others to `permanent_errors`."""
    for connection, (pair, case) in zip(execution.connections, attempted, strict=True):
        failure = error.failures.get(connection)
        if failure is None:
            yield pair, case
        elif failure.unsupported_key == "inline" and case.inline == AUTO:
            yield pair, replace(case, inline=0)
        else:
            permanent_errors[connection] = failure.error
