import array
import copy
import gc
import mmap
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.verbs.on_device.endpoints import Endpoint
from verbs_cffi import verbs
from verbs_cffi._native import lib
from verbs_cffi.verbs import errors


def count_open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_closing_the_device_closes_all_children_idempotently(device, pd):
    channel = verbs.CompletionChannel(device)
    srq = verbs.SharedReceiveQueue(pd, 4)
    endpoint = Endpoint(pd, cq=verbs.CompletionQueue(device, 512, channel), srq=srq)
    device.close()
    for resource in (device, pd, channel, srq, endpoint.cq, endpoint.qp, endpoint.mr):
        assert resource.closed
        resource.close()
        with pytest.raises(verbs.ClosedError, match=type(resource).__name__):
            _ = resource.handle


def test_closing_a_cq_closes_only_its_dependents(pd, connected_pair):
    first, second = connected_pair
    first.cq.close()
    assert first.qp.closed
    assert not any(resource.closed for resource in (first.mr, second.qp, pd))


def test_every_use_after_close_is_an_error(device, pd, connected_pair):
    endpoint, _ = connected_pair
    srq = verbs.SharedReceiveQueue(pd, 4)
    send, receive = verbs.Send(endpoint.mr), verbs.Receive(endpoint.mr)
    device.close()
    for operation in (
        lambda: endpoint.qp.post_send(send),
        lambda: endpoint.qp.post_recv(receive),
        lambda: srq.post_recv(receive),
        lambda: verbs.Send(endpoint.mr),
        lambda: verbs.MemoryRegion(pd, bytearray(1)),
        lambda: verbs.ProtectionDomain(device),
        lambda: endpoint.mr.write(b"x"),
        endpoint.mr.read,
        endpoint.cq.poll,
        endpoint.cq.poll_ids,
        endpoint.cq.wait,
        endpoint.qp.to_error,
        device.port,
        device.async_events,
    ):
        with pytest.raises(verbs.ClosedError):
            operation()


@pytest.mark.parametrize("has_channel", [False, True])
def test_close_interrupts_a_waiting_thread(device, has_channel):
    cq = verbs.CompletionQueue(device, 1, verbs.CompletionChannel(device) if has_channel else None)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(cq.wait, timeout=60)
        time.sleep(0.02)
        device.close()
        assert isinstance(future.exception(timeout=30), verbs.ClosedError)


class PausingLibrary:
    """Wraps `lib`, records the calls that return, and pauses before each call of `paused_verb`."""

    def __init__(self, paused_verb):
        self.paused_verb, self.calls = paused_verb, []
        self.paused, self.resumed = threading.Event(), threading.Event()

    def __getattr__(self, verb):
        def call_verb(*arguments):
            if verb == self.paused_verb:
                self.paused.set()
                assert self.resumed.wait(30)
            result = getattr(lib, verb)(*arguments)
            self.calls.append(verb)
            return result

        return call_verb


@pytest.mark.parametrize(
    ("verb", "operation"),
    [
        ("ibv_reg_mr", lambda endpoint: verbs.MemoryRegion(endpoint.pd, bytearray(8))),
        ("ibv_create_qp_ex", lambda endpoint: Endpoint(endpoint.pd, cq=endpoint.cq)),
        ("ibv_modify_qp", lambda endpoint: endpoint.qp.to_init()),
        ("ibv_query_port", lambda endpoint: endpoint.pd.device.port()),
        ("ibv_destroy_qp", lambda endpoint: endpoint.qp.close()),
        ("ibv_destroy_qp", lambda endpoint: endpoint.pd.device.close()),
    ],
)
def test_close_waits_for_a_call_in_another_thread(device, pd, monkeypatch, verb, operation):
    endpoint, library = Endpoint(pd), PausingLibrary(verb)
    monkeypatch.setattr(errors, "lib", library)
    with ThreadPoolExecutor() as pool:
        operation_future = pool.submit(operation, endpoint)
        assert library.paused.wait(30)
        close_future = pool.submit(device.close)
        time.sleep(0.02)
        was_closed_early = close_future.done()
        library.resumed.set()
    assert not was_closed_early
    close_future.result()
    assert isinstance(operation_future.exception(), verbs.ClosedError | None)
    assert library.calls.index("ibv_close_device") == len(library.calls) - 1
    assert library.calls.count("ibv_dealloc_pd") == 1


@pytest.mark.parametrize("method", ["read", "write"])
def test_closing_a_region_during_a_copy_raises_closed_error(pd, method):
    def copy_until_closed(region):
        arguments = [bytes(region.length)] if method == "write" else []
        while True:
            getattr(region, method)(*arguments)

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor() as pool:
            for _ in range(int(os.environ.get("VERBS_CYCLES", "200")) // 4):
                region = verbs.MemoryRegion(pd, mmap.mmap(-1, 1 << 16))  # close() unmaps it
                future = pool.submit(copy_until_closed, region)
                time.sleep(1e-4)
                region.close()
                assert isinstance(future.exception(timeout=30), verbs.ClosedError)
    finally:
        sys.setswitchinterval(switch_interval)


def test_close_within_an_interrupted_call_is_refused(device, pd):
    class ClosingBuffer:
        def __buffer__(self, flags):
            device.close()

    with pytest.raises(RuntimeError, match="interrupted a call"):
        verbs.MemoryRegion(pd, bytearray(8)).write(ClosingBuffer())
    assert not device.closed


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_forked_child_cannot_use_or_destroy_inherited_resources(device, connected_pair):
    sender, receiver = connected_pair
    write = verbs.Write(sender.mr, receiver.mr.remote)
    if not (pid := os.fork()):
        exit_status = 1
        try:
            errors.lib = library = PausingLibrary(None)
            with device:
                for operation in sender.cq.poll, lambda: sender.qp.post_send(write), device.port:
                    with pytest.raises(verbs.ClosedError):
                        operation()
            exit_status = len(library.calls)
        finally:
            os._exit(exit_status)
    assert os.waitpid(pid, 0)[1] == 0
    sender.post_and_wait(write)


def test_resources_cannot_be_copied_or_posted(connected_pair):
    endpoint, _ = connected_pair
    with pytest.raises(TypeError, match="copied"):
        copy.copy(endpoint.qp)
    with pytest.raises(AttributeError):
        endpoint.qp.post_send(endpoint.cq)
    with pytest.raises(TypeError, match="single requests"):
        verbs.Batch([verbs.Batch([verbs.Send(endpoint.mr)])])


def test_posting_a_request_with_a_closed_region_fails(connected_pair):
    endpoint, _ = connected_pair
    request = verbs.Send(endpoint.mr[:8], inline=True)
    batch = verbs.Batch([request])
    endpoint.mr.close()
    for work in request, batch:
        with pytest.raises(verbs.ClosedError, match="MemoryRegion"):
            endpoint.qp.post_send(work)


def test_a_registered_buffer_can_be_neither_resized_nor_unmapped(pd):
    resizable, mapped = bytearray(64), mmap.mmap(-1, 4096)
    with verbs.MemoryRegion(pd, resizable), verbs.MemoryRegion(pd, mapped):
        with pytest.raises(BufferError):
            resizable.extend(bytes(1 << 20))
        with pytest.raises(BufferError):
            mapped.close()
    resizable.clear()
    mapped.close()


def is_registered(buffer):
    try:
        buffer.append(0)
    except BufferError:
        return True
    return False


def test_dropped_region_is_released_with_its_last_request(pd):
    buffer = bytearray(8)
    batch = verbs.Batch([verbs.Send(verbs.MemoryRegion(pd, buffer, verbs.Access.REMOTE_READ))])
    assert is_registered(buffer)
    del batch
    assert not is_registered(buffer)


def test_dropped_region_is_released_when_its_request_completes(pd, connected_pair):
    sender, receiver = connected_pair
    sources, sinks = ([bytearray(8) for _ in range(9)] for _ in range(2))
    for index, (source, sink) in enumerate(zip(sources, sinks, strict=True)):
        receiver.qp.post_recv(verbs.Receive(verbs.MemoryRegion(pd, sink)))
        sender.qp.post_send(verbs.Send(verbs.MemoryRegion(pd, source), signalled=index % 3 == 2))
    for endpoint, buffers, step in (sender, sources, 3), (receiver, sinks, 1):
        for completed_count in range(0, 9, step):
            assert list(map(is_registered, buffers)) == [
                index >= completed_count for index in range(9)
            ]
            endpoint.cq.wait()
        assert not any(map(is_registered, buffers))


def test_request_posted_to_two_qps_is_retained_by_both(pd):
    pairs, buffer = [Endpoint(pd).connect_to(Endpoint(pd)) for _ in range(2)], bytearray(8)
    request = verbs.Write(verbs.MemoryRegion(pd, buffer), pairs[0][1].mr.remote)
    for sender, _ in pairs:
        sender.qp.post_send(request)
    del request
    pairs[1][0].cq.wait()
    assert is_registered(buffer)
    pairs[0][0].qp.close()
    assert not is_registered(buffer)


def test_region_posted_to_an_srq_stays_registered(pd):
    buffer = bytearray(8)
    verbs.SharedReceiveQueue(pd, 4).post_recv(verbs.Receive(verbs.MemoryRegion(pd, buffer)))
    assert is_registered(buffer)


def test_failed_requests_do_not_accumulate(pd):
    endpoint, _ = Endpoint(pd, send_depth=2).connect_to(Endpoint(pd))
    endpoint.qp.to_error()
    buffer = bytearray(8)
    for index in range(4 * endpoint.qp.capacity.send_depth + 2):
        with pytest.raises(verbs.CompletionError):
            endpoint.post_and_wait(
                verbs.Send(endpoint.mr if index else verbs.MemoryRegion(pd, buffer))
            )
    gc.collect()
    assert not is_registered(buffer)


def test_region_whose_rkey_was_read_stays_registered(pd, connected_pair):
    sender, _ = connected_pair
    remote = verbs.MemoryRegion(pd, bytearray(b"still here" * 100), verbs.Access.REMOTE_READ).remote
    gc.collect()
    sender.post_and_wait(verbs.Read(sender.mr[:10], remote))
    assert sender.mr.read(10) == b"still here"


@pytest.mark.parametrize(
    "buffer",
    [b"abcdefgh", array.array("I", b"abcdefgh"), memoryview(bytearray(b"..abcdefgh"))[2:]],
)
def test_any_contiguous_buffer_can_be_sent(pd, connected_pair, buffer):
    sender, receiver = connected_pair
    receiver.qp.post_recv(verbs.Receive(receiver.mr))
    sender.post_and_wait(verbs.Send(verbs.MemoryRegion(pd, buffer)))
    assert receiver.mr.read(receiver.cq.wait()[0].byte_len) == b"abcdefgh"


def test_invalid_buffers_and_ranges_are_rejected(pd):
    with pytest.raises(ValueError, match="read-only"):
        verbs.MemoryRegion(pd, b"constant", verbs.Access.REMOTE_WRITE)
    with pytest.raises(TypeError, match="read-only"):
        verbs.MemoryRegion(pd, b"constant").write(b"x")
    with pytest.raises(ValueError, match="empty"):
        verbs.MemoryRegion(pd, bytearray())
    with pytest.raises(BufferError, match="contiguous"):
        verbs.MemoryRegion(pd, memoryview(bytearray(8))[::2])
    region = verbs.MemoryRegion(pd, bytearray(8))
    for access_out_of_range in (
        lambda: region[4:9],
        lambda: region[-1:],
        lambda: region.read(1, 8),
        lambda: region.write(b"xx", 7),
        lambda: region.remote.at(9),
    ):
        with pytest.raises(IndexError):
            access_out_of_range()


def test_resources_from_different_contexts_are_rejected(device, pd):
    with (
        verbs.Device.open(device.name) as other_device,
        pytest.raises(ValueError, match="same open"),
    ):
        verbs.QueuePair(pd, verbs.QPType.RC, verbs.CompletionQueue(other_device, 1))


def test_unreferenced_device_is_garbage_collected(device):
    gc.collect()
    initial_descriptor_count, buffer = count_open_descriptors(), bytearray(8)
    endpoint = Endpoint(verbs.ProtectionDomain(verbs.Device.open(device.name)))
    endpoint.qp.to_init()
    endpoint.qp.post_recv(verbs.Receive(verbs.MemoryRegion(endpoint.pd, buffer)))
    del endpoint
    gc.collect()
    buffer.clear()
    assert count_open_descriptors() == initial_descriptor_count


def test_create_and_close_cycles_do_not_leak(device):
    def run_lifetime_cycles(cycle_count):
        for _ in range(cycle_count):
            with verbs.CompletionChannel(device) as channel, verbs.ProtectionDomain(device) as pd:
                endpoint = Endpoint(pd, cq=verbs.CompletionQueue(device, 4, channel), send_depth=2)
                verbs.Batch([verbs.Send(endpoint.mr)])
        return sys.getallocatedblocks(), count_open_descriptors()

    cycle_count = int(os.environ.get("VERBS_CYCLES", "200"))
    gc.disable()  # close() must release everything without the garbage collector
    try:
        (blocks_before, descriptors_before), (blocks_after, descriptors_after) = (
            run_lifetime_cycles(cycle_count),
            run_lifetime_cycles(cycle_count),
        )
    finally:
        gc.enable()
    assert blocks_after - blocks_before < 100
    assert descriptors_after == descriptors_before
