"""The progress bar. It is drawn only on a terminal, and by the coordinator's own thread."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from math import isinf
from typing import Final, Self

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
lazy from rich.table import Column

from verbs_cffi.model.job import Job
from verbs_cffi.model.keys import AUTO
from verbs_cffi.report.formatting import escape_unprintable

REFRESH_INTERVAL: Final = 1.0
"""In seconds. A shorter case is never disturbed by a refresh."""


class TimeEstimator:
    """Predicts a case's time as its `duration` plus the finished cases' mean excess over theirs."""

    def __init__(self, planned_seconds: Sequence[float]) -> None:
        self._planned_seconds = planned_seconds

    def estimate_remaining(
        self, finished_count: int, finished_seconds: float, current_seconds: float
    ) -> float | None:
        """Returns None if there is no estimate yet, and infinity with `duration: forever`."""
        finished = self._planned_seconds[:finished_count]
        pending = self._planned_seconds[finished_count:]
        if not pending or not (finished or pending[0]):
            return None
        excess = max(0.0, finished_seconds - sum(finished)) / max(1, finished_count)
        current = max(0.0, pending[0] + excess - current_seconds)
        return current + sum(pending[1:]) + excess * (len(pending) - 1)


class ProgressBar:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self._estimator = TimeEstimator(list(map(get_planned_seconds, jobs)))
        self._run_start = self._case_start = self._refresh_time = time.monotonic()
        self._finished_count = 0
        self._bar = _create_bar() if sys.stderr and sys.stderr.isatty() else None
        if self._bar:
            self._task = self._bar.add_task("", total=len(jobs), times="")

    def __enter__(self) -> Self:
        if self._bar:
            with suppress(OSError):  # a closed terminal must not abort the run
                self._bar.start()
                self._bar.console.show_cursor()  # SIGKILL would leave it hidden
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    @contextmanager
    def hide_bar(self) -> Iterator[None]:
        """Lines that are printed in this context appear above the bar."""
        self.__exit__()
        yield
        self.__enter__()

    def start_case(self, finished_count: int, description: str) -> None:
        if self._bar:
            self._finished_count, self._case_start = finished_count, time.monotonic()
            description = escape_unprintable(description)
            self._bar.update(self._task, completed=finished_count, description=description)
            self._draw_bar(self._bar)

    def refresh_if_due(self) -> None:
        if self._bar and time.monotonic() >= self._refresh_time + REFRESH_INTERVAL:
            self._draw_bar(self._bar)

    def _draw_bar(self, bar: Progress) -> None:
        self._refresh_time = now = time.monotonic()
        times = f"{timedelta(seconds=int(now - self._run_start))} elapsed"
        remaining = self._estimator.estimate_remaining(
            self._finished_count, self._case_start - self._run_start, now - self._case_start
        )
        if remaining is not None and isinf(remaining):
            times += ", until interrupted"
        elif remaining is not None:
            times += f", {timedelta(seconds=round(remaining))} remaining"
        with suppress(OSError):
            bar.update(self._task, times=times, refresh=True)


def get_planned_seconds(job: Job) -> float:
    repeat_count = 1 if job.case.repeat == AUTO else job.case.repeat
    return (job.case.duration_seconds or 0) * repeat_count


def _create_bar() -> Progress:
    return Progress(
        BarColumn(20),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[times]}"),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would take a core from the workers
        transient=True,
        redirect_stdout=False,
        expand=True,
    )
