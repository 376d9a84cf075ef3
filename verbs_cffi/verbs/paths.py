"""Network paths, address handles and connection parameters."""

from typing import NamedTuple

from verbs_cffi._native import ffi
from verbs_cffi.verbs.device import ProtectionDomain
from verbs_cffi.verbs.errors import CData, create_handle
from verbs_cffi.verbs.lifetime import ReferencedResource, defer_close

DEFAULT_QKEY = 0x11111111
GRH_BYTES = 40
"""Every UD receive buffer starts with this many reserved bytes."""


class Path(NamedTuple):
    """A path from a local port to a remote port. A `gid` adds a GRH, which RoCE requires."""

    lid: int = 0  # remote
    gid: bytes | None = None  # remote
    gid_index: int = 0  # local
    port: int = 1  # local
    sl: int = 0
    traffic_class: int = 0
    hop_limit: int = 64
    flow_label: int = 0


class Connection(NamedTuple):
    """Parameters of a connected QP. Each QP type uses only the fields that apply to it."""

    path: Path
    remote_qp_num: int
    mtu: int = 1024  # bytes; must be equal on both endpoints
    local_psn: int = 0
    remote_psn: int = 0
    max_rd_atomic: int = 1  # maximum outstanding reads and atomics as the initiator
    max_dest_rd_atomic: int = 1  # the same limit as the responder
    timeout: int = 14  # 4.096 us x 2^timeout
    retry: int = 7
    rnr_retry: int = 7  # 7 means unlimited
    min_rnr_timer: int = 12


class Address(NamedTuple):
    """The address that a QP sends to its peer, as returned by `QueuePair.address`."""

    qp_num: int
    lid: int
    gid: bytes
    mtu: int


class AddressHandle(ReferencedResource):
    """An address handle (`ibv_ah`): the path of a UD send."""

    _destructor = "ibv_destroy_ah"

    @defer_close
    def __init__(self, pd: ProtectionDomain, path: Path) -> None:
        attr = ffi.new("struct ibv_ah_attr *", build_address_vector(path))
        super().__init__(create_handle("ibv_create_ah", pd.handle, attr), pd)
        self.pd = pd


class Destination(NamedTuple):
    """The destination of a UD send."""

    address_handle: AddressHandle
    qp_num: int
    qkey: int = DEFAULT_QKEY


def check_field_range(name: str, value: int, bits: int) -> int:
    """Returns `value` if it fits in `bits` bits. Devices silently truncate larger values."""
    if not 0 <= value < 1 << bits:
        raise ValueError(f"{name} must be from 0 to {(1 << bits) - 1}, not {value}")
    return value


def build_address_vector(path: Path) -> dict[str, object]:
    """Returns the fields of an `ibv_ah_attr`."""
    vector: dict[str, object] = {
        "dlid": check_field_range("lid", path.lid, 16),
        "sl": check_field_range("sl", path.sl, 4),
        "port_num": path.port,
    }
    if path.gid is None:
        return vector
    if len(path.gid) != 16:
        raise ValueError(f"gid must be 16 bytes, not {len(path.gid)}")
    route = {
        "dgid": {"raw": list(path.gid)},
        "sgid_index": check_field_range("gid_index", path.gid_index, 8),
        "traffic_class": check_field_range("traffic_class", path.traffic_class, 8),
        "hop_limit": check_field_range("hop_limit", path.hop_limit, 8),
        "flow_label": check_field_range("flow_label", path.flow_label, 20),
    }
    return vector | {"is_global": 1, "grh": route}


def parse_address_vector(vector: CData) -> Path:
    """Converts an `ibv_ah_attr` to a `Path`; the inverse of `build_address_vector`."""
    route = vector.grh
    return Path(
        lid=vector.dlid,
        gid=bytes(route.dgid.raw) if vector.is_global else None,
        gid_index=route.sgid_index,
        port=vector.port_num,
        sl=vector.sl,
        traffic_class=route.traffic_class,
        hop_limit=route.hop_limit,
        flow_label=route.flow_label,
    )
