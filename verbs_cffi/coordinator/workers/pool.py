"""Pool of worker processes. Sends requests concurrently; every wait has a timeout."""

import selectors
import time
from _thread import allocate_lock
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Final, NamedTuple, Self

from verbs_cffi.coordinator.workers.launchers import build_group_commands
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model.host import Host
from verbs_cffi.model.protocol import ErrorResponse, Request
from verbs_cffi.model.result import Result
from verbs_cffi.model.units import format_time
from verbs_cffi.worker.host.system import raise_descriptor_limit
lazy from verbs_cffi.coordinator.workers.multiplexer import Multiplexer

POLL_INTERVAL: Final = 0.05
"""Seconds between checks for an interrupt. All other times in this module are in seconds too."""
_MAX_HEARTBEAT_INTERVAL: Final = 0.25
_START_TIMEOUT_PER_WORKER: Final = 0.5
"""Added to the launcher's `start_timeout`, because concurrent launches compete for CPUs."""
_MAX_START_ATTEMPTS: Final = 2
_SHUTDOWN_TIMEOUT: Final = 2.0


class WorkerFailure(NamedTuple):
    worker: WorkerProcess
    error: ErrorResponse


class WorkerPool:
    """Starts each host's worker on demand, and keeps it until the pool is closed.

    Any thread may use the pool, one at a time. `check_interrupt` is called during every wait, and
    may raise to cancel the run. `on_stderr` receives what workers write after their handshake.
    """

    def __init__(
        self,
        emulated: bool = False,
        check_interrupt: Callable[[], None] = lambda: None,
        on_stderr: Callable[[bytes], None] | None = None,
    ) -> None:
        raise_descriptor_limit()
        self.emulated, self.check_interrupt = emulated, check_interrupt
        self.on_interval: Callable[[Result], None] = lambda _: None
        """Receives a snapshot of each row at each `interval`: the totals and the new interval."""
        self.stalled_links: set[Hashable] = set()
        """The links that stalled in their latest case of this run."""
        self._on_stderr = on_stderr
        self._selector = selectors.DefaultSelector()
        self._workers: dict[Hashable, WorkerProcess] = {}
        self._failed_start_counts: Counter[Hashable] = Counter()
        self._run_lock = allocate_lock()  # a threading.Lock, without the time to import threading

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Shuts down all workers. A second call does nothing."""
        self._shut_down_workers(self._workers.values())
        self._workers.clear()
        self._selector.close()

    @contextmanager
    def reserve_for_run(
        self,
        emulated: bool,
        check_interrupt: Callable[[], None] = lambda: None,
        on_interval: Callable[[Result], None] = lambda _: None,
    ) -> Iterator[None]:
        """Gives one run exclusive use of a pool that serves several; blocks during another run.

        Workers that have exited or failed to start are launched again, and ports are reopened.
        On exit, workers that a cancelled run left in the middle of a case are shut down.
        """
        with self._run_lock:
            previous_settings = self.emulated, self.check_interrupt, self.on_interval
            self.on_interval = on_interval
            self.emulated, self.check_interrupt = emulated, check_interrupt
            try:
                self._discard_stale_state()
                yield
            finally:
                self.emulated, self.check_interrupt, self.on_interval = previous_settings
                self._shut_down_workers([w for w in self._workers.values() if w.is_busy])

    @contextmanager
    def limit_waits(self, seconds: float) -> Iterator[None]:
        """Ignores a pending cancellation, and instead raises TimeoutError after `seconds`."""
        previous_check, deadline = self.check_interrupt, time.monotonic() + seconds

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        self.check_interrupt = check_deadline
        try:
            yield
        finally:
            self.check_interrupt = previous_check

    def request_shutdown(self) -> None:
        """Lets the workers begin to exit, without waiting. Only `close` may follow."""
        for worker in self._workers.values():
            worker.request_shutdown()

    def terminate_workers(self, reason: str) -> None:
        """Terminates the running workers, if their state is unknown. A launch replaces them."""
        for worker in self._workers.values():
            if worker.handshake:
                worker.terminate(reason)

    def launch_workers(self, hosts: Iterable[Host]) -> list[WorkerProcess]:
        """Returns each host's worker without waiting for its handshake. Replaces exited workers."""
        self._poll_streams(0)
        new_workers: list[WorkerProcess] = []
        workers = [self._ensure_worker(host, new_workers) for host in hosts]
        self._start_workers(new_workers)
        return workers

    def wait_for_handshakes(self, workers: Collection[WorkerProcess]) -> list[WorkerFailure]:
        """Waits for the workers that are still starting, and returns all that have exited."""
        starting = [worker for worker in workers if not worker.handshake]
        extra_seconds = _START_TIMEOUT_PER_WORKER * len(starting)
        self._wait_for_workers(
            starting,
            is_ready=lambda worker: bool(worker.handshake),
            get_timeout=lambda worker: worker.launcher.start_timeout + extra_seconds,
            grace_period=None,
        )
        return [_get_failure(worker) for worker in workers if worker.exit_reason]

    def send_requests(
        self,
        requests: Mapping[WorkerProcess, Request],
        timeout: float,
        grace_period: float | None = None,
        monitored: Iterable[WorkerProcess] = (),
    ) -> list[WorkerFailure]:
        """Waits until each worker's `response` is set, and returns the failures, earliest first.

        A worker is terminated after `timeout` without a heartbeat. After the first failure, the
        wait ends within `grace_period`, unless that is None. The `monitored` workers have already
        responded, but can still exit or report an error.
        """
        for worker, request in requests.items():
            worker.send_request(request, min(_MAX_HEARTBEAT_INTERVAL, timeout / 4))
        failed = self._wait_for_workers(
            dict.fromkeys((*requests, *monitored)),
            is_ready=lambda worker: bool(worker.response),
            get_timeout=lambda _: timeout,
            grace_period=grace_period,
        )
        return list(map(_get_failure, failed))

    def _ensure_worker(self, host: Host, new_workers: list[WorkerProcess]) -> WorkerProcess:
        """Appends a worker that it creates to `new_workers`, without starting it."""
        key = self._build_worker_key(host)
        worker = self._workers.get(key)
        if worker and worker.needs_replacement:
            worker.terminate("the worker was replaced, because a node of its group is unresponsive")
        if worker and worker.exit_reason:
            failure_count = 0 if worker.handshake else self._failed_start_counts[key] + 1
            self._failed_start_counts[key] = failure_count
            if failure_count < _MAX_START_ATTEMPTS:
                worker = None
        if not worker:
            worker = WorkerProcess(host, self._selector, self._on_stderr)
            new_workers.append(worker)
            self._workers[key] = worker
        worker.host = host  # its placement keys may differ between jobs
        return worker

    def _start_workers(self, workers: list[WorkerProcess]) -> None:
        ungrouped = dict(enumerate(workers))
        for group in build_group_commands([worker.host for worker in workers], self.emulated):
            with suppress(OSError, ValueError):  # each host's own command reports the failure
                for index, member in zip(group.workers, Multiplexer(group).members, strict=True):
                    ungrouped.pop(index).start(self.emulated, member)
        for worker in ungrouped.values():
            worker.start(self.emulated)

    def _build_worker_key(self, host: Host) -> Hashable:
        """Hosts with equal keys share a worker."""
        launcher_value = host.launcher_key and getattr(host, host.launcher_key)
        environment = tuple(host.env.items())
        return self.emulated, host.name, host.launcher_key, launcher_value, host.python, environment

    def _discard_stale_state(self) -> None:
        """Removes the workers that have exited, and the port data cached by an earlier run."""
        for worker in self._workers.values():
            worker.detect_exit()
            worker.ports.clear()
        self._workers = {
            key: worker for key, worker in self._workers.items() if not worker.exit_reason
        }
        self._failed_start_counts.clear()
        self.stalled_links.clear()

    def _shut_down_workers(self, workers: Collection[WorkerProcess]) -> None:
        for worker in workers:
            worker.request_shutdown()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
        for worker in workers:
            while worker.handshake and not worker.exit_reason and time.monotonic() < deadline:
                self._poll_streams(POLL_INTERVAL)
            worker.terminate("the worker was shut down")

    def _wait_for_workers(
        self,
        workers: Collection[WorkerProcess],
        is_ready: Callable[[WorkerProcess], bool],
        get_timeout: Callable[[WorkerProcess], float],
        grace_period: float | None,
    ) -> list[WorkerProcess]:
        """Returns the workers that failed, in the order of failure."""
        pending = set(workers)
        failed: dict[WorkerProcess, None] = {}
        updated: Collection[WorkerProcess] = workers
        now = time.monotonic()
        next_liveness_check, deadline = now + POLL_INTERVAL, float("inf")
        while True:
            for worker in updated:
                if worker in workers and (worker.exit_reason or is_ready(worker)):
                    pending.discard(worker)
                    if worker.exit_reason or isinstance(worker.response, ErrorResponse):
                        failed[worker] = None
            if failed and grace_period is not None:
                deadline = min(deadline, now + grace_period)
            if not pending or now >= deadline:
                return list(failed)
            self.check_interrupt()
            updated = self._poll_streams(POLL_INTERVAL)
            if (now := time.monotonic()) > next_liveness_check:
                next_liveness_check = now + POLL_INTERVAL
                updated += self._poll_streams(0)  # the coordinator itself may have been suspended
                for worker in pending:
                    worker.retry_start_if_due()
                    timeout = get_timeout(worker)
                    if not is_ready(worker) and now > worker.last_activity_time + timeout:
                        worker.terminate(_describe_timeout(worker, timeout))
                        updated.append(worker)

    def _poll_streams(self, timeout: float) -> list[WorkerProcess]:
        """Handles the streams that are ready, and returns their workers."""
        ready_keys = [key for key, _ in self._selector.select(timeout)]
        for key in ready_keys:
            key.data.handle_stream(key.fileobj)
        return [key.data for key in ready_keys]


def _describe_timeout(worker: WorkerProcess, timeout: float) -> str:
    duration = format_time(timeout, digits=2)
    if worker.handshake:
        return (
            f"no heartbeat from the worker within timeout={duration}; it is stopped or unreachable"
        )
    cause = f": {worker.retried_failure}" if worker.retried_failure else ""
    return f"no handshake from the worker within the launcher's start timeout of {duration}{cause}"


def _get_failure(worker: WorkerProcess) -> WorkerFailure:
    if worker.exit_reason:
        return WorkerFailure(worker, ErrorResponse(reason=worker.exit_reason))
    assert isinstance(worker.response, ErrorResponse)
    return WorkerFailure(worker, worker.response)
