"""Warms up a case, and derives the length of its runs and samples from the link's time scales."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from msgspec.structs import replace

from verbs_cffi.coordinator.execution.case_execution import CaseExecution, Samples
from verbs_cffi.coordinator.execution.connection import EndpointState
from verbs_cffi.coordinator.execution.flows import Flow
from verbs_cffi.coordinator.execution.timeline import MARGINS_PER_RUN, RunPlan
from verbs_cffi.coordinator.execution.totals import BATCH_COUNT
from verbs_cffi.model.confirmation import plan_confirmations
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.protocol import RunLength, SampleReport

WARMUP_SECONDS: Final = 0.002
MIN_RUN_SECONDS: Final = 0.005
MAX_CALIBRATED_SECONDS: Final = 1.0
UNCALIBRATED_SECONDS: Final = 0.2
"""The length of a run after an explicit `warmup`, which allows no calibration runs."""
MAX_UNCALIBRATED_RAMP_FRACTION: Final = 0.01
OFFERED_LOAD_SECONDS: Final = 0.25
MAX_RAMP_FRACTION: Final = 0.002
"""The fraction of a stream's run that may be spent filling and draining the link."""
MIN_STREAM_MESSAGES: Final = 24
MIN_PINGPONG_ROUNDS: Final = 1000
"""Enough for a 99.9th percentile."""

MIN_WINDOW_SECONDS: Final = 0.04
MIN_WINDOW_COMPLETIONS: Final = 100
MIN_MARGIN_SECONDS: Final = 0.002
WINDOW_TO_MARGIN_RATIO: Final = 5

SAMPLES_PER_RUN: Final = 100
MIN_SAMPLE_SECONDS: Final = 250e-6
MAX_SAMPLE_SECONDS: Final = 0.01
OFFERED_LOAD_SAMPLE_SECONDS: Final = 0.02
"""Closing a sample delays the messages that are due by some microseconds, so it must be rare."""
MAX_SAMPLES_PER_SECOND: Final = 8000
"""Over all flows. It bounds the coordinator's load."""
MAX_REPORT_SECONDS: Final = 0.25
REPORTS_PER_INTERVAL: Final = 10

MIN_STALL_SECONDS: Final = 0.005
STALL_TO_COMPLETION_RATIO: Final = 4
_FOREVER_SECONDS: Final = 1e9


class Calibrator:
    def __init__(
        self, execution: CaseExecution, flows: Sequence[Flow], run_numbers: Iterator[int]
    ) -> None:
        self._execution, self._flows, self._run_numbers = execution, flows, run_numbers
        self._case = execution.case
        self._is_pingpong = self._case.uses_device and not self._case.is_stream
        port = flows[0].source.port
        is_iwarp = bool(port and port.link_layer == "iWARP")
        confirmations = plan_confirmations(flows[0].connection.case, is_iwarp)
        self._messages_per_completion = confirmations.interval or self._case.cq_mod
        # Both are minimums over the warm-up, so that a stall in it does not count as normal.
        self._latency = 0.0
        """The seconds for a single message on each QP; 0 if unknown."""
        self._seconds_per_iter = 0.0
        self._min_margin = MIN_MARGIN_SECONDS
        self._is_calibrated = False
        self._longest_wait_ns = 0
        """In the warm-up, less the time that the waiting thread's peers were off their CPUs."""
        self.duration_seconds = self._case.duration_seconds
        self.warmup_iters = 0

    @property
    def has_warmup_stall(self) -> bool:
        return self._is_calibrated and self._longest_wait_ns >= self._get_min_stall_ns()

    def warm_up(self) -> None:
        case = self._case
        if case.warmup > 0:
            self._run_warmup(case.warmup)
        elif case.warmup == AUTO and case.iters != AUTO:
            self._run_warmup(min(case.iters, math.ceil(WARMUP_SECONDS / self._run_warmup(1))))
        elif case.warmup == AUTO:
            self._calibrate_link()

    def calibrate_after_run(self, longest_wait_ns: int) -> bool:
        """Returns whether a run of UNCALIBRATED_SECONDS was too short for the link's latency.

        A long wait may be that latency or a stall. Only calibration runs can tell them apart.
        """
        case, max_latency = self._case, MAX_UNCALIBRATED_RAMP_FRACTION * UNCALIBRATED_SECONDS
        is_automatic = case.iters == AUTO and not case.duration
        if self._is_calibrated or not is_automatic or longest_wait_ns <= _to_ns(max_latency):
            return False
        self._calibrate_link()
        return self._latency > max_latency

    def widen_margin(self, start_skew_ns: int) -> None:
        self._min_margin = 2 * max(self._min_margin, start_skew_ns / 1e9)

    def plan_run(self, min_seconds: float) -> RunPlan:
        case, min_stall_ns = self._case, self._get_min_stall_ns()
        if case.iters != AUTO:
            seconds = case.iters * self._seconds_per_iter or math.inf
            return RunPlan(self._build_length(seconds, iters=case.iters), min_stall_ns)
        margin = self._get_margin_seconds()
        seconds = min(
            self.duration_seconds or max(min_seconds, self._get_run_seconds(margin)),
            _FOREVER_SECONDS,
        )
        length = self._build_length(seconds, self._get_iteration_limit(seconds))
        # A sample across an edge of the window is prorated, so all flows must run throughout it.
        margin_ns = _to_ns(margin) + length.sample_ns if margin else 0
        duration_ns = _to_ns(seconds) + MARGINS_PER_RUN * margin_ns
        return RunPlan(replace(length, duration_ns=duration_ns), min_stall_ns, margin_ns)

    def _calibrate_link(self) -> None:
        """Grows `iters` until a run takes WARMUP_SECONDS / 2 and twice the latency."""
        self._is_calibrated = True
        iters, seconds = 1, min(self._run_warmup(1), self._run_warmup(1))
        is_latency_bound = self._is_pingpong or self._case.rate
        while iters == 1 or seconds < WARMUP_SECONDS / 2:
            iters = max(2 * iters, math.ceil(WARMUP_SECONDS * iters / seconds))
            seconds = self._run_warmup(iters)
        self._run_warmup(1)  # now with warm caches
        while not is_latency_bound and seconds < min(2 * self._latency, UNCALIBRATED_SECONDS):
            iters *= 4
            seconds = self._run_warmup(iters)
        if not is_latency_bound:
            without_ramp = (seconds - self._latency) / (iters - 1)
            self._seconds_per_iter = min(
                self._seconds_per_iter, max(without_ramp, seconds / iters / 2)
            )

    def _get_min_stall_ns(self) -> int:
        case = self._case
        completion_seconds = self._seconds_per_iter * (
            self._messages_per_completion if case.is_stream else 1
        )
        normal_gap = max(self._latency, completion_seconds, self._get_offered_gap_seconds())
        return _to_ns(max(MIN_STALL_SECONDS, STALL_TO_COMPLETION_RATIO * normal_gap))

    def _get_run_seconds(self, margin: float) -> float:
        case, seconds_per_iter = self._case, self._seconds_per_iter
        if case.rate:
            seconds = max(OFFERED_LOAD_SECONDS, MIN_STREAM_MESSAGES * seconds_per_iter)
        elif not self._is_calibrated:
            seconds = UNCALIBRATED_SECONDS
        elif self._is_pingpong:
            seconds = MIN_PINGPONG_ROUNDS * seconds_per_iter
        elif margin:  # a full send queue completes in one burst for each round trip
            completion_seconds = seconds_per_iter * self._messages_per_completion
            seconds = MIN_WINDOW_COMPLETIONS * max(completion_seconds, self._latency)
        else:  # a run starts and ends with an empty link, which adds about one message's latency
            ramp_seconds = self._latency - seconds_per_iter
            seconds = max(ramp_seconds / MAX_RAMP_FRACTION, MIN_STREAM_MESSAGES * seconds_per_iter)
        if margin:
            seconds = max(seconds, MIN_WINDOW_SECONDS, WINDOW_TO_MARGIN_RATIO * margin)
        return min(max(seconds, MIN_RUN_SECONDS), MAX_CALIBRATED_SECONDS)

    def _get_margin_seconds(self) -> float:
        if not self._execution.is_concurrent:
            return 0.0
        clock_error_ns = max(flow.source.worker.clock.error_ns for flow in self._flows)
        return max(self._min_margin, self._latency, self._seconds_per_iter, clock_error_ns / 1e9)

    def _get_iteration_limit(self, seconds: float) -> int:
        """Limits a short stream, since a full send queue could take much longer to drain."""
        case = self._case
        if case.duration or not self._is_calibrated or self._execution.is_concurrent:
            return 0
        iters = math.ceil(seconds / self._seconds_per_iter)
        return iters if case.is_stream and iters < 2 * case.tx_depth else 0

    def _get_offered_gap_seconds(self) -> float:
        case = self._case
        if not case.rate:
            return 0.0
        message_count = case.qps * max(case.post_list, case.cq_mod)
        return message_count / case.rate.get_messages_per_second(case.size)

    def _build_length(self, seconds: float, iters: int) -> RunLength:
        sample_seconds = max(
            min(seconds / SAMPLES_PER_RUN, MAX_SAMPLE_SECONDS),
            min(OFFERED_LOAD_SAMPLE_SECONDS, seconds / BATCH_COUNT) if self._case.rate else 0,
            MIN_SAMPLE_SECONDS,
            min(len(self._flows) / MAX_SAMPLES_PER_SECOND, seconds / REPORTS_PER_INTERVAL),
        )
        interval_step = (self._case.interval_seconds or math.inf) / REPORTS_PER_INTERVAL
        return RunLength(
            iters=iters,
            sample_ns=_to_ns(min(sample_seconds, interval_step)),
            report_ns=_to_ns(min(MAX_REPORT_SECONDS, max(interval_step, MAX_SAMPLE_SECONDS))),
        )

    def _run_warmup(self, iters: int) -> float:
        """Runs `iters` unrecorded iterations, and returns the slowest flow's time in seconds."""
        run_number = next(self._run_numbers)
        if self._case.verify == "every":
            self._execution.fill_buffers(run_number, "warm up")
        samples = self._run_sampled(run_number, iters)
        self.warmup_iters += iters
        meters = (samples[flow.source][flow.thread_index].sent for flow in self._flows)
        seconds = max(1, *(meter.last_ns - meter.first_ns for meter in meters)) / 1e9
        self._seconds_per_iter = min(self._seconds_per_iter or math.inf, seconds / iters)
        if iters == 1:
            self._latency = min(self._latency or math.inf, seconds)
        return seconds

    def _run_sampled(self, run_number: int, iters: int) -> Samples:
        """A run starts when the warm-up ends, so it would miss a stall that delayed the warm-up."""
        waits_ns: dict[EndpointState, int] = {}
        pauses_ns: Counter[EndpointState] = Counter()

        def handle_report(endpoint: EndpointState, report: SampleReport) -> None:
            for sample in report.samples:
                waits_ns[endpoint] = max(waits_ns.get(endpoint, 0), sample.stall_ns)
                pauses_ns[endpoint] += sample.off_cpu_ns + sample.yielded_ns

        self._execution.on_samples = handle_report
        sample_ns = _to_ns(MAX_REPORT_SECONDS) * self._is_calibrated
        length = RunLength(iters=iters, sample_ns=sample_ns, report_ns=sample_ns)
        samples = self._execution.run(run_number, length, is_warmup=True)
        for flow in self._flows:
            wait_ns = waits_ns.get(flow.source, 0) - pauses_ns[flow.target]
            self._longest_wait_ns = max(self._longest_wait_ns, wait_ns)
        return samples


def _to_ns(seconds: float) -> int:
    return round(seconds * 1e9)
