"""The reference level of one metric of a series, and the test of a measurement against it."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median_low
from typing import Final, Literal, NamedTuple

from verbs_cffi.results.primary_metric import MAX_TOLERATED_LOSS
from verbs_cffi.results.series import Series
from verbs_cffi.results.statistics import (
    MEDIAN_ERROR_FACTOR,
    OUTLIER_FACTOR,
    Noise,
    compute_critical_value,
    estimate_noise,
)

MAX_INCONCLUSIVE_LOSS: Final = -math.log(0.7)
"""A loss above 30% is `slower`, whatever the noise."""
MAX_RUN_TO_RUN_LOSS: Final = -math.log(0.85)
"""A run that is more than 15% below the last passing run never passes."""
RECENT_RUN_COUNT: Final = 10
NOISE_RUN_COUNT: Final = 60
BLOCK_SIZE: Final = 5
MAX_HELD_OUT_COUNT: Final = 2
"""The number of passing runs that can count as evidence of a loss in a later run."""
_ALPHA_FACTOR: Final = 0.2
"""Each run has a test for each window length, and a false positive can last several runs."""
_SINGLE_REFERENCE_ALPHA_FACTOR: Final = 1
"""The longest window against a single run has little power, and occurs once in a history."""


class Criteria(NamedTuple):
    threshold: float
    """The smallest change in log score that counts."""
    noise: Noise
    alpha: float
    max_run_to_run_loss: float = MAX_RUN_TO_RUN_LOSS


class Finding(NamedTuple):
    kind: Literal["same", "faster", "slower", "inconclusive"]
    reference_score: float
    margin: float
    """The loss in log score that noise excuses."""
    run_count: int = 1
    """The number of consecutive runs whose mean shows the loss."""
    is_against_last_run: bool = False
    """`reference_score` is that of the last passing run, which was above the level."""

    @property
    def is_slow(self) -> bool:
        return self.kind in ("slower", "inconclusive")


class ReferenceLevel:
    """Flagged points never enter the level, so that no loss lowers it until it is accepted."""

    def __init__(self, series: Series, metric_index: int) -> None:
        points = [
            (score, point.is_flagged)
            for point in series.points[series.accepted_index :]
            if (score := point.scores[metric_index]) is not None
        ]
        self.passing_scores = [score for score, is_flagged in points if not is_flagged]
        self._flagged_scores: list[float] = []
        for score, is_flagged in reversed(points[-BLOCK_SIZE:]):
            if not is_flagged:
                break
            self._flagged_scores.append(score)
        # Where the flag changes or a level was accepted, the difference is a step, not noise.
        accepted_point = series.points[series.accepted_index]
        self.differences = [
            new - old
            for before, after in pairwise(series.points[-NOISE_RUN_COUNT:])
            if before.is_flagged == after.is_flagged
            and after is not accepted_point
            and (old := before.scores[metric_index]) is not None
            and (new := after.scores[metric_index]) is not None
        ]

    def estimate_noise(self, prior: Noise) -> Noise:
        """Beside a `prior`, the last runs are left out, as they may contain an unflagged step."""
        has_prior = prior.degrees_of_freedom
        differences = self.differences[:-MAX_HELD_OUT_COUNT] if has_prior else self.differences
        return estimate_noise(differences).shrink_towards(prior)

    def compare_score(self, score: float, criteria: Criteria) -> Finding:
        reference, count = _estimate_level(self.passing_scores, criteria)
        margin = _compute_margin(criteria, 1, count)
        tolerated = min(margin, MAX_TOLERATED_LOSS)
        tolerance, loss = max(criteria.threshold, tolerated), reference - score
        if loss > tolerance:
            is_beyond_noise = loss > min(margin, MAX_INCONCLUSIVE_LOSS)
            return Finding("slower" if is_beyond_noise else "inconclusive", reference, tolerated)
        if finding := self._find_sustained_loss(score, criteria):
            return finding
        # The end of a fast outlier is indistinguishable from the loss of a new improvement.
        last_score = self.passing_scores[-1]
        if last_score - score > max(criteria.threshold, criteria.max_run_to_run_loss):
            return Finding("inconclusive", last_score, tolerated, is_against_last_run=True)
        return Finding("same" if -loss <= tolerance else "faster", reference, tolerated)

    def _find_sustained_loss(self, score: float, criteria: Criteria) -> Finding | None:
        """Tests the mean of the last runs against the level before them."""
        passing, flagged = self.passing_scores, self._flagged_scores
        for held_out_count in range(not flagged, min(MAX_HELD_OUT_COUNT + 1, len(passing))):
            split = len(passing) - held_out_count
            window = [*passing[split:], *flagged, score]
            reference, count = _estimate_level(passing[:split], criteria)
            mean_loss = reference - fmean(window)
            margin = _compute_margin(criteria, len(window), count, is_flagged=bool(flagged))
            margin = min(margin, MAX_TOLERATED_LOSS / (2 if flagged else 1))
            recovery = mean_loss - (reference - score)
            has_recovered = recovery > max(mean_loss / 2, 2.5 * criteria.noise.stdev)
            if mean_loss > max(criteria.threshold, margin) and not has_recovered:
                return Finding("slower", reference, margin, len(window))
        return None


def _compute_margin(
    criteria: Criteria, run_count: int, reference_count: int, *, is_flagged: bool = False
) -> float:
    """Returns the difference between two means that noise exceeds with probability `alpha`."""
    stdev, degrees_of_freedom = criteria.noise
    is_last_test = reference_count == 1 and (is_flagged or run_count > MAX_HELD_OUT_COUNT)
    alpha = criteria.alpha * (_SINGLE_REFERENCE_ALPHA_FACTOR if is_last_test else _ALPHA_FACTOR)
    variance = 1 / run_count + 1 / reference_count
    if is_flagged:
        # Hysteresis keeps a step flagged. It stops at the reference's own error, which later runs
        # never reduce, so that one fast reference run does not cause a permanent false positive.
        variance = max(variance / 4, 1 / reference_count)
    return compute_critical_value(alpha, degrees_of_freedom or None) * stdev * math.sqrt(variance)


def _estimate_level(scores: Sequence[float], criteria: Criteria) -> tuple[float, int]:
    """Returns the best sustained level, and the number of runs that it is based on.

    The recent mean alone would follow a drift, and lag behind an improvement.
    """
    stdev = criteria.noise.stdev
    recent = scores[-RECENT_RUN_COUNT:]
    center = median_low(recent)
    cutoff = min(max(criteria.threshold, math.sqrt(2) * OUTLIER_FACTOR * stdev), MAX_TOLERATED_LOSS)
    inliers = [score for score in recent if abs(score - center) <= cutoff]
    levels = [fmean(inliers)]
    if len(scores) > 1:  # two consecutive runs confirm an improvement
        levels.append(
            max(map(min, scores, scores[1:], strict=False)) - min(3 * stdev, MAX_TOLERATED_LOSS)
        )
    if starts := range(0, len(scores) - BLOCK_SIZE + 1, BLOCK_SIZE):
        standard_error = stdev * MEDIAN_ERROR_FACTOR / math.sqrt(BLOCK_SIZE)
        selection_bias = standard_error * math.sqrt(2 * math.log(len(starts) + 1))
        medians = (sorted(scores[start : start + BLOCK_SIZE])[BLOCK_SIZE // 2] for start in starts)
        levels.append(max(medians) - selection_bias)
    return max(levels), len(inliers)
