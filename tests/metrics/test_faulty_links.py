"""End-to-end runs over emulated links that lose packets, stall or fail."""

import os
import signal
import subprocess

import pytest

from tests.support.processes import wait_until
from tests.support.runs import RUNNER, read_record

pytestmark = pytest.mark.slow

STREAM = "pattern: stream, op: write, size: 64KiB"


def test_lossy_stream_reports_the_long_run_figure_and_misses_its_limit(run):
    outcome = run("""
        {pattern: stream, size: 64KiB, emulator: {rate: 10Gbit/s, delay: 5us, loss: 1%},
         expect: {line_rate: {min: 85%}}}
    """)
    row = outcome.row
    assert outcome.status == 1
    assert row["mbit_s"] < 4500
    assert row["seconds"] > 2.2
    assert row["stall_seconds"] > 0.05
    assert row["retransmits"] > 0


def test_lossy_pingpong_misses_its_latency_limit(run):
    outcome = run("{size: 64, emulator: {loss: 0.1%}, expect: {latency: {max: 30us}}}")
    row = outcome.row
    assert outcome.status == 1
    assert row["usec_per_iter"] > 100
    assert row["usec_per_iter"] == pytest.approx(row["latency_usec"]["mean"], rel=0.01)


def test_waits_for_lost_pings_are_in_the_figure(run):
    row = run("{transport: ud, size: 64, iters: 200, repeat: 1, emulator: {loss: 5%}}").row
    assert row["seconds"] >= row["lost"] * 1e-3 > 0
    assert row["usec_per_iter"] == pytest.approx(1e6 * row["seconds"] / (200 - row["lost"]))


def test_pingpong_threads_do_not_exceed_the_line_rate(run):
    row = run("{size: 64KiB, threads: 4, iters: 5, repeat: 1, emulator: {rate: 100Mbit/s}}").row
    assert row["line_rate_percent"] == pytest.approx(row["mbit_s"] / 2)
    assert row["line_rate_percent"] <= 100


def test_overloading_threads_do_not_exceed_the_link_rate(run):
    keys = "pattern: stream, size: 1KiB, threads: 3, rate: 2Gbit/s, duration: 200ms, repeat: 1"
    row = run(f"{{{keys}, emulator: {{rate: 900Mbit/s}}}}").row
    assert row["mbit_s"] <= 900 * 1.002
    assert row["repeats"][0]["p50_usec"] > 0


def test_stall_makes_the_next_case_on_that_link_long_enough_to_see_one(run):
    stalls = {"EMU0_DISTURBANCE_PERIOD_NS": "900000000", "EMU0_DISTURBANCE_LENGTH_NS": "50000000"}
    rows = run(
        f"""
        defaults: {{{STREAM}, emulator: {{rate: 1Gbit/s}}}}
        scenarios: {{first: {{duration: 1s}}, second: {{}}}}
        """,
        env=stalls,
    ).assert_success()
    assert [row["stall_seconds"] > 0.01 for row in rows] == [True, True]


def test_pairs_keep_their_totals_when_another_pair_fails(run):
    rows = run(f"""
        hosts: {{hub: {{}}, healthy: {{}}, faulty: {{env: {{EMU0_LINK_LIFE_NS: "1500000000"}}}}}}
        scenarios:
          soak: {{{STREAM}, topology: incast, duration: 2500ms, interval: 100ms, qp_timeout: 8,
                 emulator: {{rate: 1Gbit/s}}}}
    """).rows
    row = next(row for row in rows if row["flow"] == "healthy -> hub")
    assert (row["status"], row["partial"]) == ("ok", False)
    # It had half of the hub's link before the failure, and all of it afterwards.
    assert row["mbit_s"] < 950
    assert sum(interval["seconds"] for interval in row["intervals"]) < 2.9


def test_failed_case_keeps_what_it_measured(run):
    keys = f"{STREAM}, duration: 60s, qp_timeout: 8, emulator: {{rate: 1Gbit/s}}"
    row = run(f"{{{keys}}}", env={"EMU0_LINK_LIFE_NS": str(10**9)}).row
    assert (row["status"], row["partial"]) == ("failed", True)
    assert 0 < row["mbit_s"] <= 1010
    assert row["messages"] > 0


def test_interrupted_case_keeps_its_intervals_and_totals(tmp_path):
    scenario, record = tmp_path / "soak.yaml", tmp_path / "soak.jsonl"
    scenario.write_text(
        f"{{{STREAM}, duration: 60s, interval: 100ms, emulator: {{rate: 5Gbit/s}}}}"
    )
    with subprocess.Popen([*RUNNER, scenario, "-o", record], stdout=subprocess.DEVNULL) as runner:
        try:
            wait_until(lambda: record.exists() and record.read_text().count("\n") > 3, timeout=30)
        finally:
            runner.send_signal(signal.SIGINT)
    _, (row,) = read_record(record)
    assert (row["status"], row["partial"]) == ("ok", True)
    assert len(row["intervals"]) >= 3
    assert 0 < row["seconds"] <= sum(interval["seconds"] for interval in row["intervals"]) + 0.011
    assert 0 < row["mbit_s"] <= 5050


def test_async_error_at_a_passive_target_fails_the_row(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from verbs_cffi.worker.transport.device_context import DeviceContext\n"
        "DeviceContext.read_async_errors = lambda self: ['emu0 reports PORT_ERR']\n"
    )
    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    row = run(f"""
        hosts: {{server: {{env: {{PYTHONPATH: "{python_path}"}}}}, client: {{}}}}
        scenarios: {{write: {{{STREAM}, iters: 5}}}}
    """).row
    assert row["status"] == "failed"
    assert row["reason"] == "server, in phase close: emu0 reports PORT_ERR"
