import errno
import os

import pytest

from verbs_cffi import verbs
from verbs_cffi.verbs import gids


def test_the_open_device_is_listed(device):
    assert device.name in verbs.device_names()


def test_unknown_device_error_lists_available_devices(device):
    with pytest.raises(verbs.VerbsError, match=f"nic9.*ENODEV.*{device.name}"):
        verbs.Device.open("nic9")


def test_attributes_use_base_units(device):
    port = device.port()
    assert device.ports()[0] == port
    assert port.state == verbs.PortState.ACTIVE
    assert port.active_mtu in (256, 512, 1024, 2048, 4096)
    assert port.link_rate >= 1e9
    assert port.grh_required or port.lid
    assert device.attributes.max_qp_wr >= 128
    assert device.pkeys()[0] == 0xFFFF


def test_invalid_port_error_includes_the_port_number(device):
    with pytest.raises(verbs.VerbsError, match="port 9") as raised:
        device.port(9)
    assert (raised.value.verb, raised.value.errno) == ("ibv_query_port", errno.EINVAL)


def test_the_preferred_gid_is_routable_on_roce(device):
    entry = device.preferred_gid()
    assert entry in device.gids()
    if device.port().link_layer == verbs.LinkLayer.ETHERNET:
        assert (entry.type, entry.address.version) == (verbs.GidType.ROCE_V2, 4)
    else:
        assert entry.type == verbs.GidType.IB


def test_per_index_gid_query_matches_the_table_query(device):
    # max_entries=0 makes the table query fail, as it does before rdma-core 32.
    fallback_entries = gids.query_gids(device.handle, device.port(), max_entries=0)
    if os.path.isdir(device.sysfs_path):  # noqa: PTH112 - Path("") is the current directory
        assert fallback_entries == device.gids()
    assert [entry[:2] for entry in fallback_entries] == [entry[:2] for entry in device.gids()]


def test_async_events_does_not_block(device):
    assert device.async_events() == []


def test_oversized_cq_error_includes_the_depth(device):
    depth = device.attributes.max_cqe + 1
    with pytest.raises(verbs.VerbsError, match=f"ibv_create_cq.{depth} entries"):
        verbs.CompletionQueue(device, depth)
