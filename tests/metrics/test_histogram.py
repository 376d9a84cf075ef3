"""The C histogram, and the distribution computed from it."""

import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verbs_cffi._native import ffi, lib
from verbs_cffi.results.histogram import HistogramSum, compute_distribution
from verbs_cffi.shim.endpoint import export_histogram

pytestmark = pytest.mark.native


def build_histogram(samples):
    histogram = ffi.new("struct histogram *")
    for sample in samples:
        lib.histogram_record(histogram, sample)
    total = HistogramSum()
    total.add_histograms(filter(None, [export_histogram(histogram[0])]))
    return total


TYPICAL_SAMPLES = [1000] * 499 + [1800] * 499


def test_outliers_count_in_maximum_and_mean():
    distribution = compute_distribution(
        [build_histogram([*TYPICAL_SAMPLES, 50_000, 900_000])], 1e-3
    )
    assert (distribution.min, distribution.max, distribution.count) == (1.0, 900.0, 1000)
    assert distribution.mean == pytest.approx(2.347, abs=5e-4)
    assert distribution.p999 == pytest.approx(50, rel=0.005)


def test_sub_microsecond_jitter_is_resolved():
    assert compute_distribution([build_histogram(TYPICAL_SAMPLES)], 1e-3).stdev == pytest.approx(
        0.40
    )


def test_no_samples_give_no_distribution():
    assert compute_distribution([build_histogram([])], 1.0) is None


@given(st.lists(st.lists(st.integers(0, 10**13), min_size=1), min_size=1, max_size=3))
def test_pooled_percentiles_are_accurate_to_half_a_percent(samples_by_thread):
    samples = sorted(sample for thread_samples in samples_by_thread for sample in thread_samples)
    distribution = compute_distribution(
        [build_histogram(thread_samples) for thread_samples in samples_by_thread], 1.0
    )
    assert (distribution.min, distribution.max) == (samples[0], samples[-1])
    assert distribution.mean == pytest.approx(statistics.fmean(samples))
    for quantile, value in (
        (0.5, distribution.p50),
        (0.99, distribution.p99),
        (0.999, distribution.p999),
    ):
        rank = math.ceil(round(quantile * len(samples), 6))
        assert value == pytest.approx(samples[rank - 1], rel=0.005)
