"""Text formatting shared by all views."""

import math
from collections.abc import Iterable
from typing import Final

from verbs_cffi.model.result import Header, Result

EMULATED_NOTICE: Final = (
    "emulated: these results measure this machine's memory and CPU, not a network"
)


def get_device_label(header: Header, results: Iterable[Result]) -> str:
    """Returns the name suffix that marks `results` as emulated or loopback, or an empty string."""
    if header.emulated:
        return " (emulated)"
    loopback_flags = [
        result.same_nic for result in results if result.status == "ok" or result.partial
    ]
    return " (loopback)" if loopback_flags and all(loopback_flags) else ""


def get_figure_source(header: Header, results: Iterable[Result]) -> str:
    """Returns `emulated`, `loopback` or `network`."""
    return get_device_label(header, results).strip(" ()") or "network"


def escape_unprintable(text: str) -> str:
    """Escapes line breaks and control characters, which a terminal or parser would interpret."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_numbers(values: Iterable[float | None], decimals: int) -> list[str]:
    """Formats with equal precision: `decimals`, or more to give the smallest value three digits."""
    values = list(values)
    if smallest := min((abs(value) for value in values if value), default=0):
        decimals = max(decimals, min(9, 2 - math.floor(math.log10(smallest))))
    return ["-" if value is None else f"{value:.{decimals}f}" for value in values]
