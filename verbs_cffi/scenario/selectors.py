"""Selects cases by their keys, for `exclude`, `where` and `--only`."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import inf
from operator import or_
from typing import Any, Final, NamedTuple

from verbs_cffi.model.case import Case, OfferedLoad
from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import AUTO, KeyDeclaration
from verbs_cffi.scenario.document import MappingNode, Node, get_fields, get_text, report_unknown_key
from verbs_cffi.scenario.errors import ErrorCollector, ParseError
from verbs_cffi.scenario.sweeps import KEYS, LINK_KEY, LINK_PREFIX, SweepReader
from verbs_cffi.scenario.values import get_value_syntax, read_value

MAX_SELECTORS: Final = 10_000
_NO_LINK: Final = object()


class Bounds(NamedTuple):
    min: Any = None
    max: Any = None

    def get_interval(self) -> tuple[float, float]:
        low, high = _get_magnitude(self.min), _get_magnitude(self.max)
        return -inf if low is None else low, inf if high is None else high


type Condition = Bounds | Sequence[Any]
"""Inclusive bounds, or the accepted values. An invalid key has no values."""
type Selector = dict[str, Condition]
"""A case must satisfy the condition on every key."""


def read_selector(node: Node, reader: SweepReader) -> Selector:
    errors = reader.errors
    selector: Selector = {}
    for name, (key, value) in reader.flatten_link_keys(get_fields(node, errors)).items():
        if name not in KEYS:
            report_unknown_key(key, KEYS, errors)
            selector[LINK_KEY] = ()
        elif isinstance(value, MappingNode) and get_value_syntax(KEYS[name]).category == "number":
            selector[name] = read_bounds(value, KEYS[name], errors) or ()
        elif name == LINK_KEY:
            link_values = reader.read_sweep(name, value)
            selector[name] = [
                link if link is None else EmulatedLink(**link) for link in link_values
            ]
        else:
            selector[name] = reader.read_sweep(name, value)
    return selector


def read_bounds(node: Node, key: KeyDeclaration, errors: ErrorCollector) -> Bounds | None:
    """Reads `{min: ..., max: ...}`; returns None if it is invalid."""
    if not (isinstance(node, MappingNode) and (fields := get_fields(node, errors))):
        errors.add_error(node.location, f"{key.name}: expected {{min: ...}}, {{max: ...}} or both")
        return None
    limits = {}
    for name, (name_node, value) in fields.items():
        if name not in Bounds._fields:
            report_unknown_key(name_node, Bounds._fields, errors)
            continue
        with errors.collect_errors(value.location, key.name):
            limit = read_value(get_text(value), key)
            if _get_magnitude(limit) is None:
                raise ParseError(f"{name} must be a number")
            limits[name] = limit
    if len(limits) < len(fields):
        return None
    bounds = Bounds(**limits)
    low, high = bounds.get_interval()
    if low > high or len({_get_load_unit(limit) for limit in limits.values()}) > 1:
        errors.add_error(node.location, f"{key.name}: no value lies between this min and max")
        return None
    return bounds


def _get_magnitude(value: Any) -> float | None:
    """Returns None for unordered values: `auto`, `none` or an address."""
    if isinstance(value, OfferedLoad):
        return value.amount
    return value if isinstance(value, int | float) and value != AUTO else None


def _get_load_unit(value: Any) -> str | None:
    """Loads in bit/s and in message/s are not comparable."""
    return value.unit if isinstance(value, OfferedLoad) else None


class Matcher:
    """Tests a case against many selectors at once, with bit masks: bit i is selector i."""

    def __init__(self, selectors: Sequence[Selector]) -> None:
        if len(selectors) > MAX_SELECTORS:
            raise ParseError(
                f"an exclude or expect has more than the limit of {MAX_SELECTORS:,} entries"
            )
        self._full_mask = (1 << len(selectors)) - 1
        conditions: dict[str, dict[int, Condition]] = defaultdict(dict)
        for index, selector in enumerate(selectors):
            for name, condition in selector.items():
                conditions[name][index] = condition
        self._indices = {name: _KeyIndex(by_selector) for name, by_selector in conditions.items()}

    def match_case(self, case: Case) -> int:
        matched = self._full_mask
        for name, index in self._indices.items():
            satisfied = 0
            for value in _iter_key_values(case, name):
                satisfied |= index.match_value(value)
            matched &= satisfied | ~index.selector_mask
        return matched


class _KeyIndex:
    """The conditions on one key."""

    def __init__(self, by_selector: dict[int, Condition]) -> None:
        self.selector_mask = sum(1 << index for index in by_selector)
        self._exact: dict[Any, list[int]] = defaultdict(list)
        bounded: dict[str | None, dict[int, Bounds]] = defaultdict(dict)
        for index, condition in by_selector.items():
            if isinstance(condition, Bounds):
                bounded[_get_load_unit(condition.min or condition.max)][index] = condition
            else:
                for value in condition:
                    self._exact[value].append(index)
        self._intervals = {unit: _IntervalIndex(bounds) for unit, bounds in bounded.items()}

    def match_value(self, value: Any) -> int:
        satisfied = 0
        for index in self._exact.get(value, ()):
            satisfied |= 1 << index
        if (intervals := self._intervals.get(_get_load_unit(value))) and (
            amount := _get_magnitude(value)
        ) is not None:
            satisfied |= intervals.find_containing(amount)
        return satisfied


class _IntervalIndex:
    """Finds the intervals that contain an amount: those with min <= amount, minus max < amount."""

    def __init__(self, by_selector: dict[int, Bounds]) -> None:
        self._lows, self._started_masks = self._sort_edges(by_selector, 0)
        self._highs, self._ended_masks = self._sort_edges(by_selector, 1)

    def find_containing(self, amount: float) -> int:
        started = self._started_masks[bisect_right(self._lows, amount)]
        return started & ~self._ended_masks[bisect_left(self._highs, amount)]

    @staticmethod
    def _sort_edges(by_selector: dict[int, Bounds], side: int) -> tuple[list[float], list[int]]:
        edges = sorted(
            (bounds.get_interval()[side], 1 << index) for index, bounds in by_selector.items()
        )
        cumulative_masks = accumulate((bit for _, bit in edges), or_, initial=0)
        return [edge for edge, _ in edges], list(cumulative_masks)


def _iter_key_values(case: Case, name: str) -> Iterator[Any]:
    """Yields a key's value and, for an `auto` that needs no device, its resolved value."""
    if name.startswith(LINK_PREFIX):
        yield getattr(case.emulator, name.removeprefix(LINK_PREFIX), _NO_LINK)
        return
    yield (value := getattr(case, name))
    if value == AUTO and name == "size":
        yield case.default_size
    elif value == AUTO and name == "qps":
        yield case.threads
