"""`run_scenarios` and `Session`, called as a script, a thread or a notebook calls them."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import verbs_cffi
from tests.support.processes import get_output

ROOT = Path(__file__).resolve().parents[2]
STREAM = {"pattern": "stream", "op": "write", "iters": 20, "repeat": 1, "device": "emu0"}
SWEEP = STREAM | {"size": "64..256"}


def list_worker_pids():
    children = (path.read_text().split() for path in Path("/proc/self/task").glob("*/children"))
    pids = (int(pid) for of_thread in children for pid in of_thread)
    return {pid for pid in pids if b"verbs_cffi" in Path(f"/proc/{pid}/cmdline").read_bytes()}


def get_sizes(record):
    return [result.case["size"] for result in record.results]


def test_a_mapping_runs_without_output_signal_handlers_or_leftover_workers(capfd):
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handlers = list(map(signal.getsignal, signals))
    reported = []
    record = verbs_cffi.run_scenarios([SWEEP], on_result=reported.append, tags={"commit": "abc"})
    assert record.header.tags == {"commit": "abc"}
    assert (record.passed, record.header.emulated) == (True, True)
    assert [result.bytes for result in record.results] == [20 * 64, 20 * 128, 20 * 256]
    assert reported == list(record.results)
    assert capfd.readouterr() == ("", "")
    assert list(map(signal.getsignal, signals)) == handlers
    assert not list_worker_pids()


def test_a_file_takes_overrides_and_filters():
    record = verbs_cffi.run_scenarios(
        ROOT / "scenarios/xrc_bw.yaml", overrides=["iters=3"], only="size=1KiB", device="emu0"
    )
    assert [(row.case["size"], row.case["iters"]) for row in record.results] == [(1024, 3)]


def test_a_failed_case_is_a_row_and_fails_the_run():
    record = verbs_cffi.run_scenarios(STREAM | {"gid": [0, 200]})
    assert ([row.status for row in record.results], record.passed) == (["ok", "failed"], False)


@pytest.mark.parametrize(
    ("sources", "options", "error_type", "message"),
    [
        ({"rxdepth": 3}, {}, verbs_cffi.ScenarioError, "did you mean 'rx_depth'"),
        ("absent.yaml", {}, verbs_cffi.ScenarioError, "absent.yaml"),
        (STREAM, {"baseline": ""}, verbs_cffi.SetupError, "baseline is empty"),
        ([], {}, verbs_cffi.SetupError, "sources is empty"),
        (STREAM, {"tags": {"build": 7}}, verbs_cffi.SetupError, "expected printable text"),
        (STREAM, {"accept": True}, verbs_cffi.SetupError, "requires a history directory"),
        (STREAM, {"baseline": "absent.jsonl"}, verbs_cffi.RecordError, "absent.jsonl"),
    ],
)
def test_invalid_input_raises_a_typed_error(sources, options, error_type, message):
    with pytest.raises(error_type, match=message):
        verbs_cffi.run_scenarios(sources, **options)


def test_a_session_reuses_workers_across_threads_and_replaces_a_dead_one():
    with verbs_cffi.Session() as session:
        with ThreadPoolExecutor(2) as executor:
            records = list(executor.map(session.run_scenarios, [SWEEP, STREAM]))
        assert [(record.passed, len(record.results)) for record in records] == [
            (True, 3),
            (True, 1),
        ]
        pids = list_worker_pids()
        assert session.run_scenarios(STREAM).passed
        assert len(pids) == 2
        assert list_worker_pids() == pids
        os.kill(min(pids), signal.SIGKILL)
        os.waitid(os.P_PID, min(pids), os.WEXITED | os.WNOWAIT)
        assert session.run_scenarios(STREAM).passed
        assert list_worker_pids() & pids == {max(pids)}
    assert not list_worker_pids()
    with pytest.raises(verbs_cffi.SetupError, match="closed"):
        session.run_scenarios(STREAM)


def test_it_runs_inside_an_event_loop_as_in_a_notebook():
    async def run_cell():
        return verbs_cffi.run_scenarios(STREAM)

    assert "Mbit/s" in repr(asyncio.run(run_cell()))


def test_cancelling_keeps_the_finished_rows_and_does_not_pass():
    cancel = threading.Event()
    with verbs_cffi.Session() as session:
        record = session.run_scenarios(SWEEP, on_result=lambda _: cancel.set(), cancel=cancel)
        assert (get_sizes(record), record.is_interrupted, record.passed) == ([64], True, False)
        assert session.run_scenarios(SWEEP).passed


def test_a_keyboard_interrupt_during_traffic_carries_the_finished_rows():
    sources = [STREAM, {"device": "emu0", "duration": "60s"}]
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with verbs_cffi.Session() as session:
        with pytest.raises(verbs_cffi.RunInterrupted) as caught:
            session.run_scenarios(sources, on_result=lambda row: row.partial or timer.start())
        assert caught.value.record.results[0].messages == 20
        assert session.run_scenarios(STREAM).passed


def test_an_exception_in_a_callback_is_raised_after_the_history_is_saved(tmp_path):
    with verbs_cffi.Session() as session, pytest.raises(verbs_cffi.SetupError, match="callback"):
        session.run_scenarios(
            SWEEP, history_directory=tmp_path, on_result=lambda _: session.run_scenarios(STREAM)
        )
    (record,) = verbs_cffi.load_results(tmp_path)
    assert (get_sizes(record), record.passed) == ([64], False)


def test_a_history_that_cannot_be_saved_carries_the_record(tmp_path):
    history = tmp_path / "history"
    with pytest.raises(verbs_cffi.HistorySaveError) as caught:
        verbs_cffi.run_scenarios(
            STREAM, history_directory=history, on_result=lambda _: history.rmdir()
        )
    assert get_sizes(caught.value.record) == [4096]


@pytest.mark.slow
def test_the_example_prints_a_table_of_its_sweep():
    command = [sys.executable, ROOT / "examples/sweep_dataframe.py", "emu0"]
    output = get_output(subprocess.run(command, capture_output=True, text=True))
    assert all(text in output for text in ("size_bytes", "1048576", "emulated"))
