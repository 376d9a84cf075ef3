"""Records the samples of a case's runs, and provides its Measurement at any time."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final

from verbs_cffi.coordinator.execution.case_execution import CaseExecution, Samples
from verbs_cffi.coordinator.execution.connection import EndpointState
from verbs_cffi.coordinator.execution.flows import Flow
from verbs_cffi.coordinator.execution.measurement import (
    FlowMeasurement,
    Measurement,
    distribute_loss,
)
from verbs_cffi.coordinator.execution.timeline import RunPlan, Slot, Timeline
from verbs_cffi.coordinator.execution.totals import Accumulator
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.measurement import CpuTime
from verbs_cffi.model.protocol import SampleReport
from verbs_cffi.results.metrics import Traffic, is_counted_at_receiver, sum_traffic

type IntervalHandler = Callable[[Measurement, Measurement, float], None]
"""Takes the cumulative measurement, the interval's, and the interval's length in seconds."""

_MIN_LAST_INTERVAL_FRACTION: Final = 0.1
"""A shorter remainder after `duration` is only the draining of the send queue."""


class Recorder:
    def __init__(
        self,
        execution: CaseExecution,
        flows: Sequence[Flow],
        on_interval: IntervalHandler,
        *,
        has_separate_repeats: bool,
    ) -> None:
        self._execution, self._flows, self._on_interval = execution, flows, on_interval
        self._case, self._has_separate_repeats = execution.case, has_separate_repeats
        self._is_timed = self._case.iters == AUTO
        self.accumulator = self._create_accumulator()
        self._interval_ns = round((self._case.interval_seconds or 0) * 1e9)
        self._interval_end_ns = self._interval_ns
        self._begin_interval()
        self._loss_by_run: list[list[Traffic]] = []
        """The whole traffic of each flow in each finished run, for the loss of a stream."""
        self._late_slot_count = 0
        self._cpu_times: dict[WorkerProcess, CpuTime] = {}
        self.run_count = self.warmup_iters = 0

    def begin_run(self, run_number: int, plan: RunPlan) -> Timeline:
        timeline = Timeline(self._flows, plan)
        self._is_run_started = False

        def handle_report(endpoint: EndpointState, report: SampleReport) -> None:
            if report.run_number == run_number:
                timeline.add_report(endpoint, report)
                for slot in timeline.pop_slots():
                    self._add_slot(slot)

        self._execution.on_samples = handle_report
        return timeline

    def end_run(self, timeline: Timeline, samples: Samples) -> bool:
        """Returns False if the run has no slot, because its flows started too far apart."""
        self._late_slot_count += timeline.late_slot_count
        if self._is_run_started:
            sent_counts = (
                samples[flow.source][flow.thread_index].sent.count for flow in self._flows
            )
            counts = zip(timeline.counts, sent_counts, strict=True)
            self._loss_by_run.append([Traffic(count, sent - count) for count, sent in counts])
        return self._is_run_started

    def add_cpu_times(self, cpu_times: dict[WorkerProcess, CpuTime]) -> None:
        for worker, cpu_time in cpu_times.items():
            previous = self._cpu_times.get(worker)
            self._cpu_times[worker] = previous + cpu_time if previous else cpu_time

    def flush_interval(self) -> None:
        """Reports the last, shorter interval."""
        interval = self._interval
        elapsed_ns = interval.complete.elapsed_ns
        is_only_interval = elapsed_ns == self.accumulator.complete.elapsed_ns
        is_material = elapsed_ns >= _MIN_LAST_INTERVAL_FRACTION * self._interval_ns
        if elapsed_ns and (is_only_interval or is_material or interval.has_stall):
            self._report_interval()

    def get_measurement(self) -> Measurement | None:
        """Returns None before the first slot."""
        if not self.run_count:
            return None
        return self._build_measurement(self.accumulator, self._loss_by_run)

    def _create_accumulator(self) -> Accumulator:
        """Every message that an explicit `iters` requests is counted."""
        return Accumulator(len(self._flows), can_discard=self._is_timed)

    def _begin_interval(self) -> None:
        self._interval = self._create_accumulator()
        self._interval.begin_run()

    def _add_slot(self, slot: Slot) -> None:
        if not self._is_run_started:
            self._is_run_started = True
            self.run_count += 1
            self.accumulator.begin_run()
        self.accumulator.add_slot(slot)
        if self._interval_ns:
            self._interval.add_slot(slot)
            overshoot_ns = self.accumulator.complete.elapsed_ns - self._interval_end_ns
            if overshoot_ns >= -min(slot.elapsed_ns, self._interval_ns) // 2:
                skipped_count = max(0, overshoot_ns // self._interval_ns)
                self._interval_end_ns += (1 + skipped_count) * self._interval_ns
                self._report_interval()

    def _report_interval(self) -> None:
        interval = self._interval
        self._begin_interval()
        self._on_interval(
            self._build_measurement(self.accumulator, self._loss_by_run),
            self._build_measurement(interval, ()),
            interval.complete.elapsed_ns / 1e9,
        )

    def _build_measurement(
        self, accumulator: Accumulator, loss_by_run: Sequence[Sequence[Traffic]]
    ) -> Measurement:
        counted, complete = accumulator.counted, accumulator.complete
        batches_by_flow = zip(*(batch.flows for batch in counted.get_batches()), strict=True)
        flows = []
        for index, (flow, batches) in enumerate(zip(self._flows, batches_by_flow, strict=True)):
            totals, all_totals = counted.flows[index], complete.flows[index]
            measurement = FlowMeasurement(
                flow,
                totals,
                repeats=list(totals.runs) if self._has_separate_repeats else batches,
                batches=batches,
                all_traffic=sum_traffic(all_totals.runs),
                longest_stall_ns=all_totals.longest_stall_ns,
            )
            if is_counted_at_receiver(self._case):
                measurement = self._add_loss(measurement, [run[index] for run in loss_by_run])
            flows.append(measurement)
        discarded = Counter(
            off_cpu=complete.slot_count - counted.slot_count, late_start=self._late_slot_count
        )
        return Measurement(
            flows,
            is_timed=self._is_timed,
            has_separate_repeats=self._has_separate_repeats,
            warmup_iters=self.warmup_iters,
            discarded=dict(+discarded),
            counters=dict(self._execution.counters),
            cpu_times=self._cpu_times,
        )

    def _add_loss(self, flow: FlowMeasurement, whole_runs: Sequence[Traffic]) -> FlowMeasurement:
        if len(whole_runs) < len(flow.totals.runs):
            return flow._replace(all_traffic=None)
        runs = [
            run._replace(lost=round(whole.lost * run.completed / max(1, whole.completed)))
            for run, whole in zip(flow.totals.runs, whole_runs, strict=True)
        ]
        if not self._has_separate_repeats:
            runs = distribute_loss(flow.batches, sum_traffic(runs).lost)
        return flow._replace(repeats=runs, all_traffic=sum_traffic(whole_runs))
