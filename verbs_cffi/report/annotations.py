"""Annotations of a result: errors, warnings and notes that accompany its metrics."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Final, NamedTuple

from verbs_cffi.model.counters import classify_counter
from verbs_cffi.model.result import EndpointInfo, Header, Result
from verbs_cffi.report.formatting import format_numbers
from verbs_cffi.results.primary_metric import get_primary_metric

NOISY_SPREAD_PERCENT: Final = 5.0
SHORT_REPEAT_SECONDS: Final = 1e-3
_ARRIVAL_METHODS: Final = {
    "last_byte": "the receiver polls the last byte of each write, as ib_write_lat does",
    "immediate": "each write carries an immediate, because the QP does not report in-order data;"
    " ib_write_lat polls the last byte instead",
}
_GPU_ARRIVAL: Final = "each write carries an immediate, because the CPU cannot poll GPU memory"
_DISCARD_CAUSES: Final = {
    "off_cpu": "a worker thread was off its CPU",
    "late_start": "a flow started late",
}


class Annotation(NamedTuple):
    category: str
    text: str


def iter_problems(result: Result) -> Iterator[Annotation]:
    """Yields the reasons why `result` has no metrics or keeps the run from passing."""
    yield from (Annotation("fault", fault.detail) for fault in result.faults)
    for number, measurement in enumerate((result, *result.retests)):
        prefix = f"retest {number}: " if number else ""
        if measurement.status == "failed" or (measurement.status == "skipped" and not number):
            reason = measurement.reason or "no reason was recorded"
            yield Annotation(measurement.status, prefix + reason)
        yield from (Annotation("missed", prefix + limit) for limit in measurement.missed)
    verdict = result.verdict
    if verdict and verdict.kind in ("slower", "missing", "inconclusive"):
        accepted_suffix = "; accepted as the new reference level" if verdict.accepted else ""
        yield Annotation(verdict.kind, verdict.detail + accepted_suffix)
    yield from (Annotation("inconclusive", text) for text in result.inconclusive)
    if result.partial:
        yield Annotation("partial", f"the metrics cover only {result.seconds or 0:.1f} s")


def iter_annotations(result: Result, header: Header) -> Iterator[Annotation]:
    yield from iter_problems(result)
    yield from _iter_measurement_notes(result, header)
    if (
        result.verdict
        and result.verdict.kind in ("same", "faster", "new")
        and result.verdict.detail
    ):
        yield Annotation("verdict", result.verdict.detail)
    fault_texts = {fault.detail for fault in result.faults}
    yield from (Annotation("note", note) for note in result.notes if note not in fault_texts)
    if perftest := result.perftest:
        texts = filter(None, (perftest.reason, *perftest.differences))
        yield from (Annotation("cross-check", text) for text in texts)
    for endpoint in result.ends:
        if counter_text := format_counters(endpoint.counters):
            yield Annotation("counters", f"{endpoint.host}: {counter_text}")
    if result.status != "ok":
        return
    if result.mbit_s is None and result.offered_mbit_s is not None:
        yield Annotation(
            "offered",
            "the receiver cannot count plain UC writes, so this is the send rate;"
            " use op: write_imm to measure the receive rate",
        )
    if header.format == 1 and result.loss_percent and not result.lost:
        yield Annotation(
            "loss", "the median repeat had no loss, but other repeats did; see loss_percent"
        )
    if result.same_nic and not header.emulated:
        yield Annotation(
            "loopback", "both endpoints are on one NIC, so the bandwidth may exceed the line rate"
        )
    if (result.spread_percent or 0) > NOISY_SPREAD_PERCENT:
        budget_suffix = " when the time budget expired" if result.stopped == "budget" else ""
        suggestion = _suggest_noise_fix(result, header)
        yield Annotation(
            "noisy", f"the spread was above {NOISY_SPREAD_PERCENT:g}%{budget_suffix}; {suggestion}"
        )


def format_retests(result: Result) -> str:
    """Returns the primary metric of each retest, or its status if it has none."""
    groups = (
        f"{', '.join(map(_format_retest, retests))}{condition}"
        for condition, retests in groupby(result.retests, _get_retest_condition)
    )
    units = (metric.unit for metric in map(get_primary_metric, result.retests) if metric)
    return "; ".join(groups) + next((f" ({unit})" for unit in units), "")


def _format_retest(retest: Result) -> str:
    metric = get_primary_metric(retest)
    return format_numbers([metric.value], 1)[0] if metric else retest.status


def _get_retest_condition(retest: Result) -> str:
    """A flow's retest has a note such as `retested in isolation`."""
    notes = (note for note in retest.notes if note.startswith("retested "))
    return next(notes, "").removeprefix("retested")


def _iter_measurement_notes(result: Result, header: Header) -> Iterator[Annotation]:
    if header.format == 1 and result.measurements > 1:
        yield Annotation("retests", f"the row is the best of {result.measurements} measurements")
    if causes := [
        _DISCARD_CAUSES.get(key, key) for key, count in result.discarded.items() if count
    ]:
        yield Annotation("discarded", f"samples in which {' or '.join(sorted(causes))}")
    if result.is_cpu_limited:
        yield Annotation(
            "CPU-limited",
            "a worker thread was off its CPU during the measured time, so the link may be faster",
        )
    gpu_endpoints = [endpoint for endpoint in result.ends if endpoint.facts.get("gpu")]
    if result.arrival and result.case.get("op") == "write":
        method = _GPU_ARRIVAL if gpu_endpoints else _ARRIVAL_METHODS[result.arrival]
        yield Annotation("arrival", method)
    if gpu_endpoints and not result.flow:
        yield Annotation("GPU", "; ".join(dict.fromkeys(map(_describe_gpu, gpu_endpoints))))


def _describe_gpu(endpoint: EndpointInfo) -> str:
    keys = "gpu_name", "gpu", "gpu_distance", "gpu_registration"
    values = filter(None, map(endpoint.facts.get, keys))
    return f"{endpoint.host}: {', '.join(map(str, values))}"


def _suggest_noise_fix(result: Result, header: Header) -> str:
    if result.retransmits:
        return "the link retransmits; check it for loss"
    is_short = (result.seconds or 0) < SHORT_REPEAT_SECONDS
    if is_short and result.requested.get("iters", "auto") != "auto":
        return "a repeat took less than 1ms; raise iters or omit it"
    if result.case.get("events"):
        return "wake-up latency varies; try events: false"
    if unpinned_hosts := [
        endpoint.host for endpoint in result.ends if not _is_pinned(result, endpoint)
    ]:
        return f"pin {' and '.join(dict.fromkeys(unpinned_hosts))} to a core with cpu:"
    for endpoint in result.ends:
        governor = header.hosts.get(endpoint.host, {}).get("governor")
        if governor not in (None, "performance"):
            return f"set the CPU governor of {endpoint.host} to performance (it is {governor})"
    if result.case.get("duration"):
        return "raise duration or repeat, and check for other load on the hosts and the network"
    return "try longer repeats, such as duration: 1s"


def _is_pinned(result: Result, endpoint: EndpointInfo) -> bool:
    cpus = str(endpoint.facts.get("cpus") or "")
    return cpus.isdigit() or result.case.get("cpu", "auto") != "auto"


def format_counters(counters: Mapping[str, int]) -> str:
    deltas: dict[str, list[str]] = {}
    for name, count in counters.items():
        if count and (category := classify_counter(name)):
            deltas.setdefault(category, []).append(f"{name} {count:+}")
    return ", ".join(f"{category} ({', '.join(names)})" for category, names in deltas.items())
