"""Turns a perftest command line into the scenario that measures the same."""

import getopt
import re
import shlex
from itertools import takewhile
from typing import Any, Final, NamedTuple

import yaml

from verbs_cffi.compat.perftest.flags import (
    ATOMICS,
    COMBINED_FLAGS,
    IGNORED_FLAGS,
    KEYED_FLAGS,
    Flag,
)
from verbs_cffi.compat.perftest.gpu_flags import translate_gpu_flags
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import get_declared_keys
from verbs_cffi.model.transports import TRANSPORTS
from verbs_cffi.model.units import format_size
from verbs_cffi.scenario.errors import ParseError
from verbs_cffi.scenario.quantities import NUMBER
from verbs_cffi.scenario.values import read_value

_PROGRAM: Final = re.compile(r"(?:.*/)?ib_(send|write|read|atomic)_(bw|lat)")
_REASONS: Final = {flag: reason for reason, flags in IGNORED_FLAGS.items() for flag in flags}
_FLAGS: Final = (*KEYED_FLAGS, *COMBINED_FLAGS, *_REASONS)
_RATE_UNITS: Final = {"g": "Gbit/s", "M": "MiB/s", "p": "/s"}
_FIRST_KEYS: Final = ("transport", "pattern", "op", "size", "iters", "duration", "interval")
_DEFAULT_INTERVAL: Final = "5s"


class CommandError(Exception):
    """The command line cannot be translated; the message gives the reason."""


class Translation(NamedTuple):
    command: str
    keys: dict[str, Any]
    notes: list[str]
    """Each part that was not translated, with the reason."""

    def to_yaml(self) -> str:
        lines = [f"Translated from: {self.command}", *self.notes]
        comments = "".join(f"# {line if line.isprintable() else repr(line)}\n" for line in lines)
        return comments + yaml.safe_dump(self.keys, sort_keys=False)


def translate_command(command: str) -> Translation:
    """Raises CommandError if perftest would reject `command` or no scenario is equivalent."""
    program, arguments, surrounding_text = _find_program(command)
    flag_arguments, server = _parse_flags(arguments)
    notes = [f"not translated: {part} (it is not part of perftest)" for part in surrounding_text]
    notes += [
        f"not translated: {_format_flag(flag, argument)} ({_REASONS[flag]})"
        for flag, argument in flag_arguments.items()
        if flag in _REASONS
    ]
    arguments_by_name = {flag.name: argument for flag, argument in flag_arguments.items()}
    keys: dict[str, Any] = {
        "transport": "rc",
        "pattern": "stream" if program[2] == "bw" else "pingpong",
        "op": "fetch_add" if program[1] == "atomic" else program[1],
    }
    for flag, argument in flag_arguments.items():
        try:
            keys |= _translate_flag(flag, argument, keys["op"], arguments_by_name)
        except (ParseError, ValueError) as error:
            raise CommandError(f"{_format_flag(flag, argument)}: {error}") from None
    try:
        keys |= translate_gpu_flags(arguments_by_name)
    except ValueError as error:
        raise CommandError(str(error)) from None
    if "run_infinitely" in arguments_by_name:
        if "all" in arguments_by_name:
            del arguments_by_name["all"]
            notes.append("not translated: -a (--run_infinitely measures one size)")
        keys |= {"duration": "forever", "interval": keys.get("duration") or _DEFAULT_INTERVAL}
    if "new_send" in keys and TRANSPORTS[keys["transport"]].requires_new_send:
        del keys["new_send"]
        transport = keys["transport"].upper()
        notes.append(f"not translated: --use_old_post_send ({transport} always uses ibv_wr_*)")
    keys |= _get_size_and_iters(keys, "all" in arguments_by_name, notes)
    keys = (
        {name: keys[name] for name in _FIRST_KEYS if name in keys}
        | _get_perftest_defaults(keys)
        | keys
    )
    if "duration" in keys and keys.pop("iters", None):
        notes.append("not translated: -n (-D or --run_infinitely sets the length)")
    if "perform_warm_up" in arguments_by_name:
        del keys["warmup"]
    if limits := _build_limits(arguments_by_name):
        keys["expect"] = limits
    if server:
        keys["hosts"] = {"server": {"ssh": server}, "client": {}}
    return Translation(shlex.join([program[0], *arguments]), keys, notes)


def _find_program(command: str) -> tuple[re.Match[str], list[str], list[str]]:
    """Returns the program, its arguments, and the text around them, such as `numactl ...`."""
    lexer = shlex.shlex(command.replace("\\\n", " "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError as error:
        raise CommandError(f"cannot split the command line: {error}") from None
    for index, token in enumerate(tokens):
        if program := _PROGRAM.fullmatch(token):
            rest = tokens[index + 1 :]
            arguments = list(takewhile(lambda token: not re.fullmatch(r"[();<>|&]+", token), rest))
            if re.search(r"\s2>", command) and arguments[-1:] == ["2"]:
                arguments.pop()
            surrounding_tokens = (tokens[:index], rest[len(arguments) :])
            return program, arguments, [" ".join(part) for part in surrounding_tokens if part]
    raise CommandError("expected a command line of ib_{send,write,read,atomic}_{bw,lat}")


def _parse_flags(arguments: list[str]) -> tuple[dict[Flag, str], str | None]:
    letters = "".join(flag.short + ":" * flag.takes_argument for flag in _FLAGS if flag.short)
    try:
        options, servers = getopt.gnu_getopt(arguments, letters, [flag.long for flag in _FLAGS])
    except getopt.GetoptError as error:
        raise CommandError(error.msg) from None
    if len(servers) > 1:
        raise CommandError(f"expected one server, found {shlex.join(servers)}")
    flags_by_option = {name: flag for flag in _FLAGS for name in (str(flag), f"--{flag.name}")}
    return {flags_by_option[name]: argument for name, argument in options}, next(
        iter(servers), None
    )


def _format_flag(flag: Flag, argument: str) -> str:
    return f"{flag} {argument}".strip()


def _translate_flag(
    flag: Flag, argument: str, op: str, arguments_by_name: dict[str, str]
) -> dict[str, Any]:
    if flag.name == "atomic_type":
        if op != "fetch_add" or argument not in ATOMICS:
            raise ValueError(f"ib_atomic_bw and ib_atomic_lat take {' or '.join(ATOMICS)}")
        return {"op": ATOMICS[argument]}
    if flag.name == "rate_limit":
        unit = _RATE_UNITS.get(arguments_by_name.get("rate_units", "g"))
        if unit is None:
            raise ValueError(f"--rate_units takes {', '.join(_RATE_UNITS)}")
        read_value(argument + unit, get_declared_keys(Case)["rate"])
        return {"rate": argument + unit}
    if flag.name == "data_validation":
        return {"verify": "every"}
    if flag.key == "op" and flag.switch_value != f"{op}_imm":
        raise ValueError(f"it is for the ib_{flag.switch_value.removesuffix('_imm')} programs")
    if not flag.key:
        return {}
    return {
        flag.key: _parse_flag_value(flag, argument) if flag.takes_argument else flag.switch_value
    }


def _parse_flag_value(flag: Flag, argument: str) -> Any:
    if flag.key == "transport" and argument.lower() == "raweth":
        raise ValueError("this transport is not supported")
    # perftest reads numbers as C does, where a leading zero means octal.
    if flag.key != "cpu" and re.fullmatch(r"0[0-7]+", argument):
        argument = str(int(argument, 8))
    value = read_value(argument, get_declared_keys(Case)[flag.key])
    if flag.key == "duration" and isinstance(value, float):
        return f"{value:.15g}s"
    return _format_size_value(value) if flag.key == "size" else value


def _format_size_value(size: int) -> int | str:
    text = format_size(size)
    return size if text.isdigit() else text


def _get_size_and_iters(keys: dict[str, Any], all_sizes: bool, notes: list[str]) -> dict[str, Any]:
    traits = TRANSPORTS[keys["transport"]]
    send_limit = traits.portable_send_size if keys["op"].startswith("send") else None
    is_stream, is_datagram = keys["pattern"] == "stream", traits.is_single_packet
    derived: dict[str, Any] = {}
    if keys["op"] in ATOMICS.values():
        if all_sizes or keys.get("size", 8) != 8:
            raise CommandError("atomics are always 8 bytes, so neither -a nor -s applies")
        derived["size"] = 8
    elif send_limit and (all_sizes or (is_stream and "size" not in keys)):
        derived["size"] = "2.." * all_sizes + format_size(send_limit)
        notes.append("perftest's largest send is the port's max_msg_sz, which may be larger")
    elif all_sizes:
        derived["size"] = f"2..{format_size(keys.get('mtu', 4096) if is_datagram else 8 << 20)}"
    elif "size" not in keys:
        derived["size"] = _format_size_value(
            (keys.get("mtu", 1024) if is_datagram else 65536) if is_stream else 2
        )
        if is_stream and is_datagram and "mtu" not in keys:
            notes.append("perftest's size on UD is the port's MTU; raise size if that is over 1KiB")
    if "iters" not in keys and "duration" not in keys:
        derived["iters"] = 5000 if is_stream and keys["op"].startswith("write") else 1000
    return derived


def _get_perftest_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns perftest's defaults where they differ from the runner's."""
    case = Case(transport=keys["transport"], pattern=keys["pattern"], op=keys["op"])
    defaults: dict[str, Any] = {"repeat": 1, "warmup": 0}
    iters = None if "duration" in keys else keys["iters"]
    if case.uses_receives:
        max_depth = 512 if case.is_reliable or iters is None else 16_000
        defaults["rx_depth"] = min(max_depth, iters or max_depth)
    if not case.is_stream:
        defaults["tx_depth"] = 1
        if case.op == "write_imm":  # ib_write_lat disables it with an immediate too
            defaults["relaxed_ordering"] = False
    elif (
        case.transport_traits.is_ordered
        and "post_list" not in keys
        and (".." in str(keys["size"]) or keys.get("events"))
    ):
        defaults["cq_mod"] = min(100, keys.get("tx_depth", 128))
    if case.is_stream and not case.is_reliable:
        defaults["credits"] = False
    return defaults


def _build_limits(arguments_by_name: dict[str, str]) -> list[dict[str, Any]]:
    metrics = {
        "limit_bw": ("bandwidth", "Gbit/s" if "report_gbits" in arguments_by_name else "MiB/s"),
        "limit_msgrate": ("message_rate", "M/s"),
    }
    limits = []
    for name, (metric, unit) in metrics.items():
        if name in arguments_by_name:
            if not re.fullmatch(NUMBER, arguments_by_name[name]):
                raise CommandError(f"--{name} takes a number, not {arguments_by_name[name]!r}")
            limits.append({metric: {"min": arguments_by_name[name] + unit}})
    return limits
