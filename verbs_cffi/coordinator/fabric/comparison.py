"""Compares the flows of a topology with each other, and classifies each from its measurements."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from typing import Final

from msgspec.structs import replace

from verbs_cffi.coordinator.execution.rounds import Route
from verbs_cffi.model.result import Result
from verbs_cffi.results.limits import is_cpu_suspected
from verbs_cffi.results.primary_metric import get_primary_metric
from verbs_cffi.results.retest_policy import (
    ISOLATED_NOTE,
    LOADED_NOTE,
    evaluate_retests,
    needs_retest,
)

# A flow is slow below these fractions of the typical speed.
_BANDWIDTH_THRESHOLD: Final = 0.93
_LATENCY_THRESHOLD: Final = 2 / 3
"""Latency also varies with the hop count."""
_HUB_SHARE_THRESHOLD: Final = 0.5
"""Arbitration and congestion control do not divide the hub's link equally."""
_CPU_BOUND_THRESHOLD: Final = 0.5
"""Where an emulated flow does not reach its link's limit, its speed is that of the CPU."""

_UNKNOWN_SPREAD_PERCENT: Final = 50
"""Assumed for a single repeat of fixed `iters`, which has no confidence interval."""
_SATURATED_LINK_PERCENT: Final = 90
_MAX_REFERENCE_FLOW_COUNT: Final = 5
_FLOWS_PER_REFERENCE_FLOW: Final = 6


class Finding(Enum):
    FAILED = auto()
    LOW_LINK_RATE = auto()
    SLOW_IN_ISOLATION = auto()
    SLOW_UNDER_LOAD = auto()
    NOT_RETESTED = auto()
    NOT_REPRODUCED = auto()
    UNCERTAIN = auto()
    """Slow, but CPU-limited, or with the threshold inside the confidence interval."""


class FlowComparison:
    """`results` has the measured, comparable flows. `hub` is the host that is in all of them."""

    def __init__(
        self,
        results: Mapping[Route, Result],
        hub: str | None,
        *,
        is_emulated: bool,
        is_concurrent: bool,
        has_disjoint_pairs: bool,
    ) -> None:
        self._is_emulated, self._is_concurrent = is_emulated, is_concurrent
        self._is_shared = is_concurrent and hub is not None
        self._expects_isolated_speed = has_disjoint_pairs or not is_concurrent
        self._routes_by_speed = sorted(results, key=lambda route: get_speed(results[route]))
        metric = get_primary_metric(next(iter(results.values())))
        self._is_latency = bool(metric and metric.is_time)
        self._typical_index = _get_typical_index(
            results, hub, 0.5 if self._is_latency or self._is_shared else 0.75
        )
        self._typical = self._isolated_typical = results[self._routes_by_speed[self._typical_index]]
        self._fastest = results[self._routes_by_speed[-1]]
        link_rates = (result.link_mbit_s or 0 for result in results.values())
        self.typical_link_mbit_s = _get_upper_decile(link_rates)

    def select_reference_routes(self, results: Iterable[Result]) -> list[Route]:
        """Returns the flows whose speed in isolation is needed to classify `results`.

        Congestion, or several slow hosts, can lower the speed of the typical flow.
        """
        best = self._typical if self._is_latency or self._is_shared else self._fastest
        min_speed = self._get_base_threshold() * get_speed(best)
        may_be_congested = self._is_concurrent and self._expects_isolated_speed
        if not may_be_congested and all(get_speed(result) >= min_speed for result in results):
            return []
        routes = self._routes_by_speed
        count = max(1, min(len(routes) // _FLOWS_PER_REFERENCE_FLOW, _MAX_REFERENCE_FLOW_COUNT))
        return routes[self._typical_index :][:count] if self._is_latency else routes[-count:]

    def set_isolated_references(self, retests: Collection[Result]) -> None:
        if retests:
            median = sorted(retests, key=get_speed)[len(retests) // 2]
            self._isolated_typical = max(self._typical, median, key=get_speed)

    def is_typical_flow_cpu_limited(self) -> bool:
        """If so, a slow link may be as fast as the others."""
        typical = self._isolated_typical
        is_link_limit_expected = self._expects_isolated_speed or not (
            self._is_shared or self._is_emulated
        )
        return (
            is_link_limit_expected
            and not self._is_latency
            and is_cpu_suspected(typical)
            and (typical.line_rate_percent or 100) < _SATURATED_LINK_PERCENT
        )

    def needs_isolated_retest(self, result: Result, max_count: int) -> bool:
        return not self._has_low_link_rate(result) and needs_retest(
            _select_retests(result, ISOLATED_NOTE), self._is_slow, max_count
        )

    def needs_loaded_retest(self, result: Result, max_count: int) -> bool:
        return (
            not self._has_low_link_rate(result)
            and self._is_load_suspected(result)
            and needs_retest(_select_retests(result, LOADED_NOTE), self._is_faulty, max_count)
        )

    def classify_flow(self, result: Result) -> Finding | None:
        if self._has_low_link_rate(result):
            return Finding.LOW_LINK_RATE
        isolated, loaded = (_select_retests(result, note) for note in (ISOLATED_NOTE, LOADED_NOTE))
        if evaluate_retests(isolated, self._is_slow) == "slower":
            return self._confirm_finding(isolated, Finding.SLOW_IN_ISOLATION)
        is_always_slow = evaluate_retests(loaded, self._is_faulty) == "slower"
        if is_always_slow and self._is_load_suspected(result):
            return self._confirm_finding(loaded, Finding.SLOW_UNDER_LOAD)
        is_dismissed = evaluate_retests(result, self._is_faulty) == "passed"
        return None if is_dismissed else Finding.NOT_REPRODUCED

    def get_relative_speed(self, measurement: Result) -> float:
        return get_speed(measurement) / get_speed(self._get_reference(measurement))

    def _has_low_link_rate(self, result: Result) -> bool:
        return 0 < (result.link_mbit_s or 0) < self.typical_link_mbit_s

    def _is_load_suspected(self, result: Result) -> bool:
        """Whether the flow was slow in its round, but not in isolation."""
        outcome = evaluate_retests(_select_retests(result, ISOLATED_NOTE), self._is_slow)
        # Emulated pairs share only the CPU, so off-CPU time explains the difference completely.
        is_unexplained = outcome == "inconclusive" or (
            outcome == "passed" and not self._is_emulated
        )
        return self._is_concurrent and is_unexplained and self._is_faulty(result)

    def _confirm_finding(self, result: Result, finding: Finding) -> Finding:
        if not result.retests:
            return Finding.NOT_RETESTED
        return finding if any(map(self._is_certainly_faulty, result.retests)) else Finding.UNCERTAIN

    def _is_slow(self, measurement: Result) -> bool:
        """A slightly low share of the hub's link is no fault, but may be due to a slow link."""
        if self._is_hub_share(measurement):
            return self.get_relative_speed(measurement) < self._get_base_threshold()
        return self._is_faulty(measurement)

    def _is_faulty(self, measurement: Result) -> bool:
        return self.get_relative_speed(measurement) < self._get_threshold(measurement)

    def _is_certainly_faulty(self, measurement: Result) -> bool:
        reference = self._get_reference(measurement)
        spread = (_get_spread_percent(measurement) + _get_spread_percent(reference)) / 100
        upper_bound = self.get_relative_speed(measurement) * (1 + spread)
        return upper_bound < self._get_threshold(measurement) and not is_cpu_suspected(measurement)

    def _get_reference(self, measurement: Result) -> Result:
        """In a ring or at a hub a NIC has several flows, so isolation is a different workload."""
        is_isolated = self._expects_isolated_speed or ISOLATED_NOTE in measurement.notes
        return self._isolated_typical if is_isolated else self._typical

    def _get_threshold(self, measurement: Result) -> float:
        if self._is_hub_share(measurement):
            return _HUB_SHARE_THRESHOLD
        if self._is_emulated and not self._is_link_bound(self._get_reference(measurement)):
            return _CPU_BOUND_THRESHOLD
        return self._get_base_threshold()

    def _get_base_threshold(self) -> float:
        return _LATENCY_THRESHOLD if self._is_latency else _BANDWIDTH_THRESHOLD

    def _is_hub_share(self, measurement: Result) -> bool:
        return self._is_shared and ISOLATED_NOTE not in measurement.notes

    def _is_link_bound(self, result: Result) -> bool:
        if self._is_latency:
            return bool((result.case.get("emulator") or {}).get("delay"))
        return (result.line_rate_percent or 0) >= _SATURATED_LINK_PERCENT


def get_speed(result: Result) -> float:
    """Returns a value that is proportional to the speed, or 0 if `result` has no metric."""
    metric = get_primary_metric(result)
    if not (metric and metric.is_time):
        return metric.value if metric else 0.0
    return (1 - (result.loss_percent or 0) / 100) / metric.value


def _get_spread_percent(result: Result) -> float:
    return _UNKNOWN_SPREAD_PERCENT if result.spread_percent is None else result.spread_percent


def _select_retests(result: Result, note: str) -> Result:
    return replace(
        result, retests=tuple(retest for retest in result.retests if note in retest.notes)
    )


def _get_typical_index(routes: Collection[Route], hub: str | None, quantile: float) -> int:
    """With few hosts it is above `quantile`, so that one faulty host cannot determine it."""
    flow_counts = Counter(host for route in routes for host in route if host != hub)
    return min(max(int(quantile * len(routes)), *flow_counts.values()), len(routes) - 1)


def _get_upper_decile(values: Iterable[float]) -> float:
    ranked = sorted(values)
    return ranked[len(ranked) * 9 // 10]
