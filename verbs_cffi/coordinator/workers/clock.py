"""Estimates the offset between a worker's monotonic clock and the coordinator's."""

import time
from typing import Final

_UNKNOWN_ROUND_TRIP_NS: Final = 1 << 62


class Clock:
    """Takes the offset from the request with the shortest round trip since the last reset."""

    def __init__(self) -> None:
        self.offset_ns = 0
        """The worker's time minus the coordinator's."""
        self.round_trip_ns = _UNKNOWN_ROUND_TRIP_NS
        self._request_ns = 0

    @property
    def error_ns(self) -> int:
        """Bounds the error of `offset_ns`."""
        return self.round_trip_ns if self.offset_ns else 0

    def reset_estimate(self) -> None:
        """Called for each case, because the clocks drift."""
        self.round_trip_ns = _UNKNOWN_ROUND_TRIP_NS

    def record_request(self) -> None:
        self._request_ns = time.monotonic_ns()

    def record_response(self, worker_ns: int) -> None:
        now_ns = time.monotonic_ns()
        if now_ns - self._request_ns < self.round_trip_ns:
            self.round_trip_ns = now_ns - self._request_ns
            offset_ns = worker_ns - (now_ns + self._request_ns) // 2
            # On the coordinator's machine the clock is the same, and 0 is exact.
            self.offset_ns = 0 if self._request_ns <= worker_ns <= now_ns else offset_ns
