"""CSV: one line for each result."""

import csv
import io
from typing import Any, Final

from verbs_cffi.model.result import Record
from verbs_cffi.report.flat_rows import build_flat_rows
from verbs_cffi.report.formatting import escape_unprintable

_FORMULA_PREFIXES: Final = ("=", "+", "-", "@")


def render_csv(*records: Record) -> str:
    columns, rows = build_flat_rows(records)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows(map(_format_cell, row) for row in rows)
    return buffer.getvalue()


def _format_cell(value: Any) -> Any:
    """Prefixes text with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
