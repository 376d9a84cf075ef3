"""`verbs-runner rc_pingpong` and the other replacements for rdma-core's `ibv_*_pingpong`."""

import os
import signal
import sys
from contextlib import ExitStack

from verbs_cffi import emulator
from verbs_cffi.cli.console import print_error, print_output
from verbs_cffi.compat.pingpong import flags
from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.worker.errors import StepError
lazy from verbs_cffi.compat.pingpong.program import PingpongProgram


def main(argv: list[str]) -> int:
    """`argv` starts with the name of the program."""
    name, status = argv[0], 0
    options = flags.parse_options(name, argv[1:])

    def print_line(text: str) -> None:
        nonlocal status
        if not print_output(text):
            status = 1

    def print_warning(text: str) -> None:
        print_error(f"{name}: {text}")

    try:
        if options.case.device == emulator.DEVICE:
            _exec_with_emulator()
        signal_fd = _install_signal_handlers()
        with ExitStack() as cleanup:
            PingpongProgram(options, cleanup, print_line, print_warning).run(signal_fd)
    except (StepError, CaseError, OSError) as error:
        print_warning(str(error))
        return 1
    return status


def _exec_with_emulator() -> None:
    """The emulator can only be preloaded, so the process re-executes itself if necessary."""
    if emulator.LIBRARY.name not in os.environ.get("LD_PRELOAD", ""):
        os.execve(sys.executable, sys.orig_argv, emulator.build_preload_environment(os.environ))


def _install_signal_handlers() -> int:
    """Returns a wakeup descriptor, which makes the C loop return to Python on a signal."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_fd)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    return read_fd
