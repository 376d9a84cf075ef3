"""Runs with the mock and lock_probe.c preloaded; test_bindings.py starts it."""

import ctypes
import errno
from contextlib import ExitStack
from itertools import combinations
from typing import NamedTuple

import pytest

from verbs_cffi import verbs
from verbs_cffi._native import ffi, lib
from verbs_cffi.coordinator.planning.resolve import resolve_case
from verbs_cffi.coordinator.planning.validation import apply_defaults
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.protocol import PortSelector
from verbs_cffi.verbs import errors
from verbs_cffi.verbs.lifetime import get_pointer_address
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.factories import create_queues

probe = ctypes.CDLL(None)
probe.pop_acquired_lock.restype = probe.get_doorbell_register.restype = ctypes.c_size_t


class ThreadUsage(NamedTuple):
    doorbells: set[int]
    locks: set[int]
    """Acquired by posting, and by the bindings' poll."""
    basic_poll_locks: set[int]


class LimitedLibrary:
    """Wraps `lib`, and fails ibv_alloc_td with `code` after `limit` calls."""

    def __init__(self, limit, code):
        self.remaining_count, self.code = limit, code

    def __getattr__(self, verb):
        return getattr(lib, verb)

    def ibv_alloc_td(self, *arguments):
        self.remaining_count -= 1
        ffi.errno = self.code
        return lib.ibv_alloc_td(*arguments) if self.remaining_count >= 0 else ffi.NULL


@pytest.fixture
def context():
    context = DeviceContext(PortSelector(device="mlx5_0", ib_port=AUTO))
    yield context
    context.close()


def pop_locks():
    return set(iter(probe.pop_acquired_lock, 0))


def get_c_pointer(resource):
    return ctypes.c_void_p(get_pointer_address(resource.handle))


def measure_thread_usage(context, case, thread_index, cleanup):
    """Creates a thread's queues as a worker does, and sends a message on each of its QPs."""
    client, server = (
        create_queues(context, case, is_server, thread_index, cleanup, lambda: None)
        for is_server in (False, True)
    )
    pairs = [(client.control_qp, server.control_qp)]
    for first, second in [*pairs, *zip(client.data_qps, server.data_qps, strict=True)]:
        first.connect(second.address())
        second.connect(first.address())
    region = verbs.MemoryRegion(context.pd, bytearray(8))
    pop_locks()
    for sender, receiver in zip(client.send_qps, server.receive_qps, strict=True):
        (server.srq or receiver).post_recv(verbs.Receive(region))
        sender.post_send(verbs.Send(region, srq_num=server.srq_number))
        client.send_cq.wait()
        assert server.receive_cq.wait()[0].byte_len == 8
    server.control_qp.post_recv(verbs.Receive(region))
    client.control_qp.post_send(verbs.Send(region))
    client.control_cq.wait()
    server.control_cq.wait()
    locks = pop_locks()
    for cq in client.send_cq, server.receive_cq, client.control_cq:
        assert probe.poll_basic_cq(get_c_pointer(cq)) == 0
    senders = [*client.send_qps, client.control_qp, server.control_qp]
    doorbells = {probe.get_doorbell_register(get_c_pointer(qp)) for qp in senders}
    assert 0 not in doorbells
    return ThreadUsage(doorbells, locks, pop_locks())


def measure_usage(context, **keys):
    case = apply_defaults(Case(pattern="stream", size=8, rx_depth=4, **keys), emulated=False)
    case = resolve_case(case, [context.port])
    with ExitStack() as cleanup:
        return [
            measure_thread_usage(context, case, index, cleanup) for index in range(case.threads)
        ]


@pytest.mark.parametrize(
    "keys",
    [
        {"threads": 2, "qps": 32},
        {"threads": 2, "qps": 32, "srq": True},
        {"threads": 2, "qps": 32, "transport": "xrc"},
        {"threads": 20, "qps": 40},
    ],
)
def test_threads_share_no_doorbell_register_or_lock(context, keys):
    usages = measure_usage(context, **keys)
    assert [usage.locks for usage in usages] == [set()] * keys["threads"]
    for first, second in combinations(usages, 2):
        assert not first.doorbells & second.doorbells
        assert not first.basic_poll_locks & second.basic_poll_locks
    assert context.thread_domains.get_metadata(keys["threads"]) == {"thread_domains": "all"}


@pytest.mark.parametrize(
    ("code", "reason"), [(errno.EOPNOTSUPP, "unsupported"), (errno.ENOMEM, "exhausted")]
)
def test_threads_share_both_without_thread_domains(context, monkeypatch, code, reason):
    monkeypatch.setattr(errors, "lib", LimitedLibrary(0, code))
    first, second = measure_usage(context, threads=2, qps=32)
    assert first.doorbells & second.doorbells
    assert first.locks & second.locks
    assert context.thread_domains.get_metadata(2) == {"thread_domains": reason}


def test_only_the_threads_beyond_the_limit_fall_back(context, monkeypatch):
    monkeypatch.setattr(errors, "lib", LimitedLibrary(2, errno.ENOMEM))
    usages = measure_usage(context, threads=3, qps=3)
    assert [bool(usage.locks) for usage in usages] == [False, False, True]
    assert context.thread_domains.get_metadata(3) == {"thread_domains": "2 of 3 threads"}


def test_other_thread_domain_errors_are_raised(context, monkeypatch):
    monkeypatch.setattr(errors, "lib", LimitedLibrary(0, errno.EIO))
    with pytest.raises(verbs.VerbsError, match="ibv_alloc_td failed: EIO"):
        measure_usage(context)


def test_closing_a_thread_domain_closes_its_queues(context):
    thread_domain = verbs.ThreadDomain(context.device)
    domain = verbs.ParentDomain(context.pd, thread_domain)
    cq = verbs.CompletionQueue(context.device, 4, parent_domain=domain)
    qp = verbs.QueuePair(domain, verbs.QPType.RC, cq)
    thread_domain.close()
    assert [resource.closed for resource in (domain, cq, qp, context.pd)] == [True] * 3 + [False]
