"""Verbs rules that tests/conformance cannot compare, because Soft-RoCE lacks the feature."""

import ctypes
import threading
import time

import pytest

from tests.conformance.qp_helpers import (
    REMOTE_ACCESS,
    Endpoint,
    connect_endpoints,
    connect_qp,
    create_connected_pair,
    get_errno_name,
    poll_statuses,
    read_async_events,
)
from verbs_cffi import verbs
from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import Access, Opcode, QPType
from verbs_cffi.verbs.lifetime import get_pointer_address

FAST_RETRY_SETTINGS = {"timeout": 1, "retry": 0}


class XrcConnection:
    def __init__(self, pd):
        self.sender, self.cq = Endpoint(pd, QPType.XRC_SEND), verbs.CompletionQueue(pd.device, 8)
        self.domain = verbs.XrcDomain(pd.device)
        self.receiver = verbs.XrcReceiveQP(self.domain)
        connect_qp(self.sender.qp, self.receiver.address(), **FAST_RETRY_SETTINGS)
        connect_qp(self.receiver, self.sender.qp.address(), rts=False)

    def create_srq(self, pd, domain=None):
        return verbs.XrcReceiveQueue(pd, domain or self.domain, self.cq, 4)

    def write_via_srq(self, srq_number):
        region = self.sender.mr
        return self.sender.execute_request(
            verbs.Write(region[:8], region[8:].remote, srq_num=srq_number)
        )


def test_xrc_requires_an_srq_in_its_domain(pd):
    valid, missing, foreign = XrcConnection(pd), XrcConnection(pd), XrcConnection(pd)
    assert valid.write_via_srq(valid.create_srq(pd).number) == "SUCCESS"
    assert missing.write_via_srq(0) == "REM_INV_REQ_ERR"
    assert (
        foreign.write_via_srq(foreign.create_srq(pd, verbs.XrcDomain(pd.device)).number)
        == "REM_INV_REQ_ERR"
    )


def test_xrc_checks_the_rkey_against_the_pd_of_the_srq(pd):
    xrc = XrcConnection(pd)
    assert (
        xrc.write_via_srq(xrc.create_srq(verbs.ProtectionDomain(pd.device)).number)
        == "REM_ACCESS_ERR"
    )


def test_xrc_receive_qp_exists_until_its_last_reference_is_closed(pd):
    xrc = XrcConnection(pd)
    srq, reference = xrc.create_srq(pd), verbs.XrcReceiveQP(xrc.domain, xrc.receiver.number)
    assert get_errno_name(lib.ibv_close_xrcd, xrc.domain.handle) == "EBUSY"
    xrc.receiver.close()
    assert xrc.write_via_srq(srq.number) == "SUCCESS"
    reference.close()
    assert xrc.write_via_srq(srq.number) == "RETRY_EXC_ERR"


def test_unsignalled_sends_keep_their_slots_until_a_later_one_is_polled(pd):
    local, peer = connect_endpoints(Endpoint(pd, send_depth=3), Endpoint(pd))
    unsignalled, signalled = (
        verbs.Write(local.mr, peer.mr.remote, signalled=flag) for flag in (False, True)
    )
    local.qp.post_send(verbs.Batch([unsignalled, signalled, unsignalled]))
    assert get_errno_name(local.qp.post_send, unsignalled) == "ENOMEM"
    local.cq.wait()
    assert [get_errno_name(local.qp.post_send, unsignalled) for _ in range(3)] == [
        "accepted"
    ] * 2 + ["ENOMEM"]


def test_null_profile_counts_slots_and_transfers_no_data(open_pd):
    pd = open_pd(profile="null")
    local, peer = connect_endpoints(Endpoint(pd, send_depth=1), Endpoint(pd))
    local.mr.write(b"payload")
    local.qp.post_send(write := verbs.Write(local.mr, peer.mr.remote))
    assert get_errno_name(local.qp.post_send, write) == "ENOMEM"
    assert poll_statuses(local.cq) == "SUCCESS"
    assert not any(peer.mr.read())


@pytest.mark.parametrize(
    ("profile", "path_override"), [("default", {"lid": 4095}), ("nvidia-roce", {"gid_index": 4})]
)
def test_invalid_path_exceeds_the_retry_count(open_pd, profile, path_override):
    pd = open_pd(profile=profile)
    local, peer = Endpoint(pd), Endpoint(pd)
    path = local.qp.path_to(peer.qp.address())._replace(**path_override)
    if "gid_index" in path_override:  # RoCE v1, to an address that has only v2
        peer = Endpoint(open_pd(profile=profile, gids="5=v2/ipv4"))
    connection = verbs.Connection(path, peer.qp.number, **FAST_RETRY_SETTINGS)
    local.qp.to_init()
    local.qp.to_rtr(connection)
    local.qp.to_rts(connection)
    connect_qp(peer.qp, local.qp.address())
    assert local.execute_request(verbs.Write(local.mr, peer.mr.remote)) == "RETRY_EXC_ERR"


@pytest.mark.parametrize(("index", "status"), [(0, "SUCCESS"), (1, "RETRY_EXC_ERR")])
def test_both_endpoints_require_the_same_pkey(pd, index, status):
    local, peer = Endpoint(pd), Endpoint(pd)
    assert pd.device.pkeys() == [0xFFFF, 0x8001]
    connect_qp(local.qp, peer.qp.address(), **FAST_RETRY_SETTINGS)
    peer.qp.to_init(access=REMOTE_ACCESS, pkey_index=index)
    peer.qp.to_rtr(verbs.Connection(peer.qp.path_to(local.qp.address()), local.qp.number))
    assert local.execute_request(verbs.Write(local.mr, peer.mr.remote)) == status


def test_unequal_mtus_fail_above_the_smaller(pd):
    local, peer = Endpoint(pd), Endpoint(pd)
    connect_qp(local.qp, peer.qp.address(), mtu=4096)
    connect_qp(peer.qp, local.qp.address(), mtu=1024)
    assert local.execute_request(verbs.Write(local.mr[:1024], peer.mr.remote)) == "SUCCESS"
    assert local.execute_request(verbs.Write(local.mr[:1025], peer.mr.remote)) == "REM_INV_REQ_ERR"


def test_read_fails_when_max_rd_atomic_exceeds_the_responder_limit(pd):
    local, peer = create_connected_pair(pd, max_rd_atomic=4, max_dest_rd_atomic=2)
    assert local.execute_request(verbs.Read(local.mr, peer.mr.remote)) == "REM_INV_REQ_ERR"


def test_device_memory_is_limited_and_zero_based(pd):
    local, _ = create_connected_pair(pd)
    device_memory = verbs.DeviceMemory(pd.device, pd.device.attributes.max_dm_size)
    assert get_errno_name(verbs.DeviceMemory, pd.device, 4) == "ENOMEM"
    region = verbs.MemoryRegion(pd, device_memory, REMOTE_ACCESS)
    local.mr.write(b"data")
    assert (
        local.execute_request(verbs.Write(local.mr[:4], verbs.RemoteMemory(16, region.rkey, 4)))
        == "SUCCESS"
    )
    assert device_memory.read(4, 16) == b"data"


def test_only_on_demand_memory_can_be_prefetched(pd):
    assert get_errno_name(verbs.MemoryRegion(pd, bytearray(8)).prefetch) == "EFAULT"
    on_demand = verbs.MemoryRegion(pd, bytearray(8), Access.ON_DEMAND | Access.LOCAL_WRITE)
    assert get_errno_name(on_demand.prefetch) == "accepted"


def test_timestamps_advance_at_clock_khz(pd):
    local, peer = connect_endpoints(
        Endpoint(pd, cq=verbs.CompletionQueue(pd.device, 4, timestamps=True)), Endpoint(pd)
    )
    write, start_time = verbs.Write(local.mr, peer.mr.remote), time.monotonic()
    local.qp.post_send(write)
    time.sleep(0.02)
    local.qp.post_send(write)
    max_seconds = time.monotonic() - start_time
    first, second = local.cq.wait(2)
    seconds = (second.timestamp - first.timestamp) / pd.device.attributes.clock_khz / 1e3
    assert 0.02 <= seconds <= max_seconds


def test_hardware_profiles_report_data_in_order_only_in_rts(open_pd):
    pd = open_pd(profile="nvidia-ib")
    assert not Endpoint(pd).qp.data_in_order(Opcode.RDMA_WRITE)
    assert create_connected_pair(pd)[0].qp.data_in_order(Opcode.RDMA_WRITE)
    assert not create_connected_pair(open_pd(profile="broadcom"))[0].qp.data_in_order(
        Opcode.RDMA_WRITE
    )


def test_an_srq_reports_its_limit_once(pd):
    srq_limit_mask, srq = 2, verbs.SharedReceiveQueue(pd, 4)
    local, peer = connect_endpoints(Endpoint(pd), Endpoint(pd, srq=srq))
    for _ in range(4):
        peer.post_receive()
    handle, attr = ctypes.c_void_p(get_pointer_address(srq.handle)), (ctypes.c_uint32 * 3)(0, 0, 3)
    assert ctypes.CDLL(None).ibv_modify_srq(handle, attr, srq_limit_mask) == 0
    events = []
    for _ in range(3):
        local.execute_request(verbs.Send(local.mr[:8]))
        events.append(read_async_events(pd.device, 0))
    assert events == ["no event", "SRQ_LIMIT_REACHED", "no event"]


def test_destroying_a_cq_waits_for_its_events_to_be_acknowledged(pd):
    cq = verbs.CompletionQueue(pd.device, 4, verbs.CompletionChannel(pd.device))
    local, peer = connect_endpoints(Endpoint(pd, cq=cq), Endpoint(pd))
    cq.arm()
    local.qp.post_send(verbs.Write(local.mr, peer.mr.remote))
    event_cq = ffi.new("struct ibv_cq **")
    assert lib.ibv_get_cq_event(cq.channel.handle, event_cq, ffi.new("void **")) == 0
    close_thread = threading.Thread(target=cq.close, daemon=True)
    close_thread.start()
    close_thread.join(0.05)
    assert close_thread.is_alive()
    lib.ibv_ack_cq_events(event_cq[0], 1)
    close_thread.join(60)
    assert cq.closed


@pytest.mark.parametrize(("profile", "expected"), [("nvidia-ib", "ENOMEM"), ("default", "EINVAL")])
def test_errno_of_a_send_before_rts(open_pd, profile, expected):
    assert get_errno_name(Endpoint(open_pd(profile=profile)).post_send) == expected


@pytest.mark.parametrize(("max_inline", "max_depth"), [(0, 8192), (64, 6553)])
def test_nvidia_send_queue_holds_32768_blocks(open_pd, max_inline, max_depth):
    pd = open_pd(profile="nvidia-ib")
    results = [
        get_errno_name(Endpoint, pd, send_depth=depth, max_inline=max_inline)
        for depth in (max_depth, max_depth + 1)
    ]
    assert results == ["accepted", "EINVAL"]
