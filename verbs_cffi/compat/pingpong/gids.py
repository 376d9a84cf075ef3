"""Selects a GID when the peer's GID table is unknown, except for at most one address."""

from ipaddress import ip_address

from msgspec.structs import replace

from verbs_cffi.compat.pingpong.address_record import NO_GID, format_gid
from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.coordinator.planning.addressing import HostPort, select_gids
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.port import Gid, Port
from verbs_cffi.verbs import GidEntry, GidType
from verbs_cffi.worker.errors import StepError


def select_initial_gid(port: Port, case: Case, tcp_address: str | None = None) -> Gid | None:
    """Returns the GID to announce. Prefers `tcp_address`, from which TCP reaches the peer."""
    if port.gids and case.gid not in (AUTO, *(gid.index for gid in port.gids)):
        raise StepError(
            f"{port.device} has no GID {case.gid}; omit -g, or use {_format_gid_table(port)}"
        )
    local_port = HostPort("this endpoint", port, case)
    best = select_gids(local_port, local_port)[0]
    if best and tcp_address and case.gid == AUTO:
        for gid in port.gids:
            if gid.kind == best.kind and ip_address(gid.address) == ip_address(tcp_address):
                return gid
    return best


def select_gid_for_peer(
    port: Port, local_gid: Gid | None, remote_gid: bytes, may_change: bool
) -> Gid | None:
    """Returns the local GID from which to reach `remote_gid`."""
    if remote_gid == NO_GID:
        if port.needs_gid:
            raise StepError(f"the peer sent no GID, which {port.device} needs; give the peer -g")
        return local_gid
    is_link_local = GidEntry(0, remote_gid, GidType.IB, 0).is_link_local
    # An address record has no RoCE version, so assume that the peer has every local GID type.
    candidates = tuple(
        replace(gid, raw=remote_gid, is_link_local=is_link_local) for gid in port.gids
    )
    if local_gid and not may_change:
        if local_gid.is_ipv4 == candidates[0].is_ipv4:
            return local_gid
        raise StepError(
            f"{_describe_mismatch(remote_gid)} the local {local_gid};"
            " give both endpoints a matching -g"
        )
    peer = HostPort("the peer", replace(port, gids=candidates, needs_gid=True), Case())
    try:
        return select_gids(HostPort("this endpoint", port, Case()), peer)[0]
    except CaseError:
        raise StepError(
            f"{_describe_mismatch(remote_gid)} {_format_gid_table(port)}; give the peer another -g"
        ) from None


def _describe_mismatch(remote_gid: bytes) -> str:
    return f"the peer's GID {format_gid(remote_gid)} is not of the same family as"


def _format_gid_table(port: Port) -> str:
    return "one of " + ", ".join(map(str, sorted(port.gids, key=lambda gid: gid.index)))
