"""Records SIGINT, SIGTERM and SIGHUP, so that the run can stop and keep what it has measured."""

import errno
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Final

WRITE_TIMEOUT: Final = 2.0
"""Seconds for which a write to a pipe may block, once a signal has requested the exit."""

_signal_number: int | None = None
_is_writing = False


def install_handlers() -> None:
    """A second SIGINT terminates the process immediately."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _record_signal)


def get_received_signal() -> int | None:
    return _signal_number


@contextmanager
def limit_blocking_write() -> Iterator[None]:
    """Raises TimeoutError in a write that a stalled reader would block after a signal."""
    global _is_writing
    _is_writing = True
    try:
        if _signal_number:
            signal.setitimer(signal.ITIMER_REAL, WRITE_TIMEOUT)
        yield
    finally:
        _is_writing = False


def _record_signal(number: int, _frame: FrameType | None) -> None:
    global _signal_number
    signal.signal(signal.SIGALRM, _abort_write)
    signal.setitimer(signal.ITIMER_REAL, WRITE_TIMEOUT)
    _signal_number = number
    if number == signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)


def _abort_write(_number: int, _frame: FrameType | None) -> None:
    if _is_writing:
        raise TimeoutError(errno.ETIMEDOUT, "the reader of the pipe has stopped reading")
