"""Adds a run to its history directory. A soak test is journalled there as it runs."""

from pathlib import Path

from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.results.history import make_record_path
from verbs_cffi.results.journal import FileJournal, WarningHandler
from verbs_cffi.results.record import RecordError, to_jsonl


class HistoryWriter:
    def __init__(self, directory: Path, on_warning: WarningHandler, *, is_live: bool) -> None:
        self._directory, self._on_warning, self._is_live = directory, on_warning, is_live
        self._journal: FileJournal | None = None

    def append_header(self, header: Header) -> None:
        if self._is_live:
            self._journal = self._create_journal(header)
            self._journal.append_header(header)

    def append_result(self, result: Result) -> None:
        if self._journal:
            self._journal.append_result(result)

    def append_interval(self, snapshot: Result) -> None:
        if self._journal:
            self._journal.append_interval(snapshot)

    def finish_record(self, record: Record) -> None:
        """Raises RecordError."""
        try:
            if self._journal or record.results:
                (self._journal or self._create_journal(record.header)).finish_record(record)
        except OSError as error:
            message = f"{self._directory}: cannot save this run: {error.strerror}"
            raise RecordError(message) from error

    def _create_journal(self, header: Header) -> FileJournal:
        return FileJournal(make_record_path(self._directory, header), to_jsonl, self._on_warning)
