"""The confidence interval of a total rate, and a test for a trend in it."""

import math
from collections.abc import Sequence
from itertools import batched, pairwise
from typing import Final, NamedTuple

type Batch = tuple[int, float]
"""A count, and the seconds that it took."""

_NORMAL_QUANTILE: Final = 1.959964
_EXACT_T_QUANTILES: Final = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}
_UNSEEN_STALL_COUNT: Final = 2
"""Makes the interval of a run without a stall about as wide as the rule of three requires."""
_MIN_BATCHES_TO_PAIR: Final = 8
_MIN_TREND_T_STATISTIC: Final = 4.0
_MIN_TREND_FRACTION: Final = 0.02


class Stalls(NamedTuple):
    seconds_each: float = 0.0
    """The length of a stall that the link is known to be liable to."""
    total_seconds: float = 0.0


NO_STALLS: Final = Stalls()


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Returns the 97.5th percentile of Student's t, to 0.2%.

    The expansion is Abramowitz and Stegun 26.7.5. Importing SciPy would take longer than a sweep.
    """
    z, n = _NORMAL_QUANTILE, degrees_of_freedom
    return _EXACT_T_QUANTILES.get(n) or (
        z
        + (z**3 + z) / (4 * n)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * n**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * n**3)
    )


def compute_spread_percent(
    batches: Sequence[Batch], *, is_continuous: bool = False, stalls: Stalls = NO_STALLS
) -> float | None:
    """Returns the half-width of the 95% interval of total count / total time, in percent of it.

    `is_continuous` means that the batches are consecutive parts of the traffic, and so may be
    correlated. A few batches can underestimate how much the number of `stalls` varies, so the
    variance is at least that of a Poisson process.
    """
    count, seconds = _sum_batches(batches)
    if len(batches) < 2 or not count:
        return None
    residuals = _compute_residual_seconds(batches)
    variance = _estimate_variance(residuals)
    if is_continuous:
        variance *= _estimate_correlation_factor(residuals)
    variance = max(variance, stalls.seconds_each * stalls.total_seconds)
    variance += _UNSEEN_STALL_COUNT * stalls.seconds_each**2
    half_width = compute_t_quantile(len(batches) - 1) * math.sqrt(variance)
    if is_continuous and len(batches) >= _MIN_BATCHES_TO_PAIR:  # longer batches correlate less
        pairs = list(map(sum, batched(residuals, 2, strict=False)))
        pair_width = compute_t_quantile(len(pairs) - 1) * math.sqrt(_estimate_variance(pairs))
        half_width = max(half_width, pair_width)
    return 100 * half_width / seconds


def has_trend(batches: Sequence[Batch]) -> bool:
    """Whether the rate rises or falls over the batches, both significantly and by 2% or more."""
    count, seconds = _sum_batches(batches)
    batch_count = len(batches)
    if batch_count < 4 or not count:
        return False
    deviations = [value * batch_count / seconds for value in _compute_residual_seconds(batches)]
    positions = [index - (batch_count - 1) / 2 for index in range(batch_count)]
    position_squares = math.sumprod(positions, positions)
    slope = math.sumprod(positions, deviations) / position_squares
    error_squares = math.sumprod(deviations, deviations) - slope**2 * position_squares
    standard_error = math.sqrt(max(0.0, error_squares) / (batch_count - 2) / position_squares)
    return abs(slope) > max(
        _MIN_TREND_T_STATISTIC * standard_error, _MIN_TREND_FRACTION / batch_count
    )


def _estimate_variance(residuals: Sequence[float]) -> float:
    """Returns the variance of the total time, if the residuals are independent."""
    return math.sumprod(residuals, residuals) * len(residuals) / (len(residuals) - 1)


def _estimate_correlation_factor(residuals: Sequence[float]) -> float:
    """Returns the factor by which a positive lag-1 autocorrelation raises that variance."""
    if not (sum_squares := math.sumprod(residuals, residuals)):
        return 1.0
    correlation = sum(first * second for first, second in pairwise(residuals)) / sum_squares
    # The estimate r from n residuals is biased by about -(1 + 3r) / n.
    correlation = min(max(0.0, correlation + (1 + 3 * correlation) / len(residuals)), 0.8)
    return (1 + correlation) / (1 - correlation)


def _sum_batches(batches: Sequence[Batch]) -> Batch:
    return sum(count for count, _ in batches), sum(seconds for _, seconds in batches)


def _compute_residual_seconds(batches: Sequence[Batch]) -> list[float]:
    """Returns how much longer each batch took than it would at the total rate."""
    total_count, total_seconds = _sum_batches(batches)
    return [seconds - count * total_seconds / total_count for count, seconds in batches]
