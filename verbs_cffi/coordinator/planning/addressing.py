"""Selects the GIDs, IP addresses and partition over which two ports can reach each other."""

from itertools import product
from typing import Final, NamedTuple
lazy from ipaddress import ip_address

from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.port import Gid, Interface, Port

_FULL_MEMBER_BIT: Final = 0x8000
_DEFAULT_PKEY: Final = 0xFFFF


class HostPort(NamedTuple):
    """A host's name and port, and the case with that host's overrides."""

    name: str
    port: Port
    case: Case


def select_gids(server: HostPort, client: HostPort) -> tuple[Gid, Gid] | tuple[None, None]:
    """The GIDs match in family and RoCE version; their indexes may differ. IB may need none."""
    if server.port.link_layer != client.port.link_layer:
        raise CaseError(
            f"{server.name} is on {server.port.link_layer} and {client.name} on"
            f" {client.port.link_layer}; choose each host's device and ib_port"
        )
    if not (_needs_gid(server) or _needs_gid(client) or _are_on_different_subnets(server, client)):
        return None, None
    server_gids, client_gids = _get_candidate_gids(server), _get_candidate_gids(client)
    for gid_class in dict.fromkeys(map(_classify_gid, server_gids)):  # in order of preference
        pairs = [
            (server_gid, client_gid)
            for server_gid, client_gid in product(server_gids, client_gids)
            if _classify_gid(server_gid) == gid_class == _classify_gid(client_gid)
        ]
        if pairs:
            return min(pairs, key=_compute_gid_distance)
    raise CaseError(
        f"no GIDs of the same family and RoCE version: {server.name} has"
        f" {_format_gids(server_gids)}, and {client.name} {_format_gids(client_gids)}; set gid, or"
        " give both an address of one family"
    )


def select_addresses(server: HostPort, client: HostPort) -> tuple[Interface, Interface]:
    """Returns the server's and the client's IP address for rdma_cm, in one family and partition."""
    if server.port.link_layer == "Ethernet":
        server_interface, client_interface = (
            Interface(address=gid.address) for gid in select_gids(server, client) if gid
        )
        return server_interface, client_interface
    candidates = _get_interfaces(server), _get_interfaces(client)
    pairs = [
        pair for pair in product(*candidates) if _get_network(pair[0]) == _get_network(pair[1])
    ]
    if pairs:
        partition = _get_partition(_DEFAULT_PKEY if client.case.pkey == AUTO else client.case.pkey)
        return min(pairs, key=lambda pair: _rank_interfaces(pair, partition))
    server_addresses, client_addresses = (
        ", ".join(interface.address for interface in interfaces) for interfaces in candidates
    )
    raise CaseError(
        "rdma_cm needs IP addresses of one family and partition:"
        f" {server.name} has {server_addresses}, and {client.name} {client_addresses}"
    )


def select_pkey(
    server: HostPort, client: HostPort, interface_pkey: int | None = None
) -> tuple[int, int, int]:
    """Returns the partition key, and its index at the server and at the client."""
    pkey = client.case.pkey
    if not any(client.port.pkeys):  # the device has no partitions
        return _DEFAULT_PKEY, 0, 0
    if pkey == AUTO:
        pkey = interface_pkey or _find_shared_pkey(server, client)
    server_entry, server_index = _find_pkey_entry(server, pkey)
    client_entry, client_index = _find_pkey_entry(client, pkey)
    if not (server_entry | client_entry) & _FULL_MEMBER_BIT:
        raise CaseError(
            f"both ports are limited members of partition {pkey:#06x}; one must be a full member"
        )
    return pkey, server_index, client_index


def get_routing_keys(case: Case) -> list[str]:
    """Returns the non-default keys that are fields of the GRH, and therefore require a GID."""
    defaults = {"traffic_class": 0, "flow_label": 0, "hop_limit": Case().hop_limit}
    return [key for key, default in defaults.items() if getattr(case, key) != default]


def _needs_gid(host: HostPort) -> bool:
    return host.port.needs_gid or host.case.gid != AUTO or bool(get_routing_keys(host.case))


def _are_on_different_subnets(*hosts: HostPort) -> bool:
    return len({host.port.gids[0].raw[:8] for host in hosts if host.port.gids}) > 1


def _get_candidate_gids(host: HostPort) -> list[Gid]:
    requested, port = host.case.gid, host.port
    location = f"{host.name}: port {port.number} of {port.device}"
    if not port.gids:
        raise CaseError(f"{location} has no GID; bring its interface up and give it an address")
    if gids := [gid for gid in port.gids if requested == AUTO or _matches_gid(gid, requested)]:
        return gids
    choices = _format_gids(sorted(port.gids, key=lambda gid: gid.index))
    raise CaseError(f"{location} has no GID {requested}; use gid: auto, or one of {choices}")


def _matches_gid(gid: Gid, index_or_address: int | str) -> bool:
    if isinstance(index_or_address, int):
        return gid.index == index_or_address
    return ip_address(index_or_address) in (ip_address(gid.address), ip_address(gid.raw))


def _classify_gid(gid: Gid) -> tuple[str, bool, bool]:
    return gid.kind, gid.is_ipv4, gid.is_link_local


def _compute_gid_distance(pair: tuple[Gid, Gid]) -> int:
    """Lowest for the longest common prefix; such addresses are most likely on one subnet."""
    server_address, client_address = (int.from_bytes(gid.raw, "big") for gid in pair)
    return (server_address ^ client_address).bit_length()


def _format_gids(gids: list[Gid]) -> str:
    return ", ".join(map(str, gids))


def _get_interfaces(host: HostPort) -> tuple[Interface, ...]:
    port = host.port
    if port.interfaces:
        return port.interfaces
    remedy = "bring its network interface up and give it one"
    if port.link_layer != "iWARP":
        remedy = "give its IPoIB interface one (module ib_ipoib), or use connect: direct"
    raise CaseError(
        f"{host.name}: port {port.number} of {port.device} has no IP address, which rdma_cm"
        f" needs; {remedy}"
    )


def _get_network(interface: Interface) -> tuple[bool, int]:
    """Returns whether the address is IPv6, and its partition."""
    return ":" in interface.address, _get_partition(interface.pkey or _DEFAULT_PKEY)


def _rank_interfaces(
    pair: tuple[Interface, Interface], requested_partition: int
) -> tuple[bool, bool, int]:
    """A sort key: the requested partition first, then IPv4, then the longest common prefix."""
    is_ipv6, partition = _get_network(pair[0])
    server_address, client_address = (int(ip_address(interface.address)) for interface in pair)
    return partition != requested_partition, is_ipv6, (server_address ^ client_address).bit_length()


def _get_partition(pkey: int) -> int:
    return pkey & ~_FULL_MEMBER_BIT


def _find_shared_pkey(server: HostPort, client: HostPort) -> int:
    """P_Key tables differ between hosts, and the first entry is often a limited membership."""
    for client_pkey, server_pkey in product(client.port.pkeys, server.port.pkeys):
        is_shared = 0 < _get_partition(client_pkey) == _get_partition(server_pkey)
        if is_shared and (client_pkey | server_pkey) & _FULL_MEMBER_BIT:
            return client_pkey
    raise CaseError(
        f"{server.name} and {client.name} share no partition in which one is a full member;"
        " check the subnet manager's partitions"
    )


def _find_pkey_entry(host: HostPort, requested: int) -> tuple[int, int]:
    """Returns the partition's table entry and its index. Prefers the requested membership bit."""
    table = host.port.pkeys
    for pkey in (requested, requested ^ _FULL_MEMBER_BIT):
        if pkey in table:
            return pkey, table.index(pkey)
    choices = ", ".join(f"{pkey:#06x}" for pkey in table if _get_partition(pkey))
    raise CaseError(f"{host.name}: {host.port.device} has no pkey {requested:#06x}, only {choices}")
