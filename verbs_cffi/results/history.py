"""The history directory, and the series of its cases."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Final

import msgspec

from verbs_cffi.model.result import Header, Metadata, Record, Result
from verbs_cffi.results.acceptance import Acceptance, make_unique_path, read_acceptances
from verbs_cffi.results.atomic_write import check_replaceable
from verbs_cffi.results.primary_metric import ResultSummary
from verbs_cffi.results.record import Encoded, NewerFormatError, RecordError, RecordFile
from verbs_cffi.results.run_summary import RunSummary, summarize_record, summarize_run
from verbs_cffi.results.series import Series, SeriesIndex

MAX_CLOCK_SKEW_SECONDS: Final = 600


@dataclass
class History:
    runs: list[RunSummary] = field(default_factory=list)
    series: SeriesIndex = field(default_factory=SeriesIndex)
    warnings: list[str] = field(default_factory=list)
    """One message for each file that was skipped or is suspect, with the reason."""
    later_acceptances: list[Acceptance] = field(default_factory=list)
    """Those of the run that was excluded from `runs`. They are not applied."""
    last_rows: dict[str, Encoded] = field(default_factory=dict)
    """The newest measured row of each case id, not yet decoded."""

    def add_run(self, run: RunSummary) -> None:
        run_index = len(self.runs)
        self.runs.append(run)
        matches = self.series.match_rows(run.rows, run.machines)
        for row, series in zip(run.rows, matches, strict=True):
            if row.is_partial:
                continue
            if row.scores:
                series = series or self.series.add_series(row)
                series.add_point(run_index, row, row.scores, run.header)
            elif series and row.verdict:
                series.missing_count += 1
                series.is_retired |= row.verdict.accepted

    def get_last_result(self, series: Series) -> Result:
        try:
            return msgspec.json.decode(self.last_rows[series.case_id], type=Result)
        except msgspec.DecodeError as error:
            path = self.runs[series.points[-1].run_index].path
            raise RecordError(f"{path}: corrupt result: {error}") from error

    def check_comparable(self, emulated: bool, other_name: str) -> None:
        """Raises RecordError if `emulated` differs from that of a run with measurements."""
        descriptions = ("from a real device", "emulated")
        for run in self.runs:
            if run.header.emulated != emulated and run.has_measurements:
                raise RecordError(
                    f"{run.path} is {descriptions[not emulated]} and {other_name} is"
                    f" {descriptions[emulated]}; the two are never compared, so keep them in"
                    " separate directories"
                )


def load_history(paths: Iterable[Path]) -> History:
    """Reads record files and directories. Invalid files in a directory are skipped."""
    return _HistoryReader(paths).build_history()


def load_baseline(path: Path, excluded_record: Record | None = None) -> History:
    """Reads a baseline file or directory.

    In a directory, `excluded_record` is ignored, so that no run is compared with itself.
    """
    reader = _HistoryReader([path])
    if excluded_record and path.is_dir():
        reader.exclude_run(summarize_record(excluded_record))
    history = reader.build_history()
    if not any(history.series):
        message = f"{path}: invalid baseline: no case was measured"
        raise RecordError("; ".join([message, *history.warnings]))
    history.series.join_transient_series()
    if not path.is_dir():
        if reason := history.runs[0].header.incomplete:
            history.warnings.append(f"the baseline {path} is incomplete: {reason}")
        for series in history.series:  # naming the file accepts its values
            series.points[0] = series.points[0]._replace(is_flagged=False)
    return history


def load_before_newest(paths: Sequence[Path]) -> tuple[History, RunSummary]:
    """Returns the history before the newest run, and that run."""
    reader = _HistoryReader(paths)
    if not reader.runs:
        raise RecordError("; ".join([f"{paths[0]}: contains no record", *reader.warnings]))
    newest_run = reader.runs[-1]
    reader.exclude_run(newest_run)
    return reader.build_history(), newest_run


def prepare_directory(directory: Path) -> None:
    """Creates `directory` if necessary, and checks that it is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        check_replaceable(directory / "next.jsonl")
    except OSError as error:
        raise RecordError(
            f"{directory}: cannot write to the history directory: {error.strerror}"
        ) from error


def make_record_path(directory: Path, header: Header) -> Path:
    """Returns a unique path, so that concurrent jobs can share `directory`."""
    return make_unique_path(directory, header.started, ".jsonl")


def scan_directory(directory: Path, read_file: Callable[[Path], None]) -> list[str]:
    """Calls `read_file` for each record file. Returns a warning for each one that it rejects."""
    try:
        paths = [path for path in directory.iterdir() if path.suffix in (".jsonl", ".json")]
        # Breaks ties between runs that started in the same second.
        paths.sort(key=lambda path: (path.lstat().st_mtime_ns, path))
    except OSError as error:
        raise RecordError(f"{directory}: {error.strerror}") from error
    warnings = []
    for path in paths:
        try:
            read_file(path)
        except NewerFormatError:
            raise
        except RecordError as error:
            warnings.append(f"skipped {error}")
    return warnings


class _HistoryReader:
    """Reads each file once. `runs` is oldest first, and has each run once."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.warnings: list[str] = []
        self._acceptances: list[Acceptance] = []
        self._runs_by_fingerprint: dict[Hashable, RunSummary] = {}
        self._last_rows: dict[str, tuple[str, Encoded]] = {}
        latest_time = time.gmtime(time.time() + MAX_CLOCK_SKEW_SECONDS)
        self._latest_start = time.strftime("%Y-%m-%dT%H:%M:%SZ", latest_time)
        for path in paths:
            if path.is_dir():
                acceptances, warnings = read_acceptances(path)
                self._acceptances += acceptances
                warnings += scan_directory(path, self._read_file)
                self.warnings += warnings
            else:
                self._read_file(path)
        self._all_runs = sorted(
            self._runs_by_fingerprint.values(), key=lambda run: self._get_order(run.header.started)
        )
        self.runs = list(self._all_runs)

    def exclude_run(self, excluded: RunSummary) -> None:
        stored = self._runs_by_fingerprint.get(excluded.fingerprint)
        self.runs = [run for run in self.runs if run is not stored]

    def build_history(self) -> History:
        last_rows = {case_id: encoded for case_id, (_, encoded) in self._last_rows.items()}
        history = History(warnings=self.warnings, last_rows=last_rows)
        acceptances_by_path = defaultdict(list)
        for acceptance in self._acceptances:
            acceptances_by_path[self._find_last_run_path(acceptance)].append(acceptance)
        for run in self.runs:
            history.add_run(run)
            for acceptance in acceptances_by_path.pop(run.path, ()):
                acceptance.apply_changes(history.series)
        acceptances_by_path.pop(None, None)
        history.later_acceptances = list(chain.from_iterable(acceptances_by_path.values()))
        return history

    def _find_last_run_path(self, acceptance: Acceptance) -> Path | None:
        order = self._get_order(acceptance.last_run_started)
        paths = [run.path for run in self._all_runs if self._get_order(run.header.started) <= order]
        named_paths = [path for path in paths if path.name == acceptance.last_run_name]
        return next(reversed(named_paths or paths), None)

    def _get_order(self, started: str) -> str:
        """A start time in the future is wrong, and must not hide the runs that follow it."""
        return "" if started > self._latest_start else started

    def _read_file(self, path: Path) -> None:
        file = RecordFile(path)
        rows = list(file.iter_rows(ResultSummary))
        decode_metadata = partial(file.decode_value, value_type=Metadata)
        run = summarize_run(path, file.header, (row for row, _ in rows), bytes, decode_metadata)
        self._runs_by_fingerprint.setdefault(run.fingerprint, run)
        order = self._get_order(run.header.started)
        if order != run.header.started:
            self.warnings.append(f"{path} is dated in the future, so it counts as the oldest run")
        for summary, (_, encoded) in zip(run.rows, rows, strict=True):
            if summary.scores and order >= self._last_rows.get(summary.case_id, ("",))[0]:
                self._last_rows[summary.case_id] = order, encoded
