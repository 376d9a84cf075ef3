"""Runs a repeat on a worker's threads. Thread n runs EndpointThread n of every endpoint."""

import os
import select
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Final
lazy import threading

from verbs_cffi.model.protocol import RunRequest
from verbs_cffi.shim import Loop, get_current_cpu
from verbs_cffi.worker.coordinator_channel import CoordinatorChannel
from verbs_cffi.worker.errors import StepError
from verbs_cffi.worker.execution.endpoint import WorkerEndpoint
from verbs_cffi.worker.host.affinity import CpuAffinity
from verbs_cffi.worker.transport.device_context import DeviceContext

_POLL_INTERVAL_SECONDS: Final = 0.02
_WAKEUP_LATENCY_SECONDS: Final = 200e-6
"""The maximum overshoot of a sleep: timer slack plus the exit latency of a CPU idle state."""


class ThreadRunner:
    """Thread 0 is the calling thread. Only it polls stdin and `async_fd`.

    With threads=1 no thread is started, because even an idle one makes the provider's locks
    use atomic instructions.
    """

    def __init__(
        self,
        endpoints: Sequence[WorkerEndpoint],
        contexts: Sequence[DeviceContext],
        affinity: CpuAffinity,
        channel: CoordinatorChannel,
        cleanup: ExitStack,
    ) -> None:
        self._endpoints, self._contexts = endpoints, contexts
        self._affinity, self._channel = affinity, channel
        self._case = endpoints[0].plan.case
        self._stop_fd = os.eventfd(0)
        cleanup.callback(os.close, self._stop_fd)
        self._errors: list[BaseException] = []
        self.is_active = any(endpoint.loop_endpoints for endpoint in endpoints)
        """False if every endpoint is a passive target."""
        self._loops = [self._create_loop(index) for index in range(self._case.threads)]
        # Resolves the lazy import now, so that it cannot delay the start of a timed run.
        self._thread_class = threading.Thread if self._case.threads > 1 else None

    def run(self, request: RunRequest) -> None:
        if not self.is_active:
            return
        if not self._thread_class:
            try:
                self._run_loop(0, request)
            finally:
                self._affinity.apply_to_thread()
            return
        threads = [
            self._thread_class(target=self._run_thread, args=(thread_index, request))
            for thread_index in range(1, len(self._loops))
        ]
        try:
            for thread in threads:
                thread.start()
            self._run_thread(0, request)
            for thread in threads:
                while thread.is_alive():
                    self._check_abort()
                    thread.join(_POLL_INTERVAL_SECONDS)
        except BaseException as error:
            self._stop_threads(error)
        for thread in threads:
            if thread.is_alive():
                thread.join()
        self._affinity.apply_to_thread()
        if self._errors:
            raise self._errors[0]

    def monitor_async_events(self) -> None:
        """For a passive target: blocks until the next request, and raises any async error."""
        poller = select.poll()
        for descriptor in self._monitored_fds:
            poller.register(descriptor, select.POLLIN)
        while not self._channel.has_pending_input():
            poller.poll()
            self._check_async_errors()

    @property
    def _monitored_fds(self) -> list[int]:
        return [self._channel.input_fd, *(context.device.async_fd for context in self._contexts)]

    def _create_loop(self, thread_index: int) -> Loop:
        threads = (endpoint.threads[thread_index] for endpoint in self._endpoints)
        loop_endpoints = [thread.loop_endpoint for thread in threads if thread.loop_endpoint]
        completion_channels = [
            context.get_completion_channel(thread_index)
            for context in self._contexts
            if self._case.events
        ]
        watched_fds = [self._stop_fd, *(self._monitored_fds if thread_index == 0 else ())]
        return Loop(loop_endpoints, completion_channels, watched_fds)

    def _run_thread(self, thread_index: int, request: RunRequest) -> None:
        try:
            self._run_loop(thread_index, request)
        except BaseException as error:
            self._stop_threads(error)

    def _stop_threads(self, error: BaseException) -> None:
        self._errors.append(error)
        os.eventfd_write(self._stop_fd, 1)

    def _run_loop(self, thread_index: int, request: RunRequest) -> None:
        self._affinity.pin_thread(thread_index, len(self._loops), get_current_cpu())
        self._wait_for_start(thread_index, request.start_ns)
        for endpoint_index, endpoint in enumerate(self._endpoints):
            thread = endpoint.threads[thread_index]
            thread.begin_repeat(request, self._channel.output_fd, endpoint_index)
        heartbeat_fd = self._channel.output_fd if thread_index == 0 else -1
        while not self._loops[thread_index].run(heartbeat_fd, self._channel.heartbeat_seconds):
            if self._errors:
                return
            self._check_abort()

    def _wait_for_start(self, thread_index: int, start_ns: int) -> None:
        while (remaining_seconds := (start_ns - time.monotonic_ns()) / 1e9) > 0:
            if remaining_seconds > _WAKEUP_LATENCY_SECONDS:
                time.sleep(min(remaining_seconds - _WAKEUP_LATENCY_SECONDS, _POLL_INTERVAL_SECONDS))
            else:
                select.select([], [], [], 0)  # busy-waits, but releases the GIL
            if thread_index == 0 and remaining_seconds > _POLL_INTERVAL_SECONDS:
                self._check_abort()

    def _check_abort(self) -> None:
        """Raises StepError on a new request or an async error; otherwise sends a heartbeat."""
        if self._channel.consume_stop_request():
            for endpoint in self._endpoints:
                endpoint.request_stop()
        elif self._channel.has_pending_input():
            raise StepError("the coordinator aborted the run")
        self._check_async_errors()
        self._channel.send_heartbeat()

    def _check_async_errors(self) -> None:
        if errors := [error for context in self._contexts for error in context.read_async_errors()]:
            raise StepError("; ".join(errors))
