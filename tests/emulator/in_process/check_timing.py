"""The link's rate and delay. CPU load only adds time, so the fastest attempt is used."""

import time

import pytest

from tests.conformance.qp_helpers import Endpoint, connect_endpoints
from verbs_cffi import verbs

MESSAGE_BYTES, MESSAGE_COUNT, RATE_BPS = 64 << 10, 57, 10**10
STREAM_SECONDS = MESSAGE_COUNT * MESSAGE_BYTES * 8 / RATE_BPS  # 3 ms
MAX_ATTEMPTS = 200


def create_endpoints(sender_pd, receiver_pd):
    local, peer = (Endpoint(pd, memory=bytearray(MESSAGE_BYTES)) for pd in (sender_pd, receiver_pd))
    return connect_endpoints(local, peer, max_rd_atomic=16, max_dest_rd_atomic=16)


def build_stream(source, target, request_type=verbs.Write):
    last_index = MESSAGE_COUNT - 1
    requests = (
        request_type(source.mr, target.mr.remote, signalled=index == last_index)
        for index in range(MESSAGE_COUNT)
    )
    return source, verbs.Batch(requests)


def assert_duration(expected_seconds, *flows, tolerance=0.01):
    for _ in range(MAX_ATTEMPTS):
        start = time.perf_counter()
        for endpoint, batch in flows:
            endpoint.qp.post_send(batch)
        for endpoint, _ in flows:
            while not endpoint.cq.poll_ids():
                pass
        elapsed = time.perf_counter() - start
        assert elapsed > expected_seconds * 0.999
        if elapsed < expected_seconds * (1 + tolerance):
            return
    pytest.fail(
        f"no attempt was within {tolerance:.0%} of {expected_seconds} s; the last took {elapsed} s"
    )


@pytest.mark.parametrize("request_type", [verbs.Write, verbs.Read])
@pytest.mark.parametrize("rates", [(RATE_BPS, RATE_BPS), (RATE_BPS, 0), (4 * RATE_BPS, RATE_BPS)])
def test_a_short_stream_runs_at_the_lower_rate(open_pd, rates, request_type):
    local, peer = create_endpoints(*(open_pd(rate_bps=rate) for rate in rates))
    assert_duration(STREAM_SECONDS, build_stream(local, peer, request_type))


def test_each_direction_has_the_full_rate(open_pd):
    local, peer = create_endpoints(open_pd(rate_bps=RATE_BPS), open_pd(rate_bps=RATE_BPS))
    assert_duration(STREAM_SECONDS, build_stream(local, peer), build_stream(peer, local))


def test_incast_shares_the_receivers_rate(open_pd):
    hub_pd = open_pd(rate_bps=RATE_BPS)
    assert_duration(
        3 * STREAM_SECONDS,
        *(build_stream(*create_endpoints(open_pd(rate_bps=RATE_BPS), hub_pd)) for _ in range(3)),
    )


def test_fan_out_shares_the_senders_rate(open_pd):
    hub_pd = open_pd(rate_bps=RATE_BPS)
    assert_duration(
        3 * STREAM_SECONDS,
        *(build_stream(*create_endpoints(hub_pd, open_pd(rate_bps=RATE_BPS))) for _ in range(3)),
    )


def test_delay_is_added_once_per_stream(open_pd):
    local, peer = create_endpoints(open_pd(rate_bps=RATE_BPS, delay_ns=500_000), open_pd())
    assert_duration(STREAM_SECONDS + 1e-3, build_stream(local, peer))


@pytest.mark.parametrize("request_type", [verbs.Write, verbs.Read])
def test_a_round_trip_is_twice_the_delay(open_pd, request_type):
    local, peer = create_endpoints(open_pd(delay_ns=50_000), open_pd(delay_ns=50_000))
    assert_duration(100e-6, (local, request_type(local.mr[:8], peer.mr.remote)), tolerance=0.03)
