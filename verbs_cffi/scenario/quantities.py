"""Parses numbers with units in exact arithmetic, and rejects ambiguous input."""

import re
from fractions import Fraction
from typing import Final

from verbs_cffi.model.keys import Unit
from verbs_cffi.scenario.errors import ParseError, quote_text

type Number = int | Fraction

NUMBER: Final = r"\+?(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
HEXADECIMAL: Final = r"0[xX][0-9a-fA-F]+(?:_[0-9a-fA-F]+)*"
_QUANTITY: Final = re.compile(rf"({NUMBER})\s*(.*)")
_MAX_LENGTH: Final = 64

_POWERS: Final = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_PER_SECOND: Final = "(?i:/s|/sec|ps)"
_SECONDS: Final[dict[str, Number]] = {
    **dict.fromkeys(("ns", "nsec"), Fraction(1, 10**9)),
    **dict.fromkeys(("us", "usec", "\N{MICRO SIGN}s", "\u03bcs"), Fraction(1, 10**6)),
    **dict.fromkeys(("ms", "msec"), Fraction(1, 10**3)),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}

EXAMPLES: Final[dict[Unit | None, str]] = {
    None: "an integer",
    "bytes": "a size, such as 64 or 4KiB",
    "seconds": "a time, such as 2s or 50us",
    "bit/s": "a rate, such as 40Gbit/s",
    "message/s": "a message rate, such as 2M/s",
    "load": "a rate, such as 40Gbit/s or 2M/s",
    "fraction": "a percentage, such as 1%",
    "percent": "a percentage, such as 1%",
    "gid": "an index or an IP address",
    "gpu": "an index or a PCI bus id, such as 0000:3b:00.0",
    "cpus": "a core or a set, such as 0-3,8",
}
INTEGER_UNITS: Final = (None, "bytes", "gid", "gpu")


def read_quantity(text: str, unit: Unit | None) -> Number:
    """Returns the amount in the base unit: bytes, seconds, bit/s and so on."""
    if len(text) > _MAX_LENGTH:
        raise _build_syntax_error(text, unit)
    if text.isascii() and text.isdigit() and unit in INTEGER_UNITS:
        return int(text)
    if unit in INTEGER_UNITS and re.fullmatch(HEXADECIMAL, text):
        return int(text, 16)
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise _build_syntax_error(text, unit)
    number, suffix = Fraction(match[1].replace("_", "")), match[2]
    _reject_ambiguity(text, number, suffix, unit)
    factor = _get_suffix_factor(suffix, unit) if suffix else _get_unitless_factor(unit)
    if factor is None:
        raise _build_syntax_error(text, unit)
    amount = number * factor
    if unit not in INTEGER_UNITS:
        return amount
    if amount.denominator != 1:
        raise ParseError(
            f"{quote_text(text)} is not an integer{' number of bytes' * (unit == 'bytes')}"
        )
    return int(amount)


def detect_load_unit(text: str) -> Unit:
    """Returns the unit of an offered load: bit/s or message/s."""
    match = _QUANTITY.fullmatch(text)
    if match and re.fullmatch(r"(?i)g\s*/s(ec)?", match[2]):
        raise ParseError(
            f"{quote_text(text)} is ambiguous: write {match[1]}Gbit/s for bits,"
            f" or {match[1]}Gmsg/s for messages"
        )
    if match and match[2] and _get_suffix_factor(match[2], "message/s"):
        return "message/s"
    if match and "b" in match[2].lower():
        return "bit/s"
    raise _build_syntax_error(text, "load")


def _get_suffix_factor(suffix: str, unit: Unit | None) -> Number | None:
    match unit:
        case "bytes":
            return _parse_prefix_factor(r"(?i)(?:([kmgt])i?)?(?:b|bytes?)?", suffix, 1024)
        case "seconds":
            return _SECONDS.get(suffix.lower())
        case "bit/s":
            return _get_bit_rate_factor(suffix)
        case "message/s":
            return _parse_prefix_factor(
                r"(?i)([kmg]?)\s*(?:pps|(?:msgs?|messages)?/s(?:ec)?)", suffix, 1000
            )
        case "fraction" | "percent" if suffix == "%":
            return _get_unitless_factor(unit)
    return None


def _get_unitless_factor(unit: Unit | None) -> Number:
    return Fraction(1, 100) if unit == "fraction" else 1


def _get_bit_rate_factor(suffix: str) -> int | None:
    if binary := _parse_prefix_factor(rf"([kKMGT])iB{_PER_SECOND}", suffix, 1024):
        return 8 * binary
    return _parse_prefix_factor(
        rf"(?i)([kmgt]?)(?:bits?{_PER_SECOND}?|b{_PER_SECOND})", suffix, 1000
    )


def _parse_prefix_factor(pattern: str, suffix: str, base: int) -> int | None:
    match = re.fullmatch(pattern, suffix) if suffix.isascii() else None
    return int(base ** _POWERS[(match[1] or "").lower()]) if match else None


def _reject_ambiguity(text: str, number: Fraction, suffix: str, unit: Unit | None) -> None:
    hint = None
    if re.search(r",\s*[0-9]", suffix):
        hint = "write one number without commas, or a sweep in brackets, as [64, 128]"
    elif unit in INTEGER_UNITS:
        if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text):
            hint = f"if the point groups thousands, write {text.replace('.', '')}"
        elif unit is None and (power := _POWERS.get(suffix.lower())):
            hint = f"write {int(number * 1000**power)} or {int(number * 1024**power)}"
    elif unit == "bit/s" and re.fullmatch(rf"[kKmMgGtT]?B{_PER_SECOND}|[mgt]b/s(ec)?", suffix):
        hint = "write bits as in 40Gbit/s, or bytes as in 5GiB/s"
    elif not suffix and number and not (unit in ("fraction", "percent") and number > 1):
        hint = f"it needs a unit; expected {EXAMPLES[unit]}"
    if hint:
        raise ParseError(f"{quote_text(text)} is ambiguous: {hint}")


def _build_syntax_error(text: str, unit: Unit | None) -> ParseError:
    negative = " (negative)" if re.match(r"-[0-9]", text) else ""
    return ParseError(f"expected {EXAMPLES[unit]}, found {quote_text(text)}{negative}")
