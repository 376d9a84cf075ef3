"""End-to-end runs over an emulated link, whose rate and delay are the expected values.

They check the reported figure, which is never better than the link. A row that says
`is_cpu_limited` has a wider lower bound.
"""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from tests.support.runs import RUNNER, read_record

pytestmark = pytest.mark.alone

MAX_CPU_LOSS = 0.9


def assert_link_rate(row, expected_mbit_s, tolerance=0.01):
    """The threads of a CPU-limited row still had a share of the CPUs."""
    # The resolution of a 5 ms run is one message, or 1%.
    assert row["mbit_s"] <= expected_mbit_s * 1.01, row["id"]
    tolerance = max(tolerance, (row["spread_percent"] or 0) / 50)
    tolerance = MAX_CPU_LOSS if row["is_cpu_limited"] else min(tolerance, MAX_CPU_LOSS)
    assert row["mbit_s"] >= expected_mbit_s * (1 - tolerance), row["id"]


def test_stream_reports_the_link_rate(run):
    rows = run("""
        pattern: stream
        size: 64KiB
        emulator: {rate: 10Gbit/s, delay: [0, 20us]}
        include:
          - {transport: [rc, xrc], op: [send, write, read]}
          - {transport: uc, op: [send, write_imm]}
    """).assert_success()
    assert len(rows) == 16
    assert max(row["mbit_s"] for row in rows) >= 9900
    for row in rows:
        assert_link_rate(row, 10_000)
        assert row["mbit_s"] == pytest.approx(row["bytes"] * 8 / row["seconds"] / 1e6)
        assert row["line_rate_percent"] == pytest.approx(row["mbit_s"] / 100)
        assert row["latency_usec"] is None


def test_pingpong_reports_the_full_round_trip(run):
    rows = run("""
        size: 8
        iters: 15
        repeat: 40
        emulator: {delay: [25us, 50us]}
        include:
          - {transport: [rc, xrc], op: [send, write, read, fetch_add]}
          - {transport: [uc, ud]}
    """).assert_success()
    for row in rows:
        round_trip = 2e6 * row["case"]["emulator"]["delay"]
        assert row["usec_per_iter"] >= round_trip, row["id"]
        assert row["usec_per_iter"] == pytest.approx(row["latency_usec"]["mean"], rel=0.05)
        # Emulator overhead adds up to 2 us.
        max_usec = max(1.03 * round_trip, 52.5)
        assert row["latency_usec"]["p50"] <= max_usec, row["id"]
        assert row["latency_usec"]["min"] == pytest.approx(round_trip + 1, abs=1)
        assert row["latency_usec"]["count"] == 15 * 40


def test_minimum_latency_is_at_least_the_link_round_trip(run):
    """duration=500ms is long enough for interrupts to occur between a post and a clock read."""
    (row,) = run("{size: 8, duration: 500ms, repeat: 1, emulator: {delay: 5us}}").assert_success()
    assert row["latency_usec"]["min"] >= 10
    assert row["latency_usec"]["mean"] == pytest.approx(row["usec_per_iter"], rel=0.001)


def test_timed_run_reports_bandwidth_per_direction(run):
    (row,) = run("""
        pattern: stream
        op: write
        size: 64KiB
        bidirectional: true
        duration: 50ms
        emulator: {rate: 5Gbit/s}
    """).assert_success()
    flows = {(flow["source"], flow["target"]): flow["mbit_s"] for flow in row["flows"]}
    assert flows.keys() == {("client", "server"), ("server", "client")}
    assert row["mbit_s"] == pytest.approx(sum(flows.values()))
    assert_link_rate(row, 10_000, tolerance=0.02)
    assert row["line_rate_percent"] == pytest.approx(row["mbit_s"] / 100)


def test_auto_keys_record_resolved_values_and_stop_reason(run):
    (row,) = run(
        "{pattern: stream, op: write, size: 64KiB, emulator: {rate: 10Gbit/s}}"
    ).assert_success()
    case = row["case"]
    # Host memory has no GPU to resolve.
    assert {key for key, value in case.items() if value == "auto"} <= {"gpu", "gpu_registration"}
    assert case["repeat"] == len(row["repeats"]) <= 10
    assert case["iters"] == row["messages"] // case["repeat"]
    assert row["messages"] == sum(repeat["messages"] for repeat in row["repeats"])
    assert row["stopped"] == "budget" or row["spread_percent"] <= 1
    assert row["seconds"] > 0.0005


def test_explicit_counts_are_not_adjusted(run):
    (row,) = run("{iters: 7, repeat: 2, warmup: 3, qps: 3}").assert_success()
    assert [repeat["messages"] for repeat in row["repeats"]] == [42, 42]
    assert (row["case"]["warmup"], row["stopped"], row["latency_usec"]["count"]) == (3, None, 42)
    assert row["messages"] == 84


def test_timed_pingpong_has_percentiles(run):
    (row,) = run("{size: 8, duration: 50ms, repeat: 1}").assert_success()
    latency = row["latency_usec"]
    assert row["seconds"] >= 0.0499 or row["discarded"]
    assert latency["count"] == row["messages"] / 2
    assert latency["min"] <= latency["p50"] <= latency["p99"] <= latency["p999"] <= latency["max"]
    assert latency["mean"] == pytest.approx(row["usec_per_iter"], rel=0.01)


@pytest.mark.slow
def test_suspended_workers_are_discarded_and_are_no_stall(tmp_path):
    scenario, record = tmp_path / "stall.yaml", tmp_path / "stall.jsonl"
    scenario.write_text("{size: 8, duration: 1500ms, interval: 100ms, emulator: {delay: 5us}}")
    with subprocess.Popen([*RUNNER, scenario, "-o", record], stdout=subprocess.DEVNULL) as runner:
        wait_until(lambda: record.exists() and record.read_text().count("\n") > 1)
        worker_pids = Path(f"/proc/{runner.pid}/task/{runner.pid}/children").read_text().split()
        for signal_number, pause_seconds in (signal.SIGSTOP, 0.4), (signal.SIGCONT, 0):
            for pid in worker_pids:
                os.kill(int(pid), signal_number)
            time.sleep(pause_seconds)
    _, (row,) = read_record(record)
    assert row["stall_seconds"] < 0.2
    if row["discarded"]:
        assert row["latency_usec"]["max"] < 200_000
    else:  # too few samples were without a pause
        assert row["is_cpu_limited"]
        assert row["latency_usec"]["max"] > 200_000


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["warmup: 0, repeat: 1", "bidirectional: true"])
def test_high_delay_does_not_lower_the_bandwidth(run, keys):
    """The send queue holds 134 ms of traffic, so it bridges the round trip and a paused thread."""
    link = "emulator: {rate: 500Mbit/s, delay: 20ms}"
    row = run(f"{{pattern: stream, op: write, size: 64KiB, {keys}, {link}}}").row
    assert 92 <= row["line_rate_percent"] <= 100.5


def test_metrics_do_not_depend_on_the_cpuinfo_frequency(run, tmp_path):
    (tmp_path / "cpuinfo").write_text("processor : 0\ncpu MHz : 1.000\n")
    mount = 'mount --bind cpuinfo /proc/cpuinfo; exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", mount, "sh"]
    (row,) = run("{size: 8, emulator: {delay: 50us}}", prefix=prefix).assert_success()
    assert row["latency_usec"]["min"] == pytest.approx(101, abs=1)


def test_metrics_do_not_depend_on_the_wall_clock(run, tmp_path):
    """The bandwidth is correct when CLOCK_REALTIME advances one hour on every read."""
    (tmp_path / "jump.c").write_text("""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <sys/time.h>
        #include <time.h>
        static long fake_time = 1800000000;
        int gettimeofday(struct timeval *now, void *zone)
        { *now = (struct timeval){fake_time += 3600, 0}; return 0; }
        int clock_gettime(clockid_t clock, struct timespec *now)
        {
            static int (*real)(clockid_t, struct timespec *);
            if (clock == CLOCK_REALTIME) {
                *now = (struct timespec){fake_time += 3600, 0};
                return 0;
            }
            if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
            return real(clock, now);
        }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "jump.c", "-o", "jump.so"], cwd=tmp_path, check=True)
    text = "{pattern: stream, op: write, size: 64KiB, emulator: {rate: 10Gbit/s}}"
    (row,) = run(text, env={"LD_PRELOAD": "./jump.so"}).assert_success()
    assert_link_rate(row, 10_000)
