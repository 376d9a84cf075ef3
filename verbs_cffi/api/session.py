"""`run_scenarios`, and the session that keeps workers alive between runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Event, RLock
from typing import Self, TypedDict, Unpack

from verbs_cffi.api.execution import PlanExecutor, RunObserver
from verbs_cffi.api.plan import RunPlan, load_jobs, plan_run
from verbs_cffi.api.records import RunRecord, StrPath
from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.result import Result
from verbs_cffi.scenario import Source


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `Session.run_scenarios`."""

    overrides: Sequence[str]
    only: Sequence[str]
    device: str | None
    baseline: StrPath | None
    history_directory: StrPath | None
    threshold_percent: float | None
    accept: bool
    tags: Mapping[str, str] | None
    cross_check: bool
    on_result: Callable[[Result], None] | None
    on_interval: Callable[[Result], None] | None
    cancel: Event | None


class Session:
    """Keeps worker processes, open devices and registered memory between runs.

    Any thread may use a session; concurrent runs are serialized. `on_stderr` receives the
    workers' standard error, which is otherwise discarded.
    """

    def __init__(self, *, on_stderr: Callable[[bytes], None] | None = None) -> None:
        self._pool = WorkerPool(on_stderr=on_stderr)
        self._is_closed = False
        self._lock = RLock()
        self._is_running = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run_scenarios(
        self,
        sources: Source | Iterable[Source],
        *,
        overrides: Sequence[str] = (),
        only: Sequence[str] = (),
        device: str | None = None,
        baseline: StrPath | None = None,
        history_directory: StrPath | None = None,
        threshold_percent: float | None = None,
        accept: bool = False,
        tags: Mapping[str, str] | None = None,
        cross_check: bool = False,
        on_result: Callable[[Result], None] | None = None,
        on_interval: Callable[[Result], None] | None = None,
        cancel: Event | None = None,
    ) -> RunRecord:
        """Runs every case of `sources`: scenario files, or mappings with the same content.

        Invalid input raises ScenarioError, SetupError or RecordError before anything runs. A case
        that fails is a row of the record, not an exception.
        """
        plan = plan_run(
            load_jobs(sources, overrides=overrides, only=only, device=device),
            baseline=_convert_path("baseline", baseline),
            history_directory=_convert_path("history_directory", history_directory),
            threshold_percent=threshold_percent,
            accept=accept,
            is_filtered=bool(only),
            tags=check_tags(tags or {}),
        )
        observer = _CallbackObserver(on_result, on_interval, cancel)
        return self.run_plan(plan, observer, cross_check=cross_check)

    def run_plan(self, plan: RunPlan, observer: RunObserver, *, cross_check: bool) -> RunRecord:
        with self._acquire_pool():
            if self._is_closed:
                raise SetupError("the session is closed")
            return PlanExecutor(self._pool, plan, observer, cross_check=cross_check).execute_plan()

    @contextmanager
    def _acquire_pool(self) -> Iterator[None]:
        """Waits for another thread's run to end."""
        with self._lock:
            if self._is_running:
                raise SetupError("a callback cannot use the session whose run has called it")
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    def request_shutdown(self) -> None:
        """Lets the workers exit in the background, so that `close` has less to wait for."""
        self._is_closed = True
        self._pool.request_shutdown()

    def close(self) -> None:
        """Stops the workers, after another thread's run has ended. A second call does nothing."""
        with self._acquire_pool():
            self._is_closed = True
            self._pool.close()


def run_scenarios(sources: Source | Iterable[Source], **options: Unpack[RunOptions]) -> RunRecord:
    """Calls `Session.run_scenarios` on a new session, and closes it."""
    with Session() as session:
        return session.run_scenarios(sources, **options)


def _convert_path(name: str, path: StrPath | None) -> Path | None:
    if path == "":  # as from an unset variable; ignoring it would pass without a comparison
        raise SetupError(f"{name} is empty; pass a path, or None")
    return None if path is None else Path(path)


def check_tags(tags: Mapping[str, str]) -> Mapping[str, str]:
    """Returns `tags`. Raises SetupError for one that a record could not store."""
    for key, value in tags.items():
        if not (key and all(isinstance(text, str) and text.isprintable() for text in (key, value))):
            raise SetupError(f"tag {key!r}={value!r}: expected printable text, and a non-empty key")
    return tags


class _CallbackObserver(RunObserver):
    def __init__(
        self,
        on_result: Callable[[Result], None] | None,
        on_interval: Callable[[Result], None] | None,
        cancel: Event | None,
    ) -> None:
        self._on_result, self._on_interval, self._cancel = on_result, on_interval, cancel

    def on_interval(self, snapshot: Result) -> None:
        if self._on_interval:
            self._on_interval(snapshot)

    def on_result(self, result: Result) -> None:
        if self._on_result:
            self._on_result(result)

    def is_cancelled(self) -> bool:
        return bool(self._cancel and self._cancel.is_set())
