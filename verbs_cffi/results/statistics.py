"""Statistics for regression detection. Scores are logarithms, so a difference is a ratio."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from statistics import NormalDist, fmean, median_high, median_low
from typing import Final, Literal, NamedTuple

MAD_TO_SIGMA: Final = 1.4826
MEDIAN_ERROR_FACTOR: Final = math.sqrt(math.pi / 2)
"""The standard error of a median, as a multiple of that of a mean."""
OUTLIER_FACTOR: Final = 4.5
"""In standard deviations."""
MAX_NOISE_DIFFERENCE: Final = 0.3
"""A larger difference between two runs is a step or an outlier, however short the history."""
MIN_DEGREES_OF_FREEDOM: Final = 3
"""With fewer degrees of freedom, Student's t makes almost any change insignificant."""
MIN_POOLED_CASE_COUNT: Final = 5
_RMS_OUTLIER_FACTOR: Final = 2.8
_MIN_TRIMMED_COUNT: Final = 5
"""Among fewer differences, an outlier cannot be told from the others."""
_MIN_STDEV: Final = 1e-5


class Noise(NamedTuple):
    """An estimate of the run-to-run standard deviation of a log score."""

    stdev: float = 0.0
    degrees_of_freedom: float = 0.0

    def shrink_towards(self, prior: Noise) -> Noise:
        """Weights the two variances by their degrees of freedom."""
        total = self.degrees_of_freedom + prior.degrees_of_freedom
        squares = sum(noise.degrees_of_freedom * noise.stdev**2 for noise in (self, prior))
        return Noise(math.sqrt(squares / total), total) if total else self


def estimate_noise(differences: Sequence[float]) -> Noise:
    """Takes the differences between consecutive runs, which removes drift."""
    stdev, count = _estimate_difference_stdev(differences)
    # Consecutive differences share a run.
    return Noise(stdev, 2 * count**2 / (3 * count - 1)) if count else Noise()


def estimate_pooled_noise(differences_by_case: Sequence[Sequence[float]]) -> Noise:
    """Returns an empirical Bayes prior for the noise of one of several cases.

    Its degrees of freedom fall as the cases' variances differ by more than chance explains.
    """
    estimates = [n for n in map(estimate_noise, differences_by_case) if n.degrees_of_freedom]
    if len(estimates) < MIN_POOLED_CASE_COUNT:
        return Noise()
    stdev, _ = _estimate_difference_stdev(list(chain.from_iterable(differences_by_case)))
    degrees_of_freedom = sum(noise.degrees_of_freedom for noise in estimates)
    # A variance of few differences is often near zero, which would dominate the logarithms.
    min_stdev = max(_MIN_STDEV, stdev / 10)
    observed = _compute_variance([2 * math.log(max(n.stdev, min_stdev)) for n in estimates])
    expected = fmean(_compute_trigamma(noise.degrees_of_freedom / 2) for noise in estimates)
    # The square root bounds the relative standard error of `observed`.
    excess = observed - expected * (1 + 2 * math.sqrt(6 / len(estimates)))
    if excess > 0:
        degrees_of_freedom = min(degrees_of_freedom, 1 + 2 / excess)
    return Noise(stdev, degrees_of_freedom)


def estimate_noise_across_cases(changes: Sequence[float]) -> Noise:
    """Takes each case's change against one run. A change common to the cases is not noise."""
    if len(changes) < MIN_POOLED_CASE_COUNT:
        return Noise()
    center = median_high(changes)
    stdev, count = _estimate_difference_stdev([change - center for change in changes])
    return Noise(stdev, count - 1)


@lru_cache(maxsize=1024)
def compute_critical_value(alpha: float, degrees_of_freedom: float | None = None) -> float:
    """Returns the one-sided critical value, in standard deviations, at significance `alpha`.

    With `degrees_of_freedom` it approximates Student's t in closed form, to within a few percent.
    """
    z_score = -NormalDist().inv_cdf(alpha)
    if degrees_of_freedom is None:
        return z_score
    degrees_of_freedom = max(degrees_of_freedom, MIN_DEGREES_OF_FREEDOM)
    return math.sqrt(
        degrees_of_freedom
        * math.expm1(z_score**2 * (degrees_of_freedom - 1.5) / (degrees_of_freedom - 1) ** 2)
    )


def find_change_point(log_scores: Sequence[float]) -> tuple[Literal["step", "drift"], int]:
    """Fits a constant followed by a step or a ramp; returns the best fit's shape and start."""
    count, mean = len(log_scores), fmean(log_scores)
    fits: list[tuple[float, Literal["step", "drift"], int]] = []
    step_covariance = ramp_covariance = 0.0
    for length, start in enumerate(range(count - 1, 0, -1), 1):
        # Covariances with 1, 1, 1... and with 1, 2, 3... from `start` on.
        step_covariance += log_scores[start] - mean
        ramp_covariance += step_covariance
        ramp_sum = length * (length + 1) / 2
        ramp_squares = ramp_sum * (2 * length + 1) / 3
        fits.append((step_covariance / math.sqrt(length - length**2 / count), "step", start))
        if length > 2:
            fits.append(
                (ramp_covariance / math.sqrt(ramp_squares - ramp_sum**2 / count), "drift", start)
            )
    _, shape, start = min(fits)
    return shape, start


def _estimate_difference_stdev(differences: Sequence[float]) -> tuple[float, int]:
    """Returns the standard deviation of one run, and the number of differences that are inliers."""
    magnitudes = [abs(value) for value in differences if abs(value) <= MAX_NOISE_DIFFERENCE]
    if not magnitudes:
        return 0.0, 0
    inliers = magnitudes
    if len(magnitudes) >= _MIN_TRIMMED_COUNT:
        cutoff = OUTLIER_FACTOR * MAD_TO_SIGMA * median_low(magnitudes)
        inliers = [value for value in magnitudes if value <= cutoff]
        # The RMS is a more precise scale than the median, so it allows a tighter cutoff.
        cutoff = _RMS_OUTLIER_FACTOR * _compute_rms(inliers)
        inliers = [value for value in inliers if value <= cutoff]
    return _compute_rms(inliers) / math.sqrt(2), len(inliers)


def _compute_rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _compute_variance(values: Sequence[float]) -> float:
    mean = fmean(values)
    return _compute_rms([value - mean for value in values]) ** 2


def _compute_trigamma(value: float) -> float:
    """The variance of the logarithm of a variance with 2 x `value` degrees of freedom, to 10%."""
    return 1 / value + 1 / (2 * value**2) + 1 / (6 * value**3)
