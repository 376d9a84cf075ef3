"""JSON for benchmark tracking services: Bencher and github-action-benchmark.

Emulated and loopback results have a name suffix, which separates them from network results. So
do partial results. These formats have no field for the outcome; a GitHub entry's tooltip has it.
"""

import json
from collections.abc import Iterator
from typing import Any

from verbs_cffi.model.result import Record, Result
from verbs_cffi.report.formatting import get_device_label
from verbs_cffi.report.parameters import PRIMARY_KEYS
from verbs_cffi.results.outcome import decide_outcome
from verbs_cffi.results.primary_metric import get_primary_metric

type Measures = dict[str, dict[str, float]]


def render_bencher_v0(record: Record) -> str:
    """Bencher Metric Format 0: a measure is one value with its bounds."""
    benchmarks = {}
    for name, result in _iter_measured_results(record):
        percentiles = _get_latency_percentiles(result).items()
        latencies = {
            f"latency-{percentile}-usec": {"value": value} for percentile, value in percentiles
        }
        benchmarks[name] = _build_measures(result) | latencies
    return _dump_json(benchmarks)


def render_bencher_v1(record: Record) -> str:
    """Bencher Metric Format 1: a benchmark lists its variants, and a measure names its values."""
    benchmarks = {}
    for name, result in _iter_measured_results(record):
        measures = _build_measures(result)
        if latency := _get_latency_percentiles(result):
            measures["latency-usec"] = latency
        parameters = {key: result.case[key] for key in PRIMARY_KEYS if key in result.case}
        benchmarks[name] = [{"parameters": parameters, "measures": measures}]
    return _dump_json(benchmarks)


def render_github_bigger(record: Record) -> str:
    """For `tool: customBiggerIsBetter`: each case's bandwidth."""
    entries = []
    for name, result in _iter_measured_results(record):
        if result.mbit_s is not None:
            entries.append(_build_github_entry(name, result, result.mbit_s, "Mbit/s"))
        elif result.offered_mbit_s is not None:
            entries.append(
                _build_github_entry(name, result, result.offered_mbit_s, "Mbit/s offered")
            )
    return _dump_github_entries(record, entries)


def render_github_smaller(record: Record) -> str:
    """For `tool: customSmallerIsBetter`: each case's usec/iter, or latency under a load."""
    entries = []
    for name, result in _iter_measured_results(record):
        metric = get_primary_metric(result)
        if metric and metric.is_time:
            entries.append(_build_github_entry(name, result, *metric))
        elif result.usec_per_iter is not None:
            entries.append(_build_github_entry(name, result, result.usec_per_iter, "usec/iter"))
    return _dump_github_entries(record, entries)


def _iter_measured_results(record: Record) -> Iterator[tuple[str, Result]]:
    for result in record.results:
        if result.status == "ok":
            suffix = get_device_label(record.header, [result]) + " (partial)" * result.partial
            yield result.id + suffix, result


def _build_measures(result: Result) -> Measures:
    """Names include the unit, because Bencher's `latency` and `throughput` use other units."""
    metrics = {
        "bandwidth-mbit-s": result.mbit_s,
        "offered-mbit-s": result.offered_mbit_s,
        "usec-per-iter": result.usec_per_iter,
        "messages-per-s": result.messages_per_s,
    }
    return {
        name: _add_bounds(value, result) for name, value in metrics.items() if value is not None
    }


def _add_bounds(value: float, result: Result) -> dict[str, float]:
    if result.spread_percent is None:
        return {"value": value}
    error = value * result.spread_percent / 100
    return {"value": value, "lower_value": max(0.0, value - error), "upper_value": value + error}


def _get_latency_percentiles(result: Result) -> dict[str, float]:
    latency = result.latency_usec
    return (
        {percentile: getattr(latency, percentile) for percentile in ("p50", "p99", "p999", "max")}
        if latency
        else {}
    )


def _build_github_entry(name: str, result: Result, value: float, unit: str) -> dict[str, Any]:
    entry = {"name": name, "unit": unit, "value": value}
    if result.spread_percent is not None:
        entry["range"] = f"± {value * result.spread_percent / 100:.3g}"
    return entry


def _dump_github_entries(record: Record, entries: list[dict[str, Any]]) -> str:
    outcome = decide_outcome(record)
    extra = {"extra": f"outcome of the run: {outcome.title}"} if outcome.reasons else {}
    return _dump_json([entry | extra for entry in entries])


def _dump_json(document: object) -> str:
    return json.dumps(document, indent=2) + "\n"
