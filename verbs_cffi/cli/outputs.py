"""The files that `-o [FORMAT:]FILE` names."""

import argparse
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final
lazy import tempfile

from msgspec.structs import replace

from verbs_cffi.cli.console import print_error
from verbs_cffi.cli.output_files import STDOUT, FileOutput, Output, StreamOutput, open_output
from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.report import formats
from verbs_cffi.results import atomic_write
from verbs_cffi.results.record import has_measurements, to_jsonl
lazy from verbs_cffi.results.history import History

MIN_REFRESH_INTERVAL: Final = 0.2
"""Seconds between two rewrites of a live view, however short the case's `interval` is."""
_FORMAT_PREFIX: Final = re.compile(r"([A-Za-z][A-Za-z_-]*\d?):(.*)", re.DOTALL)


class OutputError(ValueError):
    """An output cannot be written. The message names each one with the cause."""


def add_output_option(parser: argparse.ArgumentParser) -> None:
    extensions = ", ".join(f".{extension}" for extension in formats.EXTENSIONS)
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="[FORMAT:]FILE",
        help=f"write a file (repeatable; - is stdout). The format comes from the extension"
        f" ({extensions}) or is one of: {', '.join(formats.NAMES)}",
    )


class OutputSet:
    """Validates every output on construction, and modifies none until there is data to write."""

    def __init__(self, specs: Sequence[str], inputs: Iterable[str | Path] = ()) -> None:
        self._outputs = [_open_output(spec) for spec in specs]
        self._journals = [output.journal for output in self._outputs if output.journal]
        files = [output for output in self._outputs if isinstance(output, FileOutput)]
        _check_conflicts(files, {Path(os.path.realpath(name)) for name in inputs})
        self._views = [output for output in files if not output.journal]
        self._live_views = [view for view in self._views if formats.FORMATS[view.format].is_live]
        self._header: Header | None = None
        self._rows: dict[str, Result] = {}
        self._is_stale = False
        self._refresh_time = 0.0
        self._failed_views: set[FileOutput] = set()

    @property
    def uses_stdout(self) -> bool:
        """Whether an output goes to stdout, where the table would corrupt it."""
        return any(
            isinstance(output, StreamOutput) and output.descriptor == STDOUT
            for output in self._outputs
        )

    def invalidate_views(self, header: Header) -> None:
        """If this run is killed, an earlier run's view must not be read as its result."""
        self._write_views([view for view in self._views if view.path.exists()], header)

    def append_header(self, header: Header) -> None:
        """No `append_` method raises: `write_record` retries a file that cannot be written."""
        self._header = replace(header, case_count=None)
        for journal in self._journals:
            journal.append_header(header)

    def append_result(self, result: Result) -> None:
        self._rows[result.id], self._is_stale = result, True
        for journal in self._journals:
            journal.append_result(result)

    def append_interval(self, snapshot: Result) -> None:
        if self._rows.get(snapshot.id, snapshot).partial:  # a retest must not hide its row
            self._rows[snapshot.id], self._is_stale = snapshot, True
        for journal in self._journals:
            journal.append_interval(snapshot)

    def refresh_live_views(self) -> None:
        """Separate from `append_interval`, so that concurrent flows cause a single rewrite."""
        is_due = time.monotonic() >= self._refresh_time + MIN_REFRESH_INTERVAL
        if self._header and self._is_stale and is_due:
            self._write_views(self._live_views, self._header)
            self._is_stale, self._refresh_time = False, time.monotonic()

    def write_record(self, record: Record, history: History | None = None) -> None:
        """Writes every output that can be written, then raises OutputError for the others."""
        failures, is_recorded = [], False
        for output in self._outputs:
            try:
                output.write_record(record, history)
                is_recorded |= output.format in formats.RECORDS
            except Exception as error:  # An error in one view must not lose the record.
                failures.append(_describe_failure(output, error))
        if failures and self._header and has_measurements(record) and not is_recorded:
            with suppress(OSError):
                failures.append(_save_fallback_record(record))
        if failures:
            raise OutputError("\n".join(failures))

    def _write_views(self, views: Iterable[FileOutput], header: Header) -> None:
        for view in views:
            try:
                view.write_record(Record(header=header, results=(*self._rows.values(),)), None)
            except Exception as error:  # An error in one view must not end the run.
                if view not in self._failed_views:
                    print_error(f"{_describe_failure(view, error)}; the run continues")
                self._failed_views.add(view)


def _describe_failure(output: Output, error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else repr(error)
    return f"cannot write {output.name}: {cause}"


def _check_conflicts(files: Sequence[FileOutput], input_paths: set[Path]) -> None:
    paths = [output.path for output in files]
    for output in files:
        path = output.path
        if path in input_paths:
            raise OutputError(f"{path} is an input, and -o would overwrite it; name another file")
        is_scanned = path.parent in input_paths and path.suffix in (".jsonl", ".json")
        if is_scanned and (output.journal or path.exists()):
            raise OutputError(
                f"{path} is an input, as is every record in {path.parent}; name a file outside it"
            )
        if paths.count(path) > 1:
            raise OutputError(f"{path} is named by more than one -o")


def _save_fallback_record(record: Record) -> str:
    """Saves the record in the temporary directory, after every record output has failed."""
    path = Path(tempfile.gettempdir(), f"verbs-runner-{os.urandom(6).hex()}.jsonl")
    atomic_write.replace_file(path, to_jsonl(record))
    return f"the record is saved as {path} instead"


def _open_output(spec: str) -> Output:
    format_name, name = _parse_spec(spec)
    try:
        return open_output(format_name, name)
    except OSError as error:
        raise OutputError(f"cannot write {name}: {error.strerror}") from error


def _parse_spec(spec: str) -> tuple[str, str]:
    prefixed = _FORMAT_PREFIX.fullmatch(spec)
    format_hint, name = prefixed.groups() if prefixed else (Path(spec).suffix[1:], spec)
    format_name = formats.EXTENSIONS.get(
        format_hint.lower(), format_hint.lower() if prefixed else ""
    )
    if format_name not in formats.NAMES:
        problem = (
            f"unknown format '{format_hint}'" if prefixed else "the extension selects no format"
        )
        raise OutputError(
            f"-o {spec}: {problem}; write FORMAT:FILE with one of {', '.join(formats.NAMES)}"
        )
    if not name or name.endswith("/"):
        raise OutputError(f"-o {spec}: a file name is missing")
    return format_name, name
