"""Spawns worker processes, optionally before the scenario that needs them has been read.

Starting Python and importing modules is most of a short run. A worker does nothing until its first
request, so the command line overlaps the start of the default local pair with its own.
"""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Final, Protocol

from verbs_cffi.coordinator.workers.launchers import Command, get_launcher
from verbs_cffi.model.host import LOCAL_PAIR

EXIT_TIMEOUT_SECONDS: Final = 0.5


class Process(Protocol):
    """A worker's unbuffered pipes and its lifetime."""

    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]

    @property
    def has_group_start_failed(self) -> bool:
        """Whether the worker was never run, because the command of its group did not start."""
        return False

    @property
    def is_group_degraded(self) -> bool:
        """Whether a node of its group has stopped reading, which will block the shared stdin."""
        return False

    def wait_for_exit(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> int | None:
        """Returns the exit status, or None if the process is still running after `timeout`."""

    def kill(self) -> None:
        """Ends the process and its children. Call it once, even if the process has exited."""


class ChildProcess(Process):
    def __init__(self, command: Command) -> None:
        # In a new session the child cannot prompt, and Ctrl-C reaches only the coordinator.
        self.popen = popen = subprocess.Popen(
            command.argv,
            env=command.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert popen.stdin
        assert popen.stdout
        assert popen.stderr
        self.stdin, self.stdout, self.stderr = popen.stdin, popen.stdout, popen.stderr

    def wait_for_exit(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(timeout)
        return self.popen.returncode

    def kill(self) -> None:
        # SIGTERM lets a launcher end its remote process; SIGCONT lets a stopped one handle it.
        # The group is signalled even if the launcher has exited, since its children may not have.
        for signal_numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for signal_number in signal_numbers:
                with suppress(ProcessLookupError, PermissionError):  # EPERM if launched with sudo
                    os.killpg(self.popen.pid, signal_number)
            self.wait_for_exit()


_prestarted: Final[list[tuple[Command, ChildProcess]]] = []


def spawn_process(command: Command) -> ChildProcess:
    """Returns a prestarted process with exactly this command, or else a new one."""
    for index, (prestarted_command, _) in enumerate(_prestarted):
        if prestarted_command == command:
            return _prestarted.pop(index)[1]
    return ChildProcess(command)


@contextmanager
def prestart_local_workers(emulated: bool) -> Iterator[None]:
    """Starts the workers of the default hosts. On exit, kills those that no run has taken."""
    try:
        # A run that needs these workers repeats the failure, and reports it.
        with suppress(OSError):
            for host in LOCAL_PAIR:
                command = get_launcher(host).build_command(emulated)
                _prestarted.append((command, ChildProcess(command)))
        yield
    finally:
        while _prestarted:
            with _prestarted.pop()[1].popen as process:
                process.kill()
