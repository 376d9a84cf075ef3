"""The samples of one worker thread that no time slot has consumed yet."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Final

from msgspec import ValidationError
from msgspec.structs import replace

from verbs_cffi.coordinator.workers.clock import Clock
from verbs_cffi.model.protocol import SampleReport
from verbs_cffi.model.sample import TrafficSample
from verbs_cffi.results.histogram import is_valid_histogram

type SamplePart = tuple[TrafficSample, float, float]
"""A sample, and the fractions of its time at which the part starts and ends."""

_MAX_CLOCK_ERROR_NS: Final = 10**9


class SampleQueue:
    """Times are on the coordinator's clock."""

    def __init__(self, clock: Clock, request_ns: int) -> None:
        self._offset_ns = clock.offset_ns
        self._min_start_ns = request_ns - clock.error_ns - _MAX_CLOCK_ERROR_NS
        self.received: deque[TrafficSample] = deque()
        """Waiting for the peer's samples of the same time."""
        self.resolved: deque[TrafficSample] = deque()
        self._pauses: deque[TrafficSample] = deque()
        self._consumed_fraction = 0.0
        self.start_ns: int | None = None
        self.end_ns = 0
        self.count = 0
        self.is_finished = False

    @property
    def resolved_until_ns(self) -> float:
        return self.received[0].start_ns if self.received else self._received_until_ns

    @property
    def _received_until_ns(self) -> float:
        return math.inf if self.is_finished else self.end_ns

    def add_report(self, report: SampleReport) -> list[TrafficSample]:
        """Returns the report's samples, on the coordinator's clock."""
        samples = []
        for raw in report.samples:
            sample = replace(
                raw, start_ns=raw.start_ns - self._offset_ns, end_ns=raw.end_ns - self._offset_ns
            )
            if not (
                max(self._min_start_ns, self.end_ns) <= sample.start_ns <= sample.end_ns
                and sample.count >= 0
                and all(map(is_valid_histogram, filter(None, (raw.latency_ns, raw.gap_ticks))))
            ):
                raise ValidationError(f"the sample at start_ns={raw.start_ns} is inconsistent")
            if self.start_ns is None:
                self.start_ns = sample.start_ns
            self.end_ns = sample.end_ns
            self.count += sample.count
            samples.append(sample)
            if sample.off_cpu_ns or sample.yielded_ns:
                self._pauses.append(sample)
        self.received += samples
        self.is_finished = report.is_last
        return samples

    def find_sample(self, time_ns: int) -> TrafficSample | None:
        """Returns the unconsumed sample that `time_ns` is strictly inside."""
        sample = next((sample for sample in self.resolved if sample.end_ns > time_ns), None)
        return sample if sample and sample.start_ns < time_ns else None

    def resolve_stalls(self, peer: SampleQueue | None) -> None:
        """Shortens each stall by the time that `peer` was off its CPU. The rest is the link's."""
        while self.received and (not peer or self.received[0].end_ns <= peer._received_until_ns):
            sample = self.received.popleft()
            if peer and (pause_ns := peer._sum_pauses(sample)):
                sample = replace(sample, stall_ns=max(0, sample.stall_ns - pause_ns))
            self.resolved.append(sample)
        if not peer:
            self._pauses.clear()

    def consume_until(self, end_ns: float) -> Iterator[SamplePart]:
        while self.resolved:
            sample, first_fraction = self.resolved[0], self._consumed_fraction
            if sample.end_ns > end_ns:
                if sample.start_ns < end_ns:
                    fraction = (end_ns - sample.start_ns) / (sample.end_ns - sample.start_ns)
                    self._consumed_fraction = fraction
                    yield sample, first_fraction, fraction
                return
            self.resolved.popleft()
            self._consumed_fraction = 0.0
            yield sample, first_fraction, 1.0

    def _sum_pauses(self, sample: TrafficSample) -> int:
        start_ns = min(sample.start_ns, sample.end_ns - sample.stall_ns)
        while self._pauses and self._pauses[0].end_ns <= start_ns:
            self._pauses.popleft()
        overlapping = (pause for pause in self._pauses if pause.start_ns < sample.end_ns)
        return sum(pause.off_cpu_ns + pause.yielded_ns for pause in overlapping)
