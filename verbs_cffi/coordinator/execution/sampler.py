"""Runs the traffic of a case: a Calibrator plans each run, and a StopRule decides their number."""

from itertools import count
from typing import Final, Literal

from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.coordinator.execution.calibration import Calibrator
from verbs_cffi.coordinator.execution.case_execution import CaseExecution, Samples
from verbs_cffi.coordinator.execution.connection import Connection
from verbs_cffi.coordinator.execution.flows import list_flows
from verbs_cffi.coordinator.execution.measurement import Measurement
from verbs_cffi.coordinator.execution.recorder import IntervalHandler, Recorder
from verbs_cffi.coordinator.execution.stop_rules import (
    MIN_SINGLE_REPEAT_SECONDS,
    FixedCount,
    Progress,
    StopRule,
)
from verbs_cffi.coordinator.execution.timeline import Timeline
from verbs_cffi.model.counters import has_retransmits_or_congestion
from verbs_cffi.results.confidence import has_trend
from verbs_cffi.results.metrics import is_counted_at_receiver

MAX_START_ATTEMPTS: Final = 8
"""For a run whose flows start too far apart. The margin at least doubles each time."""


class Sampler:
    def __init__(
        self, execution: CaseExecution, stop_rule: StopRule, on_interval: IntervalHandler
    ) -> None:
        self.execution, self._stop_rule, self._on_interval = execution, stop_rule, on_interval
        self._flows, self._run_numbers = list_flows(execution.connections), count(1)
        self._calibrator = Calibrator(execution, self._flows, self._run_numbers)
        self._recorder = self._create_recorder()
        self._active_timeline: Timeline | None = None
        self._stop_reason: Literal["precise", "budget"] | None = None

    @property
    def has_stall(self) -> bool:
        return self._recorder.accumulator.has_stall

    def measure_case(self, *, is_suspect: bool, earlier_seconds: float) -> None:
        """`earlier_seconds` were measured before a restart, and shorten a single `duration`."""
        calibrator, seconds = self._calibrator, self._stop_rule.min_run_seconds
        if (duration := calibrator.duration_seconds) and self._stop_rule == FixedCount(1):
            min_duration = min(duration, MIN_SINGLE_REPEAT_SECONDS)
            calibrator.duration_seconds = max(duration - earlier_seconds, min_duration)
        calibrator.warm_up()
        while True:
            self._recorder.warmup_iters = calibrator.warmup_iters
            self._run_synchronized(seconds)
            flows = self._recorder.accumulator.complete.flows
            longest_wait_ns = max(flow.longest_stall_ns for flow in flows)
            if self._recorder.run_count == 1 and calibrator.calibrate_after_run(longest_wait_ns):
                calibrator.warmup_iters += flows[0].runs[0].completed // self._flows[0].qp_count
                self._recorder = self._create_recorder()
                continue
            progress = self._assess_progress(is_suspect or calibrator.has_warmup_stall)
            step = self._stop_rule.select_next_step(progress)
            if isinstance(step, str):
                self._stop_reason = None if step == "count" else step
                return
            seconds = step

    def stop_traffic(self) -> None:
        """After a cancellation: ends the run in progress in an orderly way, and verifies it."""
        if timeline := self._active_timeline:
            timeline.close_window()
            self._finish_run(timeline, self.execution.stop_run())
            self.execution.close()

    def finish_measurement(self, *, is_partial: bool) -> Measurement | None:
        """Returns None if nothing was measured."""
        self.execution.on_samples = None
        self._recorder.flush_interval()
        measurement = self._recorder.get_measurement()
        return measurement and measurement._replace(
            stop_reason=self._stop_reason, is_partial=is_partial
        )

    def _create_recorder(self) -> Recorder:
        has_repeats = not self._stop_rule.is_adaptive
        return Recorder(
            self.execution, self._flows, self._on_interval, has_separate_repeats=has_repeats
        )

    def _run_synchronized(self, min_seconds: float) -> None:
        execution = self.execution
        for _ in range(MAX_START_ATTEMPTS):
            run_number, plan = next(self._run_numbers), self._calibrator.plan_run(min_seconds)
            if execution.case.verify != "none":
                execution.fill_buffers(run_number, "measure")
            self._active_timeline = timeline = self._recorder.begin_run(run_number, plan)
            if self._finish_run(timeline, execution.run(run_number, plan.length, is_warmup=False)):
                return
            self._calibrator.widen_margin(timeline.start_skew_ns)

        def reject_connection(connection: Connection) -> None:
            raise CaseError(
                f"{connection.client.host.name}, in phase measure: the flows started too far apart"
                f" in {MAX_START_ATTEMPTS} attempts; raise duration, or stop other work"
            )

        execution.apply_to_connections(reject_connection)

    def _finish_run(self, timeline: Timeline, samples: Samples) -> bool:
        """Returns whether the run counts."""
        self._active_timeline = None
        is_counted = self._recorder.end_run(timeline, samples)
        self._check_counts(timeline, samples)
        cpu_times = self.execution.verify_data(samples, reads_counters=self._stop_rule.is_adaptive)
        self._recorder.add_cpu_times(cpu_times)
        return is_counted

    def _check_counts(self, timeline: Timeline, samples: Samples) -> None:
        errors: dict[Connection, str] = {}
        for flow, sampled_count in zip(self._flows, timeline.counts, strict=True):
            source, target = (samples[end][flow.thread_index] for end in (flow.source, flow.target))
            case = flow.connection.case
            meter = target.received if is_counted_at_receiver(case) else source.sent
            arrivals = source.received if case.is_echoed else meter
            prefix = f"{flow.target.host.name}, in phase measure"
            if sampled_count != meter.count or not timeline.is_finished:
                errors[flow.connection] = (
                    f"{prefix}: protocol error: the samples are incomplete; they have"
                    f" {sampled_count} of {meter.count} messages"
                )
            elif not arrivals.count:
                errors[flow.connection] = (
                    f"{prefix}: all {source.sent.count} messages were lost;"
                    " the link may be down or dropping packets, or the MTU too large"
                )

        def raise_error(connection: Connection) -> None:
            if connection in errors:
                raise CaseError(errors[connection])

        self.execution.apply_to_connections(raise_error)

    def _assess_progress(self, is_suspect: bool) -> Progress:
        accumulator = self._recorder.accumulator
        progress = Progress(
            self._recorder.run_count,
            elapsed_seconds=accumulator.complete.elapsed_ns / 1e9,
            counted_seconds=accumulator.complete.elapsed_ns / 1e9,
        )
        if not (self._stop_rule.is_adaptive and (measurement := self._recorder.get_measurement())):
            return progress
        batches = measurement.get_batches()
        # Without credits, a sender that outruns the receiver loses messages on a healthy link.
        has_loss = self.execution.case.credits and any(
            flow.all_traffic and flow.all_traffic.lost for flow in measurement.flows
        )
        return progress._replace(
            counted_seconds=sum(seconds for _, seconds in batches),
            spread_percent=measurement.compute_spread_percent(),
            has_trend=has_trend(batches),
            is_disturbed=accumulator.has_stall
            or has_loss
            or has_retransmits_or_congestion(measurement.sum_counters()),
            is_suspect=is_suspect,
            is_cpu_limited=measurement.is_cpu_limited,
        )
