"""Accepted changes, which `verbs-runner accept` stores beside the records of a history."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final

import msgspec

from verbs_cffi.results.atomic_write import replace_file
from verbs_cffi.results.record import RecordError
from verbs_cffi.results.series import CaseName, Endpoint, Series, SeriesIndex, Settings

SUFFIX: Final = ".accept"

type _Identity = tuple[tuple[str, ...], tuple[str, ...]]
"""The names in a series that can be replaced, and its case keys."""


class SeriesKey(msgspec.Struct, frozen=True):
    name: CaseName
    endpoints: tuple[Endpoint, ...]
    settings: Settings

    @classmethod
    def from_series(cls, series: Series) -> SeriesKey:
        return cls(series.name, series.endpoints, series.settings)

    def find_series(self, index: SeriesIndex) -> Series | None:
        candidates = index.get_candidates(self.name)
        return next((series for series in candidates if self == self.from_series(series)), None)


class Acceptance(msgspec.Struct, frozen=True, kw_only=True):
    time: str
    reason: str
    last_run_name: str
    last_run_started: str
    """The acceptance applies after this run. The time locates it if the file is renamed."""
    accepted: tuple[SeriesKey, ...] = ()
    """The last point of each becomes its reference level."""
    retired: tuple[SeriesKey, ...] = ()
    inherited: tuple[tuple[SeriesKey, SeriesKey], ...] = ()
    """(predecessor, successor) pairs."""

    @property
    def description(self) -> str:
        return f"{'series inherited' if self.inherited else 'accepted'}: {self.reason}"

    def changes_series(self, series: Series) -> bool:
        key = SeriesKey.from_series(series)
        return key in self.accepted or any(key in pair for pair in self.inherited)

    def apply_changes(self, index: SeriesIndex) -> None:
        for old_key, new_key in self.inherited:
            predecessor, successor = old_key.find_series(index), new_key.find_series(index)
            if predecessor and successor:
                successor.inherit_points(predecessor, self.description)
                index.remove_series(predecessor)
        for series in filter(None, (key.find_series(index) for key in self.accepted)):
            series.accept_last_point(self.description)
        for series in filter(None, (key.find_series(index) for key in self.retired)):
            series.is_retired = True


def read_acceptances(directory: Path) -> tuple[list[Acceptance], list[str]]:
    """Returns the acceptances, oldest first, and a warning for each unreadable file."""
    acceptances, warnings = [], []
    for path in directory.glob(f"*{SUFFIX}"):
        try:
            acceptances.append(msgspec.json.decode(path.read_bytes(), type=Acceptance))
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            warnings.append(f"skipped {path}: {error}")
    return sorted(acceptances, key=lambda acceptance: acceptance.time), warnings


def save_acceptance(directory: Path, acceptance: Acceptance) -> None:
    path = make_unique_path(directory, acceptance.time, SUFFIX)
    try:
        replace_file(path, msgspec.json.encode(acceptance) + b"\n")
    except OSError as error:
        raise RecordError(f"{directory}: cannot save the acceptance: {error.strerror}") from error


def make_unique_path(directory: Path, timestamp: str, suffix: str) -> Path:
    return directory / f"{re.sub(r'[^\w.-]', '', timestamp)}-{os.urandom(6).hex()}{suffix}"


def find_successors(
    all_series: Sequence[Series], renames: Mapping[str, str]
) -> list[tuple[Series, Series]]:
    """Returns the (predecessor, successor) pairs that `renames` implies, from old name to new."""
    by_identity = defaultdict(list)
    for series in sorted(all_series, key=lambda series: series.points[-1].run_index):
        by_identity[_get_identity(series)].append(series)
    pairs = []
    for (names, keys), predecessors in by_identity.items():
        renamed = tuple(renames.get(name, name) for name in names)
        successors = by_identity.get((renamed, keys), []) if renamed != names else []
        pairs += _pair_by_settings(predecessors, successors)
    return pairs


def infer_renames(absent: Sequence[Series], present: Sequence[Series]) -> dict[str, str]:
    """Returns the renames that would turn `absent` series into `present` ones without points."""
    old = {_get_identity(series) for series in absent}
    new = {_get_identity(series) for series in present if not series.has_reference}
    continued = {_get_identity(series) for series in present} - new
    old_names, new_names = _collect_names(old | continued), _collect_names(new | continued)
    new_by_pattern = _group_by_pattern(new, old_names)
    renames: dict[str, str] = {}
    for pattern, predecessors in _group_by_pattern(old, new_names).items():
        successors = new_by_pattern.get(pattern, [])
        if len(predecessors) == len(successors) == 1:
            name_pairs = zip(predecessors[0], successors[0], strict=True)
            renames |= {before: after for before, after in name_pairs if before != after}
    return renames


def format_inherit_command(directory: Path, renames: Mapping[str, str]) -> str:
    changes = sorted(renames.items())
    options = [f"--inherit={old}={new}" for old, new in changes]
    reason = ", ".join(f"{new} replaces {old}" for old, new in changes)
    return shlex.join(["verbs-runner", "accept", str(directory), *options, "-m", reason])


def _get_identity(series: Series) -> _Identity:
    # A total's label has a digest of the host names, which a rename cannot reproduce.
    hosts = ["total"] if series.name.is_total else series.name.hosts.split(" -> ")
    endpoint_names = (name for endpoint in series.endpoints for name in endpoint)
    return (series.name.scenario, *hosts, *endpoint_names), (series.unit, *series.name.keys)


def _collect_names(identities: Iterable[_Identity]) -> set[str]:
    return {name for names, _ in identities for name in names}


def _group_by_pattern(
    identities: Iterable[_Identity], common_names: Collection[str]
) -> dict[object, list[tuple[str, ...]]]:
    """Groups identities that differ only in names outside `common_names`."""
    groups: dict[object, list[tuple[str, ...]]] = defaultdict(list)
    for names, keys in identities:
        groups[tuple(name if name in common_names else None for name in names), keys].append(names)
    return groups


def _pair_by_settings(
    predecessors: Sequence[Series], successors: Sequence[Series]
) -> list[tuple[Series, Series]]:
    if len(predecessors) == len(successors) == 1:
        return [(predecessors[0], successors[0])]
    old, new = (
        {frozenset(series.settings.items()): series for series in group}
        for group in (predecessors, successors)
    )
    return [(old[settings], new[settings]) for settings in old if settings in new]
