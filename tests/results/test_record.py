"""Reading records: both encodings, truncated files and invalid input."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.results.raw_records import contains_fields, load_raw_record
from tests.support.record_factory import (
    make_pingpong_result,
    make_record,
    make_stream_result,
    make_unmeasured_result,
)
from verbs_cffi.results.record import RecordError, read, to_json, to_jsonl

RECORD = make_record(
    make_stream_result(),
    make_pingpong_result(scenario="µs"),
    make_unmeasured_result("skipped", "no XRC", {"xrc": True}),
)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "run"

    def read_content(content):
        path.write_bytes(content)
        return read(path)

    return read_content


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_format_1_record_preserves_every_field(suffix):
    """Never regenerate these two files: they check backward compatibility."""
    path = Path(__file__).with_name("format_1" + suffix)
    written = load_raw_record(path)
    assert written["format"] == 1
    assert len(written["results"]) == 5
    assert contains_fields(json.loads(to_json(read(path))), written)


@pytest.mark.parametrize(
    "encode",
    [
        to_jsonl,
        to_json,
        lambda run: to_jsonl(run).replace(b"\n", b"\r\n"),
        lambda run: to_jsonl(run).rstrip(),
        lambda run: msgspec.json.format(to_json(run), indent=-1),
    ],
    ids=["lines", "document", "crlf", "no trailing newline", "minified"],
)
def test_record_round_trips(reader, encode):
    assert reader(encode(RECORD)) == RECORD


def test_truncated_record_keeps_its_complete_rows(reader):
    content = to_jsonl(RECORD)
    lengths = [*range(content.index(b"\n"), len(content), 37), content.index("µ".encode()) + 1]
    for length in lengths:
        complete_row_count = content[: length + 1].count(b"\n") - 1
        assert reader(content[:length]).results == RECORD.results[:complete_row_count]


def test_unknown_fields_are_ignored(reader):
    assert reader(to_jsonl(RECORD).replace(b'"status"', b'"gpu":{"n":1},"status"')) == RECORD


def test_format_1_piped_record_has_a_retested_row_once(reader):
    retested = replace(make_stream_result(9000.0), measurements=2)
    piped = make_record(make_stream_result(), make_pingpong_result(), retested)
    piped = replace(piped, header=replace(piped.header, format=1))
    assert reader(to_jsonl(piped)).results == (retested, make_pingpong_result())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"size: 64\n", "not a record"),
        (b'{"bench": 1}\n', "not a record"),
        (b'{"format": 3}\n', "format 3.*upgrade"),
        (to_jsonl(RECORD).replace(b'"status":"ok"', b'"status":ok', 1), "run:2: corrupt"),
    ],
    ids=["empty", "yaml", "other json", "newer", "corrupt"],
)
def test_invalid_record_raises_record_error(reader, content, message):
    with pytest.raises(RecordError, match=message):
        reader(content)


def test_infinite_non_json_file_is_rejected():
    with pytest.raises(RecordError, match="not a record"):
        read("/dev/zero")


@given(st.sampled_from([to_json, to_jsonl]), st.integers(0, 4000), st.binary(max_size=8))
def test_corruption_raises_record_error_or_adds_no_row(reader, encode, offset, corruption):
    content = encode(RECORD)
    try:
        outcome = len(reader(content[:offset] + corruption + content[offset + 4 :]).results)
    except RecordError as error:
        outcome = "error with path" if "/run" in str(error) else error
    assert outcome in ("error with path", 0, 1, 2, 3)
