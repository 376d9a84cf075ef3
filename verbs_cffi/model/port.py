"""The description of a port, sufficient to resolve a case without access to the device."""

from typing import Final, Literal

from verbs_cffi.model.keys import FrozenStruct
from verbs_cffi.model.result import Metadata
from verbs_cffi.model.transports import Transport, VerbsOp

_IPV4_PREFIX: Final = bytes(10) + b"\xff\xff"


class Gid(FrozenStruct, frozen=True, kw_only=True):
    """An entry of a port's GID table."""

    index: int
    raw: bytes
    address: str
    kind: Literal["IB", "RoCE v1", "RoCE v2"]
    is_link_local: bool

    @property
    def is_ipv4(self) -> bool:
        return self.raw.startswith(_IPV4_PREFIX)

    def __str__(self) -> str:
        return f"{self.index} ({self.address}, {self.kind})"


class Interface(FrozenStruct, frozen=True, kw_only=True):
    """An IP address of an InfiniBand or iWARP port."""

    address: str
    pkey: int | None = None
    """The partition of an IPoIB interface."""


class Restrictions(FrozenStruct, frozen=True, kw_only=True):
    """Limits that only a vendor's library reports. The defaults restrict nothing."""

    transports: tuple[Transport, ...] | None = None
    """The only ones that the device has. The first is the alternative to the others."""
    missing_operations: tuple[VerbsOp, ...] = ()
    supports_rdma_cm: bool = True
    signals_all: bool = False
    """The device refuses unsignalled requests."""
    max_rdma_message: int | None = None
    """Replaces `Port.max_message` for reads and writes, and `Port.max_rd_atomic` does not apply."""
    max_inline: int = 1 << 16


class Port(FrozenStruct, frozen=True, kw_only=True):
    """An active port, and the limits of its device."""

    device: str
    number: int
    link_layer: Literal["InfiniBand", "Ethernet", "iWARP", "unspecified"]
    node_guid: int
    vendor_id: int
    needs_gid: bool
    mtu: int
    line_rate: float | None
    """In bit/s. None if the port reports no valid rate."""
    gids: tuple[Gid, ...]
    """The valid entries, in order of preference."""
    pkeys: tuple[int, ...]
    interfaces: tuple[Interface, ...] = ()
    page_bytes: int = 4096
    """The host's page size."""

    max_message: int
    max_qps: int
    max_depth: int
    max_srq_depth: int
    max_cq_depth: int
    max_rd_atomic: int
    device_memory_bytes: int
    clock_khz: int
    """Of completion timestamps; 0 if there are none."""
    capabilities: tuple[str, ...]
    """Optional features by their displayed names, such as `XRC`, `atomics` or `on-card memory`."""
    odp: dict[str, tuple[str, ...]]
    """For each transport, the operations that work on on-demand memory."""
    restrictions: Restrictions = Restrictions()
    metadata: Metadata
    """Stored in the result record."""
