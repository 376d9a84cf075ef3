"""Finds what would fail a run: sets up and connects each case, but sends no traffic."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Final, Literal, NamedTuple

from verbs_cffi.coordinator.errors import SkipError
from verbs_cffi.coordinator.execution.case_execution import CaseExecution
from verbs_cffi.coordinator.execution.connection import Connection
from verbs_cffi.coordinator.execution.rounds import execute_pairs
from verbs_cffi.coordinator.planning.placement import (
    apply_host_overrides,
    get_job_hosts,
    get_port_selector,
)
from verbs_cffi.coordinator.planning.topology import iter_rounds
from verbs_cffi.coordinator.planning.validation import apply_defaults, find_invalid_reason
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job
from verbs_cffi.model.protocol import DiscoverRequest, DiscoverResponse, Request
from verbs_cffi.model.result import Metadata
from verbs_cffi.model.units import format_rate

_MAX_ROUNDS: Final = 4
"""Under all_pairs, each host gets two peers in both roles, so the pairs form a connected graph."""


class Finding(NamedTuple):
    severity: Literal["problem", "skipped", "warning"]
    message: str


class HostInventory(NamedTuple):
    """If the worker failed to start, `metadata` is empty and `discovery` has only the reason."""

    name: str
    metadata: Metadata
    discovery: DiscoverResponse


class DiagnosticResult(NamedTuple):
    can_run: bool
    """At least one pair of the case can run."""
    findings: list[Finding]


def discover_hosts(pool: WorkerPool, hosts: Sequence[Host], case: Case) -> Iterator[HostInventory]:
    workers = pool.launch_workers(hosts)
    pool.wait_for_handshakes(workers)
    requests: dict[WorkerProcess, Request] = {}
    for host, worker in zip(hosts, workers, strict=True):
        selector = get_port_selector(apply_host_overrides(case, host), host)
        requests.setdefault(worker, DiscoverRequest(selector=selector))
    errors = dict(pool.send_requests(requests, max(case.timeout, Case().timeout)))
    for worker in workers:
        response = worker.response
        if not isinstance(response, DiscoverResponse):
            response = DiscoverResponse(unavailable_reasons=(errors[worker].reason,))
        metadata = worker.handshake.metadata if worker.handshake else {}
        yield HostInventory(worker.host.name, metadata, response)


def diagnose_job(pool: WorkerPool, job: Job) -> DiagnosticResult:
    case = apply_defaults(job.case, pool.emulated, get_job_hosts(job))
    if reason := find_invalid_reason(case, get_job_hosts(job)):
        return DiagnosticResult(False, [Finding("skipped", reason)])
    can_run, findings = False, []
    for pairs in islice(iter_rounds(job), _MAX_ROUNDS):
        warnings, errors = execute_pairs(pool, case, pairs, _collect_warnings)
        can_run |= warnings is not None
        findings += [Finding("warning", warning) for warning in warnings or ()]
        findings += [
            Finding("skipped" if isinstance(error, SkipError) else "problem", str(error))
            for error in errors.values()
        ]
    return DiagnosticResult(can_run, list(dict.fromkeys(findings)))


def _collect_warnings(execution: CaseExecution) -> list[str]:
    warnings = [
        f"{endpoint.host.name}: {warning}"
        for connection in execution.connections
        for endpoint in connection.endpoints
        for warning in endpoint.warnings
    ]
    for connection in execution.connections:
        warnings += _find_port_mismatches(connection)
    return warnings


def _find_port_mismatches(connection: Connection) -> Iterator[str]:
    ports = [
        (endpoint.host.name, endpoint.port) for endpoint in connection.endpoints if endpoint.port
    ]
    mtus = {port.mtu: (name, port.device) for name, port in ports}
    if len(mtus) > 1:
        name, device = mtus[min(mtus)]
        yield (
            f"{name}: {device} has an MTU of {min(mtus)}, below its peer's, and the lower is"
            " used; raise the MTU of its interface, or in the subnet manager"
        )
    rates = {port.line_rate: (name, port.device) for name, port in ports if port.line_rate}
    if len(rates) > 1:
        name, device = rates[min(rates)]
        yield (
            f"{name}: the link of {device} runs at {format_rate(min(rates), 4)}, below its peer's;"
            " if that is not intended, check its cable and switch port"
        )
