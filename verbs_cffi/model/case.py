"""One case of a scenario: every parameter of a measurement."""

import math
from typing import Annotated, Literal

from verbs_cffi.model.host import Placement
from verbs_cffi.model.keys import AUTO, FrozenStruct, declare_key
from verbs_cffi.model.memory_types import MEMORY_TYPES, MemoryTraits
from verbs_cffi.model.transports import TRANSPORTS, Transport, TransportTraits, VerbsOp

Op = Literal[VerbsOp, "memcpy"]
Topology = Literal["pair", "all_pairs", "incast", "fan_out", "ring"]

MAX_DEPTH = 1 << 20
DEFAULT_INTERVAL_SECONDS = 5.0


class OfferedLoad(FrozenStruct, frozen=True, kw_only=True):
    """An offered load."""

    amount: float
    unit: Literal["bit/s", "message/s"]

    def get_messages_per_second(self, size: int) -> float:
        return self.amount / (8 * size) if self.unit == "bit/s" else self.amount


class Case(Placement, frozen=True, kw_only=True):
    """The settings as requested; resolving them against two ports replaces every `auto`."""

    transport: Annotated[Transport, declare_key("Queue pair type.")] = "rc"
    xrc: Annotated[bool, declare_key("Changes transport rc to xrc.")] = False
    pattern: Annotated[
        Literal["pingpong", "stream"], declare_key("One message in flight, or a full send queue.")
    ] = "pingpong"
    op: Annotated[Op, declare_key("The operation; memcpy is a local copy for reference.")] = "send"
    size: Annotated[
        int,
        declare_key(
            "Payload of a message. auto: 4096; UD 1024; atomics 8.",
            unit="bytes",
            minimum=1,
            maximum=1 << 31,
        ),
    ] = AUTO

    iters: Annotated[
        int,
        declare_key(
            "Messages or rounds for each QP in one repeat. auto: continuous traffic, sampled until"
            " the figure is known to 1%, for up to about 3s.",
            minimum=1,
            maximum=1 << 48,
        ),
    ] = AUTO
    duration: Annotated[
        float | Literal["forever"] | None,
        declare_key(
            "Time for one repeat, instead of iters. forever: until interrupted.",
            unit="seconds",
            minimum=1e-3,
            maximum=1e7,
        ),
    ] = None
    interval: Annotated[
        float | None,
        declare_key(
            "Print and record the figures this often during a duration. With duration: forever the"
            f" default is {DEFAULT_INTERVAL_SECONDS:g}s.",
            unit="seconds",
            minimum=0.01,
            maximum=86_400,
        ),
    ] = None
    repeat: Annotated[
        int,
        declare_key(
            "Repeats; the figure is the total over all of them. auto: 1 with a duration of 1s or"
            " more, 5 with iters or a shorter duration, else as many samples as iters: auto takes.",
            minimum=1,
            maximum=10_000,
        ),
    ] = AUTO
    warmup: Annotated[
        int,
        declare_key(
            "Untimed messages for each QP before the measurement. auto: a few milliseconds.",
            minimum=0,
            maximum=1 << 48,
        ),
    ] = AUTO

    rx_depth: Annotated[
        int,
        declare_key(
            "Posted receives for each QP, or in all with an SRQ. auto: 500, within the device's"
            " limit and, with verify: every, 64 MiB of buffers.",
            minimum=1,
            maximum=MAX_DEPTH,
        ),
    ] = AUTO
    tx_depth: Annotated[
        int,
        declare_key(
            "Send queue depth. auto: the maximum of 128, post_list and cq_mod, limited as rx_depth"
            " is.",
            minimum=1,
            maximum=MAX_DEPTH,
        ),
    ] = AUTO
    post_list: Annotated[
        int, declare_key("Requests in one post of a stream.", minimum=1, maximum=MAX_DEPTH)
    ] = 1
    cq_mod: Annotated[
        int,
        declare_key(
            "Signal one request in this many. auto: 1 on EFA; post_list if set; 1 above 8 KiB,"
            " under a rate and in a read or atomic pingpong; else 100, within the queue depths.",
            minimum=1,
            maximum=MAX_DEPTH,
        ),
    ] = AUTO
    inline: Annotated[
        int,
        declare_key(
            "Messages up to this size are copied into the request. auto: 0 in a stream; in a"
            " pingpong the size, up to 236 (writes 220, UD 188, DC 150, SRD writes 0), if the"
            " device grants it.",
            unit="bytes",
            minimum=0,
            maximum=1 << 16,
        ),
    ] = AUTO
    rd_atomic: Annotated[
        int,
        declare_key(
            "Outstanding reads and atomics. auto: the maximum that both endpoints allow.",
            minimum=1,
            maximum=255,
        ),
    ] = AUTO

    qps: Annotated[
        int,
        declare_key(
            "Queue pairs, shared among the threads. auto: one for each.", minimum=1, maximum=1 << 16
        ),
    ] = AUTO
    threads: Annotated[
        int, declare_key("Threads at each endpoint, each on its own core.", minimum=1, maximum=1024)
    ] = 1
    srq: Annotated[
        bool, declare_key("Receive through a shared queue, as XRC and DC always do.")
    ] = False
    bidirectional: Annotated[bool, declare_key("Stream in both directions at once.")] = False
    loopback: Annotated[bool, declare_key("Run both endpoints in the client's process.")] = False
    topology: Annotated[Topology, declare_key("Which hosts send to which.")] = "pair"
    rate: Annotated[
        OfferedLoad | None,
        declare_key("Offered load of each flow of a stream, as 40Gbit/s or 2M/s.", unit="load"),
    ] = None
    credits: Annotated[
        bool,
        declare_key("Keep a UC or UD stream within the posted receives, so loss is the network's."),
    ] = True

    data_path: Annotated[
        Literal["verbs", "mlx5dv"],
        declare_key("Post and poll through libibverbs, or write mlx5 WQEs and read CQEs directly."),
    ] = "verbs"
    new_send: Annotated[
        bool, declare_key("Post with the ibv_wr_* API, as SRD and DC always do.")
    ] = False
    events: Annotated[bool, declare_key("Sleep on completion events instead of polling.")] = False
    timestamps: Annotated[
        bool, declare_key("Record the gaps between completions by the NIC's clock.")
    ] = False

    prefetch: Annotated[bool, declare_key("Prefetch on-demand-paging memory before the run.")] = (
        False
    )
    relaxed_ordering: Annotated[
        bool | Literal["auto"],
        declare_key(
            "PCIe relaxed ordering. auto: off in a write pingpong, on-card or with implicit ODP."
        ),
    ] = "auto"
    verify: Annotated[
        Literal["final", "every", "none"],
        declare_key(
            "Check the last message in each slot after a repeat, each message inside the timed"
            " span, or no data."
        ),
    ] = "final"

    connect: Annotated[
        Literal["auto", "direct", "rdma_cm"],
        declare_key("How QPs connect. auto: direct; rdma_cm on iWARP."),
    ] = "auto"
    mtu: Annotated[
        int,
        declare_key(
            "Path MTU. auto: the lower of the two ports'.",
            unit="bytes",
            choices=(256, 512, 1024, 2048, 4096),
        ),
    ] = AUTO
    sl: Annotated[int, declare_key("Service level.", minimum=0, maximum=15)] = 0
    traffic_class: Annotated[
        int, declare_key("DSCP x 4 plus the ECN bits.", minimum=0, maximum=255)
    ] = 0
    hop_limit: Annotated[
        int, declare_key("Hop limit of routed packets.", minimum=1, maximum=255)
    ] = 64
    flow_label: Annotated[
        int,
        declare_key(
            "Selects the ECMP path on RoCE v2. auto: 0, which derives it from the QP numbers.",
            minimum=0,
            maximum=(1 << 20) - 1,
        ),
    ] = AUTO
    pkey: Annotated[
        int,
        declare_key(
            "Partition key (its value, not its index). auto: the first that both share.",
            minimum=1,
            maximum=0xFFFF,
        ),
    ] = AUTO
    qp_timeout: Annotated[
        int, declare_key("ACK timeout: 4.096 us x 2^value.", minimum=0, maximum=31)
    ] = 14
    retry: Annotated[
        int, declare_key("Retransmissions before a QP fails.", minimum=0, maximum=7)
    ] = 7
    timeout: Annotated[
        float,
        declare_key(
            "Fail the case after this long without progress.",
            unit="seconds",
            minimum=0.01,
            maximum=1e6,
        ),
    ] = 5.0

    @property
    def transport_traits(self) -> TransportTraits:
        return TRANSPORTS[self.transport]

    @property
    def memory_traits(self) -> MemoryTraits:
        return MEMORY_TYPES[self.memory]

    @property
    def runs_forever(self) -> bool:
        return self.duration == "forever"

    @property
    def duration_seconds(self) -> float | None:
        """`duration` as a number: infinity for `forever`, which JSON cannot represent."""
        return math.inf if self.duration == "forever" else self.duration

    @property
    def interval_seconds(self) -> float | None:
        """`interval` with its default applied."""
        return self.interval or (DEFAULT_INTERVAL_SECONDS if self.runs_forever else None)

    @property
    def default_size(self) -> int:
        """The value of `size: auto`."""
        return 8 if self.is_atomic else self.transport_traits.default_size

    @property
    def uses_device(self) -> bool:
        return self.op != "memcpy"

    @property
    def uses_srq(self) -> bool:
        return self.srq or self.transport_traits.srq == "always"

    @property
    def shares_send_qps(self) -> bool:
        """Whether the first host posts the requests of all its flows to the same QPs."""
        is_fan_out_stream = self.topology == "fan_out" and self.is_stream
        return is_fan_out_stream and self.transport_traits.shares_send_qps

    @property
    def is_stream(self) -> bool:
        return self.pattern == "stream"

    @property
    def is_reliable(self) -> bool:
        return self.transport_traits.is_reliable

    @property
    def is_send(self) -> bool:
        return self.op in ("send", "send_imm")

    @property
    def is_atomic(self) -> bool:
        return self.op in ("fetch_add", "cmp_swap")

    @property
    def is_fetch(self) -> bool:
        """Whether the operation returns data to the initiator."""
        return self.op == "read" or self.is_atomic

    @property
    def uses_receives(self) -> bool:
        return self.is_send or self.op == "write_imm"

    @property
    def is_echoed(self) -> bool:
        """Whether the server replies to each message."""
        return self.uses_device and not (self.is_stream or self.is_fetch)
