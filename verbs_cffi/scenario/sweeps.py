"""Reads the keys of a case, each with the values that it sweeps, and merges sets of sweeps."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import prod
from typing import Any, Final

from verbs_cffi.model.case import Case
from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import AUTO, KeyDeclaration, get_declared_keys
from verbs_cffi.scenario.document import (
    Fields,
    MappingNode,
    Node,
    ScalarNode,
    get_fields,
    get_items,
    get_text,
    report_unknown_key,
)
from verbs_cffi.scenario.errors import ErrorCollector, ParseError, SourceLocation, quote_text
from verbs_cffi.scenario.values import MAX_CASES, TOO_MANY_CASES, read_value, read_values

LINK_KEY: Final = "emulator"
LINK_PREFIX: Final = f"{LINK_KEY}."
KEYS: Final = get_declared_keys(Case) | {
    LINK_PREFIX + name: key for name, key in get_declared_keys(EmulatedLink).items()
}

type Sweeps = dict[str, Sequence[Any]]
"""Values by key; an invalid key has none. Each value of `emulator` is a dict of link keys or None,
and dotted keys such as `emulator.rate` override its entries."""


class SweepReader:
    def __init__(self, errors: ErrorCollector) -> None:
        self.errors = errors
        # Bounds the memory of expanded ranges, including overridden ones that yield no case.
        self._remaining_value_count = 4 * MAX_CASES

    def read_sweeps(self, fields: Fields, extra_keys: Iterable[str] = ()) -> Sweeps:
        sweeps: Sweeps = {}
        for name, (key, node) in self.flatten_link_keys(fields).items():
            if name in KEYS:
                sweeps[name] = self.read_sweep(name, node)
            else:
                report_unknown_key(key, [*KEYS, *extra_keys], self.errors)
        if "duration" in fields:
            self.check_length_conflict(sweeps, fields["duration"][0].location)
        return sweeps

    def check_length_conflict(self, sweeps: Sweeps, location: SourceLocation) -> None:
        if _has_duration(sweeps) and any(value != AUTO for value in sweeps.get("iters", ())):
            self.errors.add_error(
                location, "iters and duration both set the length of a repeat; keep one"
            )

    def flatten_link_keys(self, fields: Fields) -> Fields:
        """Turns `emulator: {rate: ...}` into `emulator.rate: ...`."""
        flattened: Fields = {}
        for name, (key, node) in fields.items():
            is_link = name == LINK_KEY and isinstance(node, MappingNode)
            link_keys = get_fields(node, self.errors) if is_link else {}
            for link_key, (inner_key, value) in link_keys.items():
                flattened[LINK_PREFIX + link_key] = (
                    ScalarNode(inner_key.location, LINK_PREFIX + inner_key.text),
                    value,
                )
            if not link_keys:
                flattened[name] = key, node
        return flattened

    def read_sweep(self, name: str, node: Node) -> Sequence[Any]:
        """Reads a value, a range, or a list of either."""
        items = get_items(node)
        values: list[Any] = []
        is_valid = False
        with self.errors.collect_errors(node.location, name):
            if not items:
                raise ParseError("an empty list yields no cases")
            if name != "cpu":
                _reject_grouped_digits(items)
                _reject_decimal_commas(items, KEYS[name])
            is_valid = True
        for item in items if is_valid else ():
            item_values: Sequence[Any] = ()
            with self.errors.collect_errors(item.location, name):
                item_values = self._read_item(name, item, KEYS[name])
            is_valid = is_valid and bool(item_values)
            values += item_values
            self._remaining_value_count -= len(item_values)
            if len(values) > MAX_CASES or self._remaining_value_count < 0:
                self.errors.raise_fatal(item.location, TOO_MANY_CASES)
        return values if is_valid else ()

    def _read_item(self, name: str, node: Node, key: KeyDeclaration) -> Sequence[Any]:
        if name != LINK_KEY:
            return read_values(get_text(node), key)
        if isinstance(node, MappingNode):
            link_keys = self.flatten_link_keys(
                {LINK_KEY: (ScalarNode(node.location, LINK_KEY), node)}
            )
            link_sweeps = {} if LINK_KEY in link_keys else self.read_sweeps(link_keys)
            if count_cases(link_sweeps) > MAX_CASES:
                raise ParseError(TOO_MANY_CASES)
            return list(expand_links(link_sweeps))
        try:
            return [read_value(text := get_text(node), key)]
        except ParseError:
            actual = quote_text(text) if isinstance(node, ScalarNode) else "a list"
            raise ParseError(
                f"expected none or keys, as {{rate: 100Gbit/s}}, found {actual}"
            ) from None


def merge_sweeps(base: Sweeps, override: Sweeps) -> Sweeps:
    """Returns `base` with the keys of `override`, without the keys that they supersede."""
    superseded = (
        {name for name in base if name.startswith(LINK_PREFIX)} if LINK_KEY in override else set()
    )
    if "iters" in override:
        superseded |= {"duration", "interval"}
    if _has_duration(override):
        superseded.add("iters")
    if [*override.get("duration", ())] == ["forever"]:
        superseded.add("repeat")
    return {name: values for name, values in base.items() if name not in superseded} | override


def count_cases(sweeps: Sweeps) -> int:
    return prod(len(values) or 1 for values in sweeps.values())


def expand_links(sweeps: Sweeps) -> Iterator[dict[str, Any] | None]:
    """Yields the keys of each link in the Cartesian product of the `emulator` sweeps."""
    link_keys = {
        n.removeprefix(LINK_PREFIX): v for n, v in sweeps.items() if n.startswith(LINK_PREFIX) and v
    }
    base_links: Sequence[dict[str, Any] | None] = sweeps.get(LINK_KEY) or [{}]
    for base_link, values in product(base_links, product(*link_keys.values())):
        yield (
            (base_link or {}) | dict(zip(link_keys, values, strict=True))
            if link_keys
            else base_link
        )


def _has_duration(sweeps: Sweeps) -> bool:
    return any(sweeps.get("duration", ()))


def _reject_grouped_digits(items: list[Node]) -> None:
    """YAML parses `[1,024]` as two numbers. Powers of two, as in `[64,128]`, are accepted."""
    for run in _iter_unspaced_runs(items):
        joined = ",".join(item.text for item in run)
        is_grouped = re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+\s*[A-Za-z/]*", joined)
        are_powers_of_two = all(
            int(digits).bit_count() == 1 for digits in re.findall(r"[0-9]{1,9}", joined)
        )
        if (is_grouped and not are_powers_of_two) or re.search(r"[0-9],0[0-9]{2}(?![0-9])", joined):
            raise ParseError(
                f"{quote_text(joined)} is ambiguous: write one number without commas,"
                " or put a space after each comma of a sweep",
                run[0].location,
            )


def _reject_decimal_commas(items: list[Node], key: KeyDeclaration) -> None:
    """`[1,5MiB]` may mean 1.5MiB. `[64,4KiB]` is accepted, since 64.4KiB is not a valid size."""
    for run in _iter_unspaced_runs(items):
        for left, right in pairwise(run):
            decimal = f"{left.text}.{right.text}"
            if re.fullmatch(r"[0-9]+\.[0-9]+\s*[^0-9.]+", decimal) and _is_valid(decimal, key):
                raise ParseError(
                    f"{quote_text(f'{left.text},{right.text}')} is ambiguous: write {decimal},"
                    " or put a space after each comma of a sweep",
                    left.location,
                )


def _is_valid(text: str, key: KeyDeclaration) -> bool:
    try:
        return not isinstance(read_value(text, key), str)
    except ParseError:
        return False


def _iter_unspaced_runs(items: list[Node]) -> Iterator[list[ScalarNode]]:
    """Yields the runs of two or more values with only a comma between them."""
    runs: list[list[ScalarNode]] = []
    adjacent_location = None
    for item in items:
        if isinstance(item, ScalarNode):
            if item.location != adjacent_location:
                runs.append([])
            runs[-1].append(item)
            adjacent_location = SourceLocation(
                item.location.source, item.location.line, item.location.column + len(item.text) + 1
            )
    return (run for run in runs if len(run) > 1)
