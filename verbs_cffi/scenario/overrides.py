"""Reads `--set` and `--only`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from verbs_cffi.model.job import Job
from verbs_cffi.scenario.document import (
    LIST_KEYS,
    SECTIONS,
    MappingNode,
    Node,
    ScalarNode,
    get_fields,
    normalize_name,
    parse_argument,
)
from verbs_cffi.scenario.errors import (
    ErrorCollector,
    ParseError,
    SourceLocation,
    format_suggestion,
    quote_text,
)
from verbs_cffi.scenario.hosts import HOST_KEYS, HostOverride, HostReader
from verbs_cffi.scenario.parser import Block, read_block
from verbs_cffi.scenario.selectors import Matcher, Selector, read_selector
from verbs_cffi.scenario.sweeps import SweepReader, Sweeps, merge_sweeps


class Overrides(NamedTuple):
    block: Block
    hosts: Node | None
    host_overrides: list[HostOverride]


def read_overrides(arguments: Sequence[str], reader: SweepReader, hosts: HostReader) -> Overrides:
    errors = reader.errors
    block, all_hosts, host_overrides = Block({}), None, []
    combined_sweeps: Sweeps = {}
    for argument in arguments:
        location = _locate_argument("--set", argument)
        with errors.collect_errors(location):
            path, text = _split_argument(argument)
            value = parse_argument(text, location.source)
            section = normalize_name(path[0])
            if section == "hosts" and len(path) == 1:
                all_hosts = value
            elif section == "hosts":
                target, key_path = _split_host_path(path[1:])
                host_overrides.append(
                    HostOverride(
                        location, target, hosts.read_keys(_wrap_value(key_path, value, location))
                    )
                )
            elif section in SECTIONS:
                raise ParseError(
                    "--set applies to every scenario; specify only the key, as in size=64"
                )
            else:
                override = read_block(
                    get_fields(_wrap_value(path, value, location), errors), reader
                )
                combined_sweeps |= override.sweeps
                if override.sweeps.keys() & {"iters", "duration"}:
                    reader.check_length_conflict(combined_sweeps, location)
                block = _merge_blocks(block, override)
    return Overrides(block, all_hosts, host_overrides)


def _merge_blocks(base: Block, override: Block) -> Block:
    lists = {name: value for name in LIST_KEYS if (value := getattr(override, name)) is not None}
    return base._replace(sweeps=merge_sweeps(base.sweeps, override.sweeps), **lists)


def _locate_argument(option: str, argument: str) -> SourceLocation:
    key = argument.partition("=")[0]
    if re.match(r"(?is)\s*hosts\b.*\b(env|command)\b", argument):  # the value may be a credential
        argument = f"{key}=..."
    is_displayable = argument.isprintable() and len(argument) < 200
    return SourceLocation(f"{option} {argument if is_displayable else quote_text(argument)}")


def _split_argument(argument: str) -> tuple[list[str], str]:
    key, _, text = argument.partition("=")
    if not (key.strip() and text.strip()):
        raise ParseError("expected KEY=VALUE")
    return key.strip().split("."), text


def _split_host_path(path: list[str]) -> tuple[str, list[str]]:
    """Splits `node1.lab.emulator.rate` after the host's name, which may itself contain dots."""
    keys = (index for index in range(1, len(path)) if normalize_name(path[index]) in HOST_KEYS)
    name_length = next(keys, max(1, len(path) - 1))
    return ".".join(path[:name_length]), path[name_length:]


def _wrap_value(path: list[str], value: Node, location: SourceLocation) -> Node:
    for name in reversed(path):
        value = MappingNode(location, [(ScalarNode(location, name), value)])
    return value


class JobFilter:
    """`--only`: a case must match one of the arguments for each key."""

    def __init__(self, arguments: Sequence[str], reader: SweepReader) -> None:
        self._names: dict[str, SourceLocation] = {}
        self._locations: list[SourceLocation] = []
        self._masks_by_key: dict[str, int] = defaultdict(int)
        selectors: list[Selector] = []
        for argument in arguments:
            location = _locate_argument("--only", argument)
            with reader.errors.collect_errors(location):
                path, text = _split_argument(argument)
                key = normalize_name(".".join(path))
                if key == "scenario":
                    self._names[text] = location
                    continue
                value = parse_argument(text, location.source)
                self._masks_by_key[key] |= 1 << len(selectors)
                selectors.append(read_selector(_wrap_value(path, value, location), reader))
                self._locations.append(location)
        self._matcher = Matcher(selectors)

    def select_jobs(
        self, jobs: list[Job], source_names: dict[str, str], errors: ErrorCollector
    ) -> list[Job]:
        """`source_names` maps `Job.scenario` to the name in its source; either one matches."""
        if not (self._names or self._locations):
            return jobs
        known_names = dict.fromkeys([*source_names, *source_names.values()])
        for name, location in self._names.items():
            if name not in known_names:
                errors.add_error(
                    location, f"no scenario has this name{format_suggestion(name, known_names)}"
                )
        selected_names = {
            name
            for name, source_name in source_names.items()
            if {name, source_name} & self._names.keys()
        }
        selected_jobs, matched_by_any = [], 0
        for job in jobs:
            matched = self._matcher.match_case(job.case)
            matched_by_any |= matched
            is_name_selected = not self._names or job.scenario in selected_names
            if is_name_selected and all(matched & mask for mask in self._masks_by_key.values()):
                selected_jobs.append(job)
        for index, location in enumerate(self._locations):
            if not matched_by_any >> index & 1:
                errors.add_error(
                    location, "matches no case; --only filters cases, --set changes them"
                )
        if not selected_jobs and not errors:
            arguments = " ".join(
                location.source for location in [*self._names.values(), *self._locations]
            )
            errors.add_error(SourceLocation(arguments), "no case matches all of these")
        return selected_jobs
