"""Accumulates time slots in fixed memory, and decides which of them count."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Final, NamedTuple

from verbs_cffi.coordinator.execution.timeline import FlowSlot, Slot
from verbs_cffi.results.histogram import HistogramSum, merge_histogram_sums
from verbs_cffi.results.metrics import Traffic, sum_traffic

BATCH_COUNT: Final = 10
MIN_BATCH_COUNT: Final = 5
_MAX_STORED_BATCHES: Final = 4 * BATCH_COUNT
_LOWEST_RATE_WINDOW_NS: Final = 100_000_000
_MIN_CLEAN_FRACTION: Final = 0.1
_MIN_CLEAN_MESSAGE_FRACTION_WITH_STALLS: Final = 0.98
"""Stalls are never discarded, so discarding the traffic between them would overweight them."""


class Batch(NamedTuple):
    """Consecutive slots."""

    flows: Sequence[Traffic]
    elapsed_ns: int


def merge_batches(batches: Sequence[Batch]) -> Batch:
    flows = zip(*(batch.flows for batch in batches), strict=True)
    return Batch(list(map(sum_traffic, flows)), sum(batch.elapsed_ns for batch in batches))


def split_evenly[T](items: Sequence[T], count: int) -> list[Sequence[T]]:
    """Returns at most `count` non-empty groups of consecutive items."""
    bounds = (index * len(items) // count for index in range(count + 1))
    return [items[start:end] for start, end in pairwise(bounds) if start < end]


class FlowTotals:
    def __init__(self) -> None:
        self.runs: list[Traffic] = []
        self.latency_ns, self.gap_ticks = HistogramSum(), HistogramSum()
        self.longest_stall_ns = 0
        self.lowest_rate = math.inf
        """Iterations per second, over windows of _LOWEST_RATE_WINDOW_NS."""
        self._window_count = self._window_ns = 0

    def add_slot(self, slot: FlowSlot) -> None:
        self.runs[-1] = sum_traffic((self.runs[-1], slot.traffic))
        self.latency_ns.add_histograms(slot.latency_ns)
        self.gap_ticks.add_histograms(slot.gap_ticks)
        self.longest_stall_ns = max(self.longest_stall_ns, slot.stall_ns)
        self._window_count += slot.traffic.completed
        self._window_ns += slot.traffic.elapsed_ns
        if self._window_ns >= _LOWEST_RATE_WINDOW_NS:
            self.lowest_rate = min(self.lowest_rate, 1e9 * self._window_count / self._window_ns)
            self._window_count = self._window_ns = 0


def merge_flow_totals(parts: Sequence[FlowTotals]) -> FlowTotals:
    totals = FlowTotals()
    totals.runs = [run for part in parts for run in part.runs]
    totals.latency_ns = merge_histogram_sums([part.latency_ns for part in parts])
    totals.gap_ticks = merge_histogram_sums([part.gap_ticks for part in parts])
    totals.longest_stall_ns = max(part.longest_stall_ns for part in parts)
    totals.lowest_rate = min(part.lowest_rate for part in parts)
    return totals


class SlotTotals:
    def __init__(self, flow_count: int) -> None:
        self.flows = [FlowTotals() for _ in range(flow_count)]
        self.elapsed_ns = self.slot_count = 0
        self._batches: list[Batch] = []
        self._min_batch_ns = 0

    @property
    def message_count(self) -> int:
        return sum(run.completed for flow in self.flows for run in flow.runs)

    def begin_run(self) -> None:
        for flow in self.flows:
            flow.runs.append(Traffic())

    def add_slot(self, slot: Slot) -> None:
        self.elapsed_ns += slot.elapsed_ns
        self.slot_count += 1
        for flow, flow_slot in zip(self.flows, slot.flows, strict=True):
            flow.add_slot(flow_slot)
        batch = Batch([flow.traffic._replace(delay_ns=0) for flow in slot.flows], slot.elapsed_ns)
        if self._batches and self._batches[-1].elapsed_ns < self._min_batch_ns:
            batch = merge_batches((self._batches.pop(), batch))
        self._batches.append(batch)
        if len(self._batches) > _MAX_STORED_BATCHES:
            self._min_batch_ns = 2 * self.elapsed_ns // _MAX_STORED_BATCHES
            self._batches = self._group_batches(_MAX_STORED_BATCHES // 2)

    def get_batches(self) -> list[Batch]:
        return self._group_batches(BATCH_COUNT)

    def _group_batches(self, count: int) -> list[Batch]:
        """Returns at most `count` batches of similar duration."""
        groups: dict[int, list[Batch]] = {}
        position_ns = 0
        for batch in self._batches:
            middle_ns = position_ns + batch.elapsed_ns // 2
            groups.setdefault(middle_ns * count // (self.elapsed_ns + 1), []).append(batch)
            position_ns += batch.elapsed_ns
        return list(map(merge_batches, groups.values()))


class Accumulator:
    """Keeps the totals with and without the slots in which a thread was paused."""

    def __init__(self, flow_count: int, *, can_discard: bool) -> None:
        self.complete = SlotTotals(flow_count)
        self._clean = SlotTotals(flow_count) if can_discard else None
        self.has_stall = False

    @property
    def counted(self) -> SlotTotals:
        """The clean slots if they are enough to stand for the traffic, and otherwise all."""
        clean, complete = self._clean, self.complete
        min_message_count = (
            _MIN_CLEAN_MESSAGE_FRACTION_WITH_STALLS * complete.message_count * self.has_stall
        )
        if (
            clean
            and clean.slot_count >= MIN_BATCH_COUNT
            and clean.elapsed_ns >= _MIN_CLEAN_FRACTION * complete.elapsed_ns
            and clean.message_count >= min_message_count
            and all(
                part.completed or not whole.completed
                for clean_flow, flow in zip(clean.flows, complete.flows, strict=True)
                for part, whole in zip(clean_flow.runs, flow.runs, strict=True)
            )
        ):
            return clean
        return complete

    def begin_run(self) -> None:
        for totals in filter(None, (self.complete, self._clean)):
            totals.begin_run()

    def add_slot(self, slot: Slot) -> None:
        self.has_stall |= slot.has_stall
        self.complete.add_slot(slot)
        if self._clean and (slot.has_stall or not slot.has_pause):
            self._clean.add_slot(slot)
