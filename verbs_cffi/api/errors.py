"""Exceptions raised after measurement has started. Each carries the finished rows."""

from verbs_cffi.api.records import RunRecord
from verbs_cffi.results.record import RecordError


class HistorySaveError(RecordError):
    """The run finished, but its record could not be added to the history directory."""

    def __init__(self, message: str, record: RunRecord) -> None:
        super().__init__(message)
        self.record = record


class RunInterrupted(KeyboardInterrupt):
    """A KeyboardInterrupt ended the run."""

    def __init__(self, record: RunRecord) -> None:
        super().__init__(f"interrupted after {len(record.results)} rows; they are in .record")
        self.record = record
