"""Creates the queues of one thread of an endpoint: the base factories, and RC, UC, UD and SRD."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import ClassVar, Final, NamedTuple, override
lazy from bisect import bisect_left

from verbs_cffi.model import buffer_layout
from verbs_cffi.model.case import Case
from verbs_cffi.model.confirmation import plan_confirmations
from verbs_cffi.shim import CONTROL_DEPTH
from verbs_cffi.shim.endpoint import supports_mlx5dv
from verbs_cffi.verbs import (
    Access,
    BaseQueuePair,
    CompletionQueue,
    Destination,
    Opcode,
    QPType,
    QueuePair,
    Resource,
    SharedReceiveQueue,
    VerbsError,
)
from verbs_cffi.worker.errors import UnsupportedError
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.mlx5dv import check_mlx5dv_support
from verbs_cffi.worker.transport.send_queue_groups import SendQueueGroup

type Destinations = Mapping[BaseQueuePair, Destination]
"""The destination of each connectionless QP."""

_MAX_SMALL_INLINE_BYTES: Final = 512
OPCODES: Final = {
    "send": Opcode.SEND,
    "send_imm": Opcode.SEND_WITH_IMM,
    "write": Opcode.RDMA_WRITE,
    "write_imm": Opcode.RDMA_WRITE_WITH_IMM,
    "read": Opcode.RDMA_READ,
    "fetch_add": Opcode.ATOMIC_FETCH_AND_ADD,
    "cmp_swap": Opcode.ATOMIC_CMP_AND_SWP,
}


def get_qp_access(case: Case) -> Access:
    """Returns the remote access flags of a data QP."""
    if case.is_atomic:
        return Access.REMOTE_ATOMIC
    if case.is_send:
        return Access.NONE
    return Access.REMOTE_READ if case.op == "read" else Access.REMOTE_WRITE


class DataQueuePairs(NamedTuple):
    """A QP that both sends and receives is in all three sequences."""

    send_qps: Sequence[BaseQueuePair]
    receive_qps: Sequence[BaseQueuePair]
    in_pairing_order: Sequence[BaseQueuePair]
    """Each QP once. It connects to the QP at the same index in the peer's sequence."""


class QueueSet(NamedTuple):
    """The queues of one thread of an endpoint."""

    qp_type: QPType
    """Of the send QPs."""
    qp_count: int
    """The thread's part of `Case.qps`. `send_qps` and `receive_qps` have this length or 0."""
    send_cq: CompletionQueue
    receive_cq: CompletionQueue
    srq: SharedReceiveQueue | None
    srq_number: int
    """The number by which the peer's requests address `srq`; 0 if they do not."""
    send_qps: Sequence[BaseQueuePair]
    receive_qps: Sequence[BaseQueuePair]
    data_qps: Sequence[BaseQueuePair]
    """In pairing order."""
    control_cq: CompletionQueue | None = None
    control_qp: QueuePair | None = None


class QpOptions(NamedTuple):
    """The options of a data QP that a device may refuse although its attributes allow them."""

    tx_depth: int
    rx_depth: int
    inline: int
    declares_opcodes: bool
    """Sets `send_ops`, which the ibv_wr_* API requires."""


class QueueFactory:
    """Creates queues in the RESET state, and registers them with `cleanup`.

    A transport's subclass sets `qp_type`, and overrides the methods in which it differs from RC.
    """

    qp_type: ClassVar[QPType]

    def __init__(
        self,
        context: DeviceContext,
        case: Case,
        is_server: bool,
        thread_index: int,
        cleanup: ExitStack,
        send_heartbeat: Callable[[], None],
        send_group: SendQueueGroup,
    ) -> None:
        self._thread_index, self._send_group = thread_index, send_group
        self._context, self._case, self._is_server = context, case, is_server
        self._cleanup, self._send_heartbeat = cleanup, send_heartbeat
        self._roles = roles = buffer_layout.get_endpoint_roles(case, is_server)
        self._channel = context.get_completion_channel(thread_index) if case.events else None
        self._domains = context.thread_domains.get_domains(thread_index)
        self._qp_count = buffer_layout.split_qps(case)[thread_index]
        self._rx_depth = case.rx_depth if roles.has_receive_queue else 1
        self._tx_depth = case.tx_depth if roles.is_initiator else 1
        self._is_iwarp = context.port.link_layer == "iWARP"
        self._confirmation_depth = plan_confirmations(case, self._is_iwarp).depth
        # Declared opcodes make an mlx5 send ring up to four times smaller: fewer cache misses.
        # With them, libmlx5 also grants inline sizes that overflow a WQE's 6-bit segment count.
        is_mlx5_ring = case.transport_traits.supports_mlx5dv and supports_mlx5dv(context.device)
        shrinks_ring = is_mlx5_ring and case.inline <= _MAX_SMALL_INLINE_BYTES
        self._qp_options = QpOptions(
            self._tx_depth,
            self._rx_depth,
            inline=case.inline * roles.is_initiator,
            declares_opcodes=(case.new_send or shrinks_ring) and roles.is_initiator,
        )

    def create_data_queues(self) -> QueueSet:
        case, needs_srq = self._case, self._needs_srq()
        if case.data_path == "mlx5dv":
            check_mlx5dv_support(self._context.device, self._domains)
        is_sender, is_receiver = self._roles.is_initiator, self._roles.has_receive_queue
        # An error flush completes unsignalled requests too, so each CQ has room for all requests.
        send_cqs, member_count = self._send_group.cqs_by_thread, self._send_group.member_count
        if self._thread_index not in send_cqs:
            send_cqs[self._thread_index] = self._create_cq(
                (self._tx_depth + self._confirmation_depth)
                * (self._qp_count * member_count if is_sender else 1),
                timestamps=case.timestamps and is_sender and not is_receiver,
            )
        self._send_cq = send_cqs[self._thread_index]
        self._receive_cq = self._create_cq(
            self._rx_depth * (self._qp_count if is_receiver and not needs_srq else 1),
            timestamps=case.timestamps and is_receiver,
        )
        srq, srq_number = self._create_srq() if needs_srq else (None, 0)
        with nullcontext() if case.memory_traits.is_cpu_accessible else _disable_scatter_to_cqe():
            qps = self._create_data_qps(srq)
        return QueueSet(
            self.qp_type, self._qp_count, self._send_cq, self._receive_cq, srq, srq_number, *qps
        )

    def create_control_queues(self) -> tuple[CompletionQueue, QueuePair]:
        cq = self._create_cq(2 * CONTROL_DEPTH)
        return cq, self._register_cleanup(self._create_basic_qp(cq, CONTROL_DEPTH))

    def _needs_srq(self) -> bool:
        return self._case.srq and self._roles.has_receive_queue

    def _create_srq(self) -> tuple[SharedReceiveQueue, int]:
        """Returns the SRQ and its `QueueSet.srq_number`."""
        return self._register_cleanup(SharedReceiveQueue(self._domains.pd, self._rx_depth)), 0

    def _create_data_qps(self, srq: SharedReceiveQueue | None) -> DataQueuePairs:
        qps = [self._create_checked_qp(srq) for _ in range(self._qp_count)]
        return DataQueuePairs(send_qps=qps, receive_qps=qps, in_pairing_order=qps)

    def _create_qp(self, srq: SharedReceiveQueue | None, options: QpOptions) -> QueuePair:
        """Creates a data QP, which the caller must close."""
        case = self._case
        opcodes = {OPCODES[case.op]}
        if case.op == "write" and case.is_echoed and not self._is_iwarp:
            opcodes.add(Opcode.RDMA_WRITE_WITH_IMM)
        if self._confirmation_depth:
            opcodes.add(Opcode.RDMA_READ)
        return QueuePair(
            self._domains.pd,
            self.qp_type,
            self._send_cq,
            None if case.transport_traits.has_separate_receive_qp else self._receive_cq,
            srq=srq,
            send_depth=options.tx_depth * self._send_group.member_count + self._confirmation_depth,
            recv_depth=options.rx_depth,
            max_inline=options.inline,
            send_ops=opcodes if options.declares_opcodes else (),
        )

    def _create_basic_qp(self, cq: CompletionQueue, depth: int) -> QueuePair:
        """Creates a QP without optional features, which the caller must close."""
        return QueuePair(self._domains.pd, self.qp_type, cq, send_depth=depth, recv_depth=depth)

    def _create_checked_qp(self, srq: SharedReceiveQueue | None) -> QueuePair:
        """Raises UnsupportedError if the device does not support a feature of the case."""

        def is_supported(options: QpOptions) -> bool:
            return _can_create_qp(self._create_qp, srq, options)

        options = self._qp_options
        try:
            qp = self._register_cleanup(self._create_qp(srq, options))
        except VerbsError as error:
            # bnxt_re fails without setting errno, so any repeatable failure may be a missing
            # feature.
            if error.errno in (errno.ENOMEM, errno.EPERM) or is_supported(options):
                raise
            minimal_options = options._replace(tx_depth=1, rx_depth=1)
            if not is_supported(minimal_options):
                self._probe_features(is_supported, minimal_options)
                raise
            # Unless the opcodes are declared, mlx5 sizes each WQE for a memory window bind, which
            # takes up to four times the space. ibv_post_send works either way.
            if is_supported(minimal_options._replace(declares_opcodes=True)):
                self._qp_options = options = options._replace(declares_opcodes=True)
            if not is_supported(options):
                self._probe_depths(is_supported, options)
                raise
            qp = self._register_cleanup(self._create_qp(srq, options))
        if qp.capacity.max_inline < options.inline:
            raise self._build_inline_error(options.inline)
        return qp

    def _probe_depths(self, is_supported: Callable[[QpOptions], bool], options: QpOptions) -> None:
        """Raises UnsupportedError with the true limit if a depth is why `options` is refused.

        max_qp_wr holds only for the smallest WQE.
        """
        minimal = options._replace(tx_depth=1, rx_depth=1)
        for key in "tx_depth", "rx_depth":
            depth = getattr(options, key)
            if (limit := _find_max_depth(is_supported, minimal, key, depth)) < depth:
                device_name = self._context.device.name
                raise UnsupportedError(
                    key, f"{key}={depth} exceeds {device_name}'s limit of {limit} for this case"
                )

    def _probe_features(
        self, is_supported: Callable[[QpOptions], bool], options: QpOptions
    ) -> None:
        """Retries with fewer features, and raises UnsupportedError for the one that fails.

        No device attribute reports these features, and the errno differs between drivers.
        """
        device_name, transport = self._context.device.name, self._case.transport.upper()
        if is_supported(options._replace(inline=0)):
            raise self._build_inline_error(options.inline)
        if is_supported(options._replace(inline=0, declares_opcodes=False)):
            raise UnsupportedError(
                "new_send", f"{device_name} has no ibv_wr_* API for {transport} {self._case.op}"
            )
        is_optional = self.qp_type != QPType.RC
        if is_optional and not _can_create_qp(self._create_basic_qp, self._send_cq, 1):
            raise UnsupportedError("transport", f"{device_name} has no {transport}")

    def _build_inline_error(self, inline: int) -> UnsupportedError:
        return UnsupportedError(
            "inline", f"{self._context.device.name} does not support {inline} bytes of inline data"
        )

    def _create_cq(self, depth: int, timestamps: bool = False) -> CompletionQueue:
        device, domain = self._context.device, self._domains.cq_domain
        try:
            cq = CompletionQueue(
                device, depth, self._channel, timestamps=timestamps, parent_domain=domain
            )
        except VerbsError as error:  # older EFA devices, which report it in no attribute
            if error.unsupported and self._channel and not timestamps:
                reason = f"{device.name} has no completion events"
                raise UnsupportedError("events", reason) from error
            raise
        return self._register_cleanup(cq)

    def _register_cleanup[T: Resource](self, resource: T) -> T:
        """Sends heartbeats after creation and destruction, which are slow with many queues."""
        self._cleanup.callback(self._send_heartbeat)
        self._cleanup.enter_context(resource)
        self._send_heartbeat()
        return resource


class SeparateReceiveQpFactory(QueueFactory):
    """For a transport whose send QPs cannot receive, and whose receive QPs always use an SRQ."""

    def _create_receive_qp(self, srq: SharedReceiveQueue) -> BaseQueuePair:
        """The caller must close the QP."""
        raise NotImplementedError

    @override
    def _needs_srq(self) -> bool:
        """A target needs one even if no request consumes a receive."""
        return self._roles.is_target

    @override
    def _create_data_qps(self, srq: SharedReceiveQueue | None) -> DataQueuePairs:
        qps_by_thread = self._send_group.qps_by_thread
        if self._thread_index not in qps_by_thread:
            qps_by_thread[self._thread_index] = [
                self._create_checked_qp(srq=None)
                for _ in range(self._qp_count * self._roles.is_initiator)
            ]
        send_qps = qps_by_thread[self._thread_index]
        receive_qps = [
            self._register_cleanup(self._create_receive_qp(srq))
            for _ in range(self._qp_count)
            if srq
        ]
        # Each send QP is paired with a receive QP of the peer.
        ordered_qps = [*receive_qps, *send_qps] if self._is_server else [*send_qps, *receive_qps]
        return DataQueuePairs(send_qps, receive_qps, ordered_qps)


class RcQueueFactory(QueueFactory):
    qp_type = QPType.RC


class UcQueueFactory(QueueFactory):
    qp_type = QPType.UC


class UdQueueFactory(QueueFactory):
    qp_type = QPType.UD


class SrdQueueFactory(QueueFactory):
    qp_type = QPType.SRD


@contextmanager
def _disable_scatter_to_cqe() -> Iterator[None]:
    """With scatter-to-CQE, mlx5 uses the CPU to copy a small message from its completion."""
    variable = "MLX5_SCATTER_TO_CQE"
    previous_value = os.environ.get(variable)
    os.environ[variable] = "0"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[variable]
        else:
            os.environ[variable] = previous_value


def _find_max_depth(
    is_supported: Callable[[QpOptions], bool], options: QpOptions, key: str, max_depth: int
) -> int:
    """Returns the largest supported value of the depth `key`, up to `max_depth`."""

    def is_refused(depth: int) -> bool:
        return not is_supported(options._replace(**{key: depth}))  # type: ignore[arg-type]

    return bisect_left(range(1, max_depth + 1), True, key=is_refused)


def _can_create_qp[*Arguments](
    create_qp: Callable[[*Arguments], QueuePair], *arguments: *Arguments
) -> bool:
    try:
        create_qp(*arguments).close()
    except VerbsError:
        return False
    return True
