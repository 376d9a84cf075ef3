"""One thread's endpoint of a connection: its prebuilt work requests and its measurements."""

from collections.abc import Sequence
from enum import IntFlag
from typing import Any, Final, NamedTuple

from verbs_cffi._native import ffi, lib
from verbs_cffi.model.sample import Histogram, Meter, Sample
from verbs_cffi.shim.pattern import get_pointer
from verbs_cffi.verbs import (
    DEFAULT_QKEY,
    AddressHandle,
    BaseQueuePair,
    CompletionQueue,
    Device,
    Opcode,
    QPType,
    Resource,
    SharedReceiveQueue,
)

CONTROL_DEPTH: Final[int] = lib.CONTROL_DEPTH
CONTROL_BYTES: Final[int] = lib.CONTROL_BYTES


class Role(IntFlag):
    """A bidirectional stream is SEND | RECEIVE; the other roles cannot be combined."""

    NONE = 0
    SEND = lib.ROLE_SEND
    RECEIVE = lib.ROLE_RECEIVE
    PING = lib.ROLE_PING
    ECHO = lib.ROLE_ECHO
    COPY = lib.ROLE_COPY


class Ring(NamedTuple):
    """Message slots: `slot_count` consecutive slots per link, in link order."""

    memory: memoryview | None = None
    """Starts at the first payload. None for a remote ring."""
    address: int = 0
    key: int = 0
    slot_count: int = 0


class Link(NamedTuple):
    """One QP-level connection. XRC and DC have separate send and receive QPs."""

    send_qp: BaseQueuePair | None = None
    receive_qp: BaseQueuePair | None = None
    address_handle: AddressHandle | None = None
    remote_qp_num: int = 0
    remote_srq_num: int = 0


class ControlSpec(NamedTuple):
    """The control channel: a QP of depth CONTROL_DEPTH, its CQ, and a buffer of CONTROL_BYTES."""

    link: Link
    cq: CompletionQueue
    buffer: Ring
    is_initiator: bool


class Spec(NamedTuple):
    """See `endpoint_spec` in api.h. Without `control`, both peers need the same `message_count`."""

    roles: Role
    size: int
    stride: int
    timeout_ns: int
    source: Ring
    sink: Ring
    remote: Ring = Ring(slot_count=1)
    links: Sequence[Link] = (Link(),)
    qp_type: QPType = QPType.RC
    is_reliable: bool = True
    header_bytes: int = 0
    opcode: Opcode = Opcode.SEND
    qkey: int = DEFAULT_QKEY
    tx_depth: int = 1
    rx_depth: int = 0
    post_list: int = 1
    cq_mod: int = 1
    in_flight: int = 1
    credit_window: int = 0
    sequence_bytes: int = 0
    new_send: bool = False
    is_inline: bool = False
    verify_every: bool = False
    uses_mlx5dv: bool = False
    polls_last_byte: bool = False
    interval_ns: float = 0.0
    send_cq: CompletionQueue | None = None
    receive_cq: CompletionQueue | None = None
    srq: SharedReceiveQueue | None = None
    timestamp_cq: CompletionQueue | None = None
    control: ControlSpec | None = None
    confirmation: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The fields of `confirmation_spec`."""


def supports_mlx5dv(device: Device) -> bool:
    """Whether the device, its library and the CPU architecture allow `Spec.uses_mlx5dv`."""
    return bool(lib.is_mlx5_path_supported(device.handle))


class Endpoint:
    """Owns a C endpoint. The queues and memory in `spec` must stay open while it runs."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._links = ffi.new("struct link_spec[]", [_convert_link(link) for link in spec.links])
        pointer = lib.endpoint_create(ffi.new("struct endpoint_spec *", self._build_c_fields()))
        if not pointer:
            raise MemoryError("cannot allocate the endpoint's work requests")
        self.handle = ffi.gc(pointer, lib.endpoint_destroy)
        self.result = lib.endpoint_get_result(pointer)

    def post_receives(self) -> None:
        """Call once, before the peer may send. The first run reports any failure."""
        lib.endpoint_post_receives(self.handle)

    def begin_repeat(self, message_count: int, **repeat_fields: int) -> None:
        """Prepares a repeat. See `repeat_spec` in api.h; omitted fields are 0."""
        repeat = ffi.new("struct repeat_spec *", {"message_count": message_count, **repeat_fields})
        lib.endpoint_begin_repeat(self.handle, repeat)

    def request_stop(self) -> None:
        """Ends the traffic in an orderly way. Any thread may call it."""
        lib.endpoint_request_stop(self.handle)

    def get_sample(self) -> Sample:
        result = self.result
        indices = range(len(self._links))
        return Sample(
            sent=_export_meter(result.sent),
            received=_export_meter(result.received),
            posted=tuple(lib.endpoint_get_posted_count(self.handle, index) for index in indices),
        )

    def get_filled_slots(self) -> list[int]:
        """Returns the indices of the sink slots that received a message in the last repeat."""
        count = len(self._links) * self.spec.sink.slot_count
        flags = ffi.buffer(lib.endpoint_get_filled_slots(self.handle), count)[:]
        return [slot for slot, flag in enumerate(flags) if flag]

    def get_gap_histogram(self) -> Histogram | None:
        """Returns the gaps between completions in device ticks, for a repeat without samples."""
        return export_histogram(lib.endpoint_get_gaps(self.handle)[0])

    def _build_c_fields(self) -> dict[str, Any]:
        spec, timestamp_cq = self.spec, self.spec.timestamp_cq
        return spec._asdict() | {
            "source": _convert_ring(spec.source),
            "sink": _convert_ring(spec.sink),
            "remote": _convert_ring(spec.remote),
            "links": self._links,
            "link_count": len(self._links),
            "send_cq": _get_handle(spec.send_cq),
            "receive_cq": _get_handle(spec.receive_cq),
            "srq": _get_handle(spec.srq),
            "timestamp_cq": timestamp_cq.handle_ex if timestamp_cq else ffi.NULL,
            "timestamp_mask": timestamp_cq.device.attributes.timestamp_mask if timestamp_cq else 0,
            "control": _convert_control(spec.control) if spec.control else {},
        }


def _get_handle(resource: Resource | None) -> Any:
    return resource.handle if resource else ffi.NULL


def export_histogram(histogram: Any) -> Histogram | None:
    if not histogram.count:
        return None
    pairs = ffi.new("uint64_t[]", 2 * lib.HISTOGRAM_BUCKETS)
    length = lib.histogram_export(ffi.addressof(histogram), pairs)
    exact_fields = {name: getattr(histogram, name) for name in Histogram.__struct_fields__[:-1]}
    return Histogram(**exact_fields, buckets=tuple(ffi.unpack(pairs, length)))


def _export_meter(meter: Any) -> Meter:
    return Meter(**{name: getattr(meter, name) for name in Meter.__struct_fields__})


def _convert_ring(ring: Ring) -> tuple[Any, ...]:
    return get_pointer(ring.memory) if ring.memory else ffi.NULL, *ring[1:]


def _convert_link(link: Link) -> tuple[Any, ...]:
    return *map(_get_handle, link[:3]), *link[3:]


def _convert_control(control: ControlSpec) -> tuple[Any, ...]:
    return (
        _convert_link(control.link),
        control.cq.handle,
        _convert_ring(control.buffer),
        control.is_initiator,
    )
