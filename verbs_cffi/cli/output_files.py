"""The destinations of `-o`: a regular file or a stream, for a record or a view."""

import errno
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from verbs_cffi.cli.console import print_error
from verbs_cffi.cli.signals import limit_blocking_write
from verbs_cffi.model.result import Record
from verbs_cffi.report import formats
from verbs_cffi.results import atomic_write
from verbs_cffi.results.journal import FileJournal, Journal, StreamJournal
lazy from verbs_cffi.results.history import History

STDOUT: Final = 1
STDERR: Final = 2
FIFO_OPEN_TIMEOUT: Final = 1.0
"""Seconds to wait for a FIFO's reader, which a script may start together with the runner."""


class FileOutput:
    """A regular file, which is replaced atomically."""

    def __init__(self, format_name: str, name: str) -> None:
        self.format, self.name = format_name, name
        self.path = Path(os.path.realpath(name))
        atomic_write.check_replaceable(self.path)
        self.journal: FileJournal | None = None
        if format_name in formats.RECORDS:
            encode = partial(formats.encode_record, format_name)
            self.journal = FileJournal(self.path, encode, print_error)

    def write_record(self, record: Record, history: History | None) -> None:
        if self.journal:
            self.journal.finish_record(record)
        else:
            content = formats.encode_record(self.format, record, history)
            atomic_write.replace_file(self.path, content)


class StreamOutput:
    """A pipe or device. Only JSON Lines are written to it before the end of the run."""

    def __init__(self, format_name: str, name: str, descriptor: int) -> None:
        self.format, self.name, self.descriptor = format_name, name, descriptor
        os.fstat(descriptor)
        self.journal: Journal | None = None
        if format_name == "jsonl":
            self.journal = StreamJournal(name, self._write_bytes, print_error)

    def write_record(self, record: Record, history: History | None) -> None:
        try:
            if isinstance(self.journal, StreamJournal):
                return self.journal.finish_record(record)
            content = memoryview(formats.encode_record(self.format, record, history))
            while content:
                content = content[self._write_bytes(content) :]
        finally:
            if self.descriptor not in (STDOUT, STDERR):
                os.close(self.descriptor)

    def _write_bytes(self, content: bytes | memoryview) -> int:
        with limit_blocking_write():
            return os.write(self.descriptor, content)


type Output = FileOutput | StreamOutput


def open_output(format_name: str, name: str) -> Output:
    """Raises OSError if `name` cannot be written. A regular file is not modified."""
    path = Path(name)
    if descriptor := STDOUT if name == "-" else _find_standard_stream(name):
        return StreamOutput(format_name, name, descriptor)
    if path.exists() and not (path.is_file() or path.is_dir()):
        return StreamOutput(format_name, name, _open_special_file(path))
    return FileOutput(format_name, name)


def _open_special_file(path: Path) -> int:
    deadline = time.monotonic() + FIFO_OPEN_TIMEOUT
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise
            if time.monotonic() > deadline:
                raise OSError(error.errno, "the FIFO has no reader; start it first") from None
            time.sleep(FIFO_OPEN_TIMEOUT / 20)
        else:
            os.set_blocking(descriptor, True)
            return descriptor


def _find_standard_stream(name: str) -> int | None:
    """Returns 1 or 2 if `name` is the same file as stdout or stderr, even when redirected."""
    for descriptor in (STDOUT, STDERR):
        with suppress(OSError):
            if name != os.devnull and os.path.samestat(Path(name).stat(), os.fstat(descriptor)):
                return descriptor
    return None
