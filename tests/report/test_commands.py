"""The `report` and `compare` commands."""

import csv
import shutil

import pytest
from msgspec.structs import replace

from tests.support.record_factory import (
    format_day,
    make_pingpong_result,
    make_record,
    make_stream_result,
    write_record,
)
from verbs_cffi.cli import compare, report
from verbs_cffi.results.record import read, to_jsonl


@pytest.fixture
def cli(capsys):
    def run_command(command, *argv):
        return command.main(list(map(str, argv))), *capsys.readouterr()

    return run_command


@pytest.fixture
def history_directory(tmp_path):
    """Six stable runs, then a slower one."""
    (tmp_path / "history").mkdir()
    for day_index, mbit_s in enumerate([1000, 1001, 999, 1000, 1002, 1000, 900]):
        write_record(
            tmp_path / "history" / f"{9 - day_index}.jsonl",
            make_stream_result(mbit_s),
            day_index=day_index,
        )
    return tmp_path / "history"


@pytest.mark.parametrize(
    ("mbit_s", "options", "expected_status", "verdict"),
    [
        (1000, [], 0, "same"),
        (1100, [], 0, "faster"),
        (950, [], 1, "slower"),
        (950, ["--threshold", "10%"], 0, "same"),
    ],
)
def test_compare_fails_for_a_slower_case(cli, tmp_path, mbit_s, options, expected_status, verdict):
    old, new = (
        write_record(tmp_path / "old", make_stream_result(1000)),
        write_record(tmp_path / "new", make_stream_result(mbit_s)),
    )
    status, table, stderr = cli(compare, old, new, *options, "-o", tmp_path / "compared.json")
    assert (status, stderr) == (expected_status, "")
    assert verdict in table
    assert read(tmp_path / "compared.json").results[0].verdict.kind == verdict


def test_large_slowdown_within_noise_exits_with_3(cli, tmp_path):
    old = write_record(tmp_path / "old", make_stream_result(1000, stdev=0.1))
    new = write_record(tmp_path / "new", make_stream_result(850, stdev=0.1))
    status, table, _ = cli(compare, old, new)
    assert status == 3
    assert "inconclusive" in table


def test_report_exports_every_run_once(cli, history_directory, tmp_path):
    shutil.copy(history_directory / "3.jsonl", history_directory / "copy.jsonl")
    assert cli(report, history_directory, "--all-runs", tmp_path / "all.csv") == (0, "", "")
    rows = csv.DictReader((tmp_path / "all.csv").read_text().splitlines())
    assert [float(row["mbit_s"]) for row in rows] == [1000, 1001, 999, 1000, 1002, 1000, 900]


def test_record_dated_in_the_future_does_not_hide_the_newest_run(cli, history_directory):
    write_record(history_directory / "future.jsonl", make_stream_result(1000), day_index=99_999)
    _, table, stderr = cli(report, history_directory)
    assert "slower: 900 Mbit/s" in table
    assert "future.jsonl is dated in the future" in stderr


def test_a_limit_that_one_size_missed_fails_the_run(cli, tmp_path):
    rows = [
        make_stream_result(keys={"size": size}, missed=("too low",) * (size == 2))
        for size in (1, 2, 3)
    ]
    path = write_record(tmp_path / "run", *rows)
    status, table, _ = cli(compare, path, path)
    assert status == 1
    assert "[1] missed: too low" in table


def test_compare_excludes_the_run_from_its_baseline_directory(cli, history_directory):
    status, table, _ = cli(compare, history_directory, history_directory / "3.jsonl")
    assert status == 1
    assert f"Compared with 6 runs from {format_day(0)} to {format_day(5)}:" in table


def test_report_compares_the_newest_run_of_a_directory(cli, history_directory):
    status, table, _ = cli(report, history_directory)
    assert status == 0
    assert "slower: 900 Mbit/s against 1000" in table


def test_report_shows_the_newest_result_of_each_case(cli, tmp_path):
    old = write_record(
        tmp_path / "old", make_stream_result(1.0), make_pingpong_result(), day_index=0
    )
    new = write_record(tmp_path / "new", make_stream_result(2.0), day_index=1)
    assert cli(report, new, old, "-o", tmp_path / "all.json") == (0, "", "")
    assert read(tmp_path / "all.json").results == (make_pingpong_result(), make_stream_result(2.0))


@pytest.mark.parametrize("command", [report, compare])
def test_invalid_input_prints_an_error_and_exits_with_2(cli, tmp_path, command):
    real = write_record(tmp_path / "real", make_stream_result())
    emulated = write_record(tmp_path / "emulated", make_stream_result(), emulated=True)
    for argv, message in [
        ((real, emulated), "never compared"),
        ((real, tmp_path / "typo"), "typo: No such file"),
        ((real, real, "-o", tmp_path / "no/report.html"), "cannot write"),
    ]:
        status, table, stderr = cli(command, *argv)
        assert (status, table) == (2, "")
        assert message in stderr


def test_report_of_several_records_fails_if_one_was_not_compared(cli, tmp_path):
    older = make_record(make_stream_result())
    older = replace(older, header=replace(older.header, not_compared="nothing was compared"))
    (tmp_path / "older.jsonl").write_bytes(to_jsonl(older))
    newer = write_record(tmp_path / "newer.jsonl", make_pingpong_result(), day_index=1)
    assert cli(report, tmp_path / "older.jsonl", newer)[1].startswith("FAILED")
