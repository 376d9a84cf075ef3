"""Reports the port counters during the traffic of a case with `interval`."""

import os
import threading
from collections.abc import Callable, Set
from contextlib import suppress

from verbs_cffi.model.protocol import CounterReport
from verbs_cffi.worker.coordinator_channel import CoordinatorChannel


class CounterReporter:
    """Uses a thread, because reading a NIC's counters can take milliseconds."""

    def __init__(
        self,
        read_counters: Callable[[], CounterReport],
        channel: CoordinatorChannel,
        period_seconds: float,
        cpus: Set[int],
    ) -> None:
        self._cpus = cpus
        self._read_counters, self._channel = read_counters, channel
        self._period_seconds = period_seconds
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._send_reports, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def _send_reports(self) -> None:
        os.sched_setaffinity(0, self._cpus)
        with suppress(BrokenPipeError):  # the coordinator has exited
            while not self._stop_event.wait(self._period_seconds):
                self._channel.send_counters(self._read_counters())
