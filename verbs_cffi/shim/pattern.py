"""The verification pattern. It has no zero byte, so zero is the poison value."""

from collections.abc import Iterable
from typing import Any

from verbs_cffi._native import ffi, lib


def get_pointer(memory: memoryview) -> Any:
    return ffi.cast("uint8_t *", ffi.from_buffer(memory))


def fill_messages(memory: memoryview, message_offsets: Iterable[int], size: int, seed: int) -> None:
    """Writes the same `size` bytes of the pattern at each of `message_offsets`."""
    base = get_pointer(memory)
    for start in message_offsets:
        lib.pattern_fill(base + start, 0, size, seed)


def poison_memory(memory: memoryview) -> None:
    lib.pattern_poison(get_pointer(memory), len(memory))


def find_mismatch(
    memory: memoryview,
    message_offsets: Iterable[int],
    byte_range: range,
    seed: int,
    allow_unwritten: bool = False,
) -> tuple[int, int] | None:
    """Compares `byte_range` of each message with the pattern; `allow_unwritten` accepts poison.

    Returns the first mismatch as (message offset, byte offset within it), or None.
    """
    base = get_pointer(memory)
    for start in message_offsets:
        offset = lib.pattern_find_mismatch(
            base + start, byte_range.start, byte_range.stop, seed, allow_unwritten
        )
        if offset < byte_range.stop:
            return start, offset
    return None
