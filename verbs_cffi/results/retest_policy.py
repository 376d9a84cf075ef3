"""The retest policy of histories and fabrics: a retest adds evidence and never replaces a row."""

from collections.abc import Callable
from typing import Final, Literal

from msgspec.structs import replace

from verbs_cffi.model.result import Result
from verbs_cffi.results.limits import is_cpu_suspected
from verbs_cffi.results.primary_metric import ResultSummary

type SlownessPredicate = Callable[[Result], bool]
"""Whether one successful measurement is slow against the caller's reference."""
type RetestOutcome = Literal["passed", "slower", "inconclusive", "failed"]

MAX_RETEST_COUNT: Final = 4
ISOLATED_NOTE: Final = "retested in isolation"
LOADED_NOTE: Final = "retested with its round"


def append_retest(result: Result, retest: Result) -> Result:
    """Returns `result` with `retest` recorded. A retest that is not ok fails the row."""
    retests = (*result.retests, retest)
    result = replace(result, retests=retests, measurements=1 + len(retests))
    if retest.status == "ok" or result.status != "ok":
        return result
    reason = f"retest {len(retests)} {retest.status}: {retest.reason}"
    return replace(result, status="failed", reason=reason)


def evaluate_retests(result: Result, is_slow: SlownessPredicate) -> RetestOutcome:
    """Combines the first measurement, which is `result` itself, with `result.retests`.

    A loss is `slower` if every measurement shows it. It is dismissed only if a retest is not slow
    and every slow measurement is CPU-limited without retransmits. Any other disagreement is
    `inconclusive`.
    """
    if result.status != "ok":
        return "failed"
    measurements = get_measurements(result)
    slow_measurements = list(filter(is_slow, measurements))
    if len(slow_measurements) == len(measurements):
        return "slower"
    is_dismissed = all(map(is_cpu_suspected, slow_measurements))
    return "passed" if is_dismissed else "inconclusive"


def needs_retest(
    result: Result, is_slow: SlownessPredicate, max_count: int = MAX_RETEST_COUNT
) -> bool:
    """Retests end with the first one that is not slow, since the loss is then not reproducible."""
    return (
        not result.partial
        and len(result.retests) < max_count
        and evaluate_retests(result, is_slow) == "slower"
    )


def select_comparable_retests[T: Result | ResultSummary](result: T) -> T:
    """Omits the retests in isolation of a flow that shares a NIC, which are another workload."""
    if not result.retests or result.case.get("topology") == "all_pairs":
        return result
    retests = tuple(retest for retest in result.retests if ISOLATED_NOTE not in retest.notes)
    return replace(result, retests=retests)


def get_measurements(result: Result) -> list[Result]:
    """Returns the first measurement and the complete retests, oldest first."""
    return [result, *(retest for retest in result.retests if not retest.partial)]
