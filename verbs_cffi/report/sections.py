"""Builds one table for each scenario, shared by the terminal, Markdown and HTML views."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.report.annotations import (
    Annotation,
    format_retests,
    iter_annotations,
    iter_problems,
)
from verbs_cffi.report.columns import Column, build_metric_columns, build_verdict_columns, is_stream
from verbs_cffi.report.formatting import get_device_label
from verbs_cffi.report.pair_matrix import PairMatrix, build_matrices, get_host_pair
from verbs_cffi.report.parameters import split_parameters

MAX_LISTED_FLOWS: Final = 56
"""The flow count of eight hosts. Above it, normal flows appear only in the heat map."""
SLOWEST_FLOW_COUNT: Final = 4
_ALWAYS_MARKED: Final = ("failed", "skipped", "missed", "fault", "inconclusive", "partial")


@dataclass(frozen=True)
class Section:
    """One scenario. Text is unescaped: each view applies its own escaping."""

    name: str
    device_label: str
    constant_parameters: dict[str, str]
    results: list[Result]
    key_columns: list[Column]
    metric_columns: list[Column]
    status_columns: list[Column]
    footnotes: list[str]
    matrices: list[PairMatrix]

    @property
    def title(self) -> str:
        return self.name + self.device_label

    @property
    def columns(self) -> list[Column]:
        return [*self.key_columns, *self.metric_columns, *self.status_columns]

    @property
    def parameter_text(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.constant_parameters.items())

    def is_swept(self, key: str) -> bool:
        return any(column.title == key for column in self.key_columns)

    def build_labels(self, excluded_key: str = "") -> list[str]:
        """Returns a label for each row, from its swept keys other than `excluded_key`."""
        keys = {
            column.title: column.cells
            for column in self.key_columns
            if column.title != excluded_key
        }
        return _build_labels(keys, len(self.results))


def group_by_scenario(record: Record) -> dict[str, list[Result]]:
    scenarios: dict[str, list[Result]] = defaultdict(list)
    for result in record.results:
        scenarios[result.scenario].append(result)
    return scenarios


def build_sections(record: Record) -> list[Section]:
    return [
        _build_section(name, rows, record.header)
        for name, rows in group_by_scenario(record).items()
    ]


def format_legend(record: Record) -> str:
    """Returns one line that defines the metrics."""
    results = record.results
    basis = "Both over all measured time, stalls included; spread: the 95% confidence interval."
    if record.header.format == 1:
        basis = "Both of the median repeat, without stalls (format 1); spread: its uncertainty."
    definitions = {False: "a whole round trip", True: "the time for each message"}
    stream_flags = {is_stream(result) for result in results}
    definition = f"{definitions[False]} in a pingpong, {definitions[True]} in a stream"
    if len(stream_flags) == 1:
        definition = definitions[stream_flags.pop()]
    return (
        f"Mbit/s: payload that arrived, in all directions. usec/iter: {definition}. {basis}"
        + " ours/perftest: the ratio of the speeds." * any(result.perftest for result in results)
    )


def _build_section(name: str, results: list[Result], header: Header) -> Section:
    constant_parameters, swept = split_parameters(results)
    matrices = build_matrices(results, _build_labels(swept, len(results)))
    if any(result.flow for result in results):
        swept["flow"] = [result.flow or "" for result in results]
    row_indices = _select_rows(results, matrices)
    omitted_count = len(results) - len(row_indices)
    results = [results[row] for row in row_indices]
    key_columns = [
        Column(key, [cells[row] for row in row_indices], cells[0][:1].isdigit())
        for key, cells in swept.items()
    ]
    markers, footnotes = _build_footnotes(
        [list(iter_annotations(result, header)) for result in results]
    )
    if omitted_count:
        footnotes.append(f"the slowest flows are listed; the heat map has {omitted_count} more")
    status_columns = list(build_verdict_columns(results))
    if any(retests := list(map(format_retests, results))):
        status_columns.append(Column("retests", retests, is_numeric=False))
    if any(markers):
        status_columns.append(Column("notes", markers, is_numeric=False))
    metric_columns = list(build_metric_columns(results))
    label = get_device_label(header, results)
    return Section(
        name,
        label,
        constant_parameters,
        results,
        key_columns,
        metric_columns,
        status_columns,
        footnotes,
        matrices,
    )


def _select_rows(results: Sequence[Result], matrices: Sequence[PairMatrix]) -> list[int]:
    if all(len(matrix.cells) <= MAX_LISTED_FLOWS for matrix in matrices):
        return list(range(len(results)))
    slowest_ids = {
        id(flow) for matrix in matrices for flow in matrix.find_slowest(SLOWEST_FLOW_COUNT)
    }
    return [
        row
        for row, result in enumerate(results)
        if id(result) in slowest_ids
        or not get_host_pair(result)
        or result.notes
        or result.retests
        or any(iter_problems(result))
    ]


def _build_labels(swept: dict[str, list[str]], row_count: int) -> list[str]:
    return [
        ", ".join(f"{key} {cells[row]}" for key, cells in swept.items()) for row in range(row_count)
    ]


def _build_footnotes(rows: Sequence[Sequence[Annotation]]) -> tuple[list[str], list[str]]:
    """Returns the rows' markers and the footnotes. An annotation on every row is not numbered."""
    counts = Counter(annotation for row in rows for annotation in dict.fromkeys(row))
    numbered = (annotation for annotation, count in counts.items() if count < len(rows))
    references = {annotation: f"[{number}]" for number, annotation in enumerate(numbered, 1)}
    markers = [
        " ".join(filter(None, (_format_marker(annotation, references) for annotation in row)))
        for row in rows
    ]
    footnotes = [
        f"{references.get(annotation, '')} {annotation.category}: {annotation.text}".lstrip()
        for annotation in counts
    ]
    return markers, footnotes


def _format_marker(annotation: Annotation, references: dict[Annotation, str]) -> str:
    reference = references.get(annotation, "")
    if annotation.category in ("slower", "missing", "note", "discarded", "verdict"):
        return reference
    if reference or annotation.category in _ALWAYS_MARKED:
        return f"{annotation.category} {reference}".rstrip()
    return ""
