"""A run: measures and evaluates each job in order, then retests the cases that were slower."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Final

from msgspec.structs import replace

from verbs_cffi import __version__
from verbs_cffi.coordinator.case_id import TOTAL
from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.coordinator.execution.result_builder import build_unmeasured_result
from verbs_cffi.coordinator.job_runner import run_job
from verbs_cffi.coordinator.planning.placement import get_all_hosts
from verbs_cffi.coordinator.workers.pool import POLL_INTERVAL, WorkerPool
from verbs_cffi.model.job import Job
from verbs_cffi.model.result import Header, Result
from verbs_cffi.results.limits import apply_limits
from verbs_cffi.worker.errors import format_internal_error
lazy from verbs_cffi.results.regression import RegressionChecker
lazy from verbs_cffi.results.retest_policy import append_retest

type ResultCallback = Callable[[Result], None]
type _IndexesById = dict[str, int]
"""The indexes into `Run.results` of rows of one job."""

RETEST_DELAYS: Final = (0, 0, 3, 12)
"""Seconds before each retest pass. A burst of other load on a host or link can last that long."""
MAX_RETESTED_DURATION: Final = 60
"""Seconds. A longer case outlasts such a burst, and its retests would multiply a soak test."""
_HUB_TOPOLOGIES: Final = ("incast", "fan_out")


class Run:
    """The constructor launches the workers. `results` has the finished rows, also on interrupt."""

    def __init__(
        self,
        pool: WorkerPool,
        jobs: Sequence[Job],
        checker: RegressionChecker | None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._pool, self._checker, self._tags = pool, checker, dict(tags or {})
        self._emulated = pool.emulated
        self._start_time = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self._workers = pool.launch_workers(get_all_hosts(jobs))
        self.results: list[Result] = []
        self._measured_jobs: list[tuple[Job, _IndexesById]] = []

    def wait_for_hosts(self) -> None:
        self._pool.wait_for_handshakes(self._workers)

    @cached_property
    def header(self) -> Header:
        hosts = {
            worker.host.name: worker.handshake.metadata
            for worker in self._workers
            if worker.handshake
        }
        return Header(
            emulated=self._emulated,
            started=self._start_time,
            version=__version__,
            hosts=hosts,
            tags=self._tags,
        )

    def measure_job(self, job: Job, on_result: ResultCallback) -> None:
        """A topology yields a row again after it retests it; that version replaces the first."""
        self._pool.check_interrupt()
        indexes: _IndexesById = {}
        self._measured_jobs.append((job, indexes))
        for result in self._run_job(job):
            index = indexes.setdefault(result.id, len(self.results))
            self._store_result(index, check_job_limits(job, result), on_result)

    def retest_slow_cases(self, on_result: ResultCallback) -> None:
        """Call after all jobs: noise is pooled across them, and a disturbance has time to end."""
        if not self._checker:
            return
        self.results = self._checker.compare_results(self.results, self.header)
        for delay in RETEST_DELAYS:
            pending = [
                (job, indexes, slow_indexes)
                for job, indexes in self._measured_jobs
                if (job.case.duration_seconds or 0) <= MAX_RETESTED_DURATION
                and (slow_indexes := self._select_slow_rows(self._checker, indexes))
            ]
            if pending:
                self._sleep_interruptibly(delay)
            for job, indexes, slow_indexes in pending:
                slow_rows = [self.results[index] for index in slow_indexes.values()]
                for retest_job, case_ids in _plan_retests(job, slow_rows):
                    self._retest_rows(retest_job, case_ids, indexes, on_result)

    def _select_slow_rows(self, checker: RegressionChecker, indexes: _IndexesById) -> _IndexesById:
        return {key: i for key, i in indexes.items() if checker.needs_retest(self.results[i])}

    def _sleep_interruptibly(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._pool.check_interrupt()
            time.sleep(POLL_INTERVAL)

    def _retest_rows(
        self, job: Job, case_ids: set[str], indexes: _IndexesById, on_result: ResultCallback
    ) -> None:
        """A failure is recorded on its own row, or else on the rows that it left unmeasured."""
        remaining_ids, failure = set(case_ids), None

        def record_retest(case_id: str, retest: Result) -> None:
            index = indexes[case_id]
            self._store_result(index, append_retest(self.results[index], retest), on_result)

        for retest in self._run_job(job):
            failure = failure if retest.status == "ok" else retest
            is_new_failure = (
                retest.status == "failed"
                and retest.id in indexes
                and self.results[indexes[retest.id]].status == "ok"
            )
            if retest.id in remaining_ids or is_new_failure:
                remaining_ids.discard(retest.id)
                record_retest(retest.id, retest)
        if failure:
            for case_id in sorted(remaining_ids):
                record_retest(case_id, failure)

    def _run_job(self, job: Job) -> Iterator[Result]:
        """An internal error fails only the current case; the run continues."""
        try:
            yield from run_job(self._pool, job)
        except Exception as error:
            reason = format_internal_error(error)
            self._pool.terminate_workers(reason)
            flow = None if job.case.topology == "pair" else TOTAL
            yield build_unmeasured_result(job, job.case, CaseError(reason), flow)

    def _store_result(self, index: int, result: Result, on_result: ResultCallback) -> None:
        if self._checker:
            result = self._checker.compare_result(result, self.header)
        self.results[index : index + 1] = [result]
        on_result(result)


def _plan_retests(job: Job, slow_rows: Sequence[Result]) -> list[tuple[Job, set[str]]]:
    """Returns the jobs that retest `slow_rows`, each with the ids of the rows that it retests.

    Only the host pairs of slow flows are measured, unless the flows share a hub or are so many
    that the whole job is faster. A total is retested once none of its flows explains it.
    """
    ids_by_hosts: dict[frozenset[str], set[str]] = {}
    for row in slow_rows:
        if row.flow not in (None, TOTAL):
            ids_by_hosts.setdefault(frozenset(end.host for end in row.ends), set()).add(row.id)
    round_count = len(job.hosts) if job.case.topology == "all_pairs" else len(job.hosts) // 2
    if job.case.topology in _HUB_TOPOLOGIES or not 0 < len(ids_by_hosts) <= round_count:
        return [(job, {row.id for row in slow_rows})]
    return [
        (replace(job, hosts=tuple(host for host in job.hosts if host.name in names)), case_ids)
        for names, case_ids in ids_by_hosts.items()
    ]


def check_job_limits(job: Job, result: Result) -> Result:
    has_limits = job.limits and _should_check_limits(job, result)
    return apply_limits(result, job.limits) if has_limits else result


def _should_check_limits(job: Job, result: Result) -> bool:
    """Limits apply to the total if the flows share the hub's link, and otherwise to each flow."""
    if result.flow is None or (result.flow == TOTAL and result.status != "ok"):
        return True
    return (result.flow == TOTAL) == (job.case.topology in _HUB_TOPOLOGIES)
