"""Reads `expect`, and finds the limits that apply to a case."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Limit, MetricName
from verbs_cffi.model.keys import KeyDeclaration, Unit
from verbs_cffi.scenario.document import Node, get_fields, get_items, report_unknown_key
from verbs_cffi.scenario.errors import SourceLocation
from verbs_cffi.scenario.selectors import Matcher, Selector, read_bounds, read_selector
from verbs_cffi.scenario.sweeps import SweepReader


def _define_metric(
    name: MetricName, unit: Unit | None, description: str, maximum: float | None = None
) -> tuple[MetricName, KeyDeclaration]:
    return name, KeyDeclaration(
        name=name,
        type=float,
        default=None,
        description=description,
        unit=unit,
        minimum=0,
        maximum=maximum,
        choices=(),
    )


METRICS: Final = dict(
    [
        _define_metric("bandwidth", "bit/s", "Received payload, in all directions."),
        _define_metric("line_rate", "percent", "Bandwidth as a fraction of the link's rate."),
        _define_metric("message_rate", "message/s", "Messages per second."),
        _define_metric(
            "latency", "seconds", "A pingpong's usec/iter; under a rate, the mean latency."
        ),
        _define_metric("p50", "seconds", "Median of the latency samples."),
        _define_metric("p99", "seconds", "99th percentile of the latency samples."),
        _define_metric("p999", "seconds", "99.9th percentile of the latency samples."),
        _define_metric("loss", "percent", "Fraction of messages lost.", maximum=100),
        _define_metric("stall", "seconds", "The longest time without progress."),
        _define_metric("retransmits", None, "Increase of the ports' retransmission counters."),
        _define_metric("link_rate", "bit/s", "The negotiated rate of the slower port."),
    ]
)


class Expectation(NamedTuple):
    location: SourceLocation
    where: Selector
    limits: tuple[Limit, ...]


class Expectations:
    """The entries of one `expect`. Tracks which of them have matched a case."""

    def __init__(self, entries: Sequence[Expectation]) -> None:
        self._entries = entries
        self._matcher = Matcher([entry.where for entry in entries])
        self._limits: dict[int, tuple[Limit, ...]] = {}
        self._matched_mask = 0

    def get_limits(self, case: Case) -> tuple[Limit, ...]:
        mask = self._matcher.match_case(case)
        if mask not in self._limits:
            self._matched_mask |= mask
            self._limits[mask] = tuple(
                limit for entry in self._select_entries(mask) for limit in entry.limits
            )
        return self._limits[mask]

    def get_unmatched_entries(self) -> list[Expectation]:
        full_mask = (1 << len(self._entries)) - 1
        return [
            entry for entry in self._select_entries(full_mask & ~self._matched_mask) if entry.where
        ]

    def _select_entries(self, mask: int) -> Iterator[Expectation]:
        while mask:
            lowest_bit = mask & -mask
            yield self._entries[lowest_bit.bit_length() - 1]
            mask ^= lowest_bit


def read_expectations(node: Node, reader: SweepReader) -> Expectations:
    return Expectations([_read_entry(item, reader) for item in get_items(node)])


def _read_entry(node: Node, reader: SweepReader) -> Expectation:
    errors = reader.errors
    errors_before = len(errors)
    fields = get_fields(node, errors)
    location, where = node.location, {}
    if "where" in fields:
        key, selector = fields.pop("where")
        location, where = key.location, read_selector(selector, reader)
    if not fields and len(errors) == errors_before:
        errors.add_error(node.location, f"expect: specify a metric: {', '.join(METRICS)}")
    limits = []
    for metric, declaration in METRICS.items():
        if metric in fields and (bounds := read_bounds(fields.pop(metric)[1], declaration, errors)):
            limits.append(Limit(metric=metric, min=bounds.min, max=bounds.max))
    for key, _ in fields.values():
        report_unknown_key(key, [*METRICS, "where"], errors)
    return Expectation(location, where, tuple(limits))
