"""Console output that handles a closed pipe, a full disk and a non-UTF-8 encoding."""

import os
import re
import sys
from contextlib import suppress
from typing import Final, TextIO

from verbs_cffi.cli.signals import limit_blocking_write

_CONTROL_CHARACTERS: Final = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""All but tab and newline. Messages quote users' text, which must not control the terminal."""


def print_output(text: str) -> bool:
    """Prints to stdout. Returns False on any write error other than a closed pipe."""
    error = _write_line(text, sys.stdout)
    if error is None or isinstance(error, BrokenPipeError):
        return True
    print_error(f"cannot write to stdout: {error.strerror}")
    return False


def forward_stderr(chunk: bytes) -> None:
    """Copies a worker's standard error to ours."""
    if sys.stderr:
        text = _escape_control_characters(chunk.decode(errors="surrogateescape"))
        with suppress(OSError), limit_blocking_write():
            os.write(sys.stderr.fileno(), text.encode(errors="surrogateescape"))


def print_error(text: str) -> None:
    _write_line(text, sys.stderr)


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def _write_line(text: str, stream: TextIO | None) -> OSError | None:
    if stream is None:
        return None
    encoding = stream.encoding or "utf-8"
    text = _escape_control_characters(text).encode(encoding, "replace").decode(encoding)
    try:
        with limit_blocking_write():
            print(text, file=stream, flush=True)
    except OSError as error:
        # Python flushes the stream once more at exit, and would report the same error there.
        with open(os.devnull, "wb") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), stream.fileno())
        return error
    return None
