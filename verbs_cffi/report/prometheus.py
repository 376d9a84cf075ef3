"""The Prometheus text format, for node_exporter's textfile collector. Values are in base units."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Final, NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from verbs_cffi.model.measurement import Interval
from verbs_cffi.model.result import Record, Result
from verbs_cffi.report.formatting import escape_unprintable, get_figure_source
from verbs_cffi.results.outcome import EXIT_STATUSES, classify_row, decide_outcome

type _Sample = tuple[Mapping[str, str], float | None]

_PREFIX: Final = "verbs_runner_"


class _Field(NamedTuple):
    name: str
    """The metric's name. One that ends in `_total` is a counter."""
    attribute: str
    scale: float
    help_text: str


_ROW_FIELDS: Final = (
    _Field("bandwidth_bits_per_second", "mbit_s", 1e6, "Received payload of the whole case."),
    _Field("offered_bits_per_second", "offered_mbit_s", 1e6, "Sent payload of the whole case."),
    _Field("iteration_seconds", "usec_per_iter", 1e-6, "A round trip, or one message of a stream."),
    _Field("longest_stall_seconds", "stall_seconds", 1, "The longest time without progress."),
    _Field("link_bits_per_second", "link_mbit_s", 1e6, "The lowest link rate of the endpoints."),
    _Field("pcie_bound", "is_pcie_bound", 1, "1 if a PCIe link limits the bandwidth."),
    _Field("payload_bytes_total", "bytes", 1, "Received payload."),
    _Field("messages_total", "messages", 1, "Received messages."),
    _Field("lost_messages_total", "lost", 1, "UC or UD messages that did not arrive."),
    _Field("retransmits_total", "retransmits", 1, "Retransmits at both endpoints."),
    _Field("measured_seconds_total", "seconds", 1, "Measured time."),
)
_INTERVAL_FIELDS: Final = (
    _Field("interval_bandwidth_bits_per_second", "mbit_s", 1e6, "Payload of the last interval."),
    _Field("interval_iteration_seconds", "usec_per_iter", 1e-6, "An iteration in that interval."),
    _Field("interval_longest_stall_seconds", "stall_seconds", 1, "The stall in that interval."),
)
_PERCENTILES: Final = {"50": "p50", "99": "p99", "99.9": "p999", "100": "max"}


class _RecordCollector(NamedTuple):
    collect: Callable[[], Iterable[Metric]]


def render_prometheus(record: Record) -> bytes:
    families = [*_iter_run_families(record), *_iter_row_families(record)]
    registry = CollectorRegistry()
    registry.register(_RecordCollector(lambda: (family for family in families if family.samples)))
    return generate_latest(registry)


def _iter_run_families(record: Record) -> Iterator[Metric]:
    header, outcome = record.header, decide_outcome(record)
    labels = {"figures": get_figure_source(header, record.results)}
    yield _build_family(
        "outcome",
        "1 for the outcome of the run. It is incomplete while the run is in progress.",
        ((labels | {"outcome": kind}, kind == outcome.kind) for kind in EXIT_STATUSES),
    )
    yield _build_family(
        "failed",
        "1 if anything has failed or missed a limit, also while the run is in progress.",
        [(labels, outcome.has_failure)],
    )
    faults = dict.fromkeys((f.kind, f.name) for row in record.results for f in row.faults)
    yield _build_family(
        "fault",
        "1 for each faulty host or link.",
        ((labels | {"kind": kind, "name": name}, 1) for kind, name in faults),
    )
    yield _build_family(
        "tag_info",
        "1 for each --tag.",
        (({"key": key, "value": value}, 1) for key, value in header.tags.items()),
    )
    yield _build_family(
        "run_info",
        "The runner's version. With record format 1, values are those of the median repeat.",
        [(labels | {"version": header.version, "format": str(header.format)}, 1)],
    )


def _iter_row_families(record: Record) -> Iterator[Metric]:
    rows = [(_build_row_labels(record, row), row) for row in record.results]
    intervals = [(labels, row.intervals[-1]) for labels, row in rows if row.intervals]
    yield _build_family(
        "row_status",
        "1 for the category of the row: ok, partial, failed and so on.",
        ((labels | {"status": classify_row(row)}, 1) for labels, row in rows),
    )
    for fields, sources in ((_ROW_FIELDS, rows), (_INTERVAL_FIELDS, intervals)):
        for name, attribute, scale, help_text in fields:
            samples = ((labels, getattr(source, attribute)) for labels, source in sources)
            yield _build_family(name, help_text, samples, scale)
    latencies = [(labels, row.latency_usec) for labels, row in rows]
    yield _build_latency_family("latency_seconds", "the whole case", latencies, "")
    yield _build_latency_family("interval_latency_seconds", "the last interval", intervals, "_usec")
    yield _build_family(
        "interval_end_timestamp_seconds",
        "The end of the last interval. It stops advancing if the runner is killed.",
        ((labels, _parse_end_time(interval)) for labels, interval in intervals),
    )


def _build_row_labels(record: Record, row: Result) -> dict[str, str]:
    figures = get_figure_source(record.header, [row])
    return {"scenario": row.scenario, "id": row.id, "flow": row.flow or "", "figures": figures}


def _parse_end_time(interval: Interval) -> float:
    return datetime.fromisoformat(interval.time).timestamp()


def _build_latency_family(
    name: str, period: str, sources: Iterable[tuple[dict[str, str], object]], suffix: str
) -> Metric:
    samples = (
        (labels | {"percentile": percentile}, getattr(source, attribute + suffix, None))
        for labels, source in sources
        for percentile, attribute in _PERCENTILES.items()
    )
    return _build_family(name, f"Latency percentiles of {period}.", samples, 1e-6)


def _build_family(
    name: str, help_text: str, samples: Iterable[_Sample], scale: float = 1
) -> Metric:
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(_PREFIX + name, help_text)
    for labels, value in samples:
        if value is not None:
            escaped = {key: escape_unprintable(text) for key, text in labels.items()}
            family.add_sample(_PREFIX + name, escaped, value * scale)
    return family
