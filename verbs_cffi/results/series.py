"""A series: the measurements of one case between the same endpoints, over several runs."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, pairwise
from typing import Final, NamedTuple

from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import to_json_keys
from verbs_cffi.model.result import Header
from verbs_cffi.model.units import format_key
from verbs_cffi.model.verdict import Verdict
from verbs_cffi.results.primary_metric import MAX_TOLERATED_LOSS, Scores

SETTING_KEYS: Final = frozenset(
    ("duration", "iters", "repeat", "warmup", "timeout", "interval", "device", "ib_port")
)
"""These keys identify a series only where cases differ in nothing else. The device and port that
were really used are part of the series' endpoints."""
ACCEPTED_IN_RUN: Final = "accepted with --accept"

type Settings = dict[str, str]

_MIN_TRANSIENT_SERIES_COUNT: Final = 3
"""Two series of one point each may be the first runs of two jobs."""
_ID_PATTERN: Final = re.compile(r"(?P<hosts>.*?)(?P<keys>(?: \w+=.*)?)", re.DOTALL)


class CaseName(NamedTuple):
    """A case id without SETTING_KEYS, and without keys that have their default value."""

    scenario: str
    hosts: str
    keys: tuple[str, ...]

    @property
    def is_total(self) -> bool:
        return self.hosts.startswith("total")


class Endpoint(NamedTuple):
    host: str
    machine: str
    """The host's hostname. Empty on the emulator, whose link is not part of a machine."""
    device: str
    """The device's name, with `:PORT` unless that is port 1."""
    memory: str = ""
    """A GPU with its registration, or a memory type that the host sets and the case id lacks."""


class RowSummary(NamedTuple):
    """What a history needs from a row."""

    case_id: str
    name: CaseName
    settings: Settings
    endpoints: tuple[Endpoint, ...]
    unit: str
    scores: Scores | None
    """None if the row has no measurement."""
    spread_percent: float
    verdict: Verdict | None
    is_partial: bool


class SeriesPoint(NamedTuple):
    run_index: int
    """An index into `History.runs`."""
    scores: Scores
    is_flagged: bool
    """The point is excluded from the reference level, until it is accepted."""


@dataclass(eq=False)
class Series:
    """`case_id`, `settings` and `spread_percent` are those of the last point."""

    name: CaseName
    endpoints: tuple[Endpoint, ...]
    unit: str
    case_id: str = ""
    settings: Settings = field(default_factory=dict)
    spread_percent: float = 0.0
    points: list[SeriesPoint] = field(default_factory=list)
    accepted_index: int = 0
    """Points before this index are excluded from the reference level."""
    acceptances: list[tuple[int, str]] = field(default_factory=list)
    """(run index, description) of each accepted change."""
    is_median_based: bool = False
    """The primary scores are medians of repeats, as in format 1."""
    missing_count: int = 0
    """The number of runs since the last point that reported the case as missing."""
    is_retired: bool = False
    """The case's absence was accepted. The reference level still applies if it returns."""

    @property
    def has_reference(self) -> bool:
        return not all(point.is_flagged for point in self.points)

    def add_point(self, run_index: int, row: RowSummary, scores: Scores, header: Header) -> None:
        verdict, is_format_1 = row.verdict, header.format == 1
        is_flagged = bool(verdict and verdict.is_flagged)
        if not (verdict or header.compared_with) and is_format_1 == self.is_median_based:
            is_flagged = self._is_far_below_passing_points(scores[0])
        if not self.points:
            self.is_median_based = is_format_1
        elif self.is_median_based and not is_format_1:
            offset = verdict.median_offset if verdict else 0.0
            if is_flagged:
                scores = _shift_primary_score(scores, -offset)
            else:
                self._convert_to_totals(offset)
        self.points.append(SeriesPoint(run_index, scores, is_flagged))
        self.case_id, self.settings = row.case_id, row.settings
        self.spread_percent, self.missing_count, self.is_retired = row.spread_percent, 0, False
        if verdict and verdict.accepted:
            self.accept_last_point(ACCEPTED_IN_RUN)

    def accept_last_point(self, description: str) -> None:
        self.accepted_index = len(self.points) - 1
        self.points[-1] = self.points[-1]._replace(is_flagged=False)
        self.acceptances.append((self.points[-1].run_index, description))

    def inherit_points(self, predecessor: Series, description: str) -> None:
        """The series' own points were never compared with the inherited level, so are flagged."""
        own_points = [point._replace(is_flagged=True) for point in self.points]
        self.points = [*predecessor.points, *own_points]
        self.accepted_index = predecessor.accepted_index
        self.is_median_based = predecessor.is_median_based
        self.acceptances = [*predecessor.acceptances, (own_points[0].run_index, description)]

    def prepend_points(self, older: Series) -> None:
        self.accepted_index += len(older.points) if self.acceptances else older.accepted_index
        self.points = [*older.points, *self.points]
        self.acceptances = [*older.acceptances, *self.acceptances]

    def _is_far_below_passing_points(self, score: float) -> bool:
        """Tests a point that was never compared. Two points, since one may be a fast outlier."""
        indexes = reversed(range(self.accepted_index, len(self.points)))
        points = (self.points[index] for index in indexes)
        passing_scores = (point.scores[0] for point in points if not point.is_flagged)
        return min(islice(passing_scores, 2), default=score) - score > MAX_TOLERATED_LOSS

    def _convert_to_totals(self, offset: float) -> None:
        self.is_median_based = False
        self.points = [
            point._replace(scores=_shift_primary_score(point.scores, offset))
            for point in self.points
        ]


class SeriesIndex:
    def __init__(self) -> None:
        self._by_name: dict[CaseName, list[Series]] = {}

    def __iter__(self) -> Iterator[Series]:
        return (series for candidates in self._by_name.values() for series in candidates)

    def add_series(self, row: RowSummary) -> Series:
        series = Series(row.name, row.endpoints, row.unit)
        self._by_name.setdefault(row.name, []).append(series)
        return series

    def remove_series(self, series: Series) -> None:
        self._by_name[series.name].remove(series)

    def join_transient_series(self) -> None:
        """Joins the series of a case whose hostnames changed with each run, as in containers.

        Otherwise each run is compared only with the one before, and a drift is never detected.
        """
        groups: dict[Hashable, list[Series]] = defaultdict(list)
        for series in self:
            if len(series.points) == 1 and not series.is_median_based:
                devices = tuple(endpoint._replace(machine="") for endpoint in series.endpoints)
                groups[series.case_id, series.unit, devices].append(series)
        for group in groups.values():
            if len(group) >= _MIN_TRANSIENT_SERIES_COUNT:
                for older, newer in pairwise(group):
                    newer.prepend_points(older)
                    self.remove_series(older)

    def get_candidates(self, name: CaseName) -> Sequence[Series]:
        return self._by_name.get(name, ())

    def match_rows(
        self, rows: Sequence[RowSummary], machines: dict[str, str], *, any_endpoints: bool = False
    ) -> list[Series | None]:
        """Returns the series of each row of one run. `machines` has its hostnames by host.

        With `any_endpoints`, a row without a series uses that of the same case on other endpoints.
        """
        swept_keys: dict[CaseName, set[str]] = {}
        if len({row.name for row in rows}) < len(rows):
            settings_by_name = defaultdict(list)
            for row in rows:
                settings_by_name[row.name].append(row.settings)
            swept_keys = {name: _find_varying_keys(s) for name, s in settings_by_name.items()}
        return [
            self._match_row(row, swept_keys.get(row.name, ()), machines, any_endpoints)
            for row in rows
        ]

    def _match_row(
        self,
        row: RowSummary,
        swept_keys: Collection[str],
        machines: dict[str, str],
        any_endpoints: bool,
    ) -> Series | None:
        named = self._by_name.get(row.name, ())
        if row.scores is None:
            candidates = [series for series in named if _could_be_on(series, row, machines)]
        else:
            candidates = [s for s in named if s.endpoints == row.endpoints and s.unit == row.unit]
        if any_endpoints and not any(series.has_reference for series in candidates):
            candidates = [s for s in named if s.has_reference and row.unit in ("", s.unit)]
        if len(candidates) == 1 and not swept_keys:
            return candidates[0]
        matches = []
        for series in candidates:
            siblings = [s.settings for s in candidates if s.endpoints == series.endpoints]
            keys = {*swept_keys, *_find_varying_keys(siblings)}
            if all(series.settings.get(key) == row.settings.get(key) for key in keys):
                matches.append(series)
        return max(matches, key=lambda series: series.points[-1].run_index, default=None)


@cache
def parse_case_id(case_id: str, scenario: str) -> tuple[CaseName, Settings]:
    """Splits an id of `coordinator.case_id`. Callers share the result, and must not modify it."""
    match = _ID_PATTERN.fullmatch(case_id.removeprefix(scenario))
    assert match
    keys, settings = [], {}
    for assignment in re.split(r" (?=\w+=)", match["keys"])[1:]:
        key, _, value = assignment.partition("=")
        if assignment in _get_default_assignments():
            continue
        if key in SETTING_KEYS:
            settings[key] = value
        else:
            keys.append(assignment)
    return CaseName(scenario, match["hosts"].strip(" []"), tuple(keys)), settings


@cache
def _get_default_assignments() -> frozenset[str]:
    defaults = to_json_keys(Case())
    return frozenset(f"{key}={format_key(key, value)}" for key, value in defaults.items())


def _could_be_on(series: Series, row: RowSummary, machines: dict[str, str]) -> bool:
    """A row without a measurement has no endpoints, only hostnames and a requested device."""
    devices = {endpoint.device.partition(":")[0] for endpoint in series.endpoints}
    if devices and "device" in row.settings and row.settings["device"] not in devices:
        return False
    return all(machines.get(host, machine) == machine for host, machine, *_ in series.endpoints)


def _find_varying_keys(all_settings: Iterable[Settings]) -> set[str]:
    first, *others = all_settings
    return {key for other in others for key, _ in first.items() ^ other.items()}


def _shift_primary_score(scores: Scores, offset: float) -> Scores:
    return (scores[0] + offset, *scores[1:])
