"""Parses the command lines of rdma-core's pingpong programs."""

import argparse
import re
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO, get_declared_keys
from verbs_cffi.model.memory_types import MemoryType
from verbs_cffi.model.transports import Transport

MAX_SRQ_QPS: Final = 255
_KEYS: Final = get_declared_keys(Case)


class PingpongOptions(NamedTuple):
    variant: str
    """rc, uc, ud, srq or xsrq."""
    host: str | None
    tcp_port: int
    case: Case
    """Its `iters` counts the rounds of all QPs together."""
    checks_page_marks: bool
    allows_unprotected: bool

    @property
    def is_server(self) -> bool:
        return self.host is None

    @property
    def is_initiator(self) -> bool:
        """Whether this endpoint sends first, which in xsrq is the server."""
        return self.is_server == (self.variant == "xsrq")


def _make_integer_parser(minimum: float | None, maximum: float | None) -> Callable[[str], int]:
    """Returns a parser like strtol in base 0, except that it rejects trailing characters."""
    lower_bound, upper_bound = int(minimum or 0), int(maximum or 0)

    def parse_argument(text: str) -> int:
        if re.fullmatch(r"[-+]?(0[xX][0-9a-fA-F]{1,20}|0[0-7]{0,22}|[1-9][0-9]{0,20})", text):
            value = int(text, 8 if re.match(r"[-+]?0[0-7]", text) else 0)
            if lower_bound <= value <= upper_bound:
                return value
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an integer from {lower_bound} to {upper_bound}"
        )

    return parse_argument


def _make_key_parser(key: str) -> Callable[[str], int]:
    return _make_integer_parser(_KEYS[key].minimum, _KEYS[key].maximum)


class _Flag(NamedTuple):
    names: str
    variants: str
    help: str
    parse_argument: Callable[[str], Any] | None = None
    """None for a switch."""
    default: Any = False


_ALL_VARIANTS: Final = "rc uc ud srq xsrq"
_TIMED_VARIANTS: Final = "rc uc ud srq"
_FLAGS: Final = (
    _Flag("-p --port", _ALL_VARIANTS, "TCP port (18515)", _make_integer_parser(1, 65535), 18515),
    _Flag(
        "-d --ib-dev --device",
        _ALL_VARIANTS,
        "device (the first active); emu0 emulates",
        str,
        "auto",
    ),
    _Flag(
        "-i --ib-port",
        _ALL_VARIANTS,
        "port of the device (the first active)",
        _make_integer_parser(1, 255),
        AUTO,
    ),
    _Flag(
        "-s --size",
        _ALL_VARIANTS,
        "bytes in a message (4096; ud 1024)",
        _make_key_parser("size"),
        AUTO,
    ),
    _Flag("-m --mtu", "rc uc srq xsrq", "path MTU (1024)", _make_integer_parser(256, 4096), 1024),
    _Flag("-q --num-qp", "srq", "QPs (16)", _make_integer_parser(1, MAX_SRQ_QPS), 16),
    _Flag(
        "-r --rx-depth",
        _TIMED_VARIANTS,
        "receives kept posted (500)",
        _make_key_parser("rx_depth"),
        AUTO,
    ),
    _Flag(
        "-n --iters", _TIMED_VARIANTS, "total round trips (1000)", _make_key_parser("iters"), 1000
    ),
    _Flag(
        "-n --num_tests", "xsrq", "round trips for each client (5)", _make_key_parser("iters"), 5
    ),
    _Flag(
        "-c --clients",
        "xsrq",
        "clients that the server waits for (1)",
        _make_integer_parser(1, 1000),
        1,
    ),
    _Flag("-l --sl", _ALL_VARIANTS, "service level (0)", _make_key_parser("sl"), 0),
    _Flag("-e --events", _ALL_VARIANTS, "sleep on completion events instead of polling"),
    _Flag(
        "-g --gid-idx",
        _ALL_VARIANTS,
        "local GID index (chosen, if needed)",
        _make_integer_parser(AUTO, 255),
        AUTO,
    ),
    _Flag("-o --odp", "rc srq xsrq", "use on-demand paging"),
    _Flag("-O --iodp", "rc", "use implicit on-demand paging"),
    _Flag("-P --prefetch", "rc", "prefetch the on-demand memory"),
    _Flag("-t --ts", "rc", "print the gaps between receive completions, in device ticks"),
    _Flag(
        "-c --chk",
        _TIMED_VARIANTS,
        "also require the page marks that an rdma-core client sets with -c",
    ),
    _Flag("-j --dm", "rc", "use on-card memory"),
    _Flag("-N --new_send", "rc", "post with the ibv_wr_* API"),
    _Flag("-U --allow-cc-unprotected", "rc", "accepted, but ordinary memory is used"),
    _Flag(
        "--timeout",
        _TIMED_VARIANTS,
        "fail after N seconds without progress (5)",
        _make_key_parser("timeout"),
        5,
    ),
    # An xsrq endpoint also waits for the other clients to be started.
    _Flag(
        "--timeout",
        "xsrq",
        "fail after N seconds without progress (60)",
        _make_key_parser("timeout"),
        60,
    ),
)
_TRANSPORTS: Final[dict[str, Transport]] = {
    "rc": "rc",
    "uc": "uc",
    "ud": "ud",
    "srq": "rc",
    "xsrq": "xrc",
}


def parse_options(program: str, argv: list[str]) -> PingpongOptions:
    """Exits with status 2 on bad input, as argparse does."""
    variant = program.removesuffix("_pingpong")
    parser = _build_parser(program, variant)
    arguments = parser.parse_args(argv)
    if message := _find_argument_error(arguments):
        parser.error(message)
    case = _build_case(variant, arguments)
    return PingpongOptions(
        variant, arguments.host, arguments.port, case, arguments.chk, arguments.allow_cc_unprotected
    )


def _build_parser(program: str, variant: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"verbs-runner {program}",
        usage="%(prog)s [options] [host]",
        description=f"Replaces ibv_{program} at either endpoint or both. Give both endpoints"
        " the same size, count and MTU. Defaults are in parentheses.",
    )
    parser.add_argument(
        "host", nargs="?", help="the server's address; omit it to run as the server"
    )
    parser.set_defaults(mtu=AUTO, num_qp=1, clients=1, rx_depth=AUTO)
    for flag in _FLAGS:
        names = flag.names.split()
        if variant not in flag.variants.split():
            if not flag.parse_argument:
                parser.set_defaults(**{names[1][2:].replace("-", "_"): False})
        elif flag.parse_argument:
            metavar = "NAME" if flag.parse_argument is str else "N"
            parser.add_argument(
                *names,
                type=flag.parse_argument,
                default=flag.default,
                metavar=metavar,
                help=flag.help,
            )
        else:
            parser.add_argument(*names, action="store_true", help=flag.help)
    return parser


def _find_argument_error(arguments: argparse.Namespace) -> str | None:
    is_on_demand, mtus = arguments.odp or arguments.iodp, _KEYS["mtu"].choices
    if arguments.mtu not in (AUTO, *mtus):
        return f"-m must be one of {', '.join(map(str, mtus))}"
    if arguments.dm and is_on_demand:
        return "on-card memory (-j) cannot be paged on demand (-o, -O)"
    if arguments.prefetch and not is_on_demand:
        return "-P needs on-demand paging (-o or -O)"
    if arguments.allow_cc_unprotected and (is_on_demand or arguments.dm):
        return "-U cannot be combined with -o, -O or -j"
    if arguments.rx_depth != AUTO and arguments.rx_depth < arguments.num_qp:
        return f"-r {arguments.rx_depth} is too few for {arguments.num_qp} QPs; each needs one"
    if arguments.host == "":
        return "the host is empty; omit it to run as the server"
    return None


def _select_memory_type(arguments: argparse.Namespace) -> MemoryType:
    if arguments.iodp:
        return "implicit_odp"
    return "odp" if arguments.odp else "nic" if arguments.dm else "auto"


def _build_case(variant: str, arguments: argparse.Namespace) -> Case:
    clients = arguments.clients if arguments.host is None else 1
    is_xsrq = variant == "xsrq"
    return Case(
        device=arguments.ib_dev,
        ib_port=arguments.ib_port,
        gid=arguments.gid_idx,
        transport=_TRANSPORTS[variant],
        srq=variant == "srq",
        size=arguments.size,
        iters=arguments.num_tests * clients if is_xsrq else arguments.iters,
        qps=clients if is_xsrq else arguments.num_qp,
        rx_depth=2 * clients if is_xsrq else arguments.rx_depth,
        tx_depth=2,
        cq_mod=1,  # with no closing handshake, only a completion confirms the last send
        mtu=arguments.mtu,
        sl=arguments.sl,
        events=arguments.events,
        timestamps=arguments.ts,
        new_send=arguments.new_send,
        memory=_select_memory_type(arguments),
        prefetch=arguments.prefetch,
        connect="direct",
        timeout=arguments.timeout,
    )
