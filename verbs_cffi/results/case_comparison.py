"""The verdict of one measured row against its series."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Final, NamedTuple

from msgspec.structs import replace

from verbs_cffi.model.result import Result
from verbs_cffi.model.verdict import Verdict
from verbs_cffi.results import retest_policy
from verbs_cffi.results.environment import describe_changes
from verbs_cffi.results.history import History
from verbs_cffi.results.primary_metric import (
    DELIVERED,
    MAX_TOLERATED_LOSS,
    P99,
    PRIMARY,
    SECONDARY_UNITS,
    Metric,
    Scores,
    compute_median_offset,
    compute_scores,
    get_primary_metric,
)
from verbs_cffi.results.reference_level import (
    MAX_INCONCLUSIVE_LOSS,
    Criteria,
    Finding,
    ReferenceLevel,
)
from verbs_cffi.results.series import Series
from verbs_cffi.results.statistics import (
    Noise,
    estimate_noise_across_cases,
    estimate_pooled_noise,
    find_change_point,
)

FALSE_POSITIVE_RATE: Final = 0.01
"""For each test of a whole run; divided equally among the cases (Bonferroni correction)."""
LOSS_THRESHOLD: Final = 0.001
"""The smallest increase in loss that counts, as a share of the messages."""
_CONFIDENCE_FACTOR: Final = 1.96


class _MetricFinding(NamedTuple):
    metric_index: int
    score: float
    finding: Finding
    median_offset: float


class CaseComparator:
    """`is_format_1` is set if the rows to compare already hold the medians of their repeats."""

    def __init__(self, history: History, threshold_percent: float, case_count: int) -> None:
        self._history = history
        self._threshold = -math.log1p(-threshold_percent / 100)
        self._alpha = FALSE_POSITIVE_RATE / max(1, case_count)
        self._levels: dict[Series, dict[int, ReferenceLevel]] = {}
        self._pooled_noise: dict[tuple[str, int], Noise] = {}
        self.is_format_1 = False

    def pool_noise(self, pairs: Iterable[tuple[Series, Result]]) -> None:
        """Estimates the noise that the cases of a run have in common, for each metric."""
        differences, changes = defaultdict(list), defaultdict(list)
        for series, result in pairs:
            scores, _ = self._score_result(series, result)
            for index, level in self._get_levels(series).items():
                differences[series.unit, index].append(level.differences)
                if (score := scores[index]) is not None:
                    changes[series.unit, index].append(score - level.passing_scores[-1])
        for key, differences_by_case in differences.items():
            noise = estimate_pooled_noise(differences_by_case)
            if not noise.degrees_of_freedom:
                noise = estimate_noise_across_cases(changes[key])
            self._pooled_noise[key] = noise

    def is_slow(self, series: Series, measurement: Result) -> bool:
        return self._find_worst_metric(series, measurement).finding.is_slow

    def compare_result(self, series: Series, result: Result) -> Verdict:
        worst = self._find_worst_metric(series, result)
        verdict = _build_verdict(worst, SECONDARY_UNITS.get(worst.metric_index, series.unit))
        if not worst.finding.is_slow:
            return replace(verdict, detail=_describe_passing_verdict(verdict))
        result = retest_policy.select_comparable_retests(result)
        outcome = retest_policy.evaluate_retests(result, partial(self.is_slow, series))
        if outcome == "passed":
            detail = f"{verdict.detail}; a worker was off its CPU, and a retest was not slower"
            return replace(verdict, kind="same", detail=detail)
        if reason := _find_inconclusive_reason(result, worst, outcome):
            verdict = replace(verdict, kind="inconclusive", detail=f"{verdict.detail}; {reason}")
        return self._add_origin(verdict, series, worst)

    def _get_levels(self, series: Series) -> dict[int, ReferenceLevel]:
        if series not in self._levels:
            indexes = (index for index in (PRIMARY, *SECONDARY_UNITS) if _has_metric(series, index))
            self._levels[series] = {index: ReferenceLevel(series, index) for index in indexes}
        return self._levels[series]

    def _score_result(self, series: Series, result: Result) -> tuple[Scores, float]:
        """Returns scores in the terms of `series`, and the median offset that this removed."""
        metric = get_primary_metric(result) or Metric(math.ulp(0), series.unit)
        primary, p50, p99, delivered = compute_scores(result, metric)
        uses_median = series.is_median_based and not self.is_format_1
        offset = compute_median_offset(result, metric) if uses_median else 0.0
        return (primary - offset, p50, p99, delivered), offset

    def _find_worst_metric(self, series: Series, result: Result) -> _MetricFinding:
        """Returns the most severe finding. That of the primary metric wins a tie."""
        findings = self._compare_metrics(series, result)
        return max(findings, key=lambda item: (item.finding.kind == "slower", item.finding.is_slow))

    def _compare_metrics(self, series: Series, result: Result) -> list[_MetricFinding]:
        scores, offset = self._score_result(series, result)
        findings = []
        for index, level in self._get_levels(series).items():
            if (score := scores[index]) is not None:
                finding = level.compare_score(score, self._build_criteria(series, index, result))
                findings.append(_MetricFinding(index, score, finding, offset))
        return findings

    def _build_criteria(self, series: Series, index: int, result: Result) -> Criteria:
        prior = self._pooled_noise.get((series.unit, index), Noise())
        noise = self._get_levels(series)[index].estimate_noise(prior)
        threshold = self._threshold
        if index == DELIVERED:
            threshold, sampling_error = LOSS_THRESHOLD, _compute_loss_error(result)
        else:
            # The smaller spread, so that a new disturbance cannot excuse itself.
            spread_percent = min(series.spread_percent, result.spread_percent or 0)
            sampling_error = spread_percent / 100 / _CONFIDENCE_FACTOR
        if sampling_error > noise.stdev:
            noise = Noise(sampling_error)
        criteria = Criteria(threshold, noise, self._alpha)
        if index == P99:  # a tail varies far more between runs than a mean or a median
            criteria = criteria._replace(threshold=max(threshold, MAX_TOLERATED_LOSS))
        # The machine's load explains a fast emulated run. Format 1 accepted any return from one.
        is_upgrade = series.is_median_based and not self.is_format_1
        if index == P99 or is_upgrade or _is_unpaced_emulator(result):
            criteria = criteria._replace(max_run_to_run_loss=math.inf)
        return criteria

    def _add_origin(self, verdict: Verdict, series: Series, worst: _MetricFinding) -> Verdict:
        """Dates the slowdown. One that the case has since recovered from is not its origin."""
        points = [
            (self._history.runs[point.run_index], score, point.is_flagged)
            for point in series.points[series.accepted_index :]
            if (score := point.scores[worst.metric_index]) is not None
        ]
        last_passing = max(index for index, (_, _, flagged) in enumerate(points) if not flagged)
        passing_points = [point for point in points[:last_passing] if not point[2]]
        points = [*passing_points, *points[last_passing:]]
        # Scores above the reference precede no slowdown more than the reference itself does.
        reference_score = worst.finding.reference_score
        first = next((i for i, point in enumerate(points) if point[1] >= reference_score), 0)
        points = points[min(first, len(passing_points)) :]
        scores = [min(score, reference_score) for _, score, _ in points]
        shape, start = find_change_point([*scores, worst.score])
        if start == len(points):
            return verdict
        previous_run, run = points[start - 1][0], points[start][0]
        origin = f"a {shape} {'on' if shape == 'step' else 'since'} {run.date}"
        if changes := describe_changes(previous_run.environment, run.environment):
            origin += f", with {'; '.join(changes)}"
        return replace(verdict, detail=f"{verdict.detail}; {origin}", since=run.header.started)


def _find_inconclusive_reason(
    result: Result, worst: _MetricFinding, outcome: retest_policy.RetestOutcome
) -> str | None:
    if outcome == "inconclusive":
        return "a retest did not reproduce the loss"
    if worst.finding.is_against_last_run:
        return "the reference is one fast run; if that was an outlier, use `verbs-runner accept`"
    is_small = worst.finding.reference_score - worst.score < MAX_INCONCLUSIVE_LOSS
    if is_small and worst.metric_index != DELIVERED and _is_unpaced_emulator(result):
        return "without a rate, the emulator measures the machine's load"
    return None


def _describe_passing_verdict(verdict: Verdict) -> str:
    if verdict.median_offset < -MAX_TOLERATED_LOSS:
        shortfall = -math.expm1(verdict.median_offset)
        return (
            f"stalls put the total {shortfall:.0%} below the median repeat;"
            " format 1 records have only the median, so check whether the stalls are new"
        )
    return verdict.detail if verdict.kind == "faster" else ""


def _has_metric(series: Series, index: int) -> bool:
    points = reversed(series.points[series.accepted_index :])
    return any(not point.is_flagged and point.scores[index] is not None for point in points)


def _compute_loss_error(result: Result) -> float:
    """Returns the binomial standard error of the logarithm of the delivered share."""
    loss = (result.loss_percent or 0) / 100
    return math.sqrt(loss / (1 - loss) / max(1, result.messages or 0))


def _is_unpaced_emulator(result: Result) -> bool:
    link = result.case.get("emulator") or {}
    links = (str(endpoint.facts.get("emulated_link", "")) for endpoint in result.ends)
    is_emulated = str(result.case.get("device")).startswith("emu")
    is_paced = link.get("rate") or link.get("delay") or any("bit/s" in text for text in links)
    return is_emulated and not is_paced


def _build_verdict(worst: _MetricFinding, unit: str) -> Verdict:
    finding = worst.finding
    value, reference = (
        Metric.from_log_score(score, unit).value for score in (worst.score, finding.reference_score)
    )
    noise_percent = -100 * math.expm1(-finding.margin)
    detail = f"{_format_value(value)} {unit} against {_format_value(reference)}"
    if worst.metric_index == DELIVERED:
        detail = f"loss of {100 - value:.3g}% against {max(0, round(100 - reference, 9)):.3g}%"
    elif worst.metric_index == PRIMARY and worst.median_offset:
        detail += " (medians of the repeats)"
    detail += f", where noise explains {noise_percent:.1f}%"
    if finding.run_count > 1:
        detail += f" in the mean of {finding.run_count} runs"
    return Verdict(
        kind=finding.kind,
        change_percent=100 * math.expm1(worst.score - finding.reference_score),
        noise_percent=noise_percent,
        detail=detail,
        reference=reference,
        unit=unit,
        median_offset=worst.median_offset,
    )


def _format_value(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
