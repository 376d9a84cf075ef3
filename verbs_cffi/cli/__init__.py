"""The `verbs-runner` command. Each subcommand is a module, imported only when it is called."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import Final
lazy from pathlib import Path

lazy from verbs_cffi import emulator
lazy from verbs_cffi.coordinator.workers.spawn import prestart_local_workers

PINGPONGS: Final = tuple(f"{transport}_pingpong" for transport in ("rc", "uc", "ud", "srq", "xsrq"))
COMMANDS: Final = ("report", "compare", "accept", "doctor", "emulate", "from-perftest", "schema")
_OPTIONS_WITHOUT_WORKERS: Final = frozenset({"--dry-run", "--help", "-h", "--version"})
_GC_THRESHOLD: Final = 200_000
"""Modules, cases and rows stay alive until exit, so frequent collections only add run time."""


def main() -> int:
    gc.set_threshold(_GC_THRESHOLD)
    try:
        try:
            status = _dispatch_command(sys.argv[1:])
        finally:  # also after --help, which raises SystemExit
            _flush_stdout()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_stdout()  # the reader closed the pipe, as `head` does
        return 1
    gc.freeze()  # skips the final collection at exit
    return status


def _flush_stdout() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        _discard_stdout()
        sys.exit(f"cannot write to stdout: {error.strerror}")


def _discard_stdout() -> None:
    """Avoids a second error from the flush at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch_command(argv: list[str]) -> int:
    command = argv[0] if argv else ""
    if command in PINGPONGS:
        return _run_module("pingpong", argv)  # argv[0] selects the program
    if command in COMMANDS:
        return _run_module(command.replace("-", "_"), argv[1:])
    if not argv or _OPTIONS_WITHOUT_WORKERS.intersection(argv):
        return _run_module("run", argv)
    # A prediction: if the scenario decides otherwise, it starts other workers.
    is_emulated = emulator.DEVICE in argv or not any(Path("/sys/class/infiniband").glob("*"))
    with prestart_local_workers(is_emulated):
        return _run_module("run", argv)


def _run_module(name: str, argv: list[str]) -> int:
    status: int = import_module(f"{__name__}.{name}").main(argv)
    return status
