"""One thread's message slots: filled before a repeat, and verified after it."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from verbs_cffi.model import buffer_layout
from verbs_cffi.model.confirmation import plan_confirmations
from verbs_cffi.model.protocol import EndpointPlan, RemoteBuffer
from verbs_cffi.shim import Ring, pattern
from verbs_cffi.worker.errors import StepError
from verbs_cffi.worker.memory.arena import Arena, ArenaBuffer

_ATOMIC_BYTES: Final = 8
_ATOMIC_RESULT_POISON: Final = b"\xff" * _ATOMIC_BYTES
"""Zero, the usual poison, is a valid result of an atomic."""


class MismatchError(StepError):
    """A slot does not contain the expected data."""


class MessageBuffers:
    """A `posted_counts` parameter has the number of requests posted on each QP."""

    def __init__(self, plan: EndpointPlan, thread_index: int, qp_count: int, arena: Arena) -> None:
        self._plan, self._case, self._thread_index = plan, plan.case, thread_index
        self.stride = buffer_layout.get_slot_stride(plan.case)
        self._header_bytes = buffer_layout.get_header_bytes(plan.case)
        self._slot_counts = buffer_layout.count_slots(plan.case, plan.is_server, plan.page_bytes)
        self._source = arena.allocate_buffer(qp_count * self._slot_counts.source * self.stride)
        self._sink = arena.allocate_buffer(qp_count * self._slot_counts.sink * self.stride)
        self._confirmations = plan_confirmations(plan.case, plan.is_iwarp)
        self._confirmation_buffer = arena.allocate_buffer(self._confirmations.buffer_bytes)
        self.expected_seed = 0
        """The seed of the pattern that the sink slots receive."""

    @property
    def source(self) -> Ring:
        return self._build_ring(self._source, self._slot_counts.source)

    @property
    def sink(self) -> Ring:
        return self._build_ring(self._sink, self._slot_counts.sink)

    def get_confirmation_spec(self) -> tuple[int, int, int, int]:
        plan, buffer = self._confirmations, self._confirmation_buffer
        return plan.interval, plan.depth, buffer.address, buffer.lkey

    def get_remote_buffer(self, srq_number: int) -> RemoteBuffer:
        """Describes the slots that the peer's requests access."""
        ring = self.source if self._case.is_fetch else self.sink
        return RemoteBuffer(
            address=ring.address,
            rkey=self._sink.rkey,
            slot_count=ring.slot_count,
            srq_number=srq_number,
        )

    def fill_slots(self, run_number: int) -> None:
        """Writes the run's pattern to the source slots, and poisons the sink slots."""
        case, source, sink = self._case, self._source.view, self._sink.view
        is_server = self._plan.is_server
        is_from_server = not is_server if case.uses_device else is_server
        self.expected_seed = self._compute_seed(run_number, is_from_server)
        if case.is_atomic:
            pattern.poison_memory(source)
            sink[:] = _ATOMIC_RESULT_POISON * (len(sink) // _ATOMIC_BYTES)
        else:
            offsets = range(self._header_bytes, len(source), self.stride)
            pattern.fill_messages(
                source, offsets, case.size, self._compute_seed(run_number, is_server)
            )
            pattern.poison_memory(sink)
        self._source.copy_from_host()
        self._sink.copy_from_host()

    def list_written_slots(self, posted_counts: Sequence[int]) -> list[int]:
        """Returns the indices of the sink slots that the posted requests wrote."""
        slots_per_qp = self._slot_counts.sink
        return [
            qp_index * slots_per_qp + slot
            for qp_index, posted_count in enumerate(posted_counts)
            for slot in range(min(posted_count, slots_per_qp))
        ]

    def verify_slots(
        self, slots: Iterable[int], byte_range: range, allow_unwritten: bool = False
    ) -> None:
        """Compares `byte_range` of the message in each of these sink slots with the pattern."""
        if mismatch := self._find_mismatch(slots, byte_range, allow_unwritten):
            message_offset, byte_index = mismatch
            message = self._sink.view[message_offset : message_offset + self._case.size]
            slot = message_offset // self.stride
            if not any(message[byte_range.start : byte_range.stop]):
                raise MismatchError(
                    f"wrong data: expected a message in slot {slot}, but none arrived"
                )
            raise MismatchError(f"wrong data at byte {byte_index} of the message in slot {slot}")

    def verify_unacknowledged_writes(
        self, slots: Sequence[int], send_heartbeat: Callable[[], None]
    ) -> None:
        """UC writes may be lost or in flight, but none may be corrupt and one must be complete."""
        byte_range = range(self._case.size)
        deadline = time.monotonic() + self._case.timeout / 2
        while all(self._find_mismatch([slot], byte_range, allow_unwritten=False) for slot in slots):
            self.verify_slots(slots, byte_range, allow_unwritten=True)
            if time.monotonic() > deadline:
                raise StepError(
                    "no write arrived completely; the link may be down or dropping packets"
                )
            time.sleep(0.001)
            send_heartbeat()
        self.verify_slots(slots, byte_range, allow_unwritten=True)

    def verify_atomic_results(self, posted_counts: Sequence[int]) -> None:
        """The last atomic on each slot must have returned the number of earlier ones."""
        for slot, atomic_count in self._count_atomics_by_slot(posted_counts):
            if atomic_count:
                self._verify_atomic_value(self._sink, slot, atomic_count - 1, "an atomic returned")

    def verify_atomic_targets(self, posted_counts: Sequence[int]) -> None:
        """Each target slot must hold the number of atomics that accessed it."""
        for slot, atomic_count in self._count_atomics_by_slot(posted_counts):
            self._verify_atomic_value(self._source, slot, atomic_count, "an atomic's target holds")

    def _build_ring(self, buffer: ArenaBuffer, slot_count: int) -> Ring:
        offset = self._header_bytes
        return Ring(buffer.view[offset:], buffer.address + offset, buffer.lkey, slot_count)

    def _compute_seed(self, run_number: int, is_from_server: bool) -> int:
        case = self._case
        # An unacknowledged write may arrive during a later repeat, so all repeats use one pattern.
        if case.op == "write" and case.is_stream and not case.is_reliable:
            run_number = 0
        sender_id = (self._plan.connection << 12 | self._thread_index) << 1 | is_from_server
        # The lowest bit of a pattern byte is always set, so both multipliers end in binary 10:
        # consecutive values then differ even in a one-byte message.
        return (sender_id * 0xD1342543DE82EF96 + run_number * 0x2545F4914F6CDD02) % (1 << 64)

    def _find_mismatch(
        self, slots: Iterable[int], byte_range: range, allow_unwritten: bool
    ) -> tuple[int, int] | None:
        self._sink.copy_to_host()
        offsets = (self._header_bytes + slot * self.stride for slot in slots)
        return pattern.find_mismatch(
            self._sink.view, offsets, byte_range, self.expected_seed, allow_unwritten
        )

    def _count_atomics_by_slot(self, posted_counts: Sequence[int]) -> Iterator[tuple[int, int]]:
        self._source.copy_to_host()
        self._sink.copy_to_host()
        slots_per_qp = max(self._slot_counts)
        for qp_index, posted_count in enumerate(posted_counts):
            quotient, remainder = divmod(posted_count, slots_per_qp)
            for slot in range(slots_per_qp):
                yield qp_index * slots_per_qp + slot, quotient + (slot < remainder)

    def _verify_atomic_value(
        self, buffer: ArenaBuffer, slot: int, expected: int, description: str
    ) -> None:
        """Accepts either byte order, because it differs between devices."""
        value = buffer.view[slot * self.stride : slot * self.stride + _ATOMIC_BYTES]
        if expected not in (int.from_bytes(value, "little"), int.from_bytes(value, "big")):
            actual = int.from_bytes(value, sys.byteorder)
            raise MismatchError(f"wrong data: {description} {actual}, expected {expected}")
