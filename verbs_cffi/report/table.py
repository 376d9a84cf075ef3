"""The terminal view."""

import math
from collections.abc import Sequence
from typing import Final, Literal

lazy from tabulate import tabulate

from verbs_cffi.model.result import Record
from verbs_cffi.report.columns import Column
from verbs_cffi.report.formatting import EMULATED_NOTICE, escape_unprintable, format_numbers
from verbs_cffi.report.pair_matrix import PairMatrix
from verbs_cffi.report.sections import Section, build_sections, format_legend
from verbs_cffi.report.summary import format_case_counts, format_context, list_run_reasons
from verbs_cffi.results.outcome import decide_outcome

BAR_WIDTH: Final = 10
PARTIAL_BLOCKS: Final = " ▏▎▍▌▋▊▉"
SHADES: Final = ((0.95, "·"), (0.85, "░"), (0.7, "▒"), (0.55, "▓"), (0.0, "█"))
"""(minimum fraction of the median flow's speed, shade) pairs. Slower flows are darker."""


def render_table(record: Record) -> str:
    """Returns the outcome and the tables, without a trailing newline."""
    outcome = decide_outcome(record)
    reasons, counts = list_run_reasons(outcome), format_case_counts(record)
    headline = outcome.title.upper() + (f": {reasons[0]}" if reasons else f". {counts}")
    opening = [headline, *reasons[1:], *[counts] * bool(reasons), *format_context(record)]
    tables = [_format_section(section) for section in build_sections(record)]
    footer = [format_legend(record)] if record.results else []
    if record.header.emulated:
        footer.append(EMULATED_NOTICE + ".")
    if outcome.kind != "passed" and tables:
        footer.append(headline)  # long tables scroll the opening off the screen
    return "\n\n".join(filter(None, [_join_lines(opening), *tables, _join_lines(footer)]))


def _join_lines(lines: Sequence[str]) -> str:
    return "\n".join(map(escape_unprintable, lines))


def format_grid(columns: Sequence[Column], table_format: Literal["simple", "pipe"]) -> str:
    """Aligns `columns`, whose cells are already escaped."""
    # tabulate pads `headers` by two spaces each, which makes a wide table wrap. So pass the titles
    # as the first row, and move the top rule below them.
    rows = list(zip(*([column.title, *column.cells] for column in columns), strict=True))
    text = tabulate(
        rows,
        tablefmt=table_format,
        disable_numparse=True,
        colalign=["right" if column.is_numeric else "left" for column in columns],
    )
    rule, *lines = text.split("\n")
    return "\n".join([lines[0], rule, *lines[1 : len(rows)]])


def format_heat_map(matrix: PairMatrix) -> list[str]:
    """Rows are sources and columns are targets, labelled by row number to limit the width."""
    hosts = [escape_unprintable(host) for host in matrix.hosts]
    digit_count, name_width = len(str(len(hosts))), max(map(len, hosts))
    cell_width = 2 if len(hosts) <= 40 else 1
    median = format_numbers([matrix.median_metric.value], 1)[0]
    title = f"{matrix.label}: " if matrix.label else ""
    lines = [
        escape_unprintable(
            f"{title}from row to column; median {median} {matrix.median_metric.unit}"
        )
    ]
    for digit in range(digit_count):
        ruler = (
            f"{number:>{digit_count}}"[digit].ljust(cell_width)
            for number in range(1, len(hosts) + 1)
        )
        lines.append(" " * (digit_count + name_width + 2) + "".join(ruler))
    for number, (source, name) in enumerate(zip(matrix.hosts, hosts, strict=True), 1):
        shades = (_get_shade(matrix, source, target) for target in matrix.hosts)
        lines.append(
            f"{number:>{digit_count}} {name:<{name_width}} "
            + "".join(shade * cell_width for shade in shades)
        )
    legend = "  ".join(f"{shade} {minimum:.0%}+" for minimum, shade in SHADES[:-1])
    lines.append(f"of the median speed: {legend}  {SHADES[-1][1]} less  x not measured")
    return [line.rstrip() for line in lines]


def _get_shade(matrix: PairMatrix, source: str, target: str) -> str:
    metric = matrix.get_metric(source, target)
    if metric is None:
        return "x" if (source, target) in matrix.cells else " "
    return next(shade for minimum, shade in SHADES if matrix.get_relative_speed(metric) >= minimum)


def _format_section(section: Section) -> str:
    heading = f"{section.title}: {section.parameter_text}"
    columns = [
        *section.key_columns,
        *section.metric_columns,
        *_build_bar_columns(section),
        *section.status_columns,
    ]
    escaped = [
        Column(escape_unprintable(title), list(map(escape_unprintable, cells)), is_numeric)
        for title, cells, is_numeric in columns
    ]
    lines = [
        escape_unprintable(heading),
        format_grid(escaped, "simple"),
        *map(escape_unprintable, section.footnotes),
    ]
    for matrix in section.matrices:
        lines += ["", *format_heat_map(matrix)]
    return "\n".join(lines)


def _build_bar_columns(section: Section) -> list[Column]:
    """Returns a bar chart column: p99 latency for a `rate` sweep, bandwidth for a `size` sweep."""
    if section.is_swept("rate"):
        title, values = "p99", [getattr(row.latency_usec, "p99", 0) for row in section.results]
    elif section.is_swept("size"):
        title, values = "bandwidth", [row.mbit_s or 0 for row in section.results]
    else:
        return []
    if (maximum := max(values)) <= 0:
        return []
    lengths = (math.ceil(value / maximum * BAR_WIDTH * 8) for value in values)
    return [
        Column(
            title, ["█" * (length // 8) + PARTIAL_BLOCKS[length % 8] for length in lengths], False
        )
    ]
