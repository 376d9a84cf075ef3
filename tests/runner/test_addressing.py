"""Realistic GID tables, MTUs, partitions, IP addresses and locked-memory limits."""

import json
import os
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from verbs_cffi.coordinator.errors import CaseError, SkipError
from verbs_cffi.coordinator.planning.addressing import HostPort, select_addresses, select_pkey
from verbs_cffi.coordinator.planning.resolve import resolve_case
from verbs_cffi.coordinator.planning.validation import apply_defaults
from verbs_cffi.model.case import Case
from verbs_cffi.model.port import Gid, Interface, Port, Restrictions
from verbs_cffi.worker.host.interfaces import list_interfaces

FULL_TABLE = "0=v1/link,1=v2/link,2=v1/ipv6,3=v2/ipv6,4=v1/ipv4,5=v2/ipv4"


def build_two_host_scenario(variable, server, client, **keys):
    hosts = {"server": {"env": {variable: server}}, "client": {"env": {variable: client}}}
    defaults = {"emulator": {"profile": "nvidia-roce"}, "iters": 5, "repeat": 1, "warmup": 0}
    return json.dumps({"hosts": hosts, "scenarios": {"s": defaults | keys}})


def get_gids(row):
    return [
        (endpoint["facts"]["gid_index"], endpoint["facts"]["gid_type"]) for endpoint in row["ends"]
    ]


def test_single_gid_is_selected_and_an_empty_entry_is_rejected(run):
    auto_row, empty_entry_row = run(
        build_two_host_scenario("EMU0_GIDS", "5=v2/ipv4", "5=v2/ipv4", gid=["auto", 0])
    ).rows
    assert (auto_row["status"], auto_row["case"]["gid"]) == ("ok", 5)
    assert empty_entry_row["status"] == "failed"
    assert "server: port 1 of emu0 has no GID 0" in empty_entry_row["reason"]
    assert "one of 5 (198.18." in empty_entry_row["reason"]


@pytest.mark.parametrize(
    ("server", "client", "expected"),
    [
        (FULL_TABLE, FULL_TABLE, [(5, "RoCE v2"), (5, "RoCE v2")]),
        (FULL_TABLE, "0=v1/link,1=v2/link,6=v1/ipv6,7=v2/ipv6", [(3, "RoCE v2"), (7, "RoCE v2")]),
        (FULL_TABLE, "0=v1/link,2=v1/ipv4", [(4, "RoCE v1"), (2, "RoCE v1")]),
        (FULL_TABLE, "0=v1/link,1=v2/link", [(1, "RoCE v2"), (1, "RoCE v2")]),
        (
            "1=v2/198.51.100.1,2=v2/192.0.2.1",
            "1=v2/192.0.2.2",
            [(2, "RoCE v2"), (1, "RoCE v2")],
        ),
    ],
    ids=["all", "ipv6_only", "v1_only", "link_local_only", "same_subnet"],
)
def test_preferred_common_gid_type_is_selected(run, server, client, expected):
    rows = run(
        build_two_host_scenario("EMU0_GIDS", server, client, connect=["direct", "rdma_cm"])
    ).assert_success()
    assert get_gids(rows[0]) == expected
    assert [gid_type for _, gid_type in get_gids(rows[1])] == [gid_type for _, gid_type in expected]


@pytest.mark.parametrize("client", ["3=v2/ipv6", "3=v1/ipv4"])
def test_mismatched_gid_family_or_version_fails(run, client):
    row = run(build_two_host_scenario("EMU0_GIDS", "3=v2/ipv4", client)).row
    assert row["status"] == "failed"
    assert "no GIDs of the same family and RoCE version" in row["reason"]


def test_gid_key_accepts_an_ip_address(run):
    scenario = json.loads(
        build_two_host_scenario("EMU0_GIDS", "1=v2/ipv4,7=v2/2001:db8::a", FULL_TABLE)
    )
    scenario["hosts"]["server"]["gid"] = "2001:db8::a"
    assert get_gids(run(json.dumps(scenario)).assert_success()[0]) == [
        (7, "RoCE v2"),
        (3, "RoCE v2"),
    ]


@pytest.mark.parametrize(("server", "client"), [("4096", "1024"), ("1024", "4096")])
def test_lower_mtu_of_two_ports_is_selected(run, server, client):
    keys = {"transport": ["rc", "ud"], "size": [1024, 3000], "connect": ["direct", "rdma_cm"]}
    for row in run(build_two_host_scenario("EMU0_MTU", server, client, **keys)).assert_success():
        if (row["case"]["transport"], row["case"]["size"]) == ("ud", 3000):
            assert "3000 bytes is above the MTU of 1024" in row["reason"]
            assert row["status"] == "skipped"
        else:
            assert (row["status"], row["case"]["mtu"]) == ("ok", 1024)


def test_low_memlock_limit_fails_only_the_large_case(run):
    """Also, an arena cached from one case must not make the next case exceed the limit."""
    command_prefix = ["prlimit", "--memlock=1048576"]
    command_prefix += ["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)
    text = "size: [4KiB, 8MiB, 300KiB, 400KiB, 64]\niters: 5\nemulator: {profile: nvidia-ib}"
    rows = run(text, prefix=command_prefix).rows
    assert [row["status"] for row in rows] == ["ok", "failed", "ok", "ok", "ok"]
    reason = rows[1]["reason"]
    assert reason.startswith(("server, ", "client, "))
    for substring in ("needs about 16 MiB", "limit is 1 MiB", "ulimit -l"):
        assert substring in reason


def make_host_port(name, pkeys=(), addresses=(), **keys):
    interface_list = tuple(Interface(address=address, pkey=pkey) for address, pkey in addresses)
    port = SimpleNamespace(
        device="mlx5_0", number=1, link_layer="InfiniBand", pkeys=pkeys, interfaces=interface_list
    )
    return HostPort(name, port, Case(**keys))


def test_pkey_index_is_selected_per_endpoint():
    limited_first = make_host_port("a", (0x7FFF, 0, 0x8002)), make_host_port("b", (0x7FFF, 0x0002))
    assert select_pkey(*limited_first) == (0x0002, 2, 1)
    with pytest.raises(CaseError, match="share no partition"):
        select_pkey(make_host_port("a", (0x7FFF,)), make_host_port("b", (0x7FFF, 0x8003)))
    with pytest.raises(CaseError, match="a: mlx5_0 has no pkey 0x8003, only 0xffff"):
        select_pkey(
            make_host_port("a", (0xFFFF,)), make_host_port("b", (0xFFFF, 0x8003), pkey=0x8003)
        )


def test_ip_addresses_share_family_and_partition():
    server = [("2001:db8::1", 0xFFFF), ("198.51.100.1", 0x8002), ("192.0.2.1", 0xFFFF)]
    client = [("198.51.100.2", 0x8002), ("2001:db8::2", 0xFFFF), ("192.0.2.2", 0xFFFF)]

    def select_server_address(client_addresses, **keys):
        host_ports = (
            make_host_port("a", addresses=server, **keys),
            make_host_port("b", addresses=client_addresses, **keys),
        )
        return select_addresses(*host_ports)[0].address

    assert select_server_address(client) == "192.0.2.1"
    assert select_server_address(client, pkey=0x8002) == "198.51.100.1"
    assert select_server_address(client[:2]) == "2001:db8::1"
    with pytest.raises(CaseError, match="one family and partition"):
        select_server_address([("192.0.2.2", 0x8009)])


@pytest.mark.parametrize(
    ("layer", "gid", "hardware_address", "pkey"),
    [
        ("InfiniBand", "fe80::2:c903:1:203", "80000208fe800000000000000002c90300010203", 0x8002),
        ("iWARP", "207:4312:3456::", "020743123456", None),
    ],
)
def test_interface_is_matched_by_hardware_address(tmp_path, layer, gid, hardware_address, pkey):
    """Uses `lo` as the port's interface, because every host has its address."""
    (interface_directory := tmp_path / "lo").mkdir()
    (interface_directory / "address").write_text(bytes.fromhex(hardware_address).hex(":") + "\n")
    (interface_directory / "flags").write_text("0x1003\n")
    if pkey:
        (interface_directory / "pkey").write_text(f"{pkey:#06x}\n")

    def find_interfaces(address):
        raw = ip_address(address).packed
        entry = Gid(index=0, raw=raw, address=address, kind="IB", is_link_local=False)
        return list_interfaces("nic0", layer, [entry], str(tmp_path))

    assert find_interfaces(gid)[0] == Interface(address="127.0.0.1", pkey=pkey)
    assert find_interfaces("fe80::1") == ()
    (interface_directory / "flags").write_text("0x1002\n")
    assert find_interfaces(gid) == ()


def test_post_list_with_new_send_is_skipped_on_broadcom():
    limit_fields = [field for field in Port.__struct_fields__ if field.startswith("max_")]
    port_fields = (
        dict.fromkeys(Port.__struct_fields__) | dict.fromkeys(limit_fields, 1 << 20) | {"mtu": 4096}
    )
    port_fields["restrictions"] = Restrictions()
    case = apply_defaults(Case(pattern="stream", new_send=True, post_list=4), emulated=False)
    assert resolve_case(case, [Port(**port_fields | {"vendor_id": 0x02C9})]).post_list == 4
    with pytest.raises(SkipError, match="unset new_send"):
        resolve_case(case, [Port(**port_fields | {"vendor_id": 0x14E4})])
