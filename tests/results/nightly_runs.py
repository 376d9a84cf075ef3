"""Adds synthetic runs to a history directory, as `--history` does."""

from msgspec.structs import replace

from tests.support.record_factory import make_record
from verbs_cffi.api.history_writer import HistoryWriter
from verbs_cffi.model.result import FORMAT
from verbs_cffi.results.outcome import decide_outcome
from verbs_cffi.results.regression import RegressionChecker


def add_nightly_run(
    directory, *rows, accept=False, is_filtered=False, tags=None, record_format=FORMAT, **metadata
):
    """Saves the next day's run, and returns it with its verdicts."""
    checker = RegressionChecker.open(
        history_directory=directory, emulated=False, case_count=len(rows), accept=accept
    )
    record = make_record(*rows, day_index=len(checker.history.runs), **metadata)
    header = replace(record.header, tags=tags or {}, format=record_format)
    record = checker.finalize_record(replace(record, header=header), is_partial=is_filtered)
    HistoryWriter(directory, print, is_live=False).finish_record(record)
    return record


def get_verdict_kinds(record):
    return [row.verdict and row.verdict.kind for row in record.results]


def get_exit_status(record):
    return decide_outcome(record).exit_status
