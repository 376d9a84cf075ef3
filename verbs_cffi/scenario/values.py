"""Reads the text of one value, or of a range of them, according to its key's declaration."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Final, Literal, NamedTuple, get_args, get_origin
lazy import ipaddress

from verbs_cffi.model.case import OfferedLoad
from verbs_cffi.model.keys import AUTO, KeyDeclaration, Unit
from verbs_cffi.model.pcie import normalize_bus_id
from verbs_cffi.model.units import format_quantity
from verbs_cffi.scenario.document import normalize_name
from verbs_cffi.scenario.errors import ParseError, format_suggestion, quote_text
from verbs_cffi.scenario.quantities import (
    EXAMPLES,
    INTEGER_UNITS,
    NUMBER,
    Number,
    detect_load_unit,
    read_quantity,
)

MAX_CASES: Final = 100_000
TOO_MANY_CASES: Final = f"the sweeps exceed the limit of {MAX_CASES:,} cases"
MAX_CPU: Final = 8191
MAX_TEXT_LENGTH: Final = 4096

BOOLEANS: Final = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
# `duration: 10` clearly means seconds, whereas `delay: 10` could mean microseconds.
IMPLICIT_SECONDS_KEYS: Final = ("duration", "interval", "timeout")
# C0, C1, line separators and bidirectional overrides: each changes how a terminal shows a line.
_CONTROL_CHARACTER: Final = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_RANGE: Final = re.compile(r"(.+?)\s*\.\.\s*(.+?)(?:\s*(?<![eE])(\+|(?<!\b0)[xX*])\s*(.+))?")


class ValueSyntax(NamedTuple):
    """The values that a key accepts."""

    keywords: dict[str, Any]
    """Keywords, such as `rc` or `auto`, and their values."""
    category: Literal["keyword", "boolean", "number", "text"]


def get_value_syntax(key: KeyDeclaration) -> ValueSyntax:
    return _derive_value_syntax(key.type, key.default == AUTO, key.default == "auto")


@cache
def _derive_value_syntax(annotation: Any, is_auto_number: bool, is_auto_text: bool) -> ValueSyntax:
    is_union = get_origin(annotation) is not Literal and get_args(annotation)
    members = get_args(annotation) if is_union else (annotation,)
    keywords = {
        keyword: keyword
        for member in members
        if get_origin(member) is Literal
        for keyword in get_args(member)
    }
    if is_auto_number or is_auto_text:
        keywords["auto"] = AUTO if is_auto_number else "auto"
    if type(None) in members:
        keywords["none"] = None
    if bool in members:
        return ValueSyntax(keywords, "boolean")
    if {int, float, OfferedLoad} & set(members):
        return ValueSyntax(keywords, "number")
    return ValueSyntax(keywords, "text" if str in members else "keyword")


def read_values(text: str, key: KeyDeclaration) -> Sequence[Any]:
    """Reads one value, or a range such as `64..1MiB x4`."""
    if ".." in text and get_value_syntax(key).category == "number":
        return _read_range(text.strip(), key)
    return [read_value(text, key)]


def read_value(text: str, key: KeyDeclaration) -> Any:
    keywords, category = get_value_syntax(key)
    keyword = normalize_name(text)
    if not keyword:
        raise ParseError("the value is missing")
    # For a text key, `null` is literal text: the emulator has a profile with that name.
    if "none" in keywords and (keyword == "~" or (keyword == "null" and category != "text")):
        keyword = "none"
    if keyword in keywords:
        return keywords[keyword]
    if category == "number":
        return _read_number(text.strip(), key)
    if category == "text":
        return _read_cpus(text) if key.unit == "cpus" else read_text(text)
    if category == "boolean" and keyword in BOOLEANS:
        return BOOLEANS[keyword]
    choices = ["true", "false", *keywords] if category == "boolean" else list(keywords)
    hint = "; write a sweep in brackets" if "," in text else format_suggestion(keyword, choices)
    raise ParseError(f"unknown value {quote_text(text)}{hint}")


def read_text(text: str) -> str:
    """Reads a name or a path, which tables, records and messages display."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ParseError(f"{quote_text(text)} exceeds the limit of {MAX_TEXT_LENGTH:,} characters")
    if not text.isprintable() and (match := re.search(_CONTROL_CHARACTER, text)):
        raise ParseError(f"{quote_text(text)} contains the control character {match[0]!r}")
    return text


def _read_number(text: str, key: KeyDeclaration) -> Any:
    if key.unit == "gid" and (":" in text or text.count(".") == 3):
        return _read_address(text)
    if key.unit == "gpu" and (bus_id := normalize_bus_id(text)):
        return bus_id
    unit = _get_unit(text, key)
    return _convert_amount(_check_bounds(_read_amount(text, key, unit), key, unit), key, unit)


def _get_unit(text: str, key: KeyDeclaration) -> Unit | None:
    return detect_load_unit(text) if key.unit == "load" else key.unit


def _read_amount(text: str, key: KeyDeclaration, unit: Unit | None) -> Number:
    if key.name in IMPLICIT_SECONDS_KEYS and re.fullmatch(NUMBER, text):
        text += "s"
    return read_quantity(text, unit)


def _convert_amount(amount: Number, key: KeyDeclaration, unit: Any) -> Any:
    if key.unit == "load":
        return OfferedLoad(amount=float(amount), unit=unit)
    return amount if unit in INTEGER_UNITS else float(amount)


def _check_bounds(amount: Number, key: KeyDeclaration, unit: Unit | None) -> Number:
    def format_number(number: Number | float) -> str:
        return format_quantity(number if unit in INTEGER_UNITS else float(number), unit)

    if key.choices and amount not in key.choices:
        raise ParseError(f"must be one of {', '.join(map(str, key.choices))}, not {amount}")
    if key.minimum is not None and float(amount) < key.minimum:
        raise ParseError(
            f"must be at least {format_number(key.minimum)}, not {format_number(amount)}"
        )
    if key.maximum is not None and float(amount) > key.maximum:
        raise ParseError(
            f"must be at most {format_number(key.maximum)}, not {format_number(amount)}"
        )
    if key.unit == "load" and not amount:
        raise ParseError("must be above 0; write none for no limit")
    return amount


def _read_range(text: str, key: KeyDeclaration) -> Sequence[Any]:
    match = _RANGE.fullmatch(text) if len(text) < 200 and "..." not in text else None
    if not match:
        raise ParseError(
            f"expected a range, such as 64..1MiB x4 or 1..8 +1, found {quote_text(text)}"
        )
    first, last, operator, step = match.groups()
    unit = _get_unit(first, key)
    low, high = (
        _check_bounds(_read_amount(bound, key, unit), key, unit) for bound in (first, last)
    )
    if low > high:
        raise ParseError(f"the range {quote_text(text)} is descending")
    if operator == "+":
        amounts = _expand_arithmetic_range(low, high, _read_amount(step, key, unit))
    else:
        amounts = _expand_geometric_range(low, high, read_quantity(step or "2", None))
    if key.choices:
        return [_check_bounds(amount, key, unit) for amount in amounts]
    return (
        amounts
        if unit in INTEGER_UNITS
        else [_convert_amount(amount, key, unit) for amount in amounts]
    )


def _expand_arithmetic_range(low: Number, high: Number, step: Number) -> Sequence[Number]:
    if not step:
        raise ParseError("the step of a range must be above 0")
    count = (high - low) // step + 1
    if count > MAX_CASES:
        raise ParseError(TOO_MANY_CASES)
    return [low + index * step for index in range(count)]


def _expand_geometric_range(low: Number, high: Number, factor: Number) -> Sequence[Number]:
    if factor < 2:
        raise ParseError("the factor of a range must be at least 2")
    if not low:
        raise ParseError("a geometric range cannot start at 0; specify a step, such as +1")
    amounts = [low]
    while (next_amount := amounts[-1] * factor) <= high:
        amounts.append(next_amount)
    return amounts


def _read_address(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise ParseError(f"expected {EXAMPLES['gid']}, found {quote_text(text)}") from None
    return str(getattr(address, "ipv4_mapped", None) or ipaddress.ip_address(address.packed))


def _read_cpus(text: str) -> str:
    """Returns the CPU list in canonical form. Keeps the order, which assigns CPUs to threads."""
    runs: list[list[int]] = []
    for span in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span.strip())
        if not match:
            raise ParseError(f"expected {EXAMPLES['cpus']}, found {quote_text(text)}")
        low, high = int(match[1]), int(match[2] or match[1])
        if not low <= high <= MAX_CPU:
            raise ParseError(f"{quote_text(span)} must be ascending and within 0-{MAX_CPU}")
        if runs and runs[-1][1] == low - 1:
            runs[-1][1] = high
        else:
            runs.append([low, high])
    if any(earlier[1] >= later[0] for earlier, later in pairwise(sorted(runs))):
        raise ParseError(f"{quote_text(text)} lists a CPU twice")
    return ",".join(f"{low}-{high}" if low < high else str(low) for low, high in runs)
