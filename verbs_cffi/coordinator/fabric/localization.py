"""Attributes the findings about flows to hosts and links, and describes them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from verbs_cffi.coordinator.execution.rounds import Route, format_route
from verbs_cffi.coordinator.fabric.comparison import Finding, FlowComparison
from verbs_cffi.model.result import Result
from verbs_cffi.model.units import format_rate
from verbs_cffi.model.verdict import Fault
from verbs_cffi.results.retest_policy import ISOLATED_NOTE

_MIN_BAD_FLOW_FRACTION: Final = 0.75
_MAX_LISTED_LINKS: Final = 8
_SOURCE, _TARGET = 0, 1
"""The roles of a host, as indexes into a Route."""
_ROLE_NAMES: Final[dict[tuple[int, ...], str]] = {
    (_SOURCE,): " as a source",
    (_TARGET,): " as a target",
}

_FAULT_DESCRIPTIONS: Final = {
    Finding.FAILED: "failed",
    Finding.LOW_LINK_RATE: "had a low link rate",
    Finding.SLOW_IN_ISOLATION: "stayed slow in isolation",
    Finding.SLOW_UNDER_LOAD: "slowed down only under load, which indicates congestion",
}
_UNDECIDED_DESCRIPTIONS: Final = {
    Finding.NOT_RETESTED: "slow, but beyond the limit on retests",
    Finding.NOT_REPRODUCED: "slow in some measurements only",
    Finding.UNCERTAIN: "slow in every measurement, but CPU-limited or with a wide interval",
}


class FaultyHost(NamedTuple):
    name: str
    roles: tuple[int, ...]
    flagged_routes: list[Route]
    flow_count: int
    """The number of its flows in those roles, good or bad."""


class FaultReporter:
    def __init__(
        self,
        results: Mapping[Route, Result],
        findings: Mapping[Route, Finding],
        comparison: FlowComparison,
        hub: str | None,
    ) -> None:
        self._results, self._comparison, self._hub = results, comparison, hub
        self._routes: dict[Finding, list[Route]] = defaultdict(list)
        for route, finding in findings.items():
            self._routes[finding].append(route)

    def iter_faults(self) -> Iterator[Fault]:
        """Yields the hosts first. A host's flows that an earlier finding explains do not count."""
        links: list[Fault] = []
        unexplained_routes = set(self._results)
        for finding in _FAULT_DESCRIPTIONS:
            hosts, routes = find_faulty_hosts(self._routes[finding], unexplained_routes, self._hub)
            if finding is Finding.SLOW_UNDER_LOAD:  # its hosts are fast in isolation
                hosts, routes = [], self._routes[finding]
            unexplained_routes -= set(self._routes[finding])
            yield from (self._build_host_fault(host, finding) for host in hosts)
            if finding is not Finding.FAILED:  # the row of a failed flow names its own cause
                links += self._build_link_faults(routes, finding)
        yield from links

    def iter_undecided_checks(self) -> Iterator[str]:
        for finding, description in _UNDECIDED_DESCRIPTIONS.items():
            hosts, routes = find_faulty_hosts(self._routes[finding], self._results, self._hub)
            for host in hosts:
                verb = "was" if host.flow_count == 1 else "were"
                yield f"{host.name} may be at fault: {_describe_flows(host)} {verb} {description}"
            if routes:
                subject = "1 flow was" if len(routes) == 1 else f"{len(routes)} flows were"
                names = ", ".join(map(format_route, routes[:_MAX_LISTED_LINKS]))
                suffix = ", ..." if len(routes) > _MAX_LISTED_LINKS else ""
                yield f"{subject} {description}: {names}{suffix}"

    def _build_host_fault(self, host: FaultyHost, finding: Finding) -> Fault:
        role = "" if self._hub else _ROLE_NAMES.get(host.roles, "")
        evidence = self._describe_finding(host.flagged_routes, finding)
        detail = f"{host.name} is at fault{role}: {_describe_flows(host)} {evidence}"
        return Fault(kind="host", name=host.name, detail=detail)

    def _build_link_faults(self, routes: Sequence[Route], finding: Finding) -> Iterator[Fault]:
        """Lists the slowest links. The last one has the number of the others."""
        ranked = sorted(routes, key=lambda route: self._get_relative_speed(route, finding))
        for count, route in enumerate(ranked[:_MAX_LISTED_LINKS], 1):
            name, evidence = format_route(route), self._describe_finding([route], finding)
            detail = f"the link {name} is at fault: its flow {evidence}"
            if count == _MAX_LISTED_LINKS < len(ranked):
                detail += f"; so did {len(ranked) - count} more"
            yield Fault(kind="link", name=name, detail=detail)

    def _describe_finding(self, routes: Sequence[Route], finding: Finding) -> str:
        description = _FAULT_DESCRIPTIONS[finding]
        if finding is Finding.FAILED:
            return description
        if finding is Finding.LOW_LINK_RATE:
            mbit_s = max(self._results[route].link_mbit_s or 0 for route in routes)
            typical_rate = format_rate(1e6 * self._comparison.typical_link_mbit_s, 4)
            return f"{description}, {format_rate(1e6 * mbit_s, 4)} instead of {typical_rate}"
        speeds = sorted(self._get_relative_speed(route, finding) for route in routes)
        return f"{description}, at {speeds[len(speeds) // 2]:.0%} of the typical speed"

    def _get_relative_speed(self, route: Route, finding: Finding) -> float:
        result = self._results[route]
        if finding is Finding.SLOW_IN_ISOLATION:
            result = next(retest for retest in result.retests if ISOLATED_NOTE in retest.notes)
        return self._comparison.get_relative_speed(result)


def _describe_flows(host: FaultyHost) -> str:
    if host.flow_count == 1:
        return "its flow"
    return f"{len(host.flagged_routes)} of its {host.flow_count} flows"


def sort_by_retest_priority(flagged_routes: Collection[Route]) -> list[Route]:
    """The flows of the hosts with the most bad flows come first."""
    counts = Counter(host for route in flagged_routes for host in route)
    return sorted(flagged_routes, key=lambda route: -max(counts[host] for host in route))


def find_faulty_hosts(
    flagged_routes: Collection[Route], all_routes: Iterable[Route], hub: str | None
) -> tuple[list[FaultyHost], list[Route]]:
    """Returns the hosts whose flows are mostly bad, and the bad flows of no such host.

    Hosts are examined in descending order of bad flows. A flow that has been attributed to one
    host is not counted for its peer. One flow does not tell which of its hosts is at fault, unless
    one of them is the `hub`, whose other flows are good.
    """
    flow_counts = Counter(
        role_and_host for route in all_routes for role_and_host in enumerate(route)
    )
    flagged_routes_by_role: dict[tuple[int, str], list[Route]] = defaultdict(list)
    for route in flagged_routes:
        for role, host in enumerate(route):
            flagged_routes_by_role[role, host].append(route)
    unattributed, faulty_hosts = dict.fromkeys(flagged_routes), []
    hosts = Counter(host for route in flagged_routes for host in route if host != hub)
    for host, _ in hosts.most_common():
        for roles in ((_SOURCE, _TARGET), (_SOURCE,), (_TARGET,)):
            host_routes = (route for role in roles for route in flagged_routes_by_role[role, host])
            routes = [route for route in host_routes if route in unattributed]
            flow_count = sum(flow_counts[role, host] for role in roles)
            if len(routes) >= max(1 if hub else 2, _MIN_BAD_FLOW_FRACTION * flow_count):
                faulty_hosts.append(FaultyHost(host, roles, routes, flow_count))
                for route in routes:
                    del unattributed[route]
                    flow_counts.subtract(enumerate(route))
                break
    return faulty_hosts, list(unattributed)
