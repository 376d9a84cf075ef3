"""Loads jobs from sources and overrides, and runs the checks that need the whole input."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job
from verbs_cffi.scenario.errors import ErrorCollector, ParseError, SourceLocation, quote_text
from verbs_cffi.scenario.expansion import expand_scenario, find_scenario_over_limit, iter_grids
from verbs_cffi.scenario.expectations import Expectation
from verbs_cffi.scenario.hosts import HostReader, SlurmNodes
from verbs_cffi.scenario.overrides import JobFilter, read_overrides
from verbs_cffi.scenario.parser import Block, ParsedSource, Scenario, read_file, read_mapping
from verbs_cffi.scenario.sweeps import KEYS, LINK_KEY, LINK_PREFIX, SweepReader
from verbs_cffi.scenario.values import TOO_MANY_CASES

type Source = str | os.PathLike[str] | Mapping[str, Any]
"""The path of a scenario file, or a mapping with the same content as such a file."""


def load_jobs(
    sources: Source | Sequence[Source],
    *,
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    slurm_nodes: SlurmNodes = tuple,
) -> list[Job]:
    """Expands `sources` into jobs, in order, or raises ScenarioError.

    A file without a `scenarios` section is one scenario, named after the file. Mappings without
    that section are named `scenario`, `scenario2` and so on.

    `overrides` and `only` are the KEY=VALUE arguments of `--set` and `--only`. `slurm_nodes`
    returns the nodes of the current allocation; it is called only for `hosts: slurm`.
    """
    errors = ErrorCollector()
    reader = SweepReader(errors)
    host_reader = HostReader(reader, slurm_nodes)
    block, all_hosts, host_overrides = read_overrides(overrides, reader, host_reader)
    job_filter = JobFilter(only, reader)
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    parsed_sources = _read_sources(sources, reader)
    scenarios = [scenario for source in parsed_sources for scenario in source.scenarios]
    if oversized := find_scenario_over_limit(scenarios, block):
        errors.raise_fatal(oversized.location, TOO_MANY_CASES)

    # Precedence: `--set`, then a host's key, then the scenario's.
    overridden_keys = {
        *block.sweeps,
        *(name for name in KEYS if LINK_KEY in block.sweeps and LINK_PREFIX in name),
    }
    names = _assign_unique_names(parsed_sources)
    jobs: list[Job] = []
    locations: dict[str, SourceLocation] = {}
    for source in parsed_sources:
        hosts = host_reader.read_hosts(all_hosts or source.hosts, overridden_keys, host_overrides)
        for scenario in source.scenarios:
            name = names[source.label, scenario.name]
            scenario_jobs = expand_scenario(scenario, block, name, hosts)
            if not (scenario_jobs or overrides):
                errors.add_error(
                    scenario.location, f"exclude removes every case of {quote_text(scenario.name)}"
                )
            with errors.collect_errors(scenario.location):
                jobs += _mark_swept_keys(_remove_shadowed_keys(scenario_jobs, hosts))
                locations[name] = scenario.location
    _check_where_clauses(scenarios, block, errors)
    if overrides and not (jobs or errors):
        errors.add_error(SourceLocation("--set"), "`exclude` removes every case with these values")
    errors.raise_if_any()

    jobs = job_filter.select_jobs(
        jobs, {name: source_name for (_, source_name), name in names.items()}, errors
    )
    for job in jobs:
        if conflict := _find_duration_conflict(job.case, is_last=job is jobs[-1]):
            errors.add_error(locations[job.scenario], conflict)
    errors.raise_if_any()
    return jobs


def _read_sources(sources: Sequence[Source], reader: SweepReader) -> list[ParsedSource]:
    """Reads a file once, even if several paths refer to it."""
    parsed_sources = []
    real_paths = set()
    unnamed_count = 0
    for index, source in enumerate(sources):
        if isinstance(source, Mapping):
            default_name = f"scenario{unnamed_count + 1}" if unnamed_count else "scenario"
            parsed_sources.append(read_mapping(source, f"sources[{index}]", default_name, reader))
            unnamed_count += parsed_sources[-1].is_flat
        elif (real_path := os.path.realpath(source)) not in real_paths:
            real_paths.add(real_path)
            parsed_sources.append(read_file(Path(source), reader))
    return parsed_sources


def _remove_shadowed_keys(jobs: list[Job], hosts: Sequence[Host]) -> list[Job]:
    """Removes from `Job.requested` the keys that every host overrides, as they have no effect."""
    for name in sorted(set.intersection(*(set(host.overrides) for host in hosts))):
        outer, _, inner = name.partition(".")
        requested_values = [job.requested.get(outer) for job in jobs]
        if inner:
            requested_values = [(link or {}).get(inner) for link in requested_values]
        if len(set(map(str, requested_values))) > 1:
            raise ParseError(
                f"{name} is swept, but every host overrides it; remove it from the hosts"
            )
        jobs = [replace(job, requested=_remove_key(job.requested, outer, inner)) for job in jobs]
    return jobs


def _remove_key(keys: dict[str, Any], outer: str, inner: str = "") -> dict[str, Any]:
    if inner and keys.get(outer):
        return keys | {outer: _remove_key(keys[outer], inner)}
    return {name: value for name, value in keys.items() if name != outer}


def _mark_swept_keys(jobs: list[Job]) -> list[Job]:
    requested_keys = {name for job in jobs for name in job.requested}
    swept_keys = frozenset(
        name for name in requested_keys if len({getattr(job.case, name) for job in jobs}) > 1
    )
    return [replace(job, swept_keys=swept_keys) for job in jobs]


def _find_duration_conflict(case: Case, *, is_last: bool) -> str | None:
    if case.interval and not case.duration:
        return "interval requires duration, such as duration: 60s or duration: forever"
    if not case.runs_forever:
        return None
    if case.repeat > 1:
        return f"duration: forever is one repeat; remove repeat: {case.repeat}"
    if case.topology == "all_pairs":
        return "duration: forever never ends the first round of all_pairs; use topology: ring"
    if not is_last:
        return (
            "duration: forever never ends, so the cases after it cannot run;"
            " make it the last case, or select one case with --only"
        )
    return None


def _assign_unique_names(parsed_sources: list[ParsedSource]) -> dict[tuple[str, str], str]:
    """Maps (source label, scenario name) to a name that is unique among all sources.

    A name that several sources use gets a suffix: a file's relative path or a mapping's label.
    """
    sources_by_name = defaultdict(list)
    for source in parsed_sources:
        for scenario in source.scenarios:
            sources_by_name[scenario.name].append(source)
    names = {}
    for name, sources in sources_by_name.items():
        if len(sources) == 1:
            names[sources[0].label, name] = name
            continue
        paths = {source.label: Path(source.label).resolve() for source in sources if source.is_file}
        root = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
        for source in sources:
            suffix = paths[source.label].relative_to(root) if source.is_file else source.label
            names[source.label, name] = f"{name} ({suffix})"
    return names


def _check_where_clauses(
    scenarios: list[Scenario], overrides: Block, errors: ErrorCollector
) -> None:
    """Reports each `where` that matches no case, unless it would match one without `--set`."""
    unmatched = _find_unmatched_expectations(scenarios, overrides)
    if unmatched and overrides != (no_overrides := Block({})):
        if find_scenario_over_limit(scenarios, no_overrides):
            return
        for scenario in scenarios:
            expand_scenario(scenario, no_overrides, scenario.name, ())
        unmatched = _find_unmatched_expectations(scenarios, overrides)
    if not unmatched:
        return
    all_grids = (grid for scenario in scenarios for grid in iter_grids(scenario, overrides))
    invalid_keys = {name for grid in all_grids for name, values in grid.items() if not values}
    for entry in unmatched:
        if all(condition and name not in invalid_keys for name, condition in entry.where.items()):
            errors.add_error(entry.location, "this `where` matches no case")


def _find_unmatched_expectations(scenarios: list[Scenario], overrides: Block) -> list[Expectation]:
    blocks = [
        overrides,
        *(block for scenario in scenarios for block in (scenario.defaults, scenario.block)),
    ]
    expects = dict.fromkeys(block.expect for block in blocks)
    return [entry for expect in expects if expect for entry in expect.get_unmatched_entries()]
