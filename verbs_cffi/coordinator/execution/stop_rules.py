"""Stop rules decide whether a case gets another run of traffic, and how long it lasts."""

from typing import Final, Literal, NamedTuple, Protocol

from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO

DEFAULT_REPEATS: Final = 5
MIN_SINGLE_REPEAT_SECONDS: Final = 1.0
PRECISION_PERCENT: Final = 1.0
BUDGET_SECONDS: Final = 0.01
"""For reaching PRECISION_PERCENT on a link that does not misbehave."""
CPU_LIMITED_BUDGET_SECONDS: Final = 0.04
"""Several scheduler time slices, so that some samples have no pause."""
MAX_SECONDS: Final = 3.0
MIN_CHECKED_SECONDS: Final = 0.25
MIN_SUSPECT_SECONDS: Final = 1.0
MIN_CONCURRENT_SECONDS: Final = 1.0
"""On a real device, so that congestion control acts."""
_MIN_REMAINING_SECONDS: Final = 0.2
_DISCARD_ALLOWANCE: Final = 1.1
"""Lengthens a run that must reach a minimum, since some of its samples may be discarded."""

type StopReason = Literal["count", "precise", "budget"]
"""Stored as `Result.stopped`, except for `count`, which is stored as None."""


class Progress(NamedTuple):
    run_count: int
    elapsed_seconds: float
    counted_seconds: float
    """`elapsed_seconds` without the discarded samples."""
    spread_percent: float | None = None
    has_trend: bool = False
    is_disturbed: bool = False
    """There was a stall or a loss, or a retransmit or congestion counter increased."""
    is_suspect: bool = False
    """The link stalled in the warm-up, or in the previous case."""
    is_cpu_limited: bool = False


class StopRule(Protocol):
    @property
    def is_adaptive(self) -> bool:
        """False if it reads only `Progress.run_count`. Each run is then one repeat of the row."""

    @property
    def min_run_seconds(self) -> float:
        """A lower bound for the calibrated length of a run."""

    def select_next_step(self, progress: Progress) -> StopReason | float:
        """Returns why to stop, or else the minimum duration of the next run in seconds."""


class FixedCount(NamedTuple):
    run_count: int
    min_run_seconds: float = 0.0
    is_adaptive: bool = False

    def select_next_step(self, progress: Progress) -> StopReason | float:
        return "count" if progress.run_count >= self.run_count else self.min_run_seconds


class TargetPrecision(NamedTuple):
    """Stops once the confidence interval is narrow, but extends a case whose link misbehaves."""

    min_seconds: float
    is_adaptive: bool = True

    @property
    def min_run_seconds(self) -> float:
        return self.min_seconds * _DISCARD_ALLOWANCE

    def select_next_step(self, progress: Progress) -> StopReason | float:
        elapsed, spread = progress.elapsed_seconds, progress.spread_percent
        is_precise = spread is not None and spread <= PRECISION_PERCENT and not progress.has_trend
        remaining = MAX_SECONDS - elapsed
        if remaining > _MIN_REMAINING_SECONDS:
            if progress.is_disturbed:
                return remaining
            min_seconds = max(self.min_seconds, MIN_SUSPECT_SECONDS * progress.is_suspect)
            if (missing := min_seconds - progress.counted_seconds) > 0:
                clean_fraction = progress.counted_seconds / elapsed
                return min(remaining, missing / clean_fraction * _DISCARD_ALLOWANCE)
            if spread is None or (progress.has_trend and not progress.is_cpu_limited):
                return min(remaining, elapsed)
            budget = CPU_LIMITED_BUDGET_SECONDS if progress.is_cpu_limited else BUDGET_SECONDS
            budget = max(budget, 2 * self.min_seconds)
            if elapsed * _DISCARD_ALLOWANCE < budget and (
                progress.is_cpu_limited or not is_precise
            ):
                return budget - elapsed
        return "precise" if is_precise else "budget"


def select_stop_rule(case: Case, *, is_checked: bool, shares_real_links: bool) -> StopRule:
    """`is_checked`: limits, a baseline or a history apply."""
    repeat_count = DEFAULT_REPEATS if case.repeat == AUTO else case.repeat
    if duration := case.duration_seconds:
        is_single = case.repeat == AUTO and duration >= MIN_SINGLE_REPEAT_SECONDS
        return FixedCount(1 if is_single else repeat_count)
    if case.iters != AUTO:
        return FixedCount(repeat_count)
    min_seconds = max(MIN_CHECKED_SECONDS * is_checked, MIN_CONCURRENT_SECONDS * shares_real_links)
    if case.repeat == AUTO:
        return TargetPrecision(min_seconds)
    # Congestion control starts anew in each repeat.
    divisor = 1 if shares_real_links else repeat_count
    return FixedCount(repeat_count, min_seconds * _DISCARD_ALLOWANCE / divisor)
