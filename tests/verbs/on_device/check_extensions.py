"""Features that Soft-RoCE does not support: XRC, on-demand paging, device memory, timestamps."""

import mmap

import pytest

from tests.verbs.on_device.endpoints import REMOTE_ACCESS, Endpoint, XrcTarget
from verbs_cffi import verbs


def create_xrc_connection(pd, file=None):
    """Returns a connected sender and target. The target QP stays in RTR."""
    sender, target = Endpoint(pd, verbs.QPType.XRC_SEND), XrcTarget(pd, file)
    sender.qp.connect(target.qp.address())
    peer = sender.qp.address()
    target.qp.to_init(access=REMOTE_ACCESS)
    target.qp.to_rtr(verbs.Connection(target.qp.path_to(peer), peer.qp_num, peer.mtu))
    return sender, target


def test_xrc_sends_and_writes(pd):
    sender, target = create_xrc_connection(pd)
    sender.mr.write(b"sentwritten")
    target.srq.post_recv(verbs.Receive(target.mr[:4]))
    sender.post_and_wait(
        verbs.Write(sender.mr[4:11], target.mr.remote.at(4), srq_num=target.srq.number)
    )
    sender.post_and_wait(verbs.Send(sender.mr[:4], srq_num=target.srq.number))
    assert target.cq.wait()[0].qp_num == target.qp.number
    assert target.mr.read(11) == b"sentwritten"


def test_a_domain_file_shares_a_receive_qp(device, pd, tmp_path):
    sender, first = create_xrc_connection(pd, tmp_path / "domain")
    with verbs.Device.open(device.name) as other_device:
        second = XrcTarget(verbs.ProtectionDomain(other_device), tmp_path / "domain")
        assert verbs.XrcReceiveQP(second.domain, first.qp.number).number == first.qp.number
        second.srq.post_recv(verbs.Receive(second.mr))
        sender.post_and_wait(verbs.Send(sender.mr[:6], srq_num=second.srq.number))
        assert second.cq.wait()[0].byte_len == 6


@pytest.mark.parametrize("implicit", [False, True])
def test_write_to_on_demand_memory(pd, connected_pair, implicit):
    local, _ = connected_pair
    odp, memory = pd.device.attributes.odp, mmap.mmap(-1, 1 << 16)
    assert odp.implicit
    assert verbs.OdpSupport.WRITE in odp.rc
    if implicit:
        span = verbs.ImplicitRegion(pd, REMOTE_ACCESS).span(memory)
    else:
        span = verbs.MemoryRegion(pd, memory, REMOTE_ACCESS | verbs.Access.ON_DEMAND)[:]
    span.prefetch()
    local.mr.write(b"paged")
    local.post_and_wait(verbs.Write(local.mr[:5], span.remote.at(5000)))
    assert memory[5000:5005] == b"paged"
    span.region.close()
    memory.close()


def test_device_memory_is_zero_based_and_copied_at_any_offset(pd, connected_pair):
    local, _ = connected_pair
    device_memory = verbs.DeviceMemory(pd.device, 30)
    region = verbs.MemoryRegion(pd, device_memory, REMOTE_ACCESS)
    assert region.address == 0
    region.write(b"." * 30)
    region.write(b"cpu", 3)
    local.mr.write(b"nic")
    local.post_and_wait(verbs.Write(local.mr[:3], region.remote.at(7)))
    assert region.read(10, 1) == b"..cpu.nic."
    with pytest.raises(ValueError, match="inline"):
        verbs.Send(region, inline=True)
    device_memory.close()
    assert region.closed


def test_timestamps_increase(device, pd):
    assert device.attributes.clock_khz
    timestamped_cq = verbs.CompletionQueue(device, 512, timestamps=True)
    sender, receiver = Endpoint(pd).connect_to(Endpoint(pd, cq=timestamped_cq))
    for imm in 1, 2:
        receiver.qp.post_recv(verbs.Receive(receiver.mr))
        sender.post_and_wait(verbs.Send(sender.mr[:3], imm=imm))
    first, second = timestamped_cq.wait(2)
    assert (first.byte_len, first.imm, second.imm) == (3, 1, 2)
    assert 0 < first.timestamp < second.timestamp
