"""Builds the rows of the record from a measurement or an error."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import to_builtins

from verbs_cffi import emulator
from verbs_cffi.coordinator.case_id import build_case_id
from verbs_cffi.coordinator.errors import CaseError, SkipError
from verbs_cffi.coordinator.execution.connection import EndpointState
from verbs_cffi.coordinator.execution.measurement import FlowMeasurement, Measurement
from verbs_cffi.model.case import Case
from verbs_cffi.model.counters import count_retransmits
from verbs_cffi.model.job import Job
from verbs_cffi.model.keys import to_json_keys
from verbs_cffi.model.measurement import Distribution, FlowResult, Repeat
from verbs_cffi.model.result import EndpointInfo, Metadata, Result
from verbs_cffi.model.units import format_key
from verbs_cffi.results.histogram import compute_distribution
from verbs_cffi.results.metrics import (
    Traffic,
    build_repeat,
    compute_seconds,
    count_bytes,
    is_counted,
    sum_traffic,
)
lazy from verbs_cffi.coordinator.execution.pcie_bound import describe_pcie_bottlenecks


def build_unmeasured_result(
    job: Job, case: Case, error: CaseError, flow_name: str | None = None
) -> Result:
    return Result(
        id=build_case_id(job, flow_name),
        scenario=job.scenario,
        requested=job.requested,
        case=to_json_keys(case),
        status="skipped" if isinstance(error, SkipError) else "failed",
        reason=str(error),
        flow=flow_name,
    )


def build_measured_result(
    job: Job,
    measurement: Measurement,
    endpoints: Sequence[EndpointState],
    flow_name: str | None = None,
) -> Result:
    """Aggregates all flows of `measurement`. Adds the metadata of `endpoints`, target first."""
    flows = measurement.flows
    connection = flows[0].flow.connection
    case = connection.case
    repeats = _build_repeats(case, measurement)
    total = _build_total(case, flows, sum(repeat.seconds for repeat in repeats))
    loss_percent = _compute_loss_percent(flows) if is_counted(case) else None
    link_rate = _find_lowest_line_rate(measurement.endpoints)
    notes = (
        f"{endpoint.host.name}: {warning}"
        for endpoint in endpoints
        for warning in endpoint.warnings
    )
    pcie_bottlenecks = _describe_pcie_bottlenecks(case, measurement)
    return Result(
        id=build_case_id(job, flow_name),
        scenario=job.scenario,
        requested=job.requested,
        case=_get_effective_keys(measurement, total, len(repeats)),
        status="ok",
        flow=flow_name,
        mbit_s=total.mbit_s,
        usec_per_iter=total.usec_per_iter,
        messages=total.messages,
        bytes=total.bytes,
        seconds=total.seconds,
        lost=None if loss_percent is None else total.lost,
        offered_mbit_s=total.offered_mbit_s,
        messages_per_s=None if total.bytes is None else total.bytes / case.size / total.seconds,
        loss_percent=loss_percent,
        line_rate_percent=_compute_line_rate_percent(total, flows, endpoints),
        lowest_interval_mbit_s=_compute_lowest_interval_mbit_s(case, flows),
        stall_seconds=max(flow.longest_stall_ns for flow in flows) / 1e9,
        retransmits=_count_retransmits(measurement),
        link_mbit_s=link_rate / 1e6 if link_rate else None,
        latency_usec=compute_distribution([flow.totals.latency_ns for flow in flows], 1e-3),
        completion_gap_ns=_compute_gap_distribution(case, flows),
        partial=measurement.is_partial,
        discarded=measurement.discarded,
        is_cpu_limited=measurement.is_cpu_limited,
        is_pcie_bound=bool(pcie_bottlenecks),
        repeats=tuple(repeats),
        spread_percent=measurement.compute_spread_percent(),
        stopped=measurement.stop_reason,
        arrival=("last_byte" if connection.polls_last_byte else "immediate")
        if case.op == "write" and case.is_echoed
        else None,
        same_nic=all(part.flow.connection.is_on_one_nic for part in flows),
        flows=tuple(_build_flow_result(case, flow) for flow in flows) if len(flows) > 1 else (),
        ends=tuple(_build_endpoint_info(endpoint, measurement) for endpoint in endpoints),
        notes=(*dict.fromkeys(notes), *pcie_bottlenecks),
    )


def _build_repeats(case: Case, measurement: Measurement) -> list[Repeat]:
    """A part without a completion has no time per iteration, so it is joined to its neighbour."""
    parts: list[Sequence[Traffic]] = []
    for part in measurement.get_repeats():
        if parts and not (sum_traffic(part).completed and sum_traffic(parts[-1]).completed):
            parts[-1] = list(map(sum_traffic, zip(parts[-1], part, strict=True)))
        else:
            parts.append(part)
    qp_count = sum(part.flow.qp_count for part in measurement.flows)
    return [
        build_repeat(case, part, qp_count, compute_seconds(part, is_timed=measurement.is_timed))
        for part in parts
    ]


def _build_total(case: Case, flows: Sequence[FlowMeasurement], seconds: float) -> Repeat:
    qp_count = sum(part.flow.qp_count for part in flows)
    return build_repeat(case, [flow.traffic for flow in flows], qp_count, seconds)


def _get_effective_keys(
    measurement: Measurement, total: Repeat, repeat_count: int
) -> dict[str, Any]:
    """The placement keys are the client's. Each endpoint's values are in its metadata."""
    connection = measurement.flows[0].flow.connection
    return to_json_keys(connection.case) | {
        "iters": max(1, total.iters // repeat_count),
        "repeat": repeat_count,
        "warmup": measurement.warmup_iters,
        "cpu": connection.client.cpus or "unbound",
    }


def _compute_loss_percent(flows: Sequence[FlowMeasurement]) -> float | None:
    """Covers the discarded samples too, because a paused thread does not explain a loss."""
    known = [flow.all_traffic for flow in flows if flow.all_traffic]
    if len(known) < len(flows):
        return None
    total = sum_traffic(known)
    return 100 * max(0, total.lost) / max(1, total.completed + total.lost)


def _count_retransmits(measurement: Measurement) -> int | None:
    reports = (measurement.counters.get(endpoint.worker) for endpoint in measurement.endpoints)
    if not any(report and report.has_retransmit_counters for report in reports):
        return None
    return count_retransmits(measurement.sum_counters())


def _describe_pcie_bottlenecks(case: Case, measurement: Measurement) -> tuple[str, ...]:
    if not any(end.port and end.port.metadata.get("pcie_mbit_s") for end in measurement.endpoints):
        return ()
    return describe_pcie_bottlenecks(
        (part.flow, 1e6 * (_build_flow_result(case, part).mbit_s or 0))
        for part in measurement.flows
    )


def _compute_line_rate_percent(
    total: Repeat, flows: Sequence[FlowMeasurement], endpoints: Sequence[EndpointState]
) -> float | None:
    """Relative to the lowest line rate of `endpoints`, times the number of directions in use."""
    if total.mbit_s is None or not (line_rate := _find_lowest_line_rate(endpoints)):
        return None
    is_echoed = flows[0].flow.connection.case.is_echoed
    direction_count = 2 if is_echoed else len({part.flow.source.is_server for part in flows})
    return 100 * total.mbit_s * 1e6 / (direction_count * line_rate)


def _find_lowest_line_rate(endpoints: Sequence[EndpointState]) -> float | None:
    return min(filter(None, map(_get_line_rate, endpoints)), default=None)


def _get_line_rate(endpoint: EndpointState) -> float | None:
    port, link = endpoint.port, endpoint.case.emulator
    if port and port.device != emulator.DEVICE:
        return port.line_rate
    return link.rate if port and link else None


def _compute_lowest_interval_mbit_s(case: Case, flows: Sequence[FlowMeasurement]) -> float | None:
    """For concurrent flows, sums each flow's minimum, which is a lower bound on the total."""
    if not is_counted(case) or any(flow.totals.lowest_rate == math.inf for flow in flows):
        return None
    return sum(map(_get_lowest_rate, flows)) * count_bytes(case, 1) * 8 / 1e6


def _get_lowest_rate(flow: FlowMeasurement) -> float:
    """Limited to the mean, because a stall can be in the incomplete last window."""
    return min(flow.totals.lowest_rate, 1e9 * flow.traffic.completed / flow.traffic.elapsed_ns)


def _compute_gap_distribution(case: Case, flows: Sequence[FlowMeasurement]) -> Distribution | None:
    """Uses the target's completions for a stream with receives, and otherwise the initiator's."""
    uses_target = case.is_stream and case.uses_receives
    endpoints = (part.flow.target if uses_target else part.flow.source for part in flows)
    clock_rates_khz = {endpoint.port.clock_khz for endpoint in endpoints if endpoint.port}
    if not case.timestamps or len(clock_rates_khz) != 1:
        return None
    gaps = [flow.totals.gap_ticks for flow in flows]
    return compute_distribution(gaps, 1e6 / min(clock_rates_khz))


def _build_flow_result(case: Case, part: FlowMeasurement) -> FlowResult:
    total = _build_total(case, [part], compute_seconds([part.traffic], is_timed=False))
    return FlowResult(
        source=part.flow.source.host.name,
        target=part.flow.target.host.name,
        thread=part.flow.thread_index,
        messages=total.messages,
        seconds=total.seconds,
        mbit_s=total.mbit_s,
    )


def _build_endpoint_info(endpoint: EndpointState, measurement: Measurement) -> EndpointInfo:
    gid, counters = endpoint.gid, measurement.counters.get(endpoint.worker)
    metadata: Metadata = {
        **(endpoint.port.metadata if endpoint.port else {}),
        "gid": gid.address if gid else None,
        "gid_index": gid.index if gid else None,
        "gid_type": gid.kind if gid else None,
        "cpus": endpoint.cpus,
        **endpoint.metadata,
    }
    if endpoint.host.sets_memory:
        metadata["memory"] = endpoint.case.memory
    if endpoint.case.emulator:
        metadata["emulated_link"] = format_key("emulator", to_builtins(endpoint.case.emulator))
    return EndpointInfo(
        host=endpoint.host.name,
        facts=metadata,
        cpu=measurement.cpu_times.get(endpoint.worker),
        counters=counters.deltas if counters else {},
    )
