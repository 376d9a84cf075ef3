"""Removes a host's `env` values and `command` arguments, which may be credentials, from text."""

import re
from collections.abc import Iterator
from typing import Final

from verbs_cffi.model.host import Host

REDACTED: Final = "***"
_MIN_SUBSTRING_LENGTH: Final = 6
"""A shorter value, such as `1`, is redacted only where it is a whole word."""
_SHELL_TRACE: Final = r"(?m)^\++ .*\n?"
"""A line from `set -x`. It is dropped whole, because the shell requotes the values in it."""


def redact_output(host: Host, text: str) -> str:
    """`text` is output of the host's launcher or worker."""
    # These match as a whole and are kept, so that a value inside them does not garble them.
    public_values = {host.name, *host.command[:1], *filter(None, [host.python])}
    values = {value for value in _iter_private_values(host) if value} | public_values
    pattern = "|".join(map(_build_pattern, sorted(values, key=len, reverse=True)))
    return re.sub(
        pattern,
        lambda match: match[0] if match[0] in public_values else REDACTED,
        re.sub(_SHELL_TRACE, "", text),
    )


def _iter_private_values(host: Host) -> Iterator[str]:
    arguments = [item for item in host.command[1:] if not re.fullmatch(r"--[a-z-]*|-\w", item)]
    for value in (*host.env.values(), *arguments):
        yield from map(str.strip, value.splitlines())
        # A value may be a script or a list of settings, of which a program prints only one.
        yield from re.findall(r"=([^\s'\";,]+)", value)
        for word in re.findall(r"[^\s'\";,=]+", value):
            if len(word) >= _MIN_SUBSTRING_LENGTH and not re.fullmatch(r"[a-z]+", word):
                yield word


def _build_pattern(value: str) -> str:
    escaped = re.escape(value)
    return escaped if len(value) >= _MIN_SUBSTRING_LENGTH else rf"(?<!\w){escaped}(?!\w)"
