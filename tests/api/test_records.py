"""`load_results`, and the views of the records that it returns."""

import subprocess
import sys

import pytest

import verbs_cffi
from tests.support import record_factory as factory
from tests.support.processes import get_output


@pytest.fixture
def history(tmp_path):
    """Three runs, written newest first, and a file that is not a record."""
    for day_index in 2, 1, 0:
        rows = [factory.make_stream_result(1000 + day_index, {"size": size}) for size in (64, 128)]
        factory.write_record(tmp_path / f"{9 - day_index}.jsonl", *rows, day_index=day_index)
    (tmp_path / "other.json").write_text("[]")
    return tmp_path


def test_a_directory_gives_every_run_oldest_first(history):
    runs = verbs_cffi.load_results(history)
    frame = runs.to_dataframe()
    assert list(frame.size_bytes) == [64, 128] * 3
    assert list(frame.mbit_s) == [result.mbit_s for result in runs.results]
    assert list(frame.mbit_s.round()) == [1000, 1000, 1001, 1001, 1002, 1002]
    assert list(frame.started.dt.day) == [1, 1, 2, 2, 3, 3]
    assert frame.latency_p99_usec.dtype == float
    assert ["other.json" in warning for warning in runs.warnings] == [True]


def test_a_saved_record_reads_back_whole(history, tmp_path):
    record = verbs_cffi.load_results(history)[0]
    record.save_file(tmp_path / "copy.json")
    assert verbs_cffi.load_results(tmp_path / "copy.json") == (record,)
    with pytest.raises(ValueError, match="'xlsx' is not one of"):
        record.save_file(tmp_path / "copy.xlsx")


def test_a_directory_without_records_is_an_error(tmp_path):
    with pytest.raises(verbs_cffi.RecordError, match="no record in"):
        verbs_cffi.load_results(tmp_path)


def test_reading_needs_neither_libibverbs_nor_pandas(history):
    program = """
import sys
sys.modules["pandas"] = sys.modules["verbs_cffi._native"] = None
import verbs_cffi
runs = verbs_cffi.load_results(sys.argv[1])
try:
    runs.to_dataframe()
except ImportError as error:
    print(len(runs), error)
"""
    command = [sys.executable, "-c", program, history]
    output = get_output(subprocess.run(command, capture_output=True, text=True))
    assert output.startswith("3 to_dataframe requires pandas")
