"""The protocol between coordinator and worker: one JSON document per line.

The worker sends a handshake, then one response per request. An empty line is a heartbeat, and
an array is a report from a run in progress.
"""

from typing import Final

import msgspec

from verbs_cffi.model.buffer_layout import PAGE_BYTES
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import FrozenStruct
from verbs_cffi.model.measurement import CpuTime
from verbs_cffi.model.pcie import PcieReport
from verbs_cffi.model.port import Port
from verbs_cffi.model.result import Metadata
from verbs_cffi.model.sample import Sample, TrafficSample

PROTOCOL: Final = 3
MAX_LINE_BYTES: Final = 32 << 20
HANDSHAKE_PREFIX: Final = b'{"verbs_worker":'
"""Starts the first line in every protocol version. Login output before it is ignored."""
DECODE_ERRORS: Final = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""Raised by decoding a corrupt line."""


class Handshake(msgspec.Struct, frozen=True):
    verbs_worker: int
    """The protocol's version."""
    version: str = ""
    metadata: Metadata = {}
    boot_id: str = ""
    network_namespace: str = ""


class PortSelector(FrozenStruct, frozen=True, kw_only=True):
    """The port to open."""

    device: str
    ib_port: int
    emulator: EmulatedLink | None = None
    loss_seed: int = 1


class EndpointPlan(FrozenStruct, frozen=True, kw_only=True):
    """One endpoint of a connection. Its case is resolved, with that endpoint's placement."""

    case: Case
    is_server: bool
    context: int = 0
    gid_index: int | None = None
    pkey_index: int = 0
    connection: int = 0
    """Index of the connection, which seeds its data patterns."""
    is_iwarp: bool = False
    page_bytes: int = PAGE_BYTES
    address: str = ""
    """This endpoint's IP address, for rdma_cm."""
    cm_selected_keys: tuple[str, ...] = ()
    """The keys whose values rdma_cm selects."""


class RemoteBuffer(FrozenStruct, frozen=True, kw_only=True, array_like=True):
    """The memory that one thread of the peer accesses."""

    address: int
    rkey: int
    slot_count: int
    srq_number: int


class ConnectionInfo(FrozenStruct, frozen=True, kw_only=True):
    """The addresses that the peer needs to connect to this endpoint."""

    buffers: tuple[RemoteBuffer, ...]
    psn: int
    """rdma_cm selects its own PSNs; there this is a token that identifies the peer's requests."""
    lid: int = 0
    gid: bytes | None = None
    qp_numbers: tuple[int, ...] = ()
    """In the order of the peer's matching QPs."""
    address: str = ""
    ports: tuple[int, ...] = ()
    """Where rdma_cm listens for each QP, in that order too; 0 for a QP that only connects."""


class NegotiatedPath(FrozenStruct, frozen=True, kw_only=True):
    """The path that rdma_cm selected for an endpoint."""

    ib_port: int
    gid_index: int | None
    mtu: int
    sl: int
    traffic_class: int


class Message(FrozenStruct, frozen=True, kw_only=True, tag=True):
    """Base of requests and responses. A tuple field has one entry per endpoint of the worker."""


class DiscoverRequest(Message, frozen=True, kw_only=True):
    """Lists the ports of the selected device, or for `auto` of every device."""

    selector: PortSelector


class DiscoverResponse(Message, frozen=True, kw_only=True):
    ports: tuple[Port, ...] = ()
    unavailable_reasons: tuple[str, ...] = ()
    """Why the other devices and ports cannot be used."""
    pcie: PcieReport | None = None
    """None if no port is on a PCI device."""


class OpenRequest(Message, frozen=True, kw_only=True):
    selector: PortSelector
    context: int = 0
    """A loopback opens the device twice."""


class OpenResponse(Message, frozen=True, kw_only=True):
    port: Port


class PrepareRequest(Message, frozen=True, kw_only=True):
    """Allocates buffers and creates queues."""

    endpoints: tuple[EndpointPlan, ...]
    local_rank: int = 0
    """The index of this worker among the workers of the case on its machine."""
    local_worker_count: int = 1


class PrepareResponse(Message, frozen=True, kw_only=True):
    connection_infos: tuple[ConnectionInfo, ...]
    cpus: str | None
    """None if the worker is unbound."""
    warnings: tuple[str, ...] = ()
    metadata: tuple[Metadata, ...] = ()


class ConnectRequest(Message, frozen=True, kw_only=True):
    peers: tuple[ConnectionInfo, ...]


class ConnectResponse(Message, frozen=True, kw_only=True):
    in_order: tuple[bool, ...]
    """Whether the last byte of a write proves that the rest has arrived."""
    paths: tuple[NegotiatedPath | None, ...]


class BuildRequest(Message, frozen=True, kw_only=True):
    """Builds the requests, and posts the receives."""

    last_byte: tuple[bool, ...]


class FillRequest(Message, frozen=True, kw_only=True):
    """Writes a repeat's pattern to the sources, and poisons the sinks."""

    run_number: int


class RunLength(FrozenStruct, frozen=True, kw_only=True):
    """A run ends after `iters` for each QP or after `duration_ns`. 0 disables either limit."""

    iters: int = 0
    duration_ns: int = 0
    sample_ns: int = 0
    """The minimum length of a sample; 0 disables the reports."""
    report_ns: int = 0
    """The period of the SampleReports."""


class RunRequest(Message, frozen=True, kw_only=True):
    run_number: int
    length: RunLength
    start_ns: int = 0
    """When to begin, on the worker's clock."""
    is_warmup: bool = False


class StopRequest(Message, frozen=True, kw_only=True):
    """Ends the traffic of the run in progress early. It has no response of its own."""


class SampleReport(FrozenStruct, frozen=True, kw_only=True, tag=True, array_like=True):
    """The next samples of one thread of one endpoint. shim/report.c writes the fields in order."""

    run_number: int
    endpoint_index: int
    thread_index: int
    samples: tuple[TrafficSample, ...]
    is_last: bool


class CounterReport(FrozenStruct, frozen=True, kw_only=True, tag=True, array_like=True):
    deltas: dict[str, int] = {}
    """Of the port counters that have changed since the case began."""
    has_retransmit_counters: bool = False


Report = SampleReport | CounterReport
COUNTER_REPORT_PREFIX: Final = b'["CounterReport"'
"""A separate thread sends these lines, so they do not prove that the worker is responsive."""


class RunResponse(Message, frozen=True, kw_only=True):
    samples: tuple[tuple[Sample, ...], ...]
    """By endpoint, then by thread."""


class VerifyRequest(Message, frozen=True, kw_only=True):
    """Ends a repeat, and compares the data with the peer's posted counts."""

    peers: tuple[tuple[Sample, ...], ...]
    reads_counters: bool = False


class VerifyResponse(Message, frozen=True, kw_only=True):
    cpu: CpuTime
    counters: CounterReport | None = None


class CloseRequest(Message, frozen=True, kw_only=True):
    """Ends a case in any phase, and aborts a run in progress."""

    reset: bool = False
    """Closes the device too, so that a failure cannot affect the next case."""


class CloseResponse(Message, frozen=True, kw_only=True):
    counters: CounterReport | None = None
    async_errors: tuple[str, ...] = ()
    """Asynchronous error events of the device."""


class SpawnRequest(Message, frozen=True, kw_only=True):
    """Starts another benchmark, which CloseRequest terminates."""

    argv: tuple[str, ...]
    port_flag: str
    port: int
    """Added to the arguments after that flag; 0 takes a free one."""


class SpawnResponse(Message, frozen=True, kw_only=True):
    port: int


class WaitRequest(Message, frozen=True, kw_only=True):
    """Waits up to `seconds` for the spawned benchmark to exit."""

    seconds: float = 0.0


class WaitResponse(Message, frozen=True, kw_only=True):
    status: int | None
    """None while it runs."""
    stdout: str
    stderr: str


class EmptyResponse(Message, frozen=True, kw_only=True):
    """The response to a request that returns nothing."""


class ErrorResponse(Message, frozen=True, kw_only=True):
    reason: str
    endpoint_index: int | None = None
    """Set if the failure affects only one endpoint."""
    unsupported_key: str | None = None
    """The key whose value this host or device does not support; the case is then skipped."""


Request = (
    DiscoverRequest
    | OpenRequest
    | PrepareRequest
    | ConnectRequest
    | BuildRequest
    | FillRequest
    | RunRequest
    | StopRequest
    | VerifyRequest
    | CloseRequest
    | SpawnRequest
    | WaitRequest
)
Response = (
    DiscoverResponse
    | OpenResponse
    | PrepareResponse
    | ConnectResponse
    | RunResponse
    | VerifyResponse
    | CloseResponse
    | SpawnResponse
    | WaitResponse
    | EmptyResponse
    | ErrorResponse
)


class RequestEnvelope(FrozenStruct, frozen=True, kw_only=True):
    serial: int
    heartbeat_seconds: float
    request: Request


class ResponseEnvelope(FrozenStruct, frozen=True, kw_only=True):
    serial: int
    clock_ns: int
    response: Response


def encode_message(message: Handshake | RequestEnvelope | ResponseEnvelope | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"
