"""Executes a plan on a worker pool, and reports its progress to an observer."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from verbs_cffi.api.errors import HistorySaveError, RunInterrupted
from verbs_cffi.api.plan import RunPlan
from verbs_cffi.api.records import RunRecord
from verbs_cffi.coordinator.case_id import describe_case
from verbs_cffi.coordinator.run import Run, check_job_limits
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.job import Job
from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.results.record import UNFINISHED, RecordError
lazy from verbs_cffi.api.history_writer import HistoryWriter
lazy from verbs_cffi.compat.perftest.cross_check import CrossCheck


class RunObserver:
    """Receives the events of a run, on the calling thread. The defaults do nothing."""

    def on_launch(self) -> None:
        """The workers are starting, so work done here adds no start-up time."""

    def on_start(self, header: Header) -> None:
        """The workers have started. `header` is that of a run which has not finished."""

    def on_progress(self, finished_count: int, description: str) -> None:
        """`finished_count` jobs have finished, and the described step begins."""

    def on_result(self, result: Result) -> None:
        """A row has finished. A retested row is reported again."""

    def on_interval(self, snapshot: Result) -> None:
        """An interval has ended. `snapshot` has the row's totals, and only the new interval."""

    def on_wait(self) -> None:
        """Called several times a second while the run waits for the workers."""

    def is_cancelled(self) -> bool:
        """Polled during every wait. True ends the run, and keeps the finished rows."""
        return False


class _Cancellation(BaseException):
    """Raised only at a wait, so never while a row is being written."""


class PlanExecutor:
    def __init__(
        self, pool: WorkerPool, plan: RunPlan, observer: RunObserver, *, cross_check: bool
    ) -> None:
        self._pool, self._plan, self._observer = pool, plan, observer
        self._cross_check = CrossCheck(pool) if cross_check else None
        self._run: Run | None = None
        self._history_writer = _create_history_writer(plan)
        self._finished_job_count = 0
        self._snapshots: dict[str, Result] = {}
        self._observer_error: Exception | None = None

    def execute_plan(self) -> RunRecord:
        try:
            with self._pool.reserve_for_run(
                self._plan.emulated, self._poll_observer, self._report_interval
            ):
                self._measure_jobs()
        except _Cancellation:
            record = self._finalize_record(is_interrupted=True)
        except KeyboardInterrupt:
            raise RunInterrupted(self._finalize_record(is_interrupted=True)) from None
        else:
            record = self._finalize_record(is_interrupted=False)
        if self._observer_error:
            raise self._observer_error
        return record

    def _poll_observer(self) -> None:
        self._observer.on_wait()
        if self._observer_error or self._observer.is_cancelled():
            raise _Cancellation

    def _measure_jobs(self) -> None:
        jobs, checker, observer = self._plan.jobs, self._plan.checker, self._observer
        self._run = run = Run(self._pool, jobs, checker, self._plan.tags)
        observer.on_launch()
        run.wait_for_hosts()
        # A comparison adds rows after the last case, so the case count cannot show its end.
        case_count = None if checker else len(jobs)
        header = replace(self._build_header(UNFINISHED), case_count=case_count)
        if self._history_writer:
            self._history_writer.append_header(header)
        observer.on_start(header)
        for index, job in enumerate(jobs):
            observer.on_progress(index, describe_case(job))
            run.measure_job(job, partial(self._report_result, job))
            self._finished_job_count += 1
        observer.on_progress(len(jobs), "retesting the slow cases")
        run.retest_slow_cases(partial(self._report_result, None))

    def _report_interval(self, snapshot: Result) -> None:
        if self._finished_job_count < len(self._plan.jobs):  # otherwise it is a retest
            snapshot = check_job_limits(self._plan.jobs[self._finished_job_count], snapshot)
        self._snapshots[snapshot.id] = snapshot
        if self._history_writer:
            self._history_writer.append_interval(snapshot)
        self._notify_observer(self._observer.on_interval, snapshot)

    def _notify_observer(self, callback: Callable[[Result], None], result: Result) -> None:
        """An exception ends the run, and is raised once the finished rows have been saved."""
        try:
            callback(result)
        except Exception as error:
            self._observer_error = self._observer_error or error

    def _report_result(self, job: Job | None, result: Result) -> None:
        try:
            if self._cross_check and job and not result.retests:
                self._cross_check.measure_job(job, result)
        finally:  # an interrupt must not lose the finished row
            result = self._annotate_result(result)
            if self._history_writer:
                self._history_writer.append_result(result)
            self._notify_observer(self._observer.on_result, result)

    def _annotate_result(self, result: Result) -> Result:
        return self._cross_check.annotate_result(result) if self._cross_check else result

    def _build_header(self, incomplete: str) -> Header:
        header = self._run.header if self._run else Header(emulated=self._plan.emulated)
        return replace(header, incomplete=incomplete)

    def _collect_results(self) -> tuple[Result, ...]:
        """Returns the finished rows, and the last snapshot of each row that did not finish."""
        results = self._run.results if self._run else []
        finished_ids = {result.id for result in results}
        unfinished = (row for row in self._snapshots.values() if row.id not in finished_ids)
        return (*map(self._annotate_result, results), *unfinished)

    def _finalize_record(self, *, is_interrupted: bool) -> RunRecord:
        checker = self._plan.checker
        progress = f"{self._finished_job_count} of {len(self._plan.jobs)} cases had finished"
        header = self._build_header(f"the run was interrupted; {progress}" * is_interrupted)
        record = Record(header=header, results=self._collect_results())
        if checker:
            is_partial = is_interrupted or self._plan.is_filtered
            record = checker.finalize_record(record, is_partial=is_partial)
        run_record = RunRecord(
            header=record.header,
            results=record.results,
            warnings=tuple(checker.history.warnings if checker else ()),
        )
        try:
            if self._history_writer:
                self._history_writer.finish_record(record)
        except RecordError as error:
            raise HistorySaveError(str(error), run_record) from error
        return run_record


def _create_history_writer(plan: RunPlan) -> HistoryWriter | None:
    if not (plan.checker and (directory := plan.checker.history_directory)):
        return None
    has_intervals = any(job.case.interval_seconds for job in plan.jobs)
    return HistoryWriter(directory, plan.checker.history.warnings.append, is_live=has_intervals)
