"""Soak tests and interrupted runs, from the API and the command line."""

import signal
import subprocess
from threading import Event

import pytest

import verbs_cffi
from tests.support.record_factory import make_record, make_stream_result, write_record
from tests.support.runs import RUNNER, read_record
from verbs_cffi.results.record import read

SOAK = {"pattern": "stream", "op": "write", "device": "emu0", "emulator": {"rate": "1Gbit/s"}}
ENDLESS_SOAK = SOAK | {"duration": "forever", "interval": "50ms"}


def test_a_cancelled_soak_keeps_every_reported_interval(tmp_path):
    snapshots, cancel = [], Event()

    def on_interval(snapshot):
        snapshots.append(snapshot)
        if len(snapshots) == 3:
            cancel.set()

    record = verbs_cffi.run_scenarios(
        ENDLESS_SOAK, on_interval=on_interval, cancel=cancel, history_directory=tmp_path
    )
    (saved,) = verbs_cffi.load_results(tmp_path)
    assert (saved.is_interrupted, saved.passed, record.is_interrupted) == (True, False, True)
    assert saved.results[0].partial
    assert saved.results[0].intervals[:3] == tuple(row.intervals[0] for row in snapshots[:3])


def test_an_exception_in_the_interval_callback_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        verbs_cffi.run_scenarios(ENDLESS_SOAK, on_interval=lambda _: 1 / 0)


@pytest.mark.slow
def test_a_finished_soak_has_one_line_for_its_row_and_prints_each_interval(run, tmp_path):
    outcome = run(str(SOAK | {"duration": "300ms", "interval": "100ms", "repeat": 1}))
    (row,) = outcome.assert_success()
    assert (row["partial"], outcome.header["incomplete"]) == (False, "")
    assert outcome.stdout.count("test (emulated)  ") == len(row["intervals"]) >= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_signal_loses_no_printed_interval_and_nothing_passes(
    tmp_path, signal_number, exit_status
):
    (tmp_path / "soak.yaml").write_text(str(ENDLESS_SOAK))
    write_record(tmp_path / "run.jsonl", make_stream_result())
    (tmp_path / "run.md").write_text("## RDMA benchmarks: passed")
    outputs = [f"-o{name}" for name in ("run.jsonl", "run.json", "run.md", "run.prom")]
    command = [*RUNNER, "soak.yaml", "--history", "history", "--tag", "commit=a=b", *outputs]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        times = [process.stdout.readline()[:19] for _ in range(8)]
        process.send_signal(signal_number)
        process.communicate()
    assert process.returncode == exit_status
    for name in ("run.jsonl", "run.json", "history"):
        (record,) = verbs_cffi.load_results(tmp_path / name)
        (row,) = record.results
        assert (record.outcome.kind, row.partial) == ("incomplete", True)
        assert [interval.time[:19] for interval in row.intervals[:8]] == times
    assert read_record(tmp_path / "run.jsonl")[0]["tags"] == {"commit": "a=b"}
    assert (tmp_path / "run.md").read_text().startswith("## RDMA benchmarks: incomplete")
    assert 'outcome="incomplete"} 1' in (tmp_path / "run.prom").read_text()
    assert read(*tmp_path.glob("run.*.jsonl")) == make_record(make_stream_result())


@pytest.mark.slow
def test_a_missed_limit_is_reported_live_and_survives_sigkill(tmp_path):
    limits = {"bandwidth": {"min": "2Gbit/s"}, "retransmits": {"max": 0}}
    limits["link_rate"] = {"min": "1Gbit/s"}
    (tmp_path / "soak.yaml").write_text(str(ENDLESS_SOAK | {"expect": limits}))
    command = [*RUNNER, "soak.yaml", "-orun.jsonl", "-orun.prom"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(8)]
        process.kill()
    assert "MISSED: bandwidth" in lines[-1]
    assert [line for line in lines if "link_rate" in line or "was not measured" in line] == []
    assert 'verbs_runner_failed{figures="emulated"} 1' in (tmp_path / "run.prom").read_text()
    assert verbs_cffi.load_results(tmp_path / "run.jsonl")[0].outcome.has_failure
