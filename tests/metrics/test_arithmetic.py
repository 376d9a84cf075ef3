"""Computation of metrics from the counts of synthetic samples."""

from fractions import Fraction

import pytest

from verbs_cffi.model.case import Case
from verbs_cffi.model.measurement import CpuTime
from verbs_cffi.results import metrics
from verbs_cffi.results.metrics import Traffic

NS_PER_SECOND = 10**9


def build_repeat(case, *flows, qp_count=1, is_timed=False):
    seconds = metrics.compute_seconds(flows, is_timed=is_timed)
    return metrics.build_repeat(case, flows, qp_count, seconds)


def test_57_hour_run_matches_exact_arithmetic():
    seconds = 57 * 3600
    case = Case(pattern="stream", op="write", size=65536)
    repeat = build_repeat(case, Traffic(2**40, 0, seconds * NS_PER_SECOND))
    assert (repeat.messages, repeat.bytes, repeat.seconds) == (2**40, 2**56, seconds)
    assert repeat.mbit_s == pytest.approx(Fraction(2**56 * 8, seconds * 10**6), rel=1e-15)
    assert repeat.usec_per_iter == pytest.approx(Fraction(seconds * 10**6, 2**40), rel=1e-15)


def test_one_gigabyte_per_second_is_8000_mbit_s():
    repeat = build_repeat(Case(pattern="stream", size=1000), Traffic(10**6, 0, NS_PER_SECOND))
    assert repeat.mbit_s == 8000


@pytest.mark.parametrize(
    ("op", "messages"), [("send", 600), ("write", 600), ("read", 300), ("fetch_add", 300)]
)
def test_pingpong_reports_the_full_round_trip(op, messages):
    repeat = build_repeat(Case(op=op, size=8), Traffic(300, 0, 300 * 50_000), qp_count=3)
    assert (repeat.iters, repeat.messages, repeat.bytes) == (100, messages, 8 * messages)
    assert repeat.usec_per_iter == pytest.approx(50)


def test_waits_for_lost_rounds_count_against_the_answered_rounds():
    repeat = build_repeat(Case(transport="ud", size=64), Traffic(98, 2, 98 * 10_000 + 4_900_000))
    assert (repeat.messages, repeat.lost, repeat.bytes) == (200, 2, 2 * 98 * 64)
    assert repeat.usec_per_iter == pytest.approx(60)


def test_lost_messages_improve_neither_figure_of_a_stream():
    case = Case(transport="ud", pattern="stream", size=1000)
    repeat = build_repeat(case, Traffic(500, 500, 1_000_000))
    assert (repeat.messages, repeat.lost, repeat.bytes) == (1000, 500, 500_000)
    assert (repeat.mbit_s, repeat.usec_per_iter) == pytest.approx((4000, 2))


def test_uc_write_has_only_an_offered_rate():
    case = Case(transport="uc", pattern="stream", op="write", size=1000)
    repeat = build_repeat(case, Traffic(10**6, 0, NS_PER_SECOND))
    assert (repeat.mbit_s, repeat.bytes, repeat.lost) == (None, None, None)
    assert repeat.offered_mbit_s == 8000


def test_timed_flows_sum_rates_and_counted_flows_use_their_whole_span():
    case = Case(pattern="stream", op="write", size=125_000, bidirectional=True)  # 1 Mbit each
    windows = Traffic(30_300, 0, 1_010_000_000), Traffic(69_300, 0, 990_000_000)
    assert build_repeat(case, *windows, is_timed=True).mbit_s == pytest.approx(30_000 + 70_000)
    first, late = Traffic(1000, 0, NS_PER_SECOND), Traffic(1000, 0, NS_PER_SECOND, 3 * 10**9)
    assert build_repeat(case, first, late).mbit_s == pytest.approx(500)


def test_concurrent_pingpongs_report_the_per_thread_round_trip():
    total = build_repeat(Case(size=8), *[Traffic(1000, 0, 50_000_000)] * 4, qp_count=4)
    assert (total.iters, total.usec_per_iter) == (1000, pytest.approx(50))


def test_cpu_time_counts_user_and_system():
    cpu_time = CpuTime(wall_seconds=1.0, user_seconds=0.1, system_seconds=0.6)
    assert cpu_time.percent_of_core == pytest.approx(70)
    assert cpu_time.sleeping_seconds == pytest.approx(0.3)
