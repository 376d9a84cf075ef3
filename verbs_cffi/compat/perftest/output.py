"""Parses perftest's output and converts it to the runner's units."""

import re
from collections.abc import Iterator
from typing import Final

from verbs_cffi.compat.perftest.flags import NoEquivalentError
from verbs_cffi.model.case import Case

_MIB: Final = 1 << 20
"""perftest's megabyte, whether it prints MB or MiB."""
_BANDWIDTH_STEP: Final = _MIB / 100
_REORDER_FLAGS: Final = {"Enhanced Reorder": "--no_enhanced_reorder", "DDP": "--no_ddp"}
_TABLE: Final = re.compile(r"^ *#bytes(.*)\n(?:.*\n)*? *(\d+[ \t]+\d+(?:[ \t]+[\d.]+)+)", re.M)


def parse_usec_per_iter(case: Case, output: str) -> float:
    """Returns the time of a full round trip, or of each message of a stream."""
    table = _TABLE.search(output)
    try:
        heading, columns = (table[1], [*map(float, table[2].split())]) if table else ("", [])
        if case.is_stream:
            usec = 1e6 / _compute_message_rate(case.size, *columns[3:5])
        else:
            usec = columns[5 if "t_typical" in heading else 2] * (2 if case.is_echoed else 1)
    except IndexError, TypeError, ValueError, ZeroDivisionError:
        usec = 0.0
    if not usec:
        raise NoEquivalentError("perftest printed no valid result")
    return usec


def _compute_message_rate(size: int, mib_s: float, millions: float) -> float:
    """Returns messages per second, from the rounded column with more significant digits."""
    return millions * 1e6 if size < _BANDWIDTH_STEP else mib_s * _MIB / size


def find_differences(case: Case, output: str) -> Iterator[str]:
    """Yields the settings that perftest changed, as it does on a device missing from its tables."""
    if case.new_send and not re.search(r"ibv_wr\* API\s*: ON", output):
        yield "perftest posted with ibv_post_send, not ibv_wr_*"
    inline = re.search(r"Max inline data\s*: (\d+)", output)
    if inline and not case.is_fetch and int(inline[1]) < case.size <= case.inline:
        yield "perftest did not send inline"
    if case.relaxed_ordering is True and re.search(r"PCIe relax order\s*: (OFF|Unsup)", output):
        yield "perftest did not use relaxed ordering"
    if find_reorder_flag(output):
        yield "perftest used out-of-order data placement"


def find_reorder_flag(output: str) -> str | None:
    """If perftest used out-of-order placement, returns its release's flag that disables it."""
    match = re.search(r"Using (Enhanced Reorder|DDP)\s*: ON", output)
    return _REORDER_FLAGS[match[1]] if match else None


def extract_error_message(stderr: str, output: str) -> str:
    """Returns the first error line of a failed run."""
    lines = [" ".join(line.split()) for line in stderr.splitlines() or output.splitlines()[-2:]]
    message = next((line for line in lines if line.strip("-* ")), "no message")[:200]
    return f"{message}; it needs a newer perftest" if "unrecognized option" in message else message
