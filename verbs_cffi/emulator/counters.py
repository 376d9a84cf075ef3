"""Reads the port counters of `emu0`, which has no sysfs directory."""

import os
import struct
from contextlib import suppress
from typing import Final

# The first members of `struct node` in ipc/layout.h.
_HEADER: Final = struct.Struct("II")
_COUNTER: Final = struct.Struct("24sQ")


def find_arena_fd() -> int:
    """Returns the fd of this process's arena, which exists once emu0 has been opened."""
    with os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            with suppress(OSError):  # another thread may close an fd
                if os.readlink(entry.path).startswith("/memfd:emu0-node-"):  # noqa: PTH115
                    fd = int(entry.name)
                    if _read_header(fd)[0] == os.getpid():
                        return fd
    raise FileNotFoundError("this process has not opened emu0")


def read_counters(arena_fd: int) -> dict[str, int]:
    _, counter_count = _read_header(arena_fd)
    table = os.pread(arena_fd, counter_count * _COUNTER.size, _HEADER.size)
    return {name.rstrip(b"\0").decode(): value for name, value in _COUNTER.iter_unpack(table)}


def _read_header(arena_fd: int) -> tuple[int, ...]:
    return _HEADER.unpack(os.pread(arena_fd, _HEADER.size, 0))
