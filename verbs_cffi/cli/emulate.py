"""`verbs-runner emulate`: runs any verbs program on the emulator."""

import argparse
import os
import signal
from functools import partial
from typing import Any

from verbs_cffi import emulator
from verbs_cffi.cli.console import print_error
from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import KeyDeclaration, get_declared_keys
from verbs_cffi.scenario.errors import ParseError
from verbs_cffi.scenario.values import read_value

EXAMPLES = {"rate": "100Gbit/s", "delay": "50us", "loss": "1%%", "gpus": "2"}


def main(argv: list[str]) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        parser.error("give a command to run, after --")
    link = emulator.build_link_environment(
        options.rate, options.delay, options.loss, options.profile, options.seed, options.gpus
    )
    try:
        environment = emulator.build_preload_environment(os.environ) | link
        print_error(f"{emulator.DEVICE} is emulated: results do not measure a network")
        for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(signal_number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print_error(f"{parser.prog}: cannot run {command[0]}: {error.strerror or error}")
        return 2


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="verbs-runner emulate",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT...]",
        description=f"Run a verbs program with the software device {emulator.DEVICE} as its only"
        " RDMA device. The exit status is the program's.",
        epilog="example: %(prog)s --rate 10Gbit/s -- ib_write_bw",
    )
    keys = get_declared_keys(EmulatedLink)
    for name, example in EXAMPLES.items():
        key = keys[name]
        text = f"{key.description} Example: {example}"
        parser.add_argument(
            f"--{name}", type=partial(_parse_option, key), default=key.default, help=text
        )
    parser.add_argument(
        "--profile",
        choices=emulator.PROFILES,
        metavar="NAME",
        help=f"{keys['profile'].description} One of: {', '.join(emulator.PROFILES)}",
    )
    parser.add_argument("--seed", type=int, default=1, help="Seed of the packet loss.")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _parse_option(key: KeyDeclaration, text: str) -> Any:
    try:
        return read_value(text, key)
    except ParseError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
