"""The lines with which every view opens: the outcome, its reasons and the counts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from verbs_cffi.model.result import Header, Record
from verbs_cffi.results.outcome import Outcome, count_rows

MAX_LISTED_LINES: Final = 20
MAX_LINE_LENGTH: Final = 2000


def list_run_reasons(outcome: Outcome) -> list[str]:
    """Returns the reasons that the row counts do not give, faulty hosts and links first."""
    return _limit_lines([reason.text for reason in outcome.reasons if not reason.is_row_count])


def count_categories(record: Record) -> dict[str, int]:
    """Returns `count_rows`, with `ok` first."""
    return dict(sorted(count_rows(record).items(), key=lambda item: item[0] != "ok"))


def format_case_counts(record: Record) -> str:
    return f"Cases: {_format_counts(count_categories(record)) or 'none'}."


def format_comparison(record: Record) -> list[str]:
    if not record.header.compared_with:
        return []
    verdicts = Counter[str](result.verdict.kind for result in record.results if result.verdict)
    counts = f": {_format_counts(verdicts)}" if verdicts else ""
    return _limit_lines([f"Compared with {record.header.compared_with}{counts}."])


def format_tags(header: Header) -> str:
    return ", ".join(f"{key}={value}" for key, value in header.tags.items())


def format_context(record: Record) -> list[str]:
    """Returns the lines that follow the outcome: the comparison, the changes and the tags."""
    tags = [f"Tags: {format_tags(record.header)}."] if record.header.tags else []
    changes = [f"Changed: {change}." for change in record.header.changes]
    return [*format_comparison(record), *_limit_lines(changes), *_limit_lines(tags)]


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _limit_lines(lines: Sequence[str]) -> list[str]:
    listed = [
        line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]}..."
        for line in lines[:MAX_LISTED_LINES]
    ]
    omitted_count = len(lines) - len(listed)
    return [*listed, f"and {omitted_count} more in the record"] if omitted_count else listed
