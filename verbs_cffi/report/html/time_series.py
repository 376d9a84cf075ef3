"""Charts of a case's intervals against time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Final, NamedTuple

from verbs_cffi.model.counters import classify_counter
from verbs_cffi.model.measurement import Interval
from verbs_cffi.report.columns import MIN_SHOWN_STALL_SECONDS
from verbs_cffi.report.html.charts import MAX_LINES, Axis, DataPoint, Plot
from verbs_cffi.report.sections import Section

MAX_BUCKETS: Final = 500
"""About one for each pixel column. A bucket contributes its lowest and its highest value."""


def _get_lowest_rate(interval: Interval) -> float | None:
    return interval.mbit_s if interval.lowest_mbit_s is None else interval.lowest_mbit_s


def _get_stall_ms(interval: Interval) -> float | None:
    return None if interval.stall_seconds is None else 1e3 * interval.stall_seconds


def _count_retransmits(interval: Interval) -> float:
    counters = interval.counters.items()
    return sum(count for name, count in counters if classify_counter(name) == "retransmits")


class _Series(NamedTuple):
    title: str
    unit: str
    get_value: Callable[[Interval], float | None]
    min_peak: float = 0
    """The chart is omitted unless some value is above this."""


_SERIES: Final = (
    _Series("Bandwidth", "Mbit/s", _get_lowest_rate, -1),
    _Series("p99 latency", "usec", lambda interval: interval.p99_usec),
    _Series("Longest stall", "ms", _get_stall_ms, 1e3 * MIN_SHOWN_STALL_SECONDS),
    _Series("Retransmit counters", "increase", _count_retransmits),
)


def build_time_series(section: Section) -> Iterator[Plot]:
    rows = list(zip(section.build_labels(), section.results, strict=True))
    for title, unit, get_value, min_peak in _SERIES:
        lines = [
            (label, points)
            for label, row in rows
            if (points := downsample_intervals(row.intervals, get_value))
        ]
        if not any(value > min_peak for _, points in lines for _, value in points):
            continue
        title += " over time"
        if len(lines) > MAX_LINES:
            title += f" (the {MAX_LINES} of {len(lines)} that vary most)"
            lines = sorted(lines, key=lambda line: -_get_range(line[1]))[:MAX_LINES]
        yield Plot(title, "time", Axis("UTC", "date"), Axis(unit), lines)


def downsample_intervals(
    intervals: Sequence[Interval], get_value: Callable[[Interval], float | None]
) -> list[DataPoint]:
    """Keeps each bucket's extremes instead of its mean, so that a single dip stays visible."""
    points: list[DataPoint] = []
    for bucket in batched(intervals, math.ceil(len(intervals) / MAX_BUCKETS) or 1, strict=False):
        values = [(value, row.time) for row in bucket if (value := get_value(row)) is not None]
        if values:
            points += sorted({(time, value) for value, time in (min(values), max(values))})
    return points


def _get_range(points: Sequence[DataPoint]) -> float:
    values = [value for _, value in points]
    return max(values) - min(values)
