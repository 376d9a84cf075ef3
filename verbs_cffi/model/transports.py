"""The properties of each transport. Other modules test these traits, never a transport's name."""

from typing import Final, Literal, NamedTuple, get_args

Transport = Literal["rc", "uc", "ud", "xrc", "srd", "dc"]
VerbsOp = Literal["send", "send_imm", "write", "write_imm", "read", "fetch_add", "cmp_swap"]

_SENDS: Final[frozenset[VerbsOp]] = frozenset({"send", "send_imm"})


class TransportTraits(NamedTuple):
    """The defaults describe RC."""

    operations: frozenset[VerbsOp] = frozenset(get_args(VerbsOp))
    is_reliable: bool = True
    is_ordered: bool = True
    """Messages arrive in the order of posting, which last-byte polling requires."""
    is_connected: bool = True
    """If False, each request names its destination."""
    is_single_packet: bool = False
    """A message is limited to the MTU."""
    shares_send_qps: bool = False
    """In a `fan_out` stream, one send QP serves all peers."""
    requires_new_send: bool = False
    supports_inline_writes: bool = True
    ignored_keys: tuple[str, ...] = ()
    """Scenario keys that have no effect, and therefore must keep their defaults."""
    srq: Literal["never", "optional", "always"] = "optional"
    has_separate_receive_qp: bool = False
    supports_rdma_cm: bool = True
    supports_iwarp: bool = False
    supports_mlx5dv: bool = False
    receive_header_bytes: int = 0
    """Written before the payload of each receive."""
    default_size: int = 4096
    portable_send_size: int | None = None
    """If sends have a low device-specific limit, a size that every device accepts."""
    max_auto_inline: int = 236
    """The largest send that `inline: auto` copies into the request."""
    control_transport: Transport = "rc"
    """Of the control QP. On a lossy link, RC's retransmission timer would stall the credits.

    It must have the same `is_reliable` and `receive_header_bytes`, which the loops apply to both.
    """
    required_capability: str | None = None
    """An entry that `Port.capabilities` must contain."""
    emulator_profile: str = "default"
    """A profile that has the transport."""


TRANSPORTS: Final[dict[Transport, TransportTraits]] = {
    "rc": TransportTraits(supports_iwarp=True, supports_mlx5dv=True),
    "uc": TransportTraits(
        operations=_SENDS | {"write", "write_imm"},
        is_reliable=False,
        srq="never",
        supports_rdma_cm=False,
        control_transport="uc",
    ),
    "ud": TransportTraits(
        operations=_SENDS,
        is_reliable=False,
        is_connected=False,
        is_single_packet=True,
        receive_header_bytes=40,
        default_size=1024,
        max_auto_inline=188,
        control_transport="ud",
    ),
    "xrc": TransportTraits(
        srq="always", supports_mlx5dv=True, has_separate_receive_qp=True, required_capability="XRC"
    ),
    "srd": TransportTraits(
        operations=_SENDS | {"write", "write_imm", "read"},
        is_ordered=False,
        is_connected=False,
        requires_new_send=True,
        supports_inline_writes=False,
        ignored_keys=(
            *("mtu", "sl", "traffic_class", "hop_limit", "flow_label"),
            *("qp_timeout", "retry", "rd_atomic"),
        ),
        srq="never",
        supports_rdma_cm=False,
        portable_send_size=8192,
        control_transport="srd",
        required_capability="SRD",
        emulator_profile="efa",
    ),
    "dc": TransportTraits(
        is_connected=False,
        shares_send_qps=True,
        requires_new_send=True,
        srq="always",
        has_separate_receive_qp=True,
        supports_rdma_cm=False,
        max_auto_inline=150,
        required_capability="DC",
    ),
}
