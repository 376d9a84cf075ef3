import pytest
from msgspec.structs import replace

from tests.support.record_factory import (
    make_pingpong_result,
    make_stream_result,
    make_unmeasured_result,
)
from verbs_cffi.model.job import Limit
from verbs_cffi.results.limits import apply_limits

RESULT = make_pingpong_result(
    2.0,
    line_rate_percent=80.0,
    loss_percent=0.5,
    stall_seconds=0.07,
    retransmits=12345,
    link_mbit_s=100_000,
)


def find_missed_limits(result, limits):
    return apply_limits(result, limits).missed


def evaluate_limit(result, metric, **bounds):
    limits = [Limit(metric=metric, **bounds)]
    checked = apply_limits(result, limits)
    assert apply_limits(checked, limits) == checked
    return "missed" if checked.missed else "inconclusive" if checked.inconclusive else "met"


@pytest.mark.parametrize(
    ("metric", "value", "formatted"),
    [
        ("bandwidth", 32.768e9, "32.77Gbit/s"),
        ("line_rate", 80, "80%"),
        ("message_rate", 1e6, "1M/s"),
        ("loss", 0.5, "0.5%"),
        ("latency", 2e-6, "2us"),
        ("p50", 2e-6, "2us"),
        ("p99", 3e-6, "3us"),
        ("p999", 6e-6, "6us"),
        ("stall", 0.07, "70ms"),
        ("retransmits", 12345, "12345"),
        ("link_rate", 100e9, "100Gbit/s"),
    ],
)
def test_each_metric_is_checked_against_both_bounds(metric, value, formatted):
    assert find_missed_limits(RESULT, [Limit(metric=metric, min=value, max=value)]) == ()
    below_minimum, above_maximum = find_missed_limits(
        RESULT, [Limit(metric=metric, min=value * 1.01), Limit(metric=metric, max=value * 0.99)]
    )
    assert below_minimum.startswith(f"{metric} {formatted} is below the minimum of ")
    assert above_maximum.startswith(f"{metric} {formatted} is above the maximum of ")


def test_violation_message_has_enough_digits_to_differ_from_the_bound():
    assert find_missed_limits(
        make_stream_result(89_999.9), [Limit(metric="bandwidth", min=90e9)]
    ) == ("bandwidth 89.9999Gbit/s is below the minimum of 90Gbit/s",)


@pytest.mark.parametrize(
    ("result", "metric"),
    [
        (make_unmeasured_result("skipped", "no XRC"), "bandwidth"),
        (make_stream_result(), "latency"),
        (make_stream_result(), "line_rate"),
        (make_stream_result(), "stall"),
        (make_stream_result(), "retransmits"),
        (make_stream_result(), "link_rate"),
    ],
)
def test_unmeasured_metric_violates_its_limit(result, metric):
    (message,) = find_missed_limits(result, [Limit(metric=metric, max=1e12)])
    assert message.startswith(f"{metric} was not measured")


def test_a_count_of_zero_meets_a_maximum_of_zero():
    assert evaluate_limit(make_stream_result(retransmits=0), "retransmits", max=0) == "met"
    assert evaluate_limit(make_stream_result(retransmits=1), "retransmits", max=0) == "missed"


@pytest.mark.parametrize("status", ["ok", "failed"])
def test_partial_row_is_checked(status):
    result = make_stream_result(100, status=status, partial=True, stall_seconds=7)
    assert evaluate_limit(result, "bandwidth", min=50e6) == "met"
    assert evaluate_limit(result, "stall", max=1) == "missed"


@pytest.mark.parametrize(
    ("mbit_s", "spread_percent", "expected"),
    [
        (100.1, 0.9, "met"),
        (99.9, 0.9, "missed"),
        (100.1, None, "met"),
        (110, 5, "met"),
        (103, 5, "inconclusive"),
        (97, 5, "inconclusive"),
        (94, 5, "missed"),
        (150, 60, "inconclusive"),
        (80, 60, "missed"),
    ],
)
def test_bound_inside_a_wide_interval_is_inconclusive(mbit_s, spread_percent, expected):
    result = make_stream_result(mbit_s, spread_percent=spread_percent)
    assert evaluate_limit(result, "bandwidth", min=100e6) == expected


def test_interval_applies_to_the_mean_round_trip_only():
    result = make_pingpong_result(2.0, spread_percent=20, link_mbit_s=1000)
    assert evaluate_limit(result, "latency", max=2.1e-6) == "inconclusive"
    assert evaluate_limit(result, "p50", max=2.1e-6) == "met"
    assert evaluate_limit(result, "link_rate", min=1e9) == "met"


@pytest.mark.parametrize(
    ("metric", "bounds", "expected"),
    [
        ("line_rate", {"min": 70}, "met"),
        ("line_rate", {"min": 90}, "inconclusive"),
        ("line_rate", {"max": 70}, "missed"),
        ("bandwidth", {"min": 50e9}, "missed"),  # above the line rate
        ("p99", {"max": 2e-6}, "inconclusive"),
        ("p99", {"max": 1e-6}, "missed"),  # below the fastest round trip
        ("stall", {"max": 0.01}, "inconclusive"),
        ("loss", {"max": 0}, "missed"),
        ("link_rate", {"min": 200e9}, "missed"),
    ],
)
def test_cpu_limited_miss_is_inconclusive_only_if_the_cpu_can_explain_it(metric, bounds, expected):
    result = replace(RESULT, is_cpu_limited=True, retransmits=0)
    assert evaluate_limit(result, metric, **bounds) == expected


def test_cpu_limited_miss_with_retransmits_is_a_miss():
    assert evaluate_limit(replace(RESULT, is_cpu_limited=True), "line_rate", min=90) == "missed"
