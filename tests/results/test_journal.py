"""Journals: what a reader finds during a run, after a kill, and at the end."""

import io
import json
import tracemalloc

import pytest
from msgspec.structs import replace

from tests.support.record_factory import (
    make_interval,
    make_pingpong_result,
    make_record,
    make_snapshot,
    make_stream_result,
    write_record,
)
from verbs_cffi.model.result import Result
from verbs_cffi.results.journal import FileJournal, StreamJournal
from verbs_cffi.results.record import UNFINISHED, RecordError, RecordFile, read, to_json, to_jsonl

ROWS = make_stream_result(flow="a -> b"), make_stream_result(flow="total")
RECORD = make_record(*ROWS)
START_HEADER = replace(RECORD.header, incomplete=UNFINISHED, case_count=1)


def append_intervals(journal, count):
    intervals = tuple(make_interval(index, 1000.0 + index) for index in range(count))
    for index, interval in enumerate(intervals):
        for row in ROWS:
            journal.append_interval(make_snapshot(row, interval, index + 1))
    return intervals


def start_file_journal(path, encode=to_jsonl, on_warning=pytest.fail):
    journal = FileJournal(path, encode, on_warning)
    journal.append_header(START_HEADER)
    return journal


@pytest.fixture
def pipe(tmp_path):
    """A StreamJournal, and the path of its output."""
    with (tmp_path / "piped").open("wb", buffering=0) as file:
        yield StreamJournal("pipe", file.write, pytest.fail), tmp_path / "piped"


@pytest.mark.parametrize("encode", [to_jsonl, to_json])
def test_an_unfinished_journal_reads_as_partial_rows(tmp_path, encode):
    intervals = append_intervals(start_file_journal(tmp_path / "run", encode), 3)
    with (tmp_path / "run").open("ab") as file:
        file.write(b'{"row":"bw total","interval":{"ti')
    record = read(tmp_path / "run")
    assert record.header.incomplete
    assert [(row.id, row.partial, row.seconds, row.intervals) for row in record.results] == [
        (row.id, True, 3, intervals) for row in ROWS
    ]
    assert record.results[0].case == ROWS[0].case | {"iters": 3}
    assert len((tmp_path / "run").read_bytes().splitlines()[-2]) < 200


@pytest.mark.parametrize("encode", [to_jsonl, to_json])
def test_a_finished_file_has_the_intervals_that_the_rows_merged(tmp_path, encode):
    journal = start_file_journal(tmp_path / "run", encode)
    intervals = append_intervals(journal, 1500)
    journal.finish_record(make_record(*(replace(row, intervals=intervals[::2]) for row in ROWS)))
    expected = make_record(*(replace(row, intervals=intervals) for row in ROWS))
    assert read(tmp_path / "run") == expected
    if encode is to_jsonl:
        assert (tmp_path / "run").read_bytes() == to_jsonl(expected)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_memory_does_not_grow_with_the_intervals(tmp_path):
    journal, interval = start_file_journal(tmp_path / "run"), make_interval(0)
    tracemalloc.start()
    for seconds in range(5000):
        journal.append_interval(make_snapshot(ROWS[0], interval, seconds))
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    journal.finish_record(RECORD)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(retained_bytes, peak_bytes) - 200_000 < (tmp_path / "run").stat().st_size / 3


def test_the_intervals_of_a_retest_stay_out_of_the_first_measurement(tmp_path):
    journal = start_file_journal(tmp_path / "run")
    intervals = append_intervals(journal, 2)
    for row in ROWS:
        journal.append_result(row)
    append_intervals(journal, 5)
    journal.finish_record(RECORD)
    assert read(tmp_path / "run").results[0].intervals == intervals


@pytest.mark.parametrize("incomplete", ["", "the run was interrupted"])
def test_the_earlier_record_is_kept_unless_the_run_finishes(tmp_path, incomplete):
    path, warnings = write_record(tmp_path / "run.jsonl", make_pingpong_result()), []
    record = replace(RECORD, header=replace(RECORD.header, incomplete=incomplete))
    start_file_journal(path, on_warning=warnings.append).finish_record(record)
    assert read(path) == record
    backups = list(tmp_path.glob("run.*.jsonl"))
    assert list(map(read, backups)) == [make_record(make_pingpong_result())] * bool(incomplete)
    assert warnings == [f"the earlier record is kept as {backup}" for backup in backups]


def test_a_piped_record_is_incomplete_until_its_last_row(pipe):
    journal, path = pipe
    journal.append_header(START_HEADER)
    for row in ROWS:
        assert read(path).header.incomplete
        journal.append_result(row)
    journal.finish_record(RECORD)
    assert read(path) == RECORD
    assert ["id" in json.loads(line) for line in path.open()] == [False, True, True]


def test_a_piped_record_has_a_retested_row_once_and_the_final_header(pipe):
    journal, path = pipe
    journal.append_header(replace(START_HEADER, case_count=None))
    intervals = append_intervals(journal, 2)
    retested = replace(ROWS[0], retests=(ROWS[0],))
    for row in (*ROWS, retested):
        journal.append_result(row)
    assert read(path).header.incomplete
    header = replace(RECORD.header, compared_with="a baseline")
    journal.finish_record(replace(RECORD, header=header, results=(retested, ROWS[1])))
    file = RecordFile(path)
    assert file.header == header
    assert [row for row, _ in file.iter_rows(Result)] == [
        replace(row, intervals=intervals) for row in (retested, ROWS[1])
    ]


def test_a_second_run_cannot_complete_a_killed_one(pipe):
    journal, path = pipe
    journal.append_header(START_HEADER)
    journal.append_header(START_HEADER)
    with pytest.raises(RecordError, match="a second run begins"):
        read(path)


def test_lines_are_written_once_the_disk_has_space_again(tmp_path):
    output, warnings, errors = io.BytesIO(), [], [OSError(28, "No space left on device")] * 3

    def write_bytes(content):
        if errors:
            raise errors.pop()
        return output.write(content[:100])

    journal = StreamJournal("pipe", write_bytes, warnings.append)
    journal.append_header(START_HEADER)
    intervals = append_intervals(journal, 3)
    (tmp_path / "run").write_bytes(output.getvalue())
    assert [row.intervals for row in read(tmp_path / "run").results] == [intervals] * 2
    assert len(warnings) == 1
