"""The single buffer that an endpoint receives into and sends from, as in rdma-core's programs.

Each message is a copy of the previous one, so corruption in any round persists to the last.
"""

import mmap
from typing import Final

from verbs_cffi.model.buffer_layout import PAGE_BYTES, get_header_bytes, get_slot_stride
from verbs_cffi.model.case import Case
from verbs_cffi.shim import Ring, pattern
from verbs_cffi.verbs import Access
from verbs_cffi.worker.memory.allocation import AllocationSpec
from verbs_cffi.worker.transport.device_context import DeviceContext

_SEED: Final = 0x70696E67706F6E67
_POISON: Final = 0xEE
_RDMA_CORE_FILL_BYTES: Final = (0x7B, 0)
_PAGE_MARK: Final = 0
"""The value that an rdma-core server with -c expects in the first byte of each page."""


class MessageBuffer:
    def __init__(self, context: DeviceContext, case: Case, is_initiator: bool) -> None:
        header, length = get_header_bytes(case), get_slot_stride(case)
        arena = context.get_arena("data", AllocationSpec(case.memory, length), Access.LOCAL_WRITE)
        self._buffer = buffer = arena.allocate_buffer(length)
        self._is_initiator = is_initiator
        self._payload = payload = buffer.view[header : header + case.size]
        self.ring = Ring(payload, buffer.address + header, buffer.lkey, slot_count=1)
        self._pages = [
            range(start, min(start + PAGE_BYTES, case.size))
            for start in range(0, case.size, PAGE_BYTES)
        ]
        self._fill_payload()
        if case.prefetch:
            arena.prefetch_pages()

    def find_invalid_pages(self, requires_marks: bool) -> list[int]:
        """Returns page indices. A responder accepts this program's pattern or rdma-core's fill."""
        self._buffer.copy_to_host()
        candidates = [[page for page in self._pages if not self._has_pattern(page)]]
        for fill_byte in () if self._is_initiator or not candidates[0] else _RDMA_CORE_FILL_BYTES:
            candidates.append(
                [p for p in self._pages if not self._has_fill(p, fill_byte, requires_marks)]
            )
        return sorted({page.start // mmap.PAGESIZE for page in min(candidates, key=len)})

    def _fill_payload(self) -> None:
        if self._is_initiator:
            pattern.fill_messages(self._payload, [0], len(self._payload), _SEED)
        for page in self._pages:
            if self._is_initiator:
                self._payload[page.start] = _PAGE_MARK
            else:
                self._payload[page.start : page.stop] = bytes([_POISON]) * len(page)
        self._buffer.copy_from_host()

    def _has_pattern(self, page: range) -> bool:
        is_marked = self._payload[page.start] == _PAGE_MARK
        return is_marked and not pattern.find_mismatch(self._payload, [0], page[1:], _SEED)

    def _has_fill(self, page: range, fill_byte: int, requires_marks: bool) -> bool:
        first, rest = self._payload[page.start], bytes(self._payload[page.start + 1 : page.stop])
        may_be_unmarked = not requires_marks or page.start % mmap.PAGESIZE
        is_first_byte_valid = first == _PAGE_MARK or (first == fill_byte and may_be_unmarked)
        return bool(is_first_byte_valid) and rest.count(fill_byte) == len(rest)
