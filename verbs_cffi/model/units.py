"""Formats quantities in scenario file syntax, so that output can be reused as input."""

from collections.abc import Mapping
from typing import Any, Final

from verbs_cffi.model.case import Case
from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import FrozenStruct, Unit, get_declared_keys

# Each unit's power of ten (of two, for sizes), largest first.
SIZE_UNITS: Final = {"TiB": 40, "GiB": 30, "MiB": 20, "KiB": 10}
TIME_UNITS: Final = {"s": 0, "ms": -3, "us": -6, "ns": -9}
RATE_UNITS: Final = {"Tbit/s": 12, "Gbit/s": 9, "Mbit/s": 6, "kbit/s": 3, "bit/s": 0}
MESSAGE_RATE_UNITS: Final = {"Gmsg/s": 9, "M/s": 6, "k/s": 3, "/s": 0}

EXACT_DIGITS: Final = 15
"""Significant digits that keep any number a user typed. Pass fewer for a measured value."""


def format_size(size: int) -> str:
    """65536 is `64KiB`; a size that no unit divides stays a plain number of bytes."""
    for unit, power in SIZE_UNITS.items():
        if size and size % (1 << power) == 0:
            return f"{size >> power}{unit}"
    return str(size)


def format_time(seconds: float, digits: int = EXACT_DIGITS) -> str:
    """0.0015 is `1.5ms`."""
    return _format_scaled(seconds, TIME_UNITS, digits)


def format_rate(bits_per_second: float, digits: int = EXACT_DIGITS) -> str:
    """4e10 is `40Gbit/s`."""
    return _format_scaled(bits_per_second, RATE_UNITS, digits)


def format_message_rate(messages_per_second: float, digits: int = EXACT_DIGITS) -> str:
    """2e6 is `2M/s`."""
    return _format_scaled(messages_per_second, MESSAGE_RATE_UNITS, digits)


def format_key(name: str, value: Any, owner: type[FrozenStruct] = Case) -> str:
    """Formats an entry of `Job.requested`, or of a result's `requested` or `case`."""
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "true" if value else "false"
    if name == "emulator" and isinstance(value, Mapping):
        link = (f"{part}: {format_key(part, item, EmulatedLink)}" for part, item in value.items())
        return "{" + ", ".join(link) + "}"
    if name == "pkey" and isinstance(value, int):
        return f"{value:#06x}"
    declaration = get_declared_keys(owner).get(name)
    if declaration is None or isinstance(value, str):
        return str(value)
    return format_quantity(value, declaration.unit)


def format_quantity(value: Any, unit: Unit | None, digits: int = EXACT_DIGITS) -> str:
    """Formats a JSON value that is in the base unit of its kind."""
    match unit:
        case "bytes":
            return format_size(value)
        case "seconds":
            return format_time(value, digits)
        case "bit/s":
            return format_rate(value, digits)
        case "message/s":
            return format_message_rate(value, digits)
        case "load":
            return format_quantity(value["amount"], value["unit"], digits)
        case "fraction":
            return format_quantity(100 * value, "percent", digits)
        case "percent":
            return f"{value:.{digits}g}%"
    return str(value)


def _format_scaled(value: float, units: Mapping[str, int], digits: int) -> str:
    rounded = abs(float(f"{value:.{digits}g}")) or 1
    candidate_units = (unit for unit, power in units.items() if rounded >= float(f"1e{power}"))
    unit = next(candidate_units, list(units)[-1])
    number = float(f"{value / 10 ** units[unit]:.{digits}g}")
    return f"{number:.{EXACT_DIGITS}g}{unit}"
