"""Records as the API returns them, and their conversion to pandas."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

lazy import pandas

from verbs_cffi.model.result import Record, Result
from verbs_cffi.report import formats
from verbs_cffi.results.atomic_write import replace_file
from verbs_cffi.results.outcome import Outcome, decide_outcome
from verbs_cffi.results.record import RecordError, read
lazy from verbs_cffi.report.flat_rows import METRIC_COLUMNS, build_flat_rows
lazy from verbs_cffi.results.history import scan_directory

type StrPath = str | PathLike[str]


class RunRecord(Record, frozen=True, kw_only=True):
    """The header and the rows of one run."""

    warnings: tuple[str, ...] = ()
    """The history files that could not be read, with the reasons."""

    @property
    def outcome(self) -> Outcome:
        """`kind`, `reasons` and `exit_status`, as every view shows them."""
        return decide_outcome(self)

    @property
    def is_interrupted(self) -> bool:
        """The run was cancelled, interrupted or killed."""
        return bool(self.header.incomplete)

    @property
    def passed(self) -> bool:
        """Whether the command line would exit with status 0."""
        return self.outcome.kind == "passed"

    def to_dataframe(self) -> pandas.DataFrame:
        """Returns one row per result, with the columns of the CSV format."""
        return _build_dataframe([self])

    def render_view(self, format_name: str = "table") -> str:
        """Returns the record in one of the formats of `-o`."""
        return formats.encode_record(_check_format(format_name), self).decode()

    def save_file(self, path: StrPath, format_name: str | None = None) -> None:
        """Replaces `path` atomically. By default, its extension selects the format."""
        extension = Path(path).suffix[1:].lower()
        format_name = _check_format(format_name or formats.EXTENSIONS.get(extension, extension))
        replace_file(Path(path).resolve(), formats.encode_record(format_name, self))

    def __repr__(self) -> str:
        return self.render_view().rstrip()


class RunCollection(tuple[RunRecord, ...]):
    """Several runs, oldest first."""

    warnings: tuple[str, ...] = ()
    """The files of a directory that could not be read, with the reasons."""

    @property
    def results(self) -> list[Result]:
        return [result for record in self for result in record.results]

    def to_dataframe(self) -> pandas.DataFrame:
        """Returns one row per result of every run; the `started` column identifies the run."""
        return _build_dataframe(self)

    def __repr__(self) -> str:
        return f"<RunCollection of {len(self)} runs, {len(self.results)} rows>"


def load_results(*paths: StrPath) -> RunCollection:
    """Reads record files and history directories. Raises RecordError."""
    records: list[Record] = []
    warnings: list[str] = []
    for path in map(Path, paths):
        if path.is_dir():
            warnings += scan_directory(path, lambda file: records.append(read(file)))
        else:
            records.append(read(path))
    if not records:
        raise RecordError("; ".join([f"no record in {list(map(str, paths))}", *warnings]))
    records.sort(key=lambda record: record.header.started)
    runs = RunCollection(RunRecord(header=r.header, results=r.results) for r in records)
    runs.warnings = tuple(warnings)
    return runs


def _check_format(format_name: str) -> str:
    if format_name not in formats.NAMES:
        raise ValueError(f"format_name={format_name!r} is not one of {', '.join(formats.NAMES)}")
    return format_name


def _build_dataframe(records: Sequence[Record]) -> pandas.DataFrame:
    columns, rows = build_flat_rows(records)
    try:
        frame = pandas.DataFrame(list(rows), columns=columns)
    except ImportError as error:
        raise ImportError("to_dataframe requires pandas; run: pip install pandas") from error
    frame["started"] = pandas.to_datetime(frame["started"], utc=True, errors="coerce")
    return frame.astype(dict.fromkeys(METRIC_COLUMNS, float))
