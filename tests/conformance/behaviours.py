"""Valid and invalid verbs sequences, with the expected results on a strict NIC and on each driver.

As a program, takes a device name and prints each behaviour's result on that device as JSON.
"""

import json
import mmap
import sys
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from tests.conformance.qp_helpers import (
    REMOTE_ACCESS,
    SHORT_TIMEOUT,
    Endpoint,
    connect_endpoints,
    connect_qp,
    create_connected_pair,
    get_errno_name,
    modify_qp,
    poll_completions,
    poll_status_briefly,
    poll_statuses,
    read_async_events,
)
from verbs_cffi import verbs
from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import Access, QPState, QPType

FAST_RETRY_SETTINGS = {"timeout": 8, "retry": 1}


class Behaviour(NamedTuple):
    function: Callable
    strict_result: str
    differences: dict[str, str]
    """The results that differ from `strict_result`, by driver."""


BEHAVIOURS = {}


def expect_result(strict_result, **differences):
    def register_behaviour(function):
        BEHAVIOURS[function.__name__] = Behaviour(function, strict_result, differences)

    return register_behaviour


def get_expected_results(driver=None):
    return {
        name: behaviour.differences.get(driver, behaviour.strict_result)
        for name, behaviour in BEHAVIOURS.items()
    }


# States and attribute masks


@expect_result("EINVAL")
def modify_qp_with_missing_attribute(pd):
    mask = lib.IBV_QP_PORT | lib.IBV_QP_PKEY_INDEX
    return modify_qp(Endpoint(pd).qp, mask, qp_state=QPState.INIT, port_num=1)


@expect_result("EINVAL")
def modify_qp_with_extra_attribute(pd):
    mask = lib.IBV_QP_PORT | lib.IBV_QP_PKEY_INDEX | lib.IBV_QP_ACCESS_FLAGS | lib.IBV_QP_QKEY
    return modify_qp(Endpoint(pd).qp, mask, qp_state=QPState.INIT, port_num=1)


@expect_result("EINVAL")
def modify_qp_from_init_to_rts(pd):
    endpoint = Endpoint(pd, QPType.UD)
    endpoint.qp.to_init()
    return get_errno_name(endpoint.qp.to_rts)


@expect_result("EINVAL")
def modify_qp_with_invalid_port(pd):
    return get_errno_name(Endpoint(pd).qp.to_init, 2)


@expect_result("EINVAL")
def create_roce_ah_without_grh(pd):
    return get_errno_name(verbs.AddressHandle, pd, verbs.Path(lid=1))


@expect_result("ENOMEM", soft_roce="EINVAL")
def post_send_before_rts(pd):
    endpoint = Endpoint(pd)
    endpoint.qp.to_init()
    return get_errno_name(endpoint.post_send)


@expect_result("EINVAL")
def post_receive_in_reset(pd):
    return get_errno_name(Endpoint(pd).post_receive)


@expect_result("SUCCESS, SUCCESS, COMM_EST", soft_roce="SUCCESS, SUCCESS, no event")
def receive_message_in_rtr(pd):
    local, peer = Endpoint(pd), Endpoint(pd)
    connect_qp(local.qp, peer.qp.address())
    connect_qp(peer.qp, local.qp.address(), rts=False)
    peer.post_receive()
    local.post_send()
    return (
        poll_statuses(local.cq),
        poll_statuses(peer.cq),
        read_async_events(pd.device, SHORT_TIMEOUT),
    )


@expect_result("SUCCESS")
def reset_and_reconnect_qps(pd):
    local, peer = create_connected_pair(pd)
    for endpoint in local, peer:
        endpoint.qp.to_error()
        endpoint.qp.to_reset()
    connect_endpoints(local, peer)
    return local.execute_request(verbs.Write(local.mr, peer.mr.remote))


# Messages


@expect_result("RECV 5 0xa1b2c3d4, RECV_RDMA_WITH_IMM 100 0x7")
def send_immediate_data(pd):
    local, peer = create_connected_pair(pd)
    peer.post_receive()
    peer.post_receive(0)
    local.post_send(5, imm=0xA1B2C3D4)
    local.qp.post_send(verbs.Write(local.mr[:100], peer.mr.remote, imm=7))
    return [
        f"{verbs.CompletionOpcode(wc.opcode).name} {wc.byte_len} {wc.imm:#x}"
        for wc in poll_completions(peer.cq, 2)
    ]


@expect_result("abc, def")
def send_with_multiple_sges(pd):
    local, peer = connect_endpoints(Endpoint(pd, max_sge=2), Endpoint(pd, max_sge=2))
    local.mr.write(b"ab--cdef")
    peer.qp.post_recv(verbs.Receive([peer.mr[:3], peer.mr[10:20]]))
    local.qp.post_send(verbs.Send([local.mr[:2], local.mr[4:8]]))
    peer.cq.wait()
    return peer.mr.read(3).decode(), peer.mr.read(3, 10).decode()


@expect_result("before")
def modify_inline_data_after_post(pd):
    local, peer = connect_endpoints(Endpoint(pd, max_inline=32), Endpoint(pd))
    local.mr.write(b"before")
    local.post_send(6, inline=True)
    local.mr.write(b"after!")
    peer.post_receive()
    peer.cq.wait()
    return peer.mr.read(6).decode()


@expect_result("40, 42, 42, 9")
def execute_atomics(pd):
    local, peer = create_connected_pair(pd)
    peer.mr.write((40).to_bytes(8, sys.byteorder))
    local.execute_request(verbs.FetchAdd(local.mr[:8], peer.mr.remote, 2))
    local.execute_request(verbs.CompareSwap(local.mr[8:16], peer.mr.remote, 41, 5))
    local.execute_request(verbs.CompareSwap(local.mr[16:24], peer.mr.remote, 42, 9))
    return list(memoryview(local.mr.read(24) + peer.mr.read(8)).cast("Q"))


@expect_result("2, no completion")
def post_unsignalled_writes(pd):
    local, peer = create_connected_pair(pd)
    for wr_id in 1, 2, 3:
        local.qp.post_send(verbs.Write(local.mr, peer.mr.remote, wr_id=wr_id, signalled=wr_id == 2))
    return local.cq.wait()[0].wr_id, poll_status_briefly(local.cq)


@expect_result("SUCCESS")
def write_zero_bytes_without_rkey(pd):
    local, _ = create_connected_pair(pd)
    return local.execute_request(verbs.Write([], verbs.RemoteMemory(0, 0, 0)))


# Queues


@expect_result("ENOMEM", soft_roce="accepted")
def fill_send_queue_without_polling(pd):
    local, peer = connect_endpoints(Endpoint(pd, send_depth=3), Endpoint(pd))
    write = verbs.Write(local.mr, peer.mr.remote)
    for _ in range(local.qp.capacity.send_depth):
        local.qp.post_send(write)
    time.sleep(4 * SHORT_TIMEOUT)
    return get_errno_name(local.qp.post_send, write)


@expect_result("ENOMEM")
def post_to_full_receive_queue(pd):
    endpoint = Endpoint(pd, recv_depth=3)
    endpoint.qp.to_init()
    for _ in range(endpoint.qp.capacity.recv_depth):
        endpoint.post_receive()
    return get_errno_name(endpoint.post_receive)


@expect_result("5", soft_roce="7", mlx5="7")
def query_granted_cq_depth(pd):
    return verbs.CompletionQueue(pd.device, 5).depth


@expect_result("ENOMEM", soft_roce="EINVAL")
def post_oversized_inline(pd):
    local, _ = connect_endpoints(Endpoint(pd, max_inline=32), Endpoint(pd))
    return get_errno_name(local.post_send, local.qp.capacity.max_inline + 1, inline=True)


@expect_result("ENOMEM", soft_roce="EINVAL")
def post_too_many_sges(pd):
    local, _ = create_connected_pair(pd)
    sges = [local.mr[:1]] * (local.qp.capacity.max_send_sge + 1)
    return get_errno_name(local.qp.post_send, verbs.Send(sges))


@expect_result("CQ_ERR")
def trigger_cq_overrun(pd):
    local, peer = connect_endpoints(
        Endpoint(pd, cq=verbs.CompletionQueue(pd.device, 3)), Endpoint(pd)
    )
    for _ in range(local.cq.depth + 1):
        local.qp.post_send(verbs.Write(local.mr, peer.mr.remote))
    return read_async_events(pd.device)


# Access errors


def execute_write(pd, get_remote, qp_type=QPType.RC, access=REMOTE_ACCESS):
    """Returns the write's status, the target QP's state, and whether the target memory changed."""
    local, peer = create_connected_pair(pd, qp_type, access)
    local.mr.write(b"12345678")
    status = local.execute_request(verbs.Write(local.mr[:8], get_remote(peer)))
    time.sleep(SHORT_TIMEOUT)
    return status, peer.qp.state.name, "written" if any(peer.mr.read()) else "unmodified"


def make_invalid_remote(endpoint):
    return endpoint.mr.remote._replace(rkey=endpoint.mr.rkey ^ 1)


@expect_result("SUCCESS, RTS, written")
def write_with_valid_rkey(pd):
    return execute_write(pd, lambda endpoint: endpoint.mr.remote)


@expect_result("REM_ACCESS_ERR, ERR, unmodified")
def write_with_invalid_rkey(pd):
    return execute_write(pd, make_invalid_remote)


@expect_result("REM_ACCESS_ERR, ERR, unmodified")
def write_out_of_bounds(pd):
    return execute_write(pd, lambda endpoint: endpoint.mr.remote.at(8185)._replace(length=8))


@expect_result("REM_ACCESS_ERR, ERR, unmodified")
def write_to_mr_without_remote_write(pd):
    return execute_write(
        pd, lambda _: verbs.MemoryRegion(pd, bytearray(8), Access.REMOTE_READ).remote
    )


@expect_result("REM_ACCESS_ERR, ERR, unmodified")
def write_to_mr_of_another_pd(pd):
    other_pd = verbs.ProtectionDomain(pd.device)
    return execute_write(
        pd, lambda _: verbs.MemoryRegion(other_pd, bytearray(8), REMOTE_ACCESS).remote
    )


@expect_result("REM_ACCESS_ERR, ERR, unmodified")
def write_to_deregistered_mr(pd):
    def make_deregistered_remote(_):
        with verbs.MemoryRegion(pd, bytearray(8), REMOTE_ACCESS) as region:
            return region.remote

    return execute_write(pd, make_deregistered_remote)


@expect_result("REM_INV_REQ_ERR, ERR, unmodified")
def write_to_qp_without_remote_write(pd):
    return execute_write(pd, lambda endpoint: endpoint.mr.remote, access=Access.REMOTE_READ)


@expect_result("SUCCESS, RTS, unmodified")
def write_with_invalid_rkey_on_uc(pd):
    return execute_write(pd, make_invalid_remote, QPType.UC)


@expect_result("QP_ACCESS_ERR", soft_roce="no event")
def trigger_access_error_event(pd):
    execute_write(pd, make_invalid_remote)
    return read_async_events(pd.device, SHORT_TIMEOUT)


@expect_result("LOC_PROT_ERR, ERR", soft_roce="LOC_QP_OP_ERR, ERR")
def write_with_invalid_lkey(pd):
    local, peer = create_connected_pair(pd)
    write = verbs.Write(local.mr, peer.mr.remote)
    write._sges[0].lkey ^= 1
    return local.execute_request(write), local.qp.state.name


@expect_result("LOC_PROT_ERR")
def read_into_read_only_memory(pd):
    local, peer = create_connected_pair(pd)
    return local.execute_request(
        verbs.Read(verbs.MemoryRegion(pd, bytearray(8), Access.NONE), peer.mr.remote)
    )


@expect_result("REM_INV_REQ_ERR", soft_roce="EINVAL")
def post_misaligned_atomic(pd):
    local, peer = create_connected_pair(pd)
    add = verbs.FetchAdd(local.mr[:8], peer.mr.remote, 1)
    add._wr.wr.atomic.remote_addr += 4
    post_result = get_errno_name(local.qp.post_send, add)
    return poll_statuses(local.cq) if post_result == "accepted" else post_result


@expect_result("REM_INV_REQ_ERR")
def read_without_responder_resources(pd):
    local, peer = create_connected_pair(pd, max_dest_rd_atomic=0)
    return local.execute_request(verbs.Read(local.mr[:8], peer.mr.remote))


@expect_result("REM_INV_REQ_ERR, LOC_LEN_ERR", soft_roce="REM_OP_ERR, LOC_QP_OP_ERR")
def receive_into_short_buffer(pd):
    local, peer = create_connected_pair(pd)
    peer.post_receive(8)
    local.post_send(9)
    return poll_statuses(local.cq), poll_statuses(peer.cq)


@expect_result("REM_OP_ERR, LOC_PROT_ERR", soft_roce="REM_OP_ERR, LOC_QP_OP_ERR")
def receive_with_invalid_lkey(pd):
    local, peer = create_connected_pair(pd)
    receive = verbs.Receive(peer.mr)
    receive._sges[0].lkey ^= 1
    peer.qp.post_recv(receive)
    local.post_send()
    return poll_statuses(local.cq), poll_statuses(peer.cq)


@expect_result("EINVAL")
def register_remote_write_without_local_write(pd):
    memory = ffi.new("char[8]")
    return get_errno_name(lib.ibv_reg_mr, pd.handle, memory, 8, Access.REMOTE_WRITE)


@expect_result("EFAULT")
def register_read_only_pages_as_writable(pd):
    pages = ffi.from_buffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ))
    return get_errno_name(lib.ibv_reg_mr, pd.handle, pages, 4096, Access.LOCAL_WRITE)


@expect_result("EINVAL", soft_roce="accepted", mlx5="accepted")
def post_read_on_uc(pd):
    local, peer = create_connected_pair(pd, QPType.UC)
    return get_errno_name(local.qp.post_send, verbs.Read(local.mr, peer.mr.remote))


# Retries


@expect_result("RNR_RETRY_EXC_ERR, ERR, RTS")
def send_until_rnr_retries_exceeded(pd):
    local, peer = create_connected_pair(pd, rnr_retry=1, min_rnr_timer=1)
    local.post_send()
    return poll_statuses(local.cq), local.qp.state.name, peer.qp.state.name


@expect_result("no completion, SUCCESS, SUCCESS")
def post_receive_after_send(pd):
    local, peer = create_connected_pair(pd)
    local.post_send()
    early_status = poll_status_briefly(local.cq)
    peer.post_receive()
    return early_status, poll_statuses(peer.cq), poll_statuses(local.cq)


@expect_result("RETRY_EXC_ERR WR_FLUSH_ERR")
def send_to_destroyed_qp(pd):
    local, peer = create_connected_pair(pd, **FAST_RETRY_SETTINGS)
    peer.qp.close()
    local.qp.post_send(verbs.Batch([verbs.Send(local.mr[:8])] * 2))
    return poll_statuses(local.cq, 2)


@expect_result("RETRY_EXC_ERR")
def write_to_qp_in_error_state(pd):
    local, peer = create_connected_pair(pd, **FAST_RETRY_SETTINGS)
    peer.qp.to_error()
    return local.execute_request(verbs.Write(local.mr, peer.mr.remote))


@expect_result("RETRY_EXC_ERR")
def write_with_mismatched_psn(pd):
    local, peer = create_connected_pair(pd, local_psn=100, remote_psn=50, **FAST_RETRY_SETTINGS)
    return local.execute_request(verbs.Write(local.mr[:8], peer.mr.remote))


# Flushes


@expect_result("1 WR_FLUSH_ERR, 2 WR_FLUSH_ERR")
def flush_receives_in_order(pd):
    local, _ = create_connected_pair(pd)
    local.post_receive(wr_id=1)
    local.post_receive(wr_id=2)
    local.qp.to_error()
    return [
        f"{completion.wr_id} {verbs.Status(completion.status).name}"
        for completion in poll_completions(local.cq, 2)
    ]


@expect_result("REM_ACCESS_ERR WR_FLUSH_ERR")
def post_failing_unsignalled_writes(pd):
    local, peer = create_connected_pair(pd)
    targets = make_invalid_remote(peer), peer.mr.remote
    local.qp.post_send(
        verbs.Batch(verbs.Write(local.mr[:8], target, signalled=False) for target in targets)
    )
    return poll_statuses(local.cq, 2)


@expect_result("WR_FLUSH_ERR")
def post_send_in_error_state(pd):
    local, _ = create_connected_pair(pd)
    local.qp.to_error()
    local.post_send()
    return poll_statuses(local.cq, 1, 10 * SHORT_TIMEOUT)


@expect_result("WR_FLUSH_ERR", soft_roce="no completion")
def post_receive_in_error_state(pd):
    local, _ = create_connected_pair(pd)
    local.qp.to_error()
    local.post_receive()
    return poll_statuses(local.cq, 1, 10 * SHORT_TIMEOUT)


# UC and UD


@expect_result("SUCCESS, no completion")
def send_on_uc_without_receive(pd):
    local, peer = create_connected_pair(pd, QPType.UC)
    status = local.execute_request(verbs.Send(local.mr[:8]))
    time.sleep(SHORT_TIMEOUT)
    peer.post_receive()
    return status, poll_status_briefly(peer.cq)


@expect_result("45, hello, True")
def receive_datagram_after_grh(pd):
    local, peer = create_connected_pair(pd, QPType.UD)
    local.mr.write(b"hello")
    peer.post_receive()
    local.post_send(5, to=local.create_destination(peer))
    (completion,) = peer.cq.wait()
    return completion.byte_len, peer.mr.read(5, 40).decode(), completion.src_qp == local.qp.number


@expect_result("SUCCESS, no completion")
def send_with_invalid_qkey(pd):
    local, peer = create_connected_pair(pd, QPType.UD)
    peer.post_receive()
    local.post_send(to=local.create_destination(peer, qkey=5))
    return poll_statuses(local.cq), poll_status_briefly(peer.cq)


@expect_result("LOC_LEN_ERR, no completion", soft_roce="SUCCESS, no completion")
def send_datagram_above_mtu(pd):
    local, peer = create_connected_pair(pd, QPType.UD)
    peer.post_receive(8192)
    local.post_send(pd.device.port().active_mtu + 1, to=local.create_destination(peer))
    return poll_statuses(local.cq), poll_status_briefly(peer.cq)


@expect_result("LOC_LEN_ERR", soft_roce="LOC_QP_OP_ERR")
def receive_datagram_without_grh_space(pd):
    local, peer = create_connected_pair(pd, QPType.UD)
    peer.post_receive(47)
    local.post_send(8, to=local.create_destination(peer))
    return poll_statuses(peer.cq)


# Shared receive queues


def create_srq_pair(pd, srq):
    return connect_endpoints(Endpoint(pd), Endpoint(pd, srq=srq))


@expect_result("1 True, 2 True")
def receive_from_srq_on_two_qps(pd):
    srq = verbs.SharedReceiveQueue(pd, 4)
    pairs, results = [create_srq_pair(pd, srq), create_srq_pair(pd, srq)], []
    for wr_id in 1, 2:
        pairs[0][1].post_receive(wr_id=wr_id)
    for sender, receiver in reversed(pairs):
        sender.post_send()
        (completion,) = receiver.cq.wait()
        results.append(f"{completion.wr_id} {completion.qp_num == receiver.qp.number}")
    return results


@expect_result("no completion, SUCCESS")
def receive_from_srq_after_qp_error(pd):
    srq = verbs.SharedReceiveQueue(pd, 4)
    (_, failed), (sender, receiver) = create_srq_pair(pd, srq), create_srq_pair(pd, srq)
    failed.post_receive()
    failed.qp.to_error()
    flushed = poll_status_briefly(failed.cq)
    sender.post_send()
    return flushed, poll_statuses(receiver.cq)


@expect_result("QP_LAST_WQE_REACHED", soft_roce="no event")
def trigger_last_wqe_event(pd):
    _, receiver = create_srq_pair(pd, verbs.SharedReceiveQueue(pd, 4))
    receiver.qp.to_error()
    return read_async_events(pd.device, SHORT_TIMEOUT)


# Completion events


def create_event_cq(pd):
    channel = verbs.CompletionChannel(pd.device)
    local, peer = connect_endpoints(
        Endpoint(pd), Endpoint(pd, cq=verbs.CompletionQueue(pd.device, 16, channel))
    )
    for _ in range(4):
        peer.post_receive()

    def send_and_wait(**options):
        local.execute_request(verbs.Send(local.mr[:8], **options))
        return "event" if channel.wait(SHORT_TIMEOUT) else "no event"

    return peer.cq, send_and_wait


@expect_result("no event, event, no event")
def count_events_per_arming(pd):
    cq, send_and_wait = create_event_cq(pd)
    unarmed = send_and_wait()
    cq.arm()
    return unarmed, send_and_wait(), send_and_wait()


@expect_result("event", soft_roce="no event")
def arm_cq_with_pending_completion(pd):
    cq, send_and_wait = create_event_cq(pd)
    send_and_wait()
    cq.arm()
    return "event" if cq.channel.wait(SHORT_TIMEOUT) else "no event"


@expect_result("no event, event")
def arm_cq_solicited_only(pd):
    cq, send_and_wait = create_event_cq(pd)
    cq.arm(solicited_only=True)
    return send_and_wait(), send_and_wait(solicited=True)


# Teardown


@expect_result("EBUSY, EBUSY, EBUSY, EBUSY")
def destroy_resources_in_use(pd):
    channel, srq = verbs.CompletionChannel(pd.device), verbs.SharedReceiveQueue(pd, 4)
    endpoint = Endpoint(pd, cq=verbs.CompletionQueue(pd.device, 4, channel), srq=srq)
    return (
        get_errno_name(lib.ibv_dealloc_pd, pd.handle),
        get_errno_name(lib.ibv_destroy_cq, endpoint.cq.handle),
        get_errno_name(lib.ibv_destroy_srq, srq.handle),
        get_errno_name(lib.ibv_destroy_comp_channel, channel.handle),
    )


@expect_result("no completion", soft_roce="SUCCESS")
def poll_cq_after_destroying_qp(pd):
    local, peer = create_connected_pair(pd)
    peer.post_receive()
    local.execute_request(verbs.Send(local.mr[:8]))
    time.sleep(SHORT_TIMEOUT)
    peer.qp.close()
    return poll_status_briefly(peer.cq)


def run_behaviour(behaviour, device_name):
    with verbs.Device.open(device_name) as device:
        try:
            result = behaviour.function(verbs.ProtectionDomain(device))
        except Exception:
            return traceback.format_exc()
    return ", ".join(map(str, result)) if isinstance(result, tuple | list) else str(result)


if __name__ == "__main__":
    print(json.dumps({name: run_behaviour(BEHAVIOURS[name], sys.argv[1]) for name in BEHAVIOURS}))
