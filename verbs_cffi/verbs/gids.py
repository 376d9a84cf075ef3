"""GID table queries."""

from typing import NamedTuple
lazy from ipaddress import IPv4Address, IPv6Address, ip_address

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.attributes import PortAttributes, read_device_attribute
from verbs_cffi.verbs.enums import GidType, LinkLayer
from verbs_cffi.verbs.errors import CData, call_verb

_IPV4_PREFIX = bytes(10) + b"\xff\xff"


class GidEntry(NamedTuple):
    gid_index: int
    gid: bytes
    type: GidType
    ifindex: int  # of the network interface; 0 if there is none

    @property
    def is_ipv4(self) -> bool:
        return self.gid.startswith(_IPV4_PREFIX)

    @property
    def is_link_local(self) -> bool:
        return self.gid.startswith((b"\xfe\x80", _IPV4_PREFIX + b"\xa9\xfe"))

    @property
    def address(self) -> IPv4Address | IPv6Address:
        return ip_address(self.gid[12:] if self.is_ipv4 else self.gid)


def get_gid_sort_key(entry: GidEntry) -> tuple[bool, bool, bool, int]:
    """Orders GIDs by likelihood of reaching a peer: RoCE v2, routable, IPv4, lowest index."""
    return entry.type != GidType.ROCE_V2, entry.is_link_local, not entry.is_ipv4, entry.gid_index


def query_gids(context: CData, port: PortAttributes, max_entries: int) -> list[GidEntry]:
    """Returns the entries in use. `max_entries` is the total table length of all ports."""
    entries = ffi.new("struct vc_gid_entry[]", max_entries)
    count = lib.vc_query_gid_table(context, entries, max_entries)
    if count < 0:
        port_entries = [_query_gid(context, port, index) for index in range(port.gid_table_length)]
    else:
        port_entries = [
            GidEntry(
                entry.gid_index, bytes(entry.gid.raw), GidType(entry.gid_type), entry.ndev_ifindex
            )
            for entry in entries[0:count]
            if entry.port_num == port.number
        ]
    # Unused InfiniBand entries contain only the subnet prefix; an iWARP GID contains only a MAC.
    first_significant_byte = 0 if port.link_layer == LinkLayer.ETHERNET else 8
    return [entry for entry in port_entries if any(entry.gid[first_significant_byte:])]


def _query_gid(context: CData, port: PortAttributes, index: int) -> GidEntry:
    """Queries one entry. Before rdma-core 32, only sysfs reports its type and interface."""
    raw = ffi.new("union ibv_gid *")
    call_verb("ibv_query_gid", context, port.number, index, raw, detail=f"index {index}")
    gid = bytes(raw.raw)
    if port.link_layer != LinkLayer.ETHERNET or not any(gid):
        return GidEntry(index, gid, GidType.IB, 0)
    directory = f"ports/{port.number}/gid_attrs"
    is_roce_v1 = read_device_attribute(context, f"{directory}/types/{index}").endswith("v1")
    interface = read_device_attribute(context, f"{directory}/ndevs/{index}")
    gid_type = GidType.ROCE_V1 if is_roce_v1 else GidType.ROCE_V2
    return GidEntry(index, gid, gid_type, lib.if_nametoindex(interface.encode()))
