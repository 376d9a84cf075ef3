"""Coverage of the confidence interval, on seeded synthetic batches."""

import random

import pytest

from verbs_cffi.results.confidence import (
    Stalls,
    compute_spread_percent,
    compute_t_quantile,
    has_trend,
)

RUN_COUNT = 1000


def measure_coverage(generate_batches, true_rate, **options):
    rng, covered_count = random.Random(1), 0
    for _ in range(RUN_COUNT):
        batches = generate_batches(rng)
        rate = sum(count for count, _ in batches) / sum(seconds for _, seconds in batches)
        spread = compute_spread_percent(batches, **options)
        covered_count += abs(rate - true_rate) <= rate * spread / 100
    return covered_count / RUN_COUNT


@pytest.mark.parametrize(("degrees", "expected"), [(1, 12.706), (4, 2.776), (9, 2.262), (60, 2.0)])
def test_t_quantile_matches_the_table(degrees, expected):
    assert compute_t_quantile(degrees) == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("repeat_count", [2, 3, 5, 30])
def test_explicit_repeats_have_95_percent_coverage(repeat_count):
    def generate_batches(rng):
        return [(1000, rng.gauss(1, 0.02)) for _ in range(repeat_count)]

    assert measure_coverage(generate_batches, 1000) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("stalls_per_run", [0.3, 1, 3, 10])
def test_rare_stalls_are_covered(stalls_per_run):
    def generate_batches(rng):
        stall_counts = (rng.binomialvariate(100, stalls_per_run / 1000) for _ in range(10))
        return [(1000, 0.3 + 0.067 * count) for count in stall_counts]

    true_rate = 10_000 / (3 + 0.067 * stalls_per_run)
    options = {"is_continuous": True, "stalls": Stalls(0.067)}
    assert measure_coverage(generate_batches, true_rate, **options) >= 0.94


def test_correlated_batches_are_covered():
    def generate_batches(rng):
        deviation = rng.gauss(0, 0.021)
        return [(1000, 1 + (deviation := 0.3 * deviation + rng.gauss(0, 0.02))) for _ in range(10)]

    assert measure_coverage(generate_batches, 1000, is_continuous=True) >= 0.94
    assert measure_coverage(generate_batches, 1000) < 0.9


def test_evenly_spread_stalls_do_not_narrow_the_interval():
    """The count of 30 random stalls has a standard deviation of 5.5, or 12% of 3 s."""
    assert compute_spread_percent([(1000, 0.3)] * 10, stalls=Stalls(0.067, 30 * 0.067)) > 2 * 12


def test_one_repeat_has_no_interval():
    assert compute_spread_percent([(100, 1.0)]) is None


def test_trend_must_be_significant_and_material():
    assert has_trend([(10_000 - 50 * index, 1.0) for index in range(10)])
    assert not has_trend([(10_000 - 5 * index, 1.0) for index in range(10)])
    assert not has_trend([(10_000 - 3000 * (index % 2), 1.0) for index in range(10)])
