"""Device profiles and the EMU0_* variables that configure the emulator."""

import ipaddress
import os
import resource

import pytest

from tests.conformance.qp_helpers import (
    Endpoint,
    connect_endpoints,
    connect_qp,
    create_connected_pair,
    get_errno_name,
    read_async_events,
)
from tests.emulator.in_process.peers import create_pd
from verbs_cffi import emulator, verbs
from verbs_cffi.verbs import GidType, LinkLayer, Opcode, PortState, QPType

FEATURES = {
    "uc": lambda pd: Endpoint(pd, QPType.UC),
    "ud": lambda pd: Endpoint(pd, QPType.UD),
    "xrc": lambda pd: verbs.XrcDomain(pd.device),
    "srq": lambda pd: verbs.SharedReceiveQueue(pd, 1),
    "wr_api": lambda pd: Endpoint(pd, send_ops=[Opcode.SEND]),
    "odp": verbs.ImplicitRegion,
    "device_memory": lambda pd: verbs.DeviceMemory(pd.device, 8),
    "timestamps": lambda pd: verbs.CompletionQueue(pd.device, 1, timestamps=True),
}
PROFILE_PROPERTIES = {
    "default": (LinkLayer.INFINIBAND, 512, FEATURES),
    "null": (LinkLayer.INFINIBAND, 512, FEATURES),
    "nvidia-ib": (LinkLayer.INFINIBAND, 828, FEATURES),
    "nvidia-roce": (LinkLayer.ETHERNET, 828, FEATURES),
    "broadcom": (LinkLayer.ETHERNET, 96, ["ud", "srq"]),
    "intel": (LinkLayer.ETHERNET, 101, ["ud"]),
    "iwarp": (LinkLayer.ETHERNET, 48, []),
}


@pytest.mark.parametrize("profile", [name for name in emulator.PROFILES if name != "efa"])
def test_profiles(open_pd, profile):
    """check_efa.py covers the one profile without RC."""
    pd, (link_layer, max_inline, features) = open_pd(profile=profile), PROFILE_PROPERTIES[profile]
    assert pd.device.port().link_layer == link_layer
    assert get_errno_name(Endpoint, pd, max_inline=max_inline) == "accepted"
    assert get_errno_name(Endpoint, pd, max_inline=max_inline + 1) == "EINVAL"
    assert {name: get_errno_name(create, pd) for name, create in FEATURES.items()} == {
        name: "accepted" if name in features else "ENOTSUP" for name in FEATURES
    }


def test_each_open_rereads_the_environment(open_pd):
    active_pd, down_pd = open_pd(mtu=512, rate_bps=10**11), open_pd(port_state="down")
    active, down = active_pd.device.port(), down_pd.device.port()
    assert (active.active_mtu, active.link_rate, active.state) == (512, 1e11, PortState.ACTIVE)
    assert (down.active_mtu, down.link_rate, down.state) == (4096, 0, PortState.DOWN)
    endpoint = Endpoint(active_pd)
    assert get_errno_name(connect_qp, endpoint.qp, endpoint.qp.address(), mtu=1024) == "EINVAL"


def test_sparse_gid_table(open_pd):
    pd = open_pd(profile="intel", gids="5=v2/192.0.2.7,6=v1/2001:db8::1")
    assert [
        (entry.gid_index, entry.type, ipaddress.ip_address(entry.gid)) for entry in pd.device.gids()
    ] == [
        (5, GidType.ROCE_V2, ipaddress.ip_address("::ffff:192.0.2.7")),
        (6, GidType.ROCE_V1, ipaddress.ip_address("2001:db8::1")),
    ]
    ipv4_path = verbs.Path(gid=pd.device.gids()[0].gid)
    results = [
        get_errno_name(verbs.AddressHandle, pd, ipv4_path._replace(gid_index=i)) for i in (0, 5, 6)
    ]
    assert results == ["ENODATA", "accepted", "ENETUNREACH"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("profile", "nvidia"),
        ("mtu", 1500),
        ("port_state", "up"),
        ("gids", "16=v2/link"),
        ("gids", "0=v3/link"),
        ("rate_bps", "1e9"),
        ("loss_ppb", 10**9 + 1),
        ("delay_ns", -1),
        ("fail", "ibv_poll_cq:1"),
        ("fail", "ibv_reg_mr:0"),
    ],
)
def test_error_names_the_invalid_variable(open_pd, capfd, name, value):
    with pytest.raises(verbs.VerbsError):
        open_pd(**{name: value})
    assert f"EMU0_{name.upper()}={value}: expected" in capfd.readouterr().err


def test_the_nth_call_of_a_verb_fails_once(open_pd):
    pd = open_pd(fail="ibv_create_cq:2")
    results = [get_errno_name(verbs.CompletionQueue, pd.device, 1) for _ in range(3)]
    assert results == ["accepted", "EIO", "accepted"]


def test_fail_any_counts_every_setup_verb(open_pd):
    def find_failing_verb(call_number):
        try:
            create_connected_pair(open_pd(fail=f"any:{call_number}"))
        except verbs.VerbsError as error:
            return str(error).partition("(")[0].split()[0]
        return None

    failed_verbs = {find_failing_verb(call_number) for call_number in range(1, 60)}
    assert {"ibv_open_device", "ibv_alloc_pd", "ibv_reg_mr", "ibv_modify_qp", None} <= failed_verbs


def test_link_goes_down_after_link_life_ns(open_pd):
    pd = open_pd(link_life_ns=1)
    local, peer = create_connected_pair(pd, timeout=1)
    assert local.execute_request(verbs.Write(local.mr, peer.mr.remote)) == "RETRY_EXC_ERR"
    assert read_async_events(pd.device) == "PORT_ERR"
    assert pd.device.port().state == PortState.DOWN
    local, peer = create_connected_pair(open_pd(link_life_ns=10**12))
    assert local.execute_request(verbs.Write(local.mr, peer.mr.remote)) == "SUCCESS"


def test_write_fails_when_the_remote_port_is_down(open_pd):
    local, peer = connect_endpoints(
        Endpoint(open_pd()), Endpoint(open_pd(port_state="down")), timeout=1
    )
    assert local.execute_request(verbs.Write(local.mr, peer.mr.remote)) == "RETRY_EXC_ERR"


def register_with_memlock_limit(pipe, profile):
    os.environ["EMU0_PROFILE"] = profile
    pd = create_pd()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))
    if os.geteuid() == 0:
        os.setuid(65534)
    memory = bytearray(40 << 10)
    with verbs.MemoryRegion(pd, memory):
        second_result = get_errno_name(verbs.MemoryRegion, pd, memory)
    pipe.send((second_result, get_errno_name(verbs.MemoryRegion, pd, memory)))


@pytest.mark.parametrize(
    ("profile", "second_result"), [("nvidia-ib", "ENOMEM"), ("default", "accepted")]
)
def test_hardware_profiles_enforce_the_locked_memory_limit(spawn, profile, second_result):
    assert spawn(register_with_memlock_limit, profile).recv() == (second_result, "accepted")
