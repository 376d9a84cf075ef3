"""The table of output formats. To add a format, add a module and an entry in FORMATS."""

from collections.abc import Callable
from typing import Final, NamedTuple

from verbs_cffi.model.result import Record
from verbs_cffi.results.record import to_json, to_jsonl
lazy from verbs_cffi.report import csv, html, junit, markdown, prometheus, table, trackers
lazy from verbs_cffi.results.history import History

type Renderer = Callable[[Record, History | None], str | bytes]
"""Takes the record and the earlier runs. Text output is UTF-8 encoded and newline-terminated."""


class OutputFormat(NamedTuple):
    render: Renderer
    extension: str | None = None
    """The file name extension, without the dot, that selects this format."""
    is_record: bool = False
    """`results.record.read` can read the output. Every other format is a view."""
    is_live: bool = False
    """The file is also rewritten during the run, after each interval and each row."""


# The lambdas defer each lazy import until its format is rendered.
FORMATS: Final = {
    "jsonl": OutputFormat(lambda record, _: to_jsonl(record), "jsonl", is_record=True),
    "json": OutputFormat(lambda record, _: to_json(record), "json", is_record=True),
    "table": OutputFormat(lambda record, _: table.render_table(record), "txt"),
    "markdown": OutputFormat(lambda record, _: markdown.render_markdown(record), "md"),
    "csv": OutputFormat(lambda record, _: csv.render_csv(record), "csv"),
    "junit": OutputFormat(lambda record, _: junit.render_junit(record), "xml"),
    "html": OutputFormat(lambda record, history: html.render_html(record, history), "html"),
    "prometheus": OutputFormat(
        lambda record, _: prometheus.render_prometheus(record), "prom", is_live=True
    ),
    "bencher": OutputFormat(lambda record, _: trackers.render_bencher_v1(record)),
    "bencher-v0": OutputFormat(lambda record, _: trackers.render_bencher_v0(record)),
    "github-bigger": OutputFormat(lambda record, _: trackers.render_github_bigger(record)),
    "github-smaller": OutputFormat(lambda record, _: trackers.render_github_smaller(record)),
}
NAMES: Final = tuple(FORMATS)
RECORDS: Final = tuple(name for name in FORMATS if FORMATS[name].is_record)
VIEWS: Final = tuple(name for name in FORMATS if name not in RECORDS)
EXTENSIONS: Final = {entry.extension: name for name, entry in FORMATS.items() if entry.extension}


def encode_record(format_name: str, record: Record, history: History | None = None) -> bytes:
    """Renders `record`. `history` holds the earlier runs, which the HTML report plots."""
    content = FORMATS[format_name].render(record, history)
    return content if isinstance(content, bytes) else (content.removesuffix("\n") + "\n").encode()
