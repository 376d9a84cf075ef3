"""The metric columns of a table. After the first three, a column appears only if it has a value."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from verbs_cffi.model.result import PerftestResult, Result
from verbs_cffi.model.transports import TRANSPORTS
from verbs_cffi.report.formatting import format_numbers

MIN_SHOWN_STALL_SECONDS: Final = 1e-3
"""Shorter pauses occur on any link, and appear only in the record and the CSV."""


class Column(NamedTuple):
    title: str
    cells: list[str]
    is_numeric: bool = True


class _MetricColumn(NamedTuple):
    title: str
    get_value: Callable[[Result], float | None]
    decimals: int = 1
    minimum: float = 0
    """The column is omitted unless some value reaches this."""


def is_stream(result: Result) -> bool:
    return result.case.get("pattern") == "stream"


def get_direction_rates(result: Result) -> tuple[float | None, float | None]:
    """Returns a bidirectional case's Mbit/s to the server and to the client."""
    totals: dict[str, float] = defaultdict(float)
    for flow in result.flows if result.case.get("bidirectional") else ():
        if flow.mbit_s is not None:
            totals[flow.target] += flow.mbit_s
    if len(totals) != 2 or not result.ends:
        return None, None
    to_server, to_client = sorted(totals, key=lambda host: host != result.ends[0].host)
    return totals[to_server], totals[to_client]


def get_message_rate(result: Result) -> float | None:
    return result.messages_per_s if is_stream(result) else None


def _get_lowest_rate(result: Result) -> float | None:
    return result.lowest_interval_mbit_s if is_stream(result) else None


def _get_stall_ms(result: Result) -> float | None:
    return None if result.stall_seconds is None else 1e3 * result.stall_seconds


def _make_latency_getter(field: str) -> Callable[[Result], float | None]:
    return lambda result: getattr(result.latency_usec, field, None)


def _make_gap_getter(field: str) -> Callable[[Result], float | None]:
    return lambda result: getattr(result.completion_gap_ns, field, None)


def _make_cpu_time_getter(field: str) -> Callable[[Result], float | None]:
    def get_milliseconds(result: Result) -> float | None:
        cpu_time = next((endpoint.cpu for endpoint in reversed(result.ends) if endpoint.cpu), None)
        return 1e3 * getattr(cpu_time, field) if cpu_time else None

    return get_milliseconds


_OPTIONAL_COLUMNS: Final = (
    _MetricColumn("offered Mbit/s", lambda result: result.offered_mbit_s),
    _MetricColumn("to server Mbit/s", lambda result: get_direction_rates(result)[0]),
    _MetricColumn("to client Mbit/s", lambda result: get_direction_rates(result)[1]),
    _MetricColumn("msg/s", get_message_rate, 0),
    _MetricColumn("% of line", lambda result: result.line_rate_percent),
    _MetricColumn("lowest Mbit/s", _get_lowest_rate),
    _MetricColumn("stall ms", _get_stall_ms, minimum=1e3 * MIN_SHOWN_STALL_SECONDS),
    _MetricColumn("p50 usec", _make_latency_getter("p50"), 2),
    _MetricColumn("p99 usec", _make_latency_getter("p99"), 2),
    _MetricColumn("p99.9 usec", _make_latency_getter("p999"), 2),
    _MetricColumn("max usec", _make_latency_getter("max"), 2),
    _MetricColumn("gap p50 ns", _make_gap_getter("p50"), 0),
    _MetricColumn("gap p99 ns", _make_gap_getter("p99"), 0),
)
_COUNT_COLUMNS: Final[dict[str, Callable[[Result], int | None]]] = {
    "retransmits": lambda result: result.retransmits,
    "discarded": lambda result: sum(result.discarded.values()),
}
_CPU_TIME_COLUMNS: Final = {
    "wall ms": _make_cpu_time_getter("wall_seconds"),
    "user ms": _make_cpu_time_getter("user_seconds"),
    "system ms": _make_cpu_time_getter("system_seconds"),
    "sleeping ms": _make_cpu_time_getter("sleeping_seconds"),
}


def build_metric_columns(results: Sequence[Result]) -> Iterator[Column]:
    yield Column("Mbit/s", format_numbers((result.mbit_s for result in results), 1))
    yield Column("usec/iter", format_numbers((result.usec_per_iter for result in results), 2))
    yield Column("spread", _format_cells((result.spread_percent for result in results), "±{:.1f}%"))
    yield from _build_perftest_columns(results)
    for column in _OPTIONAL_COLUMNS:
        values = [column.get_value(result) for result in results]
        if any(value is not None and value >= column.minimum for value in values):
            yield Column(column.title, format_numbers(values, column.decimals))
    for title, get_count in _COUNT_COLUMNS.items():
        if any(counts := list(map(get_count, results))):
            yield Column(title, _format_cells(counts, "{}"))
    if any(map(_has_loss_count, results)):
        yield Column("lost", _format_cells((result.lost for result in results), "{}"))
    if any(result.case.get("loopback") or result.case.get("op") == "memcpy" for result in results):
        for title, get_value in _CPU_TIME_COLUMNS.items():
            yield Column(title, _format_cells(map(get_value, results), "{:.2f}"))


def _build_perftest_columns(results: Sequence[Result]) -> Iterator[Column]:
    """Streams are compared by bandwidth, and pingpongs by round-trip time."""
    perftest_results = [result.perftest or PerftestResult() for result in results]
    stream_flags = {
        is_stream(row)
        for row, perftest in zip(results, perftest_results, strict=True)
        if perftest.ratio
    }
    if True in stream_flags:
        yield Column(
            "perftest Mbit/s", format_numbers((perftest.mbit_s for perftest in perftest_results), 1)
        )
    if False in stream_flags:
        yield Column(
            "perftest usec/iter",
            format_numbers((perftest.usec_per_iter for perftest in perftest_results), 2),
        )
    if stream_flags:
        yield Column(
            "ours/perftest",
            _format_cells((perftest.ratio for perftest in perftest_results), "{:.3f}"),
        )


def build_verdict_columns(results: Sequence[Result]) -> Iterator[Column]:
    verdicts = [result.verdict for result in results]
    if not any(verdicts):
        return
    for unit in dict.fromkeys(verdict.unit for verdict in verdicts if verdict and verdict.unit):
        references = (
            verdict.reference if verdict and verdict.unit == unit else None for verdict in verdicts
        )
        yield Column(f"was {unit}", format_numbers(references, 2 if unit.startswith("usec") else 1))
    changes = [verdict.change_percent if verdict else None for verdict in verdicts]
    if any(change is not None for change in changes):
        yield Column("speed", _format_cells(changes, "{:+.1f}%"))
    yield Column("verdict", [verdict.kind if verdict else "-" for verdict in verdicts], False)


def _has_loss_count(result: Result) -> bool:
    traits = TRANSPORTS.get(result.case.get("transport", ""))
    is_unreliable = traits is not None and not traits.is_reliable
    return bool(result.lost) or (result.lost is not None and is_unreliable)


def _format_cells(values: Iterable[float | None], template: str) -> list[str]:
    return ["-" if value is None else template.format(value) for value in values]
