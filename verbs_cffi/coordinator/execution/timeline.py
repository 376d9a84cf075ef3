"""Aligns the samples of all threads of a run in common time slots, and finds evidence against them.

Concurrent flows are counted over the same slots. Otherwise a flow that had a shared link to itself
while another was paused or late would raise the total above the link's rate.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from msgspec import ValidationError

from verbs_cffi.coordinator.execution.case_execution import is_passive
from verbs_cffi.coordinator.execution.connection import EndpointState
from verbs_cffi.coordinator.execution.flows import Flow
from verbs_cffi.coordinator.execution.sample_queue import SamplePart, SampleQueue
from verbs_cffi.model.protocol import RunLength, SampleReport
from verbs_cffi.model.sample import Histogram, TrafficSample
from verbs_cffi.results.histogram import find_median
from verbs_cffi.results.metrics import Traffic, is_counted_at_receiver

MARGINS_PER_RUN: Final = 3
"""One before the window, one after it, and one for the flows' start skew."""


class RunPlan(NamedTuple):
    length: RunLength
    min_stall_ns: int
    """A shorter time without progress is normal for the link."""
    margin_ns: int = 0
    """Concurrent timed flows are counted only while all have been running for this long."""


class FlowSlot(NamedTuple):
    traffic: Traffic
    stall_ns: int = 0
    latency_ns: Sequence[Histogram] = ()
    gap_ticks: Sequence[Histogram] = ()


class Slot(NamedTuple):
    flows: Sequence[FlowSlot]
    elapsed_ns: int
    has_pause: bool = False
    """A thread was involuntarily off its CPU during a sample that the slot has a part of."""
    has_stall: bool = False
    """A flow stalled for longer than its threads' pauses explain."""


class Timeline:
    """The slots of a single flow are its samples, and those of concurrent flows a regular grid."""

    def __init__(self, flows: Sequence[Flow], plan: RunPlan) -> None:
        self._flows, self._plan, self._case = flows, plan, flows[0].connection.case
        request_ns = time.monotonic_ns()
        self._queues = {
            (endpoint, flow.thread_index): SampleQueue(endpoint.worker.clock, request_ns)
            for flow in flows
            for endpoint in (flow.source, flow.target)
            if endpoint is flow.source or not is_passive(endpoint)
        }
        self._peers: dict[SampleQueue, SampleQueue | None] = dict.fromkeys(self._queues.values())
        self._counting_queues = list(map(self._link_queues, flows))
        self._position_ns: int | None = None
        self._window_end_ns = math.inf
        self._delays_ns = [0] * len(flows)
        self._paused_samples: list[TrafficSample] = []
        """Of concurrent flows, until no further slot can overlap them."""
        self._edge_samples: list[TrafficSample] = []
        """Those that are prorated at an edge of the window."""
        self._window_ns = self._window_count = 0
        self.start_skew_ns = self.late_slot_count = 0

    @property
    def counts(self) -> list[int]:
        """The messages or rounds of each flow in the whole run, margins included."""
        return [queue.count for queue in self._counting_queues]

    @property
    def is_finished(self) -> bool:
        return all(queue.is_finished for queue in self._peers)

    def add_report(self, endpoint: EndpointState, report: SampleReport) -> None:
        if not (queue := self._queues.get((endpoint, report.thread_index))):
            raise ValidationError(f"thread_index={report.thread_index} is out of range")
        samples = queue.add_report(report)
        if len(self._flows) > 1:
            self._paused_samples += (sample for sample in samples if sample.off_cpu_ns)
        peer = self._peers[queue]
        queue.resolve_stalls(peer)
        if peer:
            peer.resolve_stalls(queue)

    def close_window(self) -> None:
        """Call before the flows are stopped early, because they do not stop at the same time."""
        if self._plan.margin_ns:
            self._window_end_ns = min(self._window_end_ns, time.monotonic_ns())

    def pop_slots(self) -> Iterator[Slot]:
        """Yields the slots for which every thread has reported."""
        if self._position_ns is None and not self._open_window():
            return
        horizon_ns = min(queue.resolved_until_ns for queue in self._peers)
        if len(self._flows) == 1:
            samples = self._counting_queues[0].resolved
            while samples and samples[0].end_ns <= horizon_ns:
                elapsed_ns = samples[0].end_ns - samples[0].start_ns
                yield self._build_slot(samples[0].end_ns, elapsed_ns)
        else:
            yield from self._pop_grid_slots(horizon_ns)

    def _pop_grid_slots(self, horizon_ns: float) -> Iterator[Slot]:
        assert self._position_ns is not None
        last_ns = max(queue.end_ns for queue in self._counting_queues)
        limit_ns = min(self._window_end_ns, last_ns if horizon_ns == math.inf else math.inf)
        while (start_ns := self._position_ns) < limit_ns:
            end_ns = int(min(start_ns + self._plan.length.sample_ns, limit_ns))
            first_samples, last_samples = map(self._find_samples, (start_ns, end_ns))
            sampled_start_ns = min((sample.start_ns for sample in first_samples), default=start_ns)
            sampled_end_ns = max((sample.end_ns for sample in last_samples), default=end_ns)
            if sampled_end_ns > horizon_ns:
                return
            if not self._window_ns:
                self._edge_samples += first_samples
            if end_ns == limit_ns:
                self._edge_samples += last_samples
            self._position_ns = end_ns
            slot = self._build_slot(end_ns, end_ns - start_ns)
            self._window_ns += slot.elapsed_ns
            self._window_count += sum(flow.traffic.completed for flow in slot.flows)
            yield slot._replace(has_pause=self._overlaps_pause(sampled_start_ns, sampled_end_ns))
        if self.is_finished and self._plan.margin_ns:
            yield from self._charge_edge_pauses(last_ns)

    def _find_samples(self, time_ns: int) -> list[TrafficSample]:
        return [sample for queue in self._peers if (sample := queue.find_sample(time_ns))]

    def _overlaps_pause(self, start_ns: int, end_ns: int) -> bool:
        """A pause raises the other flows' rates, so it affects the whole of their samples too."""
        self._paused_samples = [part for part in self._paused_samples if part.end_ns > start_ns]
        return any(sample.start_ns < end_ns for sample in self._paused_samples)

    def _charge_edge_pauses(self, last_ns: int) -> Iterator[Slot]:
        """Yields a slot without traffic if pauses can have moved traffic into the window.

        Prorating assumes a constant rate, which a pause breaks. The rate of the whole run has no
        such error, so the window is lengthened by the pauses, until it is no faster than that.
        """
        samples, self._edge_samples = self._edge_samples, []
        if not (pause_ns := sum(sample.off_cpu_ns + sample.yielded_ns for sample in samples)):
            return
        run_ns = last_ns - min(queue.start_ns or last_ns for queue in self._counting_queues)
        excess_ns = self._window_count * run_ns // max(1, sum(self.counts)) - self._window_ns
        if (charge_ns := min(pause_ns // len(self._flows), excess_ns)) > 0:
            flow_slot = FlowSlot(Traffic(elapsed_ns=charge_ns, off_cpu_ns=charge_ns))
            has_pause = any(sample.off_cpu_ns for sample in samples)
            yield Slot([flow_slot] * len(self._flows), charge_ns, has_pause)

    def _link_queues(self, flow: Flow) -> SampleQueue:
        """Makes the flow's queues each other's peers, and returns the one that counts it."""
        source = self._queues[flow.source, flow.thread_index]
        target = self._queues.get((flow.target, flow.thread_index), source)
        if target is not source:
            self._peers[source], self._peers[target] = target, source
        return target if is_counted_at_receiver(self._case) else source

    def _open_window(self) -> bool:
        starts = [queue.start_ns for queue in self._counting_queues if queue.start_ns is not None]
        if len(starts) < len(self._flows) or not all(
            queue.resolved_until_ns >= max(starts) + self._plan.margin_ns for queue in self._peers
        ):
            return False
        self._position_ns, self.start_skew_ns = min(starts), max(starts) - min(starts)
        margin_ns, length = self._plan.margin_ns, self._plan.length
        if not margin_ns:
            error_ns = max(flow.source.worker.clock.error_ns for flow in self._flows)
            self._delays_ns = [max(0, start - min(starts) - error_ns) for start in starts]
            return True
        window_ns = length.duration_ns - MARGINS_PER_RUN * margin_ns
        late_ns = min(max(0, self.start_skew_ns - margin_ns), window_ns)
        late_ns = window_ns if 2 * late_ns > window_ns else late_ns
        self.late_slot_count = math.ceil(late_ns / length.sample_ns)
        self._position_ns = max(starts) + margin_ns
        self._window_end_ns = min(self._window_end_ns, self._position_ns + window_ns - late_ns)
        self._consume_samples(self._position_ns)
        return True

    def _consume_samples(self, end_ns: int) -> dict[SampleQueue, list[SamplePart]]:
        return {queue: list(queue.consume_until(end_ns)) for queue in self._peers}

    def _build_slot(self, end_ns: int, elapsed_ns: int) -> Slot:
        parts = self._consume_samples(end_ns)
        if len(self._flows) == 1 and not self._counting_queues[0].resolved and self.is_finished:
            for queue, remainder in self._consume_samples(1 << 63).items():
                parts[queue] += remainder
        flows = [
            self._build_flow_slot(queue, parts, delay_ns)
            for queue, delay_ns in zip(self._counting_queues, self._delays_ns, strict=True)
        ]
        self._delays_ns = [0] * len(flows)
        return Slot(
            flows,
            elapsed_ns,
            has_pause=any(sample.off_cpu_ns for group in parts.values() for sample, _, _ in group),
            has_stall=any(flow.stall_ns >= self._plan.min_stall_ns for flow in flows),
        )

    def _select_ended_samples(self, parts: Sequence[SamplePart]) -> list[TrafficSample]:
        """The window's end also ends a long sample, which may hold all of a flow's latencies."""
        is_last_slot = self._position_ns == self._window_end_ns
        max_sample_ns = 2 * self._plan.length.sample_ns if is_last_slot else math.inf
        return [
            sample
            for sample, _, fraction in parts
            if fraction == 1 or sample.end_ns - sample.start_ns > max_sample_ns
        ]

    def _build_flow_slot(
        self, queue: SampleQueue, parts: Mapping[SampleQueue, list[SamplePart]], delay_ns: int
    ) -> FlowSlot:
        """A sample's histograms belong to the slot in which it ends."""
        peer = self._peers[queue]
        own_parts, peer_parts = parts[queue], parts[peer] if peer else []
        completed = lost = elapsed_ns = stalled_ns = stall_ns = 0
        for part in own_parts:
            sample = part[0]
            duration_ns = sample.end_ns - sample.start_ns
            completed += _prorate(sample.count - sample.lost, part)
            lost += _prorate(sample.lost, part)
            elapsed_ns += _prorate(duration_ns, part)
            stall_ns = max(stall_ns, sample.stall_ns)
            if sample.stall_ns >= self._plan.min_stall_ns:
                stalled_ns += _prorate(min(sample.stall_ns, duration_ns), part)
        off_cpu_ns = sum(
            _prorate(part[0].off_cpu_ns + part[0].yielded_ns, part)
            for part in own_parts + peer_parts
        )
        ended = self._select_ended_samples(own_parts)
        latency = [sample.latency_ns for sample in ended if sample.latency_ns]
        # The NIC's timestamps come from the receiver of a stream that has receives.
        if peer and self._case.is_stream and self._case.uses_receives and self._case.is_reliable:
            ended = self._select_ended_samples(peer_parts)
        loaded = latency if self._case.rate else ()
        traffic = Traffic(
            *(completed, lost, elapsed_ns, delay_ns, stalled_ns, off_cpu_ns),
            latency_count=sum(histogram.count for histogram in loaded),
            weighted_median_ns=sum(find_median(part) * part.count for part in loaded),
        )
        gaps = [sample.gap_ticks for sample in ended if sample.gap_ticks]
        return FlowSlot(traffic, stall_ns, latency, gaps)


def _prorate(amount: int, part: SamplePart) -> int:
    """The parts of a sample sum to exactly `amount`."""
    _, first_fraction, last_fraction = part
    return round(amount * last_fraction) - round(amount * first_fraction)
