"""The periodic disturbance and the rate limit. CPU load only adds time, so bounds are one-sided."""

import time

import pytest

from tests.emulator.in_process.check_timing import MESSAGE_BYTES, create_endpoints
from verbs_cffi import verbs

RATE_BPS, PERIOD_NS, LENGTH_NS, QUEUE_DEPTH = 10**9, 20_000_000, 10_000_000, 8
MESSAGE_NS = MESSAGE_BYTES * 8 * 10**9 / RATE_BPS


def record_transfers(local, peer, message_count, pause_seconds=0):
    """Returns the post time and the completion time of each write, in CLOCK_MONOTONIC ns."""
    post_times, completion_times = [], []
    while len(completion_times) < message_count:
        while len(post_times) < min(message_count, len(completion_times) + QUEUE_DEPTH):
            post_times.append(time.monotonic_ns())
            local.qp.post_send(verbs.Write(local.mr, peer.mr.remote))
        if completion_count := len(local.cq.poll_ids()):
            completion_times += [time.monotonic_ns()] * completion_count
            time.sleep(pause_seconds)
    return post_times, completion_times


def compute_capacity_ns(time_ns, rate_percent):
    period_count, phase_ns = divmod(time_ns, PERIOD_NS)
    disturbed_ns = period_count * LENGTH_NS + min(phase_ns, LENGTH_NS)
    return time_ns - disturbed_ns * (100 - rate_percent) // 100


def open_disturbed_pd(open_pd, rate_percent, **settings):
    return open_pd(
        disturbance_period_ns=PERIOD_NS,
        disturbance_length_ns=LENGTH_NS,
        disturbance_rate_percent=rate_percent,
        **settings,
    )


@pytest.mark.parametrize(
    ("rate_percent", "pause_seconds"), [(0, 0), (70, 0), (70, 0.003), (100, 0.003)]
)
def test_no_span_of_messages_exceeds_the_capacity(open_pd, rate_percent, pause_seconds):
    endpoints = create_endpoints(
        open_pd(), open_disturbed_pd(open_pd, rate_percent, rate_bps=RATE_BPS)
    )
    post_times, completion_times = record_transfers(*endpoints, 80, pause_seconds)
    for first, post_ns in enumerate(post_times):
        start = compute_capacity_ns(post_ns, rate_percent)
        for count, completion_ns in enumerate(completion_times[first:], 1):
            capacity_ns = compute_capacity_ns(completion_ns, rate_percent) - start
            assert capacity_ns > 0.999 * count * MESSAGE_NS


def test_a_stall_delays_a_message_on_an_unpaced_link(open_pd):
    endpoints = create_endpoints(open_disturbed_pd(open_pd, 0), open_pd())
    for _ in range(5):
        time.sleep(-time.monotonic_ns() % PERIOD_NS / 1e9)
        [post_ns], [completion_ns] = record_transfers(*endpoints, 1)
        assert completion_ns >= post_ns - post_ns % PERIOD_NS + LENGTH_NS


def test_the_length_must_be_less_than_the_period(open_pd, capfd):
    with pytest.raises(verbs.VerbsError):
        open_pd(disturbance_period_ns=5, disturbance_length_ns=5)
    assert "expected less than EMU0_DISTURBANCE_PERIOD_NS" in capfd.readouterr().err
