"""Runs one job under its topology, and yields its result rows."""

from collections.abc import Iterator

from verbs_cffi.coordinator.case_id import TOTAL
from verbs_cffi.coordinator.errors import SkipError
from verbs_cffi.coordinator.execution.result_builder import build_unmeasured_result
from verbs_cffi.coordinator.execution.rounds import (
    RoundInterrupted,
    RoundResult,
    build_flow_results,
    build_pair_result,
    build_total_result,
    run_round,
)
from verbs_cffi.coordinator.planning.placement import get_job_hosts
from verbs_cffi.coordinator.planning.topology import iter_rounds
from verbs_cffi.coordinator.planning.validation import apply_defaults, find_invalid_reason
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Job
from verbs_cffi.model.result import Result
lazy from verbs_cffi.coordinator.fabric.runner import TopologyRunner


def run_job(pool: WorkerPool, job: Job) -> Iterator[Result]:
    """On cancellation, yields the partial rows of the round in progress, and then re-raises."""
    case = apply_defaults(job.case, pool.emulated, get_job_hosts(job))
    yielded_ids = set()
    try:
        for result in _measure_rows(pool, job, case):
            yielded_ids.add(result.id)
            yield result
    except RoundInterrupted as interruption:
        # An interrupted retest must not replace the row that it retests.
        partial_rows = _build_partial_rows(job, case, interruption.round_result)
        yield from (result for result in partial_rows if result.id not in yielded_ids)
        raise interruption.cause from None


def _measure_rows(pool: WorkerPool, job: Job, case: Case) -> Iterator[Result]:
    if reason := find_invalid_reason(case, get_job_hosts(job)):
        flow = None if case.topology == "pair" else TOTAL
        yield build_unmeasured_result(job, case, SkipError(reason), flow)
    elif case.topology == "pair":
        yield build_pair_result(job, run_round(pool, case, next(iter_rounds(job)), job))
    else:
        yield from TopologyRunner(pool, job, case).iter_results()


def _build_partial_rows(job: Job, case: Case, round_result: RoundResult) -> Iterator[Result]:
    if not (round_result.measurement or round_result.errors):
        return
    if case.topology == "pair":
        yield build_pair_result(job, round_result)
        return
    yield from (result for _, result in build_flow_results(job, round_result))
    if round_result.measurement and case.topology != "all_pairs":  # whose total needs all rounds
        yield build_total_result(job, case, round_result)
