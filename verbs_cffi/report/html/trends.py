"""Time series of a scenario's primary metrics over the history, ending with the current run."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Final

from msgspec.structs import replace

from verbs_cffi.model.result import Record, Result
from verbs_cffi.report.sections import Section
from verbs_cffi.results.environment import describe_changes
from verbs_cffi.results.history import History
from verbs_cffi.results.outcome import get_row_effect
from verbs_cffi.results.primary_metric import Metric, get_primary_metric
from verbs_cffi.results.run_summary import summarize_record
from verbs_cffi.results.series import ACCEPTED_IN_RUN, Series

SPARKLINE_RUN_COUNT: Final = 30
SPARKLINE_MIN_RANGE: Final = 0.1
"""The minimum y range as a fraction of the maximum value, so that a stable case is flat."""


@dataclass(frozen=True)
class Trend:
    label: str
    unit: str
    values: list[float | None]
    """One for each of `Trends.started`."""
    slower_indices: list[int]
    """Indices into `values` of the runs with a `slower` or `inconclusive` verdict."""
    acceptances: list[tuple[int, str]]
    """(index into `values`, description) of each accepted change."""


@dataclass(frozen=True)
class Trends:
    started: list[str]
    changes: list[tuple[int, tuple[str, ...]]]
    """(run index, changes) for each run whose environment differs from the previous run's."""
    rows: list[Trend | None]
    initial_row: int
    """The initially selected row: the one with the largest regression."""
    chart_type: str = "trends"


def build_trends(section: Section, record: Record, history: History) -> Trends | None:
    if len(history.runs) < 2:
        return None
    run = summarize_record(replace(record, results=tuple(section.results)))
    row_series = history.series.match_rows(run.rows, run.machines, any_endpoints=True)
    run_indices = sorted(
        {point.run_index for series in row_series if series for point in series.points}
    )
    if len(run_indices) < 2:
        return None
    positions = {run_index: position for position, run_index in enumerate(run_indices)}
    past_runs = [history.runs[run_index] for run_index in run_indices]
    environments = [*(past_run.environment for past_run in past_runs), run.environment]
    differences = enumerate((describe_changes(*pair) for pair in pairwise(environments)), 1)
    rows = [
        _build_trend(label or result.scenario, series, result, positions, history)
        if series
        else None
        for label, series, result in zip(
            section.build_labels(), row_series, section.results, strict=True
        )
    ]
    plotted_rows = (row for row, trend in enumerate(rows) if trend)
    return Trends(
        started=[*(past_run.header.started for past_run in past_runs), record.header.started],
        changes=[(position, changed) for position, changed in differences if changed],
        rows=rows,
        initial_row=min(plotted_rows, key=lambda row: _get_severity_key(section.results[row])),
    )


def format_sparkline(trend: Trend) -> str:
    """Returns the points of an SVG polyline in a 60 by 14 view box."""
    values = [value for value in trend.values[-SPARKLINE_RUN_COUNT:] if value]
    if len(values) < 2:
        return ""
    minimum, maximum = min(values), max(values)
    span, midpoint = max(maximum - minimum, SPARKLINE_MIN_RANGE * maximum), (minimum + maximum) / 2
    return " ".join(
        f"{60 * index / (len(values) - 1):.0f},{7 - 12 * (value - midpoint) / span:.1f}"
        for index, value in enumerate(values)
    )


def _build_trend(
    label: str, series: Series, result: Result, positions: dict[int, int], history: History
) -> Trend:
    values: list[float | None] = [None] * (len(positions) + 1)
    for point in series.points:
        value = Metric.from_log_score(point.scores[0], series.unit).value
        values[positions[point.run_index]] = float(f"{value:.6g}")
    if (metric := get_primary_metric(result)) and metric.unit == series.unit:
        values[-1] = metric.value
    slower_indices = [positions[point.run_index] for point in series.points if point.is_flagged]
    acceptances = [(positions[run_index], text) for run_index, text in series.acceptances]
    acceptances += [
        (len(positions), acceptance.description)
        for acceptance in history.later_acceptances
        if acceptance.changes_series(series)
    ]
    if result.verdict and result.verdict.accepted:
        acceptances.append((len(positions), ACCEPTED_IN_RUN))
    elif result.verdict and result.verdict.is_flagged:
        slower_indices.append(len(positions))
    return Trend(label, series.unit, values, slower_indices, acceptances)


def _get_severity_key(result: Result) -> tuple[bool, float]:
    change = result.verdict.change_percent if result.verdict else None
    return not get_row_effect(result), change or 0.0
