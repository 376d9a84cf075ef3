"""Retests the slow flows of a topology to locate their cause. Rows keep their first measurement."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Final

from msgspec.structs import replace

from verbs_cffi.coordinator.execution.rounds import Route, append_notes
from verbs_cffi.coordinator.fabric.comparison import (
    Finding,
    FlowComparison,
    get_speed,
)
from verbs_cffi.coordinator.fabric.localization import (
    FaultReporter,
    find_faulty_hosts,
    sort_by_retest_priority,
)
from verbs_cffi.coordinator.planning.placement import apply_host_overrides
from verbs_cffi.coordinator.planning.topology import Pair
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import EmulatedLink, Host
from verbs_cffi.model.job import Job
from verbs_cffi.model.result import Result
from verbs_cffi.model.verdict import Fault
from verbs_cffi.results.retest_policy import ISOLATED_NOTE, LOADED_NOTE, append_retest

type PairMeasurer = Callable[[Case, Sequence[Pair]], Mapping[Route, Result]]
"""Measures the pairs concurrently."""

_MAX_ISOLATED_RETEST_COUNT: Final = 3
_MAX_LOADED_RETEST_COUNT: Final = 2
_MAX_RETESTED_ROUND_COUNT: Final = 16
_MAX_RETEST_SECONDS: Final = 1.0
_BASE_CANDIDATE_LIMIT: Final = 1000
_CANDIDATE_LIMIT_PER_HOST: Final = 8
"""The larger limit applies. Retests are sequential, and congestion can slow many flows."""


class FabricDiagnosis:
    def __init__(
        self, job: Job, case: Case, is_emulated: bool, measure_pairs: PairMeasurer
    ) -> None:
        self._case, self._is_emulated, self._measure_pairs = case, is_emulated, measure_pairs
        self._hosts = {host.name: host for host in job.hosts}
        self._hub = job.hosts[0].name if case.topology in ("incast", "fan_out") else None
        self._results: dict[Route, Result] = {}
        self._rounds: list[Sequence[Pair]] = []
        self._round_indexes: dict[Route, int] = {}

    def add_round(self, pairs: Sequence[Pair], results: Mapping[Route, Result]) -> None:
        self._results |= results
        self._round_indexes |= dict.fromkeys(results, len(self._rounds))
        self._rounds.append(pairs)

    def retest_flows(self) -> Iterator[Result]:
        """Call after the last round. Yields a row each time that it gains a retest."""
        if comparison := self._comparison:
            yield from self._measure_references(comparison)
            yield from self._retest_in_isolation(comparison)
            yield from self._retest_under_load(comparison)

    def locate_faults(self) -> tuple[tuple[Fault, ...], tuple[str, ...]]:
        """Returns the total row's `faults` and `inconclusive`."""
        if not (comparison := self._comparison):
            return (), ()
        findings = {
            route: finding
            for route, result in self._get_compared_results().items()
            if (finding := comparison.classify_flow(result))
        }
        failed = (route for route, result in self._results.items() if result.status == "failed")
        findings |= dict.fromkeys(failed, Finding.FAILED)
        reporter = FaultReporter(self._results, findings, comparison, self._hub)
        inconclusive = list(reporter.iter_undecided_checks())
        if comparison.is_typical_flow_cpu_limited():
            inconclusive.append(
                "the typical flow was CPU-limited and below the line rate, which can hide a slow"
                " link; stop other work on the hosts"
            )
        return tuple(reporter.iter_faults()), tuple(inconclusive)

    @cached_property
    def _comparison(self) -> FlowComparison | None:
        """None if no flow was measured."""
        measured = {route: result for route, result in self._results.items() if get_speed(result)}
        # Traffic within one NIC uses no link, and may exceed the line rate.
        over_links = {route: result for route, result in measured.items() if not result.same_nic}
        if not measured:
            return None
        return FlowComparison(
            over_links or measured,
            self._hub,
            is_emulated=self._is_emulated,
            is_concurrent=any(len(pairs) > 1 for pairs in self._rounds),
            has_disjoint_pairs=self._case.topology == "all_pairs",
        )

    @cached_property
    def _hosts_with_links(self) -> set[str]:
        return {name for name, host in self._hosts.items() if self._has_link(host)}

    def _has_link(self, host: Host) -> bool:
        """The speed of an emulated link without rate, delay or loss depends only on the CPU."""
        link = apply_host_overrides(self._case, host).emulator or EmulatedLink()
        return not self._is_emulated or bool(link.rate or link.delay or link.loss)

    def _get_compared_results(self) -> dict[Route, Result]:
        return {
            route: result
            for route, result in self._results.items()
            if result.status == "ok"
            and not result.same_nic
            and not self._hosts_with_links.isdisjoint(route)
        }

    def _measure_references(self, comparison: FlowComparison) -> Iterator[Result]:
        if not (results := self._get_compared_results()):
            return
        retests: list[Result] = []
        for route in comparison.select_reference_routes(results.values()):
            yield from self._retest_route(route)
            retests += self._results[route].retests[-1:]
        comparison.set_isolated_references([retest for retest in retests if get_speed(retest)])

    def _retest_in_isolation(self, comparison: FlowComparison) -> Iterator[Result]:
        """The flows of a faulty host confirm each other, so only others are retested repeatedly."""
        candidates = [
            route
            for route, result in self._get_compared_results().items()
            if comparison.needs_isolated_retest(result, _MAX_ISOLATED_RETEST_COUNT)
        ]
        limit = max(_BASE_CANDIDATE_LIMIT, _CANDIDATE_LIMIT_PER_HOST * len(self._hosts))
        candidates = sort_by_retest_priority(candidates)[:limit]
        confirmed: set[Route] = set()
        for retest_count in range(1, _MAX_ISOLATED_RETEST_COUNT + 1):
            for route in candidates:
                needs_retest = comparison.needs_isolated_retest(self._results[route], retest_count)
                if needs_retest and route not in confirmed:
                    yield from self._retest_route(route)
            slow_routes = [
                route
                for route in candidates
                if comparison.classify_flow(self._results[route]) is Finding.SLOW_IN_ISOLATION
            ]
            faulty_hosts, _ = find_faulty_hosts(slow_routes, self._results, self._hub)
            confirmed = {
                route
                for host in faulty_hosts
                if len(host.flagged_routes) > 2
                for route in host.flagged_routes
            }

    def _retest_under_load(self, comparison: FlowComparison) -> Iterator[Result]:
        """Repeats the rounds with the most flows that were slow only in their round."""
        for retest_count in range(1, _MAX_LOADED_RETEST_COUNT + 1):
            flow_counts = Counter(
                self._round_indexes[route]
                for route, result in self._get_compared_results().items()
                if comparison.needs_loaded_retest(result, retest_count)
            )
            for index, _ in flow_counts.most_common(_MAX_RETESTED_ROUND_COUNT):
                yield from self._retest_pairs(self._rounds[index], LOADED_NOTE)

    def _retest_route(self, route: Route) -> Iterator[Result]:
        return self._retest_pairs([Pair(*(self._hosts[name] for name in route))], ISOLATED_NOTE)

    def _retest_pairs(self, pairs: Sequence[Pair], note: str) -> Iterator[Result]:
        """Omits pairs that have failed, each of which would take another timeout."""
        case = replace(self._case, interval=None)
        if (case.duration_seconds or 0) > _MAX_RETEST_SECONDS:
            case = replace(case, duration=_MAX_RETEST_SECONDS)
        pairs = [
            pair
            for pair in pairs
            if self._results[pair.client.name, pair.server.name].status == "ok"
        ]
        for route, retest in self._measure_pairs(case, pairs).items():
            self._results[route] = append_retest(self._results[route], append_notes(retest, note))
            yield self._results[route]
