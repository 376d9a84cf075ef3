"""Completion queues and completion channels."""

import os
from functools import partial

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.datapath import Completion, PollError, poll, poll_ids
from verbs_cffi.verbs.deadline import DEFAULT_TIMEOUT, Deadline
from verbs_cffi.verbs.device import Device
from verbs_cffi.verbs.domains import ParentDomain
from verbs_cffi.verbs.enums import Status
from verbs_cffi.verbs.errors import CData, VerbsError, call_verb, create_handle
from verbs_cffi.verbs.lifetime import Resource, defer_close, get_pointer_address
from verbs_cffi.verbs.memory import check_same_device

_MAX_POLL_COUNT: int = lib.VC_POLL_MAX
_ENTRY_BYTES = 64
_COMPLETION_FIELDS = (
    lib.IBV_WC_EX_WITH_BYTE_LEN
    | lib.IBV_WC_EX_WITH_IMM
    | lib.IBV_WC_EX_WITH_QP_NUM
    | lib.IBV_WC_EX_WITH_SRC_QP
)


class CompletionError(Exception):
    """A work request failed. `completions` holds all polled completions, successful ones too."""

    def __init__(self, completions: list[Completion]) -> None:
        super().__init__(completions)
        self.completions = completions
        self.completion = next(completion for completion in completions if completion.status)
        self.status = Status(self.completion.status)

    def __str__(self) -> str:
        failed = self.completion
        return (
            f"request {failed.wr_id} on QP {failed.qp_num:#x} completed with {self.status.name} "
            f"(vendor error {failed.vendor_err:#x}): {self.status.cause}"
        )


class CompletionChannel(Resource):
    """Lets a thread block until a completion event. Its file descriptor is non-blocking."""

    _destructor = "ibv_destroy_comp_channel"

    @defer_close
    def __init__(self, device: Device) -> None:
        super().__init__(create_handle("ibv_create_comp_channel", device.handle), device)
        self.device = device
        os.set_blocking(self.fileno(), False)

    @defer_close
    def fileno(self) -> int:
        return int(self.handle.fd)

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> CompletionQueue | None:
        """Acknowledges the next event and returns its CQ. Returns None after `timeout` seconds."""
        deadline = Deadline(timeout)
        while cq := deadline.read_when_ready(self.fileno, self._read_event):
            for queue in self._list_children():
                if isinstance(queue, CompletionQueue) and queue._poller.cq == cq:
                    return queue
        return None

    @defer_close
    def _read_event(self) -> CData:
        cq, cq_context = ffi.new("struct ibv_cq **"), ffi.new("void **")
        call_verb("ibv_get_cq_event", self.handle, cq, cq_context)
        lib.ibv_ack_cq_events(cq[0], 1)
        return cq[0]


class CompletionQueue(Resource):
    """A completion queue with at least `depth` entries.

    With `parent_domain` it is single-threaded, like the other queues of that domain.
    """

    _destructor = "ibv_destroy_cq"

    @defer_close
    def __init__(
        self,
        device: Device,
        depth: int,
        channel: CompletionChannel | None = None,
        *,
        timestamps: bool = False,
        vector: int = 0,
        parent_domain: ParentDomain | None = None,
    ) -> None:
        check_same_device(device, *(parent.device for parent in (channel, parent_domain) if parent))
        channel_handle = channel.handle if channel else ffi.NULL
        detail = f"{depth} entries" + ", timestamps" * timestamps
        create_cq = partial(create_handle, detail=detail, pinned_bytes=depth * _ENTRY_BYTES)
        self._poller = poller = ffi.new("struct vc_poller *")
        with device._report_count_limit(CompletionQueue, "max_cq"):
            if timestamps or parent_domain:
                attr = _build_extended_attributes(timestamps, parent_domain)
                attr.cqe, attr.channel, attr.comp_vector = depth, channel_handle, vector
                attr_pointer = ffi.cast("struct ibv_cq_init_attr_ex *", attr)
                poller.extended_cq = create_cq("ibv_create_cq_ex", device.handle, attr_pointer)
                poller.cq = lib.ibv_cq_ex_to_cq(poller.extended_cq)
                poller.has_timestamps = timestamps
            else:
                arguments = device.handle, depth, ffi.NULL, channel_handle, vector
                poller.cq = create_cq("ibv_create_cq", *arguments)
        super().__init__(poller.cq, device, channel, parent_domain)
        self.device = device
        self.channel = channel
        self.depth: int = poller.cq.cqe
        self._poller_address = get_pointer_address(poller)

    @property
    def handle_ex(self) -> CData:
        """The `ibv_cq_ex` pointer with `timestamps` or `parent_domain`, otherwise NULL."""
        _ = self.handle
        return self._poller.extended_cq

    def poll(self, limit: int = _MAX_POLL_COUNT) -> list[Completion]:
        """Returns the completions that are ready, up to `limit` and at most 64.

        Raises CompletionError if any has an error status.
        """
        try:
            return poll(self._poller_address, limit)
        except PollError as error:
            raise self._build_error(error.args[0], limit) from None

    def poll_ids(self, limit: int = _MAX_POLL_COUNT) -> list[int]:
        """Like `poll`, but returns only each `wr_id`, which is cheaper."""
        try:
            return poll_ids(self._poller_address, limit)
        except PollError as error:
            raise self._build_error(error.args[0], limit) from None

    def wait(self, count: int = 1, timeout: float = DEFAULT_TIMEOUT) -> list[Completion]:
        """Returns exactly `count` completions. Blocks if the CQ has a channel, else busy-polls.

        Raises CompletionError or CompletionTimeout, which hold the completions polled so far.
        Consumes every event on the channel, so each waiting thread needs a separate channel.
        """
        deadline = Deadline(timeout)
        completions: list[Completion] = []
        is_armed = False
        while len(completions) < count:
            try:
                ready = self.poll(count - len(completions))
            except CompletionError as error:
                raise CompletionError(completions + error.completions) from None
            if ready:
                completions += ready
            elif not deadline.remaining:
                raise CompletionTimeout(completions, count, timeout)
            elif self.channel is None:
                os.sched_yield()
            elif is_armed:
                is_armed = self.channel.wait(deadline.remaining) is not self
            else:
                self.arm()  # then poll again: completions queued before arming raise no event
                is_armed = True
        return completions

    @defer_close
    def arm(self, *, solicited_only: bool = False) -> None:
        """Requests one event on the channel for the next completion."""
        if self.channel is None:
            raise ValueError("arm() requires a CompletionQueue created with a channel")
        call_verb("ibv_req_notify_cq", self.handle, solicited_only)

    def _build_error(self, cause: int | list[Completion], limit: int) -> Exception:
        if isinstance(cause, list):
            return CompletionError(cause)
        _ = self.handle
        if limit < 1:
            return ValueError(f"limit must be at least 1, not {limit}")
        return VerbsError("ibv_poll_cq", cause)

    def _invalidate_handle(self) -> None:
        super()._invalidate_handle()
        self._poller_address = 0


def _build_extended_attributes(timestamps: bool, parent_domain: ParentDomain | None) -> CData:
    attr = ffi.new("struct vc_cq_init_attr *")
    attr.wc_flags = _COMPLETION_FIELDS | lib.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP * timestamps
    if parent_domain:
        # mlx5 omits the CQ's lock for the flag, and hns and ionic for the domain.
        attr.comp_mask = lib.IBV_CQ_INIT_ATTR_MASK_FLAGS | lib.VC_CQ_INIT_ATTR_MASK_PD
        attr.flags, attr.parent_domain = (
            lib.IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
            parent_domain.handle,
        )
    return attr


class CompletionTimeout(TimeoutError):
    """Fewer than `count` completions arrived within `timeout`. `completions` holds them."""

    def __init__(self, completions: list[Completion], count: int, timeout: float) -> None:
        super().__init__(
            f"received {len(completions)} of {count} completions within timeout={timeout:g}s"
        )
        self.completions = completions
        self._arguments = completions, count, timeout

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments
