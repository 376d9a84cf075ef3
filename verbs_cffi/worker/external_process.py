"""Runs an external benchmark as a child that inherits the environment, affinity and emulator."""

import os
import select
import socket
import sys
import time
from typing import Final
lazy import shutil
lazy import subprocess

from verbs_cffi.model import protocol
from verbs_cffi.shim.libc import create_memfd
from verbs_cffi.worker.coordinator_channel import CoordinatorChannel
from verbs_cffi.worker.errors import StepError

# PR_SET_PDEATHSIG with SIGKILL. A preexec_fn would fork, which is unsafe with registered memory.
_PDEATHSIG_WRAPPER: Final = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9);"
    " os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[3:])"
)
_MAX_OUTPUT_BYTES: Final = 1 << 16
_POLL_INTERVAL_SECONDS: Final = 0.05


class ExternalProcess:
    def __init__(self, request: protocol.SpawnRequest) -> None:
        if not (executable := shutil.which(request.argv[0])):
            raise StepError(f"{request.argv[0]} is not on the PATH; install perftest")
        self.port = request.port or _find_free_port()
        argv = [executable, *request.argv, request.port_flag, str(self.port)]
        self._stdout_fd, self._stderr_fd = create_memfd("stdout"), create_memfd("stderr")
        self._process = subprocess.Popen(
            [sys.executable, "-ISc", _PDEATHSIG_WRAPPER, str(os.getpid()), *argv],
            stdin=subprocess.DEVNULL,
            stdout=self._stdout_fd,
            stderr=self._stderr_fd,
        )

    def wait(self, timeout: float, channel: CoordinatorChannel) -> protocol.WaitResponse:
        """Returns when the process exits, `timeout` seconds pass or `channel` is readable."""
        deadline = time.monotonic() + timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([channel.input_fd], [], [], _POLL_INTERVAL_SECONDS)[0]:
                break
            channel.send_heartbeat()
        return protocol.WaitResponse(
            status=self._process.poll(),
            stdout=_read_tail(self._stdout_fd),
            stderr=_read_tail(self._stderr_fd),
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._stdout_fd)
        os.close(self._stderr_fd)


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _read_tail(descriptor: int) -> str:
    offset = max(0, os.fstat(descriptor).st_size - _MAX_OUTPUT_BYTES)
    return os.pread(descriptor, _MAX_OUTPUT_BYTES, offset).decode(errors="replace")
