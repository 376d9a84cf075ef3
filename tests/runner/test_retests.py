"""Which jobs a run retests, and what it keeps of them. The measurements are scripted."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from tests.support.record_factory import (
    make_all_pairs_results,
    make_stream_result,
    make_unmeasured_result,
    write_record,
)
from verbs_cffi.coordinator import run as run_module
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.results.regression import RegressionChecker
from verbs_cffi.scenario import load_jobs


class Interrupted(BaseException):
    pass


@pytest.fixture
def start_run(tmp_path, monkeypatch):
    """A function that measures one job with `run_job` replaced, and returns the Run."""
    monkeypatch.setattr(run_module, "RETEST_DELAYS", (0, 0, 0, 0))

    def measure_job(scenario, baseline_rows, run_job, pool=None):
        monkeypatch.setattr(run_module, "run_job", run_job)
        baseline = write_record(tmp_path / "old.jsonl", *baseline_rows, emulated=True)
        checker = RegressionChecker.open(baseline=baseline, emulated=True, case_count=1)
        (job,) = load_jobs([scenario])
        pool = pool or Mock(emulated=True, launch_workers=lambda hosts: [])
        run = run_module.Run(pool, [job], checker)
        run.measure_job(job, lambda row: None)
        return run

    return measure_job


def make_retest_mock(*speeds):
    return Mock(side_effect=[[make_stream_result(speed)] for speed in speeds])


@pytest.mark.parametrize(
    ("speeds", "kind"), [((95,), "same"), ((22, 22, 95), "inconclusive"), ((22,) * 5, "slower")]
)
def test_retests_end_when_one_is_not_slow_and_keep_the_missed_limit(start_run, speeds, kind):
    scenario = {"pattern": "stream", "expect": {"bandwidth": {"min": "40Mbit/s"}}}
    run = start_run(scenario, [make_stream_result(95)], make_retest_mock(*speeds))
    run.retest_slow_cases(lambda row: None)
    (row,) = run.results
    assert (row.mbit_s, *(retest.mbit_s for retest in row.retests)) == speeds
    assert (row.verdict.kind, bool(row.missed)) == (kind, speeds[0] < 40)


@pytest.mark.parametrize("retest", [[make_unmeasured_result("failed", "crash")], OSError("crash")])
def test_failed_retest_fails_the_row(start_run, retest):
    run_job = Mock(side_effect=[[make_stream_result(22)], retest])
    run = start_run({"pattern": "stream"}, [make_stream_result(95)], run_job)
    run.retest_slow_cases(lambda row: None)
    (row,) = run.results
    assert (row.status, row.mbit_s, len(row.retests)) == ("failed", 22, 1)
    assert "crash" in row.reason


def test_only_the_hosts_of_a_slow_flow_are_retested(start_run):
    measured_hosts = []

    def run_job(pool, job):
        measured_hosts.append("".join(host.name for host in job.hosts))
        return make_all_pairs_results(
            measured_hosts[-1], lambda *ends: 22 if ends == ("b", "d") else 95
        )

    scenario = {"hosts": {name: {} for name in "abcd"}, "topology": "all_pairs"}
    run = start_run(scenario, make_all_pairs_results("abcd", lambda *ends: 95), run_job)
    run.retest_slow_cases(lambda row: None)
    assert measured_hosts == ["abcd", *["bd"] * 4]
    assert [row.flow for row in run.results if row.retests] == ["b -> d"]


def test_interrupt_keeps_a_partial_retest_without_counting_it(start_run):
    def iter_interrupted_rows():
        yield replace(make_stream_result(95), partial=True)
        raise Interrupted

    run_job = Mock(side_effect=[[make_stream_result(22)], iter_interrupted_rows()])
    run = start_run({"pattern": "stream"}, [make_stream_result(95)], run_job)
    with pytest.raises(Interrupted):
        run.retest_slow_cases(lambda row: None)
    assert [(row.verdict.kind, len(row.retests)) for row in run.results] == [("slower", 1)]


def test_interrupt_ends_the_delay(start_run, monkeypatch):
    run = start_run({"pattern": "stream"}, [make_stream_result(95)], make_retest_mock(22))
    monkeypatch.setattr(run_module, "RETEST_DELAYS", (1000,))
    run._pool.check_interrupt.side_effect = Interrupted
    with pytest.raises(Interrupted):
        run.retest_slow_cases(lambda row: None)


@pytest.mark.slow
def test_delay_longer_than_the_timeout_does_not_fail_the_retest(start_run, monkeypatch):
    real_run_job = run_module.run_job

    def run_job(pool, job):
        for row in real_run_job(pool, job):
            yield make_stream_result(22, status=row.status, reason=row.reason)

    with WorkerPool(emulated=True) as pool:
        scenario = {"iters": 20, "repeat": 1, "timeout": "1s"}
        run = start_run(scenario, [make_stream_result(95)], run_job, pool)
        monkeypatch.setattr(run_module, "RETEST_DELAYS", (1.5,))
        run.retest_slow_cases(lambda row: None)
    assert [(row.status, row.measurements) for row in run.results] == [("ok", 2)]


def test_soak_test_is_not_retested(start_run):
    scenario = {"pattern": "stream", "duration": "12h"}
    run = start_run(scenario, [make_stream_result(95)], make_retest_mock(22))
    run.retest_slow_cases(lambda row: None)
    assert [(row.verdict.kind, row.retests) for row in run.results] == [("slower", ())]
