"""GitHub-flavoured Markdown, for a step summary or a pull request."""

import re
from typing import Final

from msgspec.structs import replace

from verbs_cffi.model.result import Record, Result
from verbs_cffi.report.columns import Column
from verbs_cffi.report.formatting import EMULATED_NOTICE, escape_unprintable
from verbs_cffi.report.sections import Section, build_sections, format_legend
from verbs_cffi.report.summary import format_case_counts, format_context, list_run_reasons
from verbs_cffi.report.table import format_grid, format_heat_map
from verbs_cffi.results.outcome import decide_outcome, get_row_effect

MAX_BYTES: Final = 1_000_000
"""GitHub drops a step summary above 1 MiB."""
# An underscore inside a word, as in rx_depth, is not markup.
_MARKUP: Final = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\.")


def render_markdown(record: Record) -> str:
    """If the text would exceed MAX_BYTES, omits rows, beginning with those that passed."""
    opening, row_limit = _format_opening(record), len(record.results)
    while True:
        is_abridged = row_limit < len(record.results)
        blocks = list(opening)
        if is_abridged:
            blocks.append(
                f"**{row_limit} of {len(record.results)} rows are shown, to stay within GitHub's"
                " size limit. The record and the CSV have them all.**"
            )
        for section in build_sections(replace(record, results=_select_rows(record, row_limit))):
            blocks += _format_section(section, has_heat_maps=not is_abridged)
        text = "\n\n".join(filter(None, [*blocks, format_legend(record)])) + "\n"
        size = len(text.encode())
        if size <= MAX_BYTES or not row_limit:
            return text
        row_limit = int(0.9 * row_limit * MAX_BYTES / size)


def _format_opening(record: Record) -> list[str]:
    outcome = decide_outcome(record)
    return [
        f"## RDMA benchmarks: {outcome.title}",
        "\n".join(f"- **{_escape_markdown(text.strip())}**" for text in list_run_reasons(outcome)),
        f"> **{EMULATED_NOTICE}.**" if record.header.emulated else "",
        _format_bullets([format_case_counts(record), *format_context(record)]),
    ]


def _select_rows(record: Record, row_limit: int) -> tuple[Result, ...]:
    priorities = [(not get_row_effect(row), index) for index, row in enumerate(record.results)]
    indexes = sorted(index for _, index in sorted(priorities)[:row_limit])
    return tuple(record.results[index] for index in indexes)


def _format_section(section: Section, *, has_heat_maps: bool) -> list[str]:
    columns = [
        Column(_escape_markdown(title), list(map(_escape_markdown, cells)), is_numeric)
        for title, cells, is_numeric in section.columns
    ]
    for column in columns[len(columns) - len(section.status_columns) :]:
        for row, result in enumerate(section.results):
            if get_row_effect(result) and column.cells[row] not in ("", "-"):
                column.cells[row] = f"**{column.cells[row]}**"
    # Heat map lines start with a word, a number or a deep indent, so none closes the code fence.
    heat_maps = [
        "\n".join(["```text", *format_heat_map(matrix), "```"])
        for matrix in section.matrices
        if has_heat_maps
    ]
    heading = f"### {_escape_markdown(section.title)}"
    table = format_grid(columns, "pipe")
    return [
        heading,
        _escape_markdown(section.parameter_text),
        table,
        _format_bullets(section.footnotes),
        *heat_maps,
    ]


def _format_bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escape_markdown(line)}" for line in lines)


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", escape_unprintable(text))
