"""Waits on file descriptors with a timeout."""

import errno
import select
import time
from collections.abc import Callable

from verbs_cffi.verbs.errors import VerbsError

DEFAULT_TIMEOUT = 5.0
_MAX_POLL_INTERVAL = 0.5  # seconds; closing a descriptor does not wake a thread blocked in poll()


class Deadline:
    def __init__(self, timeout: float) -> None:
        if not timeout >= 0:
            raise ValueError(f"timeout must be a non-negative number of seconds, not {timeout}")
        self.timeout = timeout
        self._expiry_time = time.monotonic() + timeout

    @property
    def remaining(self) -> float:
        return max(0.0, self._expiry_time - time.monotonic())

    def read_when_ready[T](
        self, fileno: Callable[[], int], read_event: Callable[[], T]
    ) -> T | None:
        """Returns `read_event()` once `fileno()` is readable, or None on timeout."""
        poller = select.poll()
        poller.register(fileno(), select.POLLIN)
        while True:
            readable = poller.poll(min(self.remaining, _MAX_POLL_INTERVAL) * 1000)
            fileno()  # raises ClosedError if another thread has closed the resource
            if readable:
                try:
                    return read_event()
                except VerbsError as error:
                    if error.errno != errno.EAGAIN:
                        raise
            if not self.remaining:
                return None
