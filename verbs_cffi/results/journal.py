"""Writes a record while its run is in progress, so that a killed run keeps what it measured."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Final
lazy import shutil

from msgspec.structs import asdict, replace

from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.results.atomic_write import replace_file
from verbs_cffi.results.interval_spool import IntervalSpool
from verbs_cffi.results.record import IntervalLine, RecordError, has_measurements, read, to_lines

MAX_BACKLOG_BYTES: Final = 16 << 20
"""While writes fail, interval lines beyond this backlog are dropped; the spool still has them."""

type WarningHandler = Callable[[str], None]


class Journal:
    """Passes each line to `write` at once. No `append_` method raises: a failed write is retried
    with the next line."""

    def __init__(
        self, name: str, write: Callable[[bytes], int], on_warning: WarningHandler
    ) -> None:
        self._name, self._write, self._on_warning = name, write, on_warning
        self._backlog = bytearray()
        self._has_warned = False
        self._header: Header | None = None
        self._rows: dict[str, Result] = {}
        self._totals: dict[str, dict[str, Any]] = {}
        """By row id: the fields that its interval lines have set."""

    def append_header(self, header: Header) -> None:
        self._header = header
        self._append_line(header)

    def append_result(self, result: Result) -> None:
        self._rows[result.id] = result
        self._append_line(result)

    def append_interval(self, snapshot: Result) -> None:
        if snapshot.id not in self._rows:  # a retest's intervals are in the row's `retests`
            self._store_interval(snapshot)

    def _store_interval(self, snapshot: Result) -> None:
        if len(self._backlog) > MAX_BACKLOG_BYTES:
            return self._try_flush()
        previous, totals = self._totals.get(snapshot.id, {}), _get_totals(snapshot)
        self._totals[snapshot.id] = totals
        changed = _get_changed_items(totals, previous)
        if previous and "case" in changed:  # only `iters` changes, and `case` is large
            changed["case"] = _get_changed_items(totals["case"], previous["case"])
        return self._append_line(IntervalLine(snapshot.id, snapshot.intervals[-1], changed))

    def _append_line(self, entry: Header | Result | IntervalLine) -> None:
        self._backlog += to_lines([entry])
        self._try_flush()

    def _try_flush(self) -> None:
        try:
            self._flush_backlog()
        except OSError as error:
            if not self._has_warned:
                self._on_warning(f"cannot write {self._name}: {error.strerror}; the run continues")
            self._has_warned = True

    def _flush_backlog(self) -> None:
        while self._backlog:
            del self._backlog[: self._write(bytes(self._backlog))]


class StreamJournal(Journal):
    """A pipe or device. A line cannot be rewritten, so a later line supersedes it."""

    def append_header(self, header: Header) -> None:
        # With `case_count`, a reader detects a killed run, so a finished one needs no extra line.
        super().append_header(replace(header, incomplete="") if header.case_count else header)

    def finish_record(self, record: Record) -> None:
        """Raises OSError."""
        header = self._header or record.header
        lines: list[Header | Result] = [] if self._header else [header]
        lines += [row for row in record.results if self._rows.get(row.id) != row]
        if replace(header, case_count=None) != record.header:
            lines.append(record.header)
        self._backlog += to_lines(lines)
        self._flush_backlog()


class FileJournal(Journal):
    """A regular file, which the finished record replaces atomically.

    The file's earlier content is kept under a second name until this run is complete.
    """

    def __init__(
        self, path: Path, encode: Callable[[Record], bytes], on_warning: WarningHandler
    ) -> None:
        super().__init__(str(path), self._append_to_file, on_warning)
        self._path, self._encode = path, encode
        self._spool = IntervalSpool(path.parent)
        self._descriptor: int | None = None
        self._backup_path: Path | None = None

    def append_header(self, header: Header) -> None:
        super().append_header(replace(header, case_count=None))

    def _store_interval(self, snapshot: Result) -> None:
        self._spool.append_interval(snapshot.id, snapshot.intervals[-1])
        super()._store_interval(snapshot)

    def finish_record(self, record: Record) -> None:
        """Raises OSError."""
        try:
            if self._descriptor is None:
                self._back_up_file()
            if self._backup_path and _should_keep_file(self._backup_path, record):
                self._backup_path.replace(self._path)
                self._on_warning(f"{self._path} is unchanged: this run measured nothing")
            else:
                replace_file(self._path, self._spool.iter_encoded(record, self._encode))
                if self._backup_path and record.header.incomplete:
                    return self._on_warning(f"the earlier record is kept as {self._backup_path}")
            if self._backup_path:  # rename(2) does nothing to two links to one file
                self._backup_path.unlink(missing_ok=True)
        finally:
            self._spool.close()
            if self._descriptor is not None:
                os.close(self._descriptor)

    def _append_to_file(self, content: bytes) -> int:
        if self._descriptor is not None:
            return os.write(self._descriptor, content)
        self._back_up_file()
        replace_file(self._path, content)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        return len(content)

    def _back_up_file(self) -> None:
        path = self._path
        if self._backup_path or not path.exists() or not path.stat().st_size:
            return
        modified = time.strftime("%Y-%m-%dT%H%M%SZ", time.gmtime(path.stat().st_mtime))
        names = (f"{path.stem[:50]}.{modified}{-index or ''}{path.suffix}" for index in count())
        backup_path = next(path for path in map(path.with_name, names) if not path.exists())
        try:
            backup_path.hardlink_to(path)
        except OSError:  # the file system may have no hard links
            shutil.copy2(path, backup_path)
        self._backup_path = backup_path


def _should_keep_file(path: Path, record: Record) -> bool:
    """A run that measured nothing replaces only a record that measured nothing."""
    if has_measurements(record):
        return False
    with suppress(RecordError):
        return has_measurements(read(path))
    return True


def _get_changed_items(current: dict[str, Any], previous: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in current.items() if previous.get(name, ...) != value}


def _get_totals(snapshot: Result) -> dict[str, Any]:
    """Omits the large fields that change in every interval."""
    latency = snapshot.latency_usec
    return asdict(snapshot) | {
        "intervals": (),
        "repeats": (),
        "flows": (),
        "ends": [replace(endpoint, cpu=None, counters={}) for endpoint in snapshot.ends],
        "latency_usec": latency and replace(latency, quantiles=()),
    }
