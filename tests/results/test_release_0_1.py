"""Backward compatibility with the records and the history that release 0.1 wrote.

Never regenerate release_0_1/. Its history has two runs of scenario.yaml, a slower run with
`--set emulator.rate=100Mbit/s`, and the same again with `--accept`. run.json is that last run.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.results.raw_records import contains_fields, load_raw_record
from tests.support.runs import run_scenario
from verbs_cffi.report import formats
from verbs_cffi.results.history import load_history
from verbs_cffi.results.record import read, to_json

RELEASE_DIRECTORY = Path(__file__).with_name("release_0_1")
HISTORY_DIRECTORY = RELEASE_DIRECTORY / "history"
JSON_RECORD = RELEASE_DIRECTORY / "run.json"
RECORD_PATHS = [*sorted(HISTORY_DIRECTORY.iterdir()), JSON_RECORD]
ROW_COUNT = 10


@pytest.mark.parametrize("path", RECORD_PATHS, ids=lambda path: path.name)
def test_record_preserves_every_field(path):
    stored = load_raw_record(path)
    assert len(stored["results"]) == ROW_COUNT
    assert contains_fields(json.loads(to_json(read(path))), stored)


def test_history_preserves_slower_and_accepted_verdicts():
    history = load_history([HISTORY_DIRECTORY])
    assert (len(history.runs), len(list(history.series)), history.warnings) == (4, ROW_COUNT, [])
    streams = [series for series in history.series if series.unit == "Mbit/s"]
    assert len(streams) == ROW_COUNT - 1
    for series in streams:
        assert [point.is_flagged for point in series.points] == [False, False, True, False]
        assert series.accepted_index == 3


@pytest.mark.parametrize("format_name", formats.NAMES)
def test_record_renders_in_every_format(format_name):
    history = load_history(RECORD_PATHS[:3])
    text = formats.encode_record(format_name, read(JSON_RECORD), history).decode()
    for expected in ("bandwidth", "latency", "fabric", "node-c", "emulated"):
        assert expected in text.split("<script>")[0]


def test_new_run_matches_every_series_of_the_history(tmp_path):
    history_directory = shutil.copytree(HISTORY_DIRECTORY, tmp_path / "history")
    scenario = (RELEASE_DIRECTORY / "scenario.yaml").read_text()
    # threshold=99% keeps a loaded machine from causing `slower` verdicts and retests.
    run = run_scenario(tmp_path, scenario, "--history", history_directory, "--threshold", "99%")
    assert run.status == 0, run.stdout + run.stderr
    assert {row["id"] for row in run.rows} == {
        series.case_id for series in load_history([HISTORY_DIRECTORY]).series
    }
    assert {row["verdict"]["kind"] for row in run.rows} <= {"same", "faster"}
    assert run.header["compared_with"].startswith("4 runs")
