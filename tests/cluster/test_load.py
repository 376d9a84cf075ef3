"""Offered load (`rate`) on emulated links with a known latency."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCENARIO_DIRECTORY = Path(__file__).parents[2] / "scenarios"
# Each message takes 1 ms on the link, and its acknowledgement comes 1 ms later.
LINK_KEYS = "pattern: stream, size: 12500, emulator: {rate: 100Mbit/s, delay: 500us}"


@pytest.mark.parametrize("keys", ["op: write", "op: read", "op: send, threads: 2, events: true"])
def test_load_below_capacity_has_the_link_latency(run, keys):
    (row,) = run(f"{{{LINK_KEYS}, {keys}, rate: 20Mbit/s, iters: 20, repeat: 3}}").assert_success()
    assert 17 < row["mbit_s"] <= 20
    assert 2000 <= row["latency_usec"]["min"] < 2500
    assert row["latency_usec"]["count"] == row["messages"]


def test_overload_latency_is_measured_from_the_scheduled_time(run):
    """Message 100 is scheduled at 25 ms and completes at 101 ms, after only 4 ms in the queue."""
    (row,) = run(
        f"{{{LINK_KEYS}, op: write, rate: 4k/s, tx_depth: 4, iters: 100, repeat: 1}}"
    ).assert_success()
    assert row["mbit_s"] <= 100
    assert row["latency_usec"]["max"] == pytest.approx(1e6 * row["seconds"] - 25_000, abs=500)
    assert row["latency_usec"]["p50"] >= 38_000


def test_each_flow_of_a_topology_offers_the_rate(run):
    keys = f"{LINK_KEYS}, op: write, topology: incast, rate: 200/s, iters: 20, repeat: 3"
    rows = run(f'hosts: {{"n[1-3]": {{}}}}\nscenarios: {{load: {{{keys}}}}}').assert_success()
    assert [row["latency_usec"]["count"] for row in rows] == [60, 60, 120]
    assert 30 < rows[-1]["mbit_s"] <= 40.5


def test_shipped_rate_sweep_ends_in_overload(run):
    scenario = (SCENARIO_DIRECTORY / "latency_under_load.yaml").read_text()
    outcome = run(scenario, "--set", "repeat=1")
    assert all(row["latency_usec"]["p50"] > 23 for row in outcome.assert_success())
    assert outcome.rows[-1]["latency_usec"]["max"] > 1000
    assert "p99 usec" in outcome.stdout
