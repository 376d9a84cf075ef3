"""Reads and writes records as JSON Lines (header, then results) or as one JSON document."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from verbs_cffi.model.measurement import Interval
from verbs_cffi.model.result import FORMAT, Header, Record, Result

type Encoded = bytes | msgspec.Raw
type _NumberedRow = tuple[int | None, Encoded]
"""A row with its line number, which is None in a JSON document."""

UNFINISHED = "the run has not finished: it was killed, or is still running"
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_NOT_A_RECORD = "not a record (expected the output of `-o FILE.jsonl` or `-o FILE.json`)"


class RecordError(ValueError):
    """A record or history is invalid or inaccessible. The message has the path and the reason."""


class NewerFormatError(RecordError):
    """The record's format version is newer than FORMAT."""


class _Envelope(msgspec.Struct):
    """The fields common to all format versions. Only a JSON document has `results`."""

    format: int
    results: list[msgspec.Raw] = []


class IntervalLine(msgspec.Struct):
    """A journal's line for one interval of a row that has not finished."""

    row: str
    """The row's id."""
    interval: Interval
    totals: dict[str, Any]
    """The fields of the row that changed since its previous interval; of `case`, the keys."""


class _RowKey(msgspec.Struct):
    id: str
    flow: str | None = None


class _Identified(Protocol):
    @property
    def id(self) -> str: ...


def to_lines(entries: Iterable[Header | Result | IntervalLine]) -> bytes:
    return msgspec.json.Encoder().encode_lines(entries)


def to_jsonl(record: Record) -> bytes:
    return to_lines([record.header, *record.results])


def to_json(record: Record) -> bytes:
    document = {**msgspec.structs.asdict(record.header), "results": record.results}
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def read(path: str | Path) -> Record:
    """Reads a JSON Lines or JSON record. A truncated last line is ignored."""
    file = RecordFile(path)
    return Record(header=file.header, results=tuple(row for row, _ in file.iter_rows(Result)))


def has_measurements(record: Record) -> bool:
    return any(result.status == "ok" or result.partial for result in record.results)


class RecordFile:
    """A record file whose rows are decoded on demand, into a type that the caller chooses."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        try:
            with Path(path).open("rb") as file:
                # Avoids reading the whole of a large file that is not JSON.
                if file.peek().lstrip()[:1] not in (b"{", b""):
                    raise RecordError(f"{path}: {_NOT_A_RECORD}")
                first_line = file.readline()
                if first_line.strip() == b"{":
                    first_line += file.read()
                self.header, document_rows = self._decode_header(first_line)
                self._rows: list[_NumberedRow] = [(None, row) for row in document_rows]
                if self.header.incomplete or self.header.case_count:
                    self._rows += self._replay_journal(_iter_lines(file))
                else:
                    self._rows += _iter_lines(file)
        except OSError as error:
            raise RecordError(f"{path}: {error.strerror}") from error

    def iter_rows[T: _Identified](self, row_type: type[T]) -> Iterator[tuple[T, Encoded]]:
        """Yields each row once, with its encoding."""
        rows = ((self.decode_value(line, row_type, number), line) for number, line in self._rows)
        if self.header.format > 1:
            return rows
        # In format 1, output to a pipe has a retested row twice, and the header does not show it.
        return iter({row.id: (row, line) for row, line in rows}.values())

    def _replay_journal(self, lines: Iterable[tuple[int, bytes]]) -> Iterable[_NumberedRow]:
        """Applies each line to the earlier ones, and updates `header`."""
        rows: dict[str, _NumberedRow] = {}
        totals: dict[str, dict[str, Any]] = defaultdict(dict)
        cases: dict[str, dict[str, Any]] = defaultdict(dict)
        intervals: dict[str, list[Interval]] = defaultdict(list)
        finished_case_ids = set()
        for number, line in lines:
            if line.startswith(b'{"row":'):
                entry = self.decode_value(line, IntervalLine, number)
                intervals[entry.row].append(entry.interval)
                totals[entry.row] |= entry.totals
                cases[entry.row] |= entry.totals.get("case", {})
                rows.setdefault(entry.row, (number, b""))
            elif line.startswith(b'{"format":'):
                header = self.decode_value(line, Header, number)
                if header.started != self.header.started or header.case_count:
                    raise RecordError(f"{self.path}:{number}: a second run begins; split the file")
                self.header = header
            else:
                key = self.decode_value(line, _RowKey, number)
                rows[key.id] = number, line
                if key.flow in (None, "total"):
                    finished_case_ids.add(key.id)
        if len(finished_case_ids) < (self.header.case_count or 0):
            self.header = replace(self.header, incomplete=UNFINISHED)
        self.header = replace(self.header, case_count=None)
        for row_id, row_intervals in intervals.items():
            line_number, encoded = rows[row_id]
            encoded = encoded or msgspec.json.encode(totals[row_id] | {"case": cases[row_id]})
            row = self.decode_value(encoded, Result, line_number)
            row = replace(row, intervals=max(row.intervals, row_intervals, key=len))
            rows[row_id] = line_number, msgspec.json.encode(row)
        return rows.values()

    def decode_value[T](
        self, encoded: Encoded, value_type: type[T], line_number: int | None = None
    ) -> T:
        try:
            return msgspec.json.decode(encoded, type=value_type)
        except _DECODE_ERRORS as error:
            location = f"{self.path}:{line_number}" if line_number else self.path
            raise RecordError(f"{location}: corrupt result: {error}") from error

    def _decode_header(self, text: bytes) -> tuple[Header, list[msgspec.Raw]]:
        if not text:
            raise RecordError(f"{self.path}: the file is empty")
        try:
            envelope = msgspec.json.decode(text, type=_Envelope)
            if envelope.format > FORMAT:
                raise NewerFormatError(
                    f"{self.path}: the record has format {envelope.format}, and this version reads"
                    f" format {FORMAT}; upgrade verbs-cffi"
                )
            return msgspec.json.decode(text, type=Header), envelope.results
        except _DECODE_ERRORS as error:
            raise RecordError(f"{self.path}: {_NOT_A_RECORD}: {error}") from error


def _iter_lines(file: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields the lines after the header, with their numbers."""
    for number, line in enumerate(file, 2):
        if not line.isspace() and (line.endswith(b"\n") or not _is_truncated(line)):
            yield number, line


def _is_truncated(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except _DECODE_ERRORS:
        return True
    return False
