"""Keeps every interval of a run on disk, because a row in memory merges them beyond a limit."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Final
lazy import tempfile

import msgspec
from msgspec.structs import replace

from verbs_cffi.model.measurement import Interval
from verbs_cffi.model.result import Record

CHUNK_BYTES: Final = 32 * 1024


class IntervalSpool:
    """Holds each row's intervals as chunks of a JSON array, in an unlinked file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None
        self._size = 0
        self._buffers: dict[str, bytearray] = defaultdict(bytearray)
        self._extents: dict[str, list[tuple[int, int]]] = defaultdict(list)
        """By row id: the offset and length of each chunk in the file."""
        self._counts: Counter[str] = Counter()

    def append_interval(self, row_id: str, interval: Interval) -> None:
        buffer = self._buffers[row_id]
        buffer += b"," * bool(self._counts[row_id]) + msgspec.json.encode(interval)
        self._counts[row_id] += 1
        if len(buffer) >= CHUNK_BYTES:
            with suppress(OSError):  # on a full disk, the chunk stays in memory until it fits
                self._write_chunk(row_id, buffer)

    def iter_encoded(self, record: Record, encode: Callable[[Record], bytes]) -> Iterator[bytes]:
        """Yields `encode(record)` in pieces, with all intervals in the rows that lack some."""
        token = os.urandom(16).hex()
        rows = tuple(
            replace(row, intervals=f"{token}{index}")
            if self._counts[row.id] > len(row.intervals)
            else row
            for index, row in enumerate(record.results)
        )
        pieces = re.split(rf'"{token}(\d+)"'.encode(), encode(replace(record, results=rows)))
        yield pieces[0]
        for index, text in zip(pieces[1::2], pieces[2::2], strict=True):
            yield from self._iter_array(record.results[int(index)].id)
            yield text

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write_chunk(self, row_id: str, buffer: bytearray) -> None:
        self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
        length = os.pwrite(self._file.fileno(), buffer, self._size)
        self._extents[row_id].append((self._size, length))
        self._size += length
        del buffer[:length]

    def _iter_array(self, row_id: str) -> Iterator[bytes]:
        yield b"["
        if self._file:
            for offset, length in self._extents[row_id]:
                yield os.pread(self._file.fileno(), length, offset)
        yield bytes(self._buffers[row_id]) + b"]"
