"""Expands the Cartesian product of a scenario's sweeps into jobs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any

import msgspec

from verbs_cffi.model.case import Case, OfferedLoad
from verbs_cffi.model.host import EmulatedLink, Host
from verbs_cffi.model.job import Job, Limit
from verbs_cffi.model.keys import AUTO
from verbs_cffi.scenario.parser import Block, Scenario
from verbs_cffi.scenario.sweeps import LINK_KEY, Sweeps, count_cases, expand_links, merge_sweeps
from verbs_cffi.scenario.values import MAX_CASES


def find_scenario_over_limit(scenarios: Iterable[Scenario], overrides: Block) -> Scenario | None:
    """Counts cases without building them, and returns the scenario that exceeds MAX_CASES."""
    total = 0
    for scenario in scenarios:
        for grid in iter_grids(scenario, overrides):
            total += count_cases(grid)
            if total > MAX_CASES:
                return scenario
    return None


def iter_grids(scenario: Scenario, overrides: Block) -> Iterator[Sweeps]:
    """Yields the effective sweeps for each entry of `include`."""
    blocks = [scenario.defaults, scenario.block, overrides]
    include_index = max(
        (i for i, block in enumerate(blocks) if block.include is not None), default=0
    )
    layers = [block.sweeps for block in blocks]
    for entry in blocks[include_index].include or [{}]:
        yield reduce(
            merge_sweeps, [*layers[: include_index + 1], entry, *layers[include_index + 1 :]]
        )


def expand_scenario(
    scenario: Scenario, overrides: Block, name: str, hosts: tuple[Host, ...]
) -> list[Job]:
    """Returns the distinct cases that are not excluded; the last key varies fastest."""
    blocks = (scenario.defaults, scenario.block)
    excludes = _select_effective([block.exclude for block in blocks], overrides.exclude)
    expects = _select_effective([block.expect for block in blocks], overrides.expect)
    jobs: dict[Case, Job] = {}
    for grid in iter_grids(scenario, overrides):
        for case, requested in _iter_cases(grid):
            if excludes and any(exclude.match_case(case) for exclude in excludes):
                continue
            limits: tuple[Limit, ...] = ()
            for expect in expects:
                limits += expect.get_limits(case)
            job = Job(scenario=name, requested=requested, case=case, hosts=hosts, limits=limits)
            jobs.setdefault(case, job)
    return list(jobs.values())


def _select_effective(from_source: list[Any], override: Any) -> list[Any]:
    return [part for part in ([override] if override else from_source) if part]


def _iter_cases(grid: Sweeps) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Yields each case, with its keys in the format of `Job.requested`."""
    case_values: dict[str, Sequence[Any]] = {}
    json_values: dict[str, Sequence[Any]] = {}
    for name, values in grid.items():
        if not name.startswith(LINK_KEY):
            if values:
                case_values[name], json_values[name] = values, [_to_json(value) for value in values]
        elif LINK_KEY not in case_values:
            json_values[LINK_KEY] = list(expand_links(grid))
            case_values[LINK_KEY] = [
                link if link is None else EmulatedLink(**link) for link in json_values[LINK_KEY]
            ]
    for values, json_point in zip(
        product(*case_values.values()), product(*json_values.values()), strict=True
    ):
        keys = dict(zip(case_values, values, strict=True))
        transport = keys.get("transport", "rc")
        if transport == "xrc" or (transport == "rc" and keys.get("xrc")):
            keys["transport"], keys["xrc"] = "xrc", True
        yield Case(**keys), dict(zip(json_values, json_point, strict=True))


def _to_json(value: Any) -> Any:
    if isinstance(value, OfferedLoad):
        return msgspec.to_builtins(value)
    return "auto" if value == AUTO else value
