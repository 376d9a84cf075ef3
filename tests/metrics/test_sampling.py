"""Discards, stop rules and intervals, on synthetic samples."""

import time
from types import SimpleNamespace

import pytest

from verbs_cffi.coordinator.execution.connection import Connection
from verbs_cffi.coordinator.execution.flows import list_flows
from verbs_cffi.coordinator.execution.intervals import MAX_INTERVALS, IntervalLog
from verbs_cffi.coordinator.execution.recorder import Recorder
from verbs_cffi.coordinator.execution.stop_rules import Progress, select_stop_rule
from verbs_cffi.coordinator.execution.timeline import RunPlan
from verbs_cffi.coordinator.planning.topology import Pair
from verbs_cffi.coordinator.workers.clock import Clock
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.measurement import Interval
from verbs_cffi.model.protocol import RunLength, SampleReport
from verbs_cffi.model.sample import Histogram, TrafficSample

MS = 1_000_000
CLEAN = {"ms": 1, "count": 100}


class FakeWorker:
    clock = Clock()


def build_samples(start_ns, descriptions):
    for description in descriptions:
        fields = dict(description)
        duration_ns = fields.pop("ms") * MS
        latency = Histogram(
            count=1,
            sum=duration_ns,
            min=duration_ns,
            max=duration_ns,
            sum_squares=0,
            buckets=(duration_ns, 1),
        )
        end_ns = start_ns + duration_ns
        yield TrafficSample(start_ns=start_ns, end_ns=end_ns, latency_ns=latency, **fields)
        start_ns = end_ns


def record_run(client_threads, server_threads=(), start_ms=(0, 0), **keys):
    """Each thread is a list of sample descriptions. Without a server's, the target is passive."""
    thread_count = len(client_threads)
    op = "send" if server_threads else "read"
    case = Case(op=op, threads=thread_count, qps=thread_count, **keys)
    pair = Pair(client=Host(name="client"), server=Host(name="server"))
    connection = Connection(pair, case, FakeWorker(), FakeWorker())
    execution = SimpleNamespace(case=case, counters={})
    recorder = Recorder(execution, list_flows([connection]), None, has_separate_repeats=False)
    length = RunLength(duration_ns=43 * MS, sample_ns=MS)
    timeline = recorder.begin_run(1, RunPlan(length, 5 * MS, MS * (thread_count > 1)))
    origin_ns = time.monotonic_ns()
    for endpoint, threads in (
        (connection.client, client_threads),
        (connection.server, server_threads),
    ):
        for index, descriptions in enumerate(threads):
            samples = tuple(build_samples(origin_ns + start_ms[index] * MS, descriptions))
            report = SampleReport(
                run_number=1, endpoint_index=0, thread_index=index, samples=samples, is_last=True
            )
            execution.on_samples(endpoint, report)
    return recorder.get_measurement(), timeline


def build_samples_around(**fields):
    return [CLEAN] * 10 + [{"count": 100, **fields}] + [CLEAN] * 10


def test_slow_sample_without_evidence_counts():
    measurement, _ = record_run([build_samples_around(ms=4)])
    assert (measurement.flows[0].traffic.elapsed_ns, measurement.discarded) == (24 * MS, {})


def test_paused_sample_is_excluded_from_totals_and_histogram():
    measurement, _ = record_run([build_samples_around(ms=4, off_cpu_ns=3 * MS)])
    (flow,) = measurement.flows
    assert (flow.traffic.elapsed_ns, flow.totals.latency_ns.maximum) == (20 * MS, MS)
    assert (measurement.discarded, measurement.is_cpu_limited) == ({"off_cpu": 1}, False)


def test_own_yield_is_no_evidence():
    measurement, _ = record_run([build_samples_around(ms=4, yielded_ns=3 * MS)])
    assert (measurement.discarded, measurement.is_cpu_limited) == ({}, True)


@pytest.mark.parametrize(("pause_ms", "stall_ms", "counted_ms"), [(66, 1, 20), (3, 64, 88)])
def test_paused_peer_excuses_only_as_much_stall_as_it_explains(pause_ms, stall_ms, counted_ms):
    measurement, _ = record_run(
        [build_samples_around(ms=68, stall_ns=67 * MS)],
        [build_samples_around(ms=68, off_cpu_ns=pause_ms * MS)],
    )
    (flow,) = measurement.flows
    assert (flow.longest_stall_ns, flow.traffic.elapsed_ns) == (stall_ms * MS, counted_ms * MS)
    assert not measurement.is_cpu_limited


def test_without_enough_clean_samples_all_count_and_the_row_is_cpu_limited():
    measurement, _ = record_run([[CLEAN | {"off_cpu_ns": MS // 2}] * 20 + [CLEAN]])
    assert (measurement.discarded, measurement.is_cpu_limited) == ({}, True)


def test_discards_do_not_overweight_stalls():
    stall = {"ms": 100, "count": 0, "stall_ns": 100 * MS}
    measurement, _ = record_run([[CLEAN, CLEAN | {"off_cpu_ns": MS // 10}, stall] * 5])
    assert measurement.flows[0].traffic[:3] == (1000, 0, 510 * MS)


def test_explicit_iters_discards_nothing():
    measurement, _ = record_run([build_samples_around(ms=4, off_cpu_ns=3 * MS)], iters=2100)
    assert (measurement.flows[0].traffic.completed, measurement.is_cpu_limited) == (2100, True)


def test_flow_that_had_the_link_to_itself_does_not_inflate_the_total():
    paused = [CLEAN] * 10 + [{"ms": 10, "count": 0, "off_cpu_ns": 10 * MS}] + [CLEAN] * 23
    other = [CLEAN] * 10 + [CLEAN | {"count": 200}] * 10 + [CLEAN] * 23
    measurement, _ = record_run([paused, other])
    assert [flow.traffic[:3] for flow in measurement.flows] == [(3000, 0, 30 * MS)] * 2


def test_sample_that_overlaps_a_pause_of_another_flow_is_discarded_whole():
    paused = [CLEAN] * 10 + [{"ms": 4, "count": 0, "off_cpu_ns": 4 * MS}] + [CLEAN] * 29
    other = [CLEAN] * 8 + [{"ms": 8, "count": 1200}] + [CLEAN] * 27
    measurement, _ = record_run([paused, other])
    assert [flow.traffic[:3] for flow in measurement.flows] == [(3200, 0, 32 * MS)] * 2


@pytest.mark.parametrize("evidence", ["off_cpu_ns", "yielded_ns"])
def test_pause_across_an_edge_of_the_window_does_not_inflate_the_total(evidence):
    """The link carries 200 messages in each ms. The window ends at 41 ms, inside the pause."""
    busy = {"ms": 1, "count": 100, evidence: 1}
    paused = [busy] * 30 + [{"ms": 20, "count": 1000, evidence: 10 * MS}]
    other = [busy] * 30 + [CLEAN | {"count": 200}] * 10 + [busy] * 10
    measurement, _ = record_run([paused, other])
    rate = sum(flow.traffic.completed / flow.traffic.elapsed_ns for flow in measurement.flows)
    assert 199 < rate * MS <= 200.001


def test_late_start_shortens_the_window_or_rejects_the_run():
    threads = [[CLEAN] * 43] * 2
    measurement, timeline = record_run(threads, start_ms=(0, 6))
    assert timeline.late_slot_count == 5
    assert [flow.totals.latency_ns.count for flow in measurement.flows] == [35, 35]
    measurement, timeline = record_run(threads, start_ms=(0, 30))
    assert (measurement, timeline.late_slot_count) == (None, 40)


@pytest.mark.parametrize(
    ("progress", "is_checked", "expected"),
    [
        (Progress(1, 0.005, 0.005, 0.5), False, "precise"),
        (Progress(1, 0.005, 0.005, 2.0), False, 0.005),
        (Progress(2, 0.015, 0.015, 2.0), False, "budget"),
        (Progress(2, 0.015, 0.015, 0.5, is_cpu_limited=True), False, 0.025),
        (Progress(1, 0.01, 0.01, 0.5, is_suspect=True), False, 1.089),
        (Progress(4, 0.1, 0.1, 0.5, has_trend=True), False, 0.1),
        (Progress(1, 0.005, 0.005, 0.5, is_disturbed=True), False, 2.995),
        (Progress(2, 3.0, 3.0, 9.0, is_disturbed=True), False, "budget"),
        (Progress(1, 0.3, 0.15, 0.5), True, 0.22),
        (Progress(1, 0.3, 0.25, 0.5), True, "precise"),
    ],
)
def test_automatic_length(progress, is_checked, expected):
    rule = select_stop_rule(Case(), is_checked=is_checked, shares_real_links=False)
    assert rule.select_next_step(progress) == pytest.approx(expected)


def test_concurrent_flows_on_a_real_device_run_for_a_second():
    assert select_stop_rule(Case(), is_checked=False, shares_real_links=True).min_run_seconds >= 1


@pytest.mark.parametrize(("duration", "expected"), [(0.5, 5), (1.0, 1), ("forever", 1)])
def test_long_duration_is_one_repeat(duration, expected):
    rule = select_stop_rule(Case(duration=duration), is_checked=True, shares_real_links=False)
    assert rule.run_count == expected


def test_merged_intervals_keep_the_total_and_the_worst_values():
    log, count = IntervalLog(), 2 * MAX_INTERVALS + 3
    for index in range(count):
        mbit_s, stall = (0.0, 0.9) if index == 77 else (100.0, 0.0)
        log.append_interval(Interval(time="", seconds=1.0, mbit_s=mbit_s, stall_seconds=stall))
    assert len(log.intervals) <= MAX_INTERVALS
    assert sum(part.mbit_s * part.seconds for part in log.intervals) == 100 * (count - 1)
    assert max(part.stall_seconds for part in log.intervals) == 0.9
    assert min(part.lowest_mbit_s for part in log.intervals) == 0
