"""Each transport and memory type has its traits and its implementation in the worker."""

from typing import get_args

import pytest

from verbs_cffi.model.memory_types import MEMORY_TYPES, MemoryType
from verbs_cffi.model.transports import TRANSPORTS, Transport
from verbs_cffi.verbs import Access
from verbs_cffi.worker.memory.allocation import AllocationSpec
from verbs_cffi.worker.memory.allocators import ALLOCATORS
from verbs_cffi.worker.memory.arena import Arena
from verbs_cffi.worker.transport.factories import QUEUE_FACTORIES


class StagedAllocation:
    """Memory that the CPU accesses only by copying, as on a GPU. Its registration fails."""

    def __init__(self, size):
        self.host_view = memoryview(bytearray(size))
        self.device_bytes = bytearray(size)
        self.is_closed = False

    def register_region(self, pd, access):
        raise OSError("registration failed")

    def copy_from_host(self, offset, length):
        self.device_bytes[offset : offset + length] = self.host_view[offset : offset + length]

    def copy_to_host(self, offset, length):
        self.host_view[offset : offset + length] = self.device_bytes[offset : offset + length]

    def close(self):
        self.is_closed = True


@pytest.fixture
def staged_allocation(monkeypatch):
    allocation = StagedAllocation(8)
    monkeypatch.setitem(ALLOCATORS, "staged", lambda spec: allocation)
    return allocation


def test_every_transport_has_traits_and_a_queue_factory():
    assert set(get_args(Transport)) == set(TRANSPORTS) == set(QUEUE_FACTORIES)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_control_transport_has_the_flags_that_the_loops_assume(transport):
    traits = TRANSPORTS[transport]
    control = TRANSPORTS[traits.control_transport]
    assert control.is_reliable == traits.is_reliable
    assert control.receive_header_bytes == traits.receive_header_bytes


def test_every_memory_type_has_traits_and_an_allocator():
    assert set(get_args(MemoryType)) == set(MEMORY_TYPES) == set(ALLOCATORS)


def test_arena_buffer_copies_only_its_range(staged_allocation):
    arena = Arena(None, AllocationSpec("staged", 8), Access.NONE)
    first, second = arena.allocate_buffer(3), arena.allocate_buffer(5)
    first.view[:], second.view[:] = b"abc", b"defgh"
    second.copy_from_host()
    assert staged_allocation.device_bytes == b"\0\0\0defgh"
    staged_allocation.device_bytes[:] = b"ABCDEFGH"
    first.copy_to_host()
    assert staged_allocation.host_view == b"ABCdefgh"


def test_arena_closes_the_allocation_if_registration_fails(staged_allocation):
    with pytest.raises(OSError, match="registration failed"):
        Arena(object(), AllocationSpec("staged", 8), Access.NONE)
    assert staged_allocation.is_closed
