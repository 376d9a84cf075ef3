"""Chart data for a scenario. report.js passes it to plotly."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from verbs_cffi.model.result import Result
from verbs_cffi.model.units import format_size
from verbs_cffi.report.columns import get_message_rate, is_stream
from verbs_cffi.report.pair_matrix import PairMatrix
from verbs_cffi.report.sections import Section

MAX_LINES: Final = 10
"""More lines are indistinguishable; the table still has every row."""
PERCENTILES: Final = (50, 90, 99, 99.9, 99.99, 99.999)

type DataPoint = tuple[float | str, float]


@dataclass(frozen=True)
class Axis:
    title: str
    scale: Literal["linear", "log", "category", "date"] = "linear"
    ticks: Sequence[tuple[float, str]] = ()


@dataclass(frozen=True)
class Plot:
    title: str
    chart_type: Literal["lines", "bars", "time"]
    x: Axis
    y: Axis
    lines: list[tuple[str, list[DataPoint]]]


@dataclass(frozen=True)
class HeatMap:
    title: str
    unit: str
    hosts: list[str]
    values: list[list[float | None]]
    percents: list[list[float | None]]
    """Each flow's speed in percent of the median flow's speed."""
    chart_type: str = "heat"


type Chart = Plot | HeatMap


class _PlottedMetric(NamedTuple):
    title: str
    axis: Axis
    get_value: Callable[[Result], float | None]


_PLOTTED_METRICS: Final = (
    _PlottedMetric("Bandwidth", Axis("Mbit/s"), lambda row: row.mbit_s),
    _PlottedMetric(
        "Offered rate", Axis("Mbit/s sent"), lambda row: None if row.mbit_s else row.offered_mbit_s
    ),
    _PlottedMetric("Message rate", Axis("messages/s"), get_message_rate),
    _PlottedMetric(
        "Round trip", Axis("usec/iter"), lambda row: None if is_stream(row) else row.usec_per_iter
    ),
)


def build_charts(section: Section) -> Iterator[Chart]:
    yield from map(_build_heat_map, section.matrices)
    plots = (
        [_build_load_plot(section)]
        if section.is_swept("rate")
        else list(_build_sweep_plots(section))
    )
    yield from (plot for plot in (*plots, _build_distribution_plot(section)) if plot.lines)


def _build_sweep_plots(section: Section) -> Iterator[Plot]:
    """Plots each metric against `size` if swept, and otherwise the key with the most values."""
    keys = [key for key in section.key_columns if not (section.matrices and key.title == "flow")]
    if not keys:
        return
    key = max(keys, key=lambda key: (key.title == "size", len(set(key.cells))))
    rows = list(
        zip(section.results, key.cells, section.build_labels(excluded_key=key.title), strict=True)
    )
    if section.matrices:
        rows = [row for row in rows if row[0].flow == "total"]
    for title, y, get_value in _PLOTTED_METRICS:
        lines: dict[str, list[DataPoint]] = defaultdict(list)
        for result, cell, label in rows:
            if (value := get_value(result)) is not None:
                lines[label].append((result.case["size"] if key.title == "size" else cell, value))
        if key.title == "size":
            lines = {label: sorted(points) for label, points in lines.items()}
            sizes = sorted({int(size) for points in lines.values() for size, _ in points})
            ticks = [(size, format_size(size)) for size in sizes[:: len(sizes) // 7 + 1]]
            yield _build_plot(
                f"{title} against size", "lines", Axis("size", "log", ticks), y, lines
            )
        else:
            yield _build_plot(
                f"{title} by {key.title}", "bars", Axis(key.title, "category"), y, lines
            )


def _build_load_plot(section: Section) -> Plot:
    lines: dict[str, list[DataPoint]] = defaultdict(list)
    for result, label in zip(
        section.results, section.build_labels(excluded_key="rate"), strict=True
    ):
        if result.latency_usec and result.mbit_s is not None:
            for name in ("p50", "p99"):
                point = (result.mbit_s, getattr(result.latency_usec, name))
                lines[f"{label} {name}".lstrip()].append(point)
    x = Axis("Mbit/s that arrived")
    return _build_plot("Latency against load", "lines", x, _build_latency_axis(lines), lines)


def _build_distribution_plot(section: Section) -> Plot:
    """Plots percentiles at x = 1 / (1 - fraction) on a log axis, which expands the tail."""
    lines: dict[str, list[DataPoint]] = {}
    for result, label in zip(section.results, section.build_labels(), strict=True):
        if latency := result.latency_usec:
            percentiles = {
                0.0: latency.min,
                0.5: latency.p50,
                0.99: latency.p99,
                0.999: latency.p999,
            }
            quantiles = sorted((percentiles | dict(latency.quantiles)).items())
            lines[label] = [
                (1 / (1 - fraction), usec) for fraction, usec in quantiles if fraction < 1
            ]
    x = Axis(
        "percentile", "log", [(100 / (100 - percent), f"{percent:g}%") for percent in PERCENTILES]
    )
    return _build_plot("Latency distribution", "lines", x, _build_latency_axis(lines), lines)


def _build_latency_axis(lines: dict[str, list[DataPoint]]) -> Axis:
    """Returns a logarithmic axis if the values span more than a factor of 10."""
    values = [usec for points in lines.values() for _, usec in points] or [0]
    if not 0 < 10 * min(values) < max(values):
        return Axis("usec")
    steps = (1, 2, 5) if max(values) < 300 * min(values) else (1,)
    ticks = (step * 10.0**power for power in range(-3, 9) for step in steps)
    return Axis("usec", "log", [(tick, f"{tick:,.10g}") for tick in ticks])


def _build_plot(
    title: str,
    chart_type: Literal["lines", "bars"],
    x: Axis,
    y: Axis,
    lines: dict[str, list[DataPoint]],
) -> Plot:
    selected = list(lines.items())
    if len(selected) > MAX_LINES:
        title += f" ({MAX_LINES} of {len(selected)})"
        selected = [
            selected[index * (len(selected) - 1) // (MAX_LINES - 1)] for index in range(MAX_LINES)
        ]
    return Plot(title, chart_type, x, y, selected)


def _build_heat_map(matrix: PairMatrix) -> HeatMap:
    metrics = [
        [matrix.get_metric(source, target) for target in matrix.hosts] for source in matrix.hosts
    ]
    return HeatMap(
        title=": ".join(filter(None, ("All pairs", matrix.label))),
        unit=matrix.median_metric.unit,
        hosts=matrix.hosts,
        values=[[cell.value if cell else None for cell in row] for row in metrics],
        percents=[
            [100 * matrix.get_relative_speed(cell) if cell else None for cell in row]
            for row in metrics
        ],
    )
