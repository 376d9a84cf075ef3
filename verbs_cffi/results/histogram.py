"""Computes distribution statistics from the histograms of the C loops."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Final

from verbs_cffi.model.measurement import Distribution
from verbs_cffi.model.sample import Histogram

_PLOTTED_QUANTILES: Final = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999, 0.9999, 0.99999)


class HistogramSum:
    """Merges histograms. Its size is bounded by the number of buckets."""

    def __init__(self) -> None:
        self.count = self.total = self.maximum = 0
        self.minimum = 1 << 64
        self.sum_squares = 0.0
        self.buckets: dict[int, int] = {}

    def add_histograms(self, histograms: Iterable[Histogram]) -> None:
        buckets = self.buckets
        for histogram in histograms:
            self.count += histogram.count
            self.total += histogram.sum
            self.minimum = min(self.minimum, histogram.min)
            self.maximum = max(self.maximum, histogram.max)
            self.sum_squares += histogram.sum_squares
            for value, count in zip(histogram.buckets[::2], histogram.buckets[1::2], strict=True):
                buckets[value] = buckets.get(value, 0) + count


def merge_histogram_sums(parts: Sequence[HistogramSum]) -> HistogramSum:
    merged = HistogramSum()
    for part in parts:
        merged.count += part.count
        merged.total += part.total
        merged.minimum = min(merged.minimum, part.minimum)
        merged.maximum = max(merged.maximum, part.maximum)
        merged.sum_squares += part.sum_squares
        for value, count in part.buckets.items():
            merged.buckets[value] = merged.buckets.get(value, 0) + count
    return merged


def is_valid_histogram(histogram: Histogram) -> bool:
    return len(histogram.buckets) % 2 == 0 and sum(histogram.buckets[1::2]) == histogram.count > 0


def find_median(histogram: Histogram) -> int:
    cumulative_counts = list(accumulate(histogram.buckets[1::2]))
    return histogram.buckets[2 * bisect_left(cumulative_counts, histogram.count / 2)]


def compute_distribution(parts: Sequence[HistogramSum], scale: float) -> Distribution | None:
    """Merges `parts`. `scale` converts their unit to the unit of the result."""
    merged = merge_histogram_sums(parts)
    if not (sample_count := merged.count):
        return None
    minimum, maximum, buckets = merged.minimum, merged.maximum, merged.buckets
    mean = merged.total / sample_count
    values = sorted(buckets)
    cumulative_counts = list(accumulate(buckets[value] for value in values))

    def get_quantile(fraction: float) -> float:
        """Returns the smallest value that `fraction` of the samples do not exceed."""
        rank = math.ceil(round(fraction * sample_count, 6))
        return scale * min(max(values[bisect_left(cumulative_counts, rank)], minimum), maximum)

    return Distribution(
        min=scale * minimum,
        p50=get_quantile(0.5),
        p99=get_quantile(0.99),
        p999=get_quantile(0.999),
        max=scale * maximum,
        mean=scale * mean,
        stdev=scale * math.sqrt(max(0.0, merged.sum_squares / sample_count - mean * mean)),
        count=sample_count,
        quantiles=tuple(
            (fraction, get_quantile(fraction))
            for fraction in _PLOTTED_QUANTILES
            if fraction <= 0.5 or (1 - fraction) * sample_count > 0.99
        ),
    )
