"""Streams on the `iwarp` profile, which completes a send or write before it is delivered."""

import json

import pytest

pytestmark = pytest.mark.slow

LINK_MBIT_S = 200
BASE_KEYS = {
    "emulator": {"profile": "iwarp", "rate": f"{LINK_MBIT_S}Mbit/s"},
    "pattern": "stream",
    "op": ["write", "send"],
    "size": "4KiB",
    "tx_depth": 16,
    "repeat": 1,
    "timeout": "20s",
}


def run_streams(run, variants):
    rows = run(json.dumps(BASE_KEYS | {"include": variants})).assert_success()
    assert [row["status"] for row in rows] == ["ok"] * 2 * len(variants)
    return rows


def is_timed(row):
    return "iters" not in row["requested"]


def test_stream_is_verified_and_does_not_exceed_the_link_rate(run):
    variants = [
        {"iters": 1, "warmup": 0},
        {"iters": 4, "warmup": 0},
        {"iters": 100},
        {"iters": 100, "bidirectional": True},
        {"iters": 30, "tx_depth": 1},
        {"iters": 30, "rd_atomic": 1},
        {"iters": 30, "qps": 3, "threads": 2, "post_list": 4, "cq_mod": 4},
        {"iters": 30, "events": True},
        {"iters": 30, "rate": "100Mbit/s"},
        {"repeat": "auto"},
        {"duration": "50ms"},
    ]
    for row in run_streams(run, variants):
        # A timed window can include one message that had started before it.
        limit = LINK_MBIT_S * (1 + row["case"]["bidirectional"]) * (1.01 if is_timed(row) else 1)
        assert row["mbit_s"] <= limit, row["id"]


def test_time_window_of_concurrent_flows_excludes_buffered_messages(run):
    """The tolerance is for the samples that are prorated at the edges of the window."""
    variants = [
        {"bidirectional": True},
        {"bidirectional": True, "duration": "200ms"},
        {"qps": 2, "threads": 2, "duration": "200ms"},
    ]
    for row in run_streams(run, variants):
        assert row["mbit_s"] <= 1.02 * LINK_MBIT_S * (1 + row["case"]["bidirectional"]), row["id"]
