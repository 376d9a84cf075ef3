import errno
import select
import sys
import threading

import pytest

from tests.verbs.on_device.endpoints import Endpoint
from verbs_cffi import verbs
from verbs_cffi.verbs import CompletionOpcode, QPType


@pytest.mark.parametrize("qp_type", [QPType.RC, QPType.UC])
def test_send_with_an_immediate(pd, qp_type):
    sender, receiver = Endpoint(pd, qp_type).connect_to(Endpoint(pd, qp_type))
    assert sender.qp.state == verbs.QPState.RTS
    sender.mr.write(b"hello")
    receiver.qp.post_recv(verbs.Receive(receiver.mr[100:], wr_id=2**64 - 1))
    sent = sender.post_and_wait(verbs.Send(sender.mr[:5], imm=0x01020304, wr_id=7))
    (received,) = receiver.cq.wait()
    assert (sent.wr_id, sent.opcode, sent.qp_num) == (7, CompletionOpcode.SEND, sender.qp.number)
    assert (received.wr_id, received.opcode, received.byte_len) == (
        2**64 - 1,
        CompletionOpcode.RECV,
        5,
    )
    assert (received.has_imm, received.imm) == (True, 0x01020304)
    assert receiver.buffer[100:105] == b"hello"


def test_write_then_read_back(connected_pair):
    local, remote = connected_pair
    local.mr.write(b"payload")
    local.post_and_wait(verbs.Write(local.mr[:7], remote.mr.remote.at(9)))
    local.post_and_wait(verbs.Read(local.mr[50:57], remote.mr[9:16].remote))
    assert remote.mr.read(7, 9) == local.mr.read(7, 50) == b"payload"


def test_zero_length_write_with_immediate_completes_on_the_peer(connected_pair):
    local, remote = connected_pair
    remote.qp.post_recv(verbs.Receive([]))
    local.post_and_wait(verbs.Write([], remote.mr.remote, imm=0))
    (received,) = remote.cq.wait()
    assert (received.opcode, received.has_imm) == (CompletionOpcode.RECV_RDMA_WITH_IMM, True)


def test_atomics_return_the_previous_value(connected_pair):
    local, remote = connected_pair
    previous_value, counter = local.mr[:8], remote.mr[8:16].remote
    local.post_and_wait(verbs.FetchAdd(previous_value, counter, 42))
    local.post_and_wait(verbs.FetchAdd(previous_value, counter, -2))
    local.post_and_wait(verbs.CompareSwap(previous_value, counter, compare=40, swap=9))
    assert int.from_bytes(local.mr.read(8), sys.byteorder) == 40
    assert int.from_bytes(remote.mr.read(8, 8), sys.byteorder) == 9


def test_gather_inline_and_scatter(pd):
    sender, receiver = Endpoint(pd, max_sge=2, max_inline=32).connect_to(Endpoint(pd, max_sge=2))
    assert sender.qp.capacity.max_inline >= 32
    sender.mr.write(b"ab--cd")
    receiver.qp.post_recv(verbs.Receive([receiver.mr[:1], receiver.mr[2:]]))
    sender.qp.post_send(verbs.Send([sender.mr[:2], sender.mr[4:6]], inline=True))
    sender.mr.write(b"gone")
    receiver.cq.wait()
    assert receiver.mr.read(5) == b"a\0bcd"


def test_batch_is_ordered_and_reusable(connected_pair):
    sender, receiver = connected_pair
    sender.mr.write(bytes(range(100)))
    sends = verbs.Batch(
        verbs.Send(sender.mr[index : index + 1], wr_id=index, signalled=index == 99)
        for index in range(100)
    )
    receives = verbs.Batch(
        verbs.Receive(receiver.mr[index : index + 1], wr_id=index) for index in range(100)
    )
    for _ in range(2):
        receiver.mr.write(bytes(100))
        receiver.qp.post_recv(receives)
        assert sender.post_and_wait(sends).wr_id == 99
        assert receiver.cq.wait()[0].wr_id == 0
        ids = []
        while len(ids) < 99:
            ids += receiver.cq.poll_ids(1000)
        assert ids == list(range(1, 100))
        assert receiver.mr.read(100) == bytes(range(100))
    assert sender.cq.poll() == sender.cq.poll_ids() == []


def test_full_queue_error_reports_the_posted_count(pd):
    endpoint = Endpoint(pd, recv_depth=4)
    endpoint.qp.to_init()
    recv_depth = endpoint.qp.capacity.recv_depth
    with pytest.raises(verbs.VerbsError, match="receive queue is full") as raised:
        endpoint.qp.post_recv(verbs.Batch([verbs.Receive(endpoint.mr)] * (4 * recv_depth)))
    assert raised.value.errno == errno.ENOMEM
    # Some drivers allocate more entries than they report.
    assert recv_depth <= raised.value.posted < 4 * recv_depth


def test_ud_send_is_delivered_with_the_source_qp_number(pd):
    sender, receiver = Endpoint(pd, QPType.UD).connect_to(Endpoint(pd, QPType.UD))
    sender.mr.write(b"datagram")
    receiver.qp.post_recv(verbs.Receive(receiver.mr))
    destination = sender.create_destination(receiver)
    send = verbs.Send(sender.mr[:8], to=destination)
    sender.post_and_wait(send)
    (received,) = receiver.cq.wait()
    assert (received.src_qp, received.byte_len) == (sender.qp.number, verbs.GRH_BYTES + 8)
    assert receiver.mr.read(8, verbs.GRH_BYTES) == b"datagram"
    destination.address_handle.close()
    with pytest.raises(verbs.ClosedError, match="AddressHandle"):
        sender.qp.post_send(send)


def test_srq_serves_two_qps(pd):
    srq, cq = verbs.SharedReceiveQueue(pd, 4), verbs.CompletionQueue(pd.device, 512)
    pairs = [Endpoint(pd).connect_to(Endpoint(pd, cq=cq, srq=srq)) for _ in range(2)]
    for sender, receiver in pairs:
        srq.post_recv(verbs.Receive(receiver.mr))
        sender.post_and_wait(verbs.Send(sender.mr[:1]))
        assert cq.wait()[0].qp_num == receiver.qp.number
    with pytest.raises(ValueError, match="post to the SRQ"):
        receiver.qp.post_recv(verbs.Receive(receiver.mr))


def test_invalid_requests_are_rejected_before_posting(pd, connected_pair):
    endpoint, _ = connected_pair
    ud_endpoint = Endpoint(pd, QPType.UD)
    with pytest.raises(TypeError, match="Receive"):
        endpoint.qp.post_send(verbs.Receive(endpoint.mr))
    with pytest.raises(TypeError, match="Receive"):
        endpoint.qp.post_recv(verbs.Send(endpoint.mr))
    with pytest.raises(ValueError, match="UD"):
        ud_endpoint.qp.post_send(verbs.Write(endpoint.mr, endpoint.mr.remote))
    with pytest.raises(ValueError, match="one request type"):
        verbs.Batch([verbs.Send(endpoint.mr), verbs.Receive(endpoint.mr)])
    with pytest.raises(TypeError, match="registered"):
        verbs.Send(b"unregistered")
    with pytest.raises(ValueError, match="exceeds remote length"):
        verbs.Write(endpoint.mr, endpoint.mr[:8].remote)
    with pytest.raises(ValueError, match="aligned"):
        verbs.FetchAdd(endpoint.mr[:8], endpoint.mr.remote.at(4), 1)
    with pytest.raises(ValueError, match="limit must be at least 1"):
        endpoint.cq.poll(0)


def test_completion_error_includes_earlier_completions(connected_pair):
    local, remote = connected_pair
    invalid_remote = remote.mr.remote._replace(rkey=remote.mr.rkey ^ 0x5A5A)
    local.qp.post_send(verbs.Write(local.mr[:8], remote.mr.remote, wr_id=1))
    local.qp.post_send(verbs.Write(local.mr[:8], invalid_remote, wr_id=2))
    with pytest.raises(verbs.CompletionError, match=r"request 2 .*REM_ACCESS_ERR.*rkey") as raised:
        local.cq.wait(2)
    assert [completion.wr_id for completion in raised.value.completions] == [1, 2]
    assert local.qp.state == verbs.QPState.ERR


def test_the_error_state_flushes_receives(connected_pair):
    endpoint, _ = connected_pair
    endpoint.qp.post_recv(verbs.Receive(endpoint.mr))
    endpoint.qp.to_error()
    with pytest.raises(verbs.CompletionError) as raised:
        endpoint.cq.wait()
    assert raised.value.status == verbs.Status.WR_FLUSH_ERR


def test_an_overrun_is_reported_as_an_event(device, pd):
    local, remote = Endpoint(pd, cq=verbs.CompletionQueue(device, 1)).connect_to(Endpoint(pd))
    local.qp.post_send(verbs.Batch([verbs.Write(local.mr[:8], remote.mr.remote)] * 100))
    select.select([device.async_fd], [], [], 5)
    assert verbs.AsyncEvent(verbs.EventType.CQ_ERR) in device.async_events()


def test_invalid_transition_error_includes_the_target_state(pd):
    with pytest.raises(verbs.VerbsError, match=r"ibv_modify_qp\(UD to RTS\) failed: EINVAL"):
        Endpoint(pd, QPType.UD).qp.to_rts()


@pytest.mark.parametrize("has_channel", [False, True])
def test_wait_returns_a_completion_or_times_out(device, pd, has_channel):
    cq = verbs.CompletionQueue(
        device, 512, verbs.CompletionChannel(device) if has_channel else None
    )
    sender, receiver = Endpoint(pd).connect_to(Endpoint(pd, cq=cq))
    receiver.qp.post_recv(verbs.Batch([verbs.Receive(receiver.mr)] * 2))
    timer = threading.Timer(0.02, sender.post_and_wait, [verbs.Send(sender.mr[:3])])
    timer.start()
    assert cq.wait()[0].byte_len == 3
    timer.join()
    sender.post_and_wait(verbs.Send(sender.mr[:4]))
    with pytest.raises(TimeoutError, match="1 of 2") as raised:
        cq.wait(2, timeout=0.05)
    assert raised.value.completions[0].byte_len == 4


def test_handle_ex_requires_send_ops(pd):
    assert Endpoint(pd, send_ops=[verbs.Opcode.SEND, verbs.Opcode.RDMA_WRITE]).qp.handle_ex
    assert not Endpoint(pd).qp.handle_ex


def test_rejected_posts_name_their_cause(pd):
    sender = Endpoint(pd, send_depth=2)
    capacity, span = sender.qp.capacity, sender.mr[:8]
    with pytest.raises(verbs.VerbsError, match="is in RESET, and must be in RTS"):
        sender.qp.post_send(verbs.Send(span))
    _, receiver = sender.connect_to(Endpoint(pd))
    with pytest.raises(verbs.VerbsError, match=f"max_sge={capacity.max_send_sge}"):
        sender.qp.post_send(verbs.Send([span] * (capacity.max_send_sge + 1)))
    with pytest.raises(verbs.VerbsError, match=f"max_sge={capacity.max_recv_sge}"):
        sender.qp.post_recv(verbs.Receive([span] * (capacity.max_recv_sge + 1)))
    with pytest.raises(verbs.VerbsError, match=f"max_inline={capacity.max_inline}"):
        sender.qp.post_send(verbs.Send(sender.mr[: capacity.max_inline + 1], inline=True))
    with pytest.raises(verbs.VerbsError, match="send queue is full"):
        sender.qp.post_send(verbs.Batch([verbs.Write(span, receiver.mr.remote)] * 64))
