"""Translates the error code of a C loop into a message."""

from verbs_cffi._native import lib
from verbs_cffi.model.units import format_time
from verbs_cffi.shim.endpoint import Endpoint, Role
from verbs_cffi.verbs import Status, VerbsError


class LoopError(Exception):
    def __init__(self, message: str, endpoint: Endpoint) -> None:
        super().__init__(message)
        self.endpoint = endpoint


def describe_error(endpoint: Endpoint) -> str:
    result, spec = endpoint.result, endpoint.spec
    detail, timeout = result.error_detail, format_time(spec.timeout_ns / 1e9, digits=3)
    is_initiator = spec.roles & (Role.SEND | Role.PING | Role.COPY)
    iteration = 1 + (result.sent.count if is_initiator else result.received.count)
    match result.error:
        case lib.ERROR_HANDSHAKE_TIMEOUT:
            return (
                f"no response from the peer within timeout={timeout}; the peer may have stopped,"
                " the link may be down or dropping packets, or the GID or MTU may be misconfigured"
            )
        case lib.ERROR_PROGRESS_TIMEOUT:
            return (
                f"no progress within timeout={timeout} at iteration {iteration};"
                " the peer may have stopped, or the link may be down or dropping packets"
            )
        case lib.ERROR_SEND_STATUS | lib.ERROR_RECEIVE_STATUS:
            direction = "send" if result.error == lib.ERROR_SEND_STATUS else "receive"
            status = Status(detail)
            vendor = f" (vendor error {result.vendor_error:#x})" if result.vendor_error else ""
            return (
                f"a {direction} request completed with {status.name}{vendor}"
                f" at iteration {iteration}; {status.cause}"
            )
        case lib.ERROR_LENGTH:
            return (
                f"received a message of {detail} bytes at iteration {iteration};"
                f" expected size={spec.size}"
            )
        case lib.ERROR_IMMEDIATE:
            return (
                f"wrong data at iteration {iteration}:"
                f" the immediate value is missing or invalid ({detail:#010x})"
            )
        case lib.ERROR_DATA:
            return f"wrong data at byte {detail} of a message, near iteration {iteration}"
        case lib.ERROR_ATOMIC:
            return f"wrong data: an atomic returned {detail:#x}, near iteration {iteration}"
        case lib.ERROR_EXTRA_MESSAGES:
            return f"received {result.received.count} messages, but the peer sent only {detail}"
    return str(VerbsError(_get_failed_verb(endpoint), detail))


def _get_failed_verb(endpoint: Endpoint) -> str:
    spec = endpoint.spec
    verbs = {
        lib.ERROR_POST_SEND: "ibv_wr_complete" if spec.new_send else "ibv_post_send",
        lib.ERROR_POST_RECEIVE: "ibv_post_srq_recv" if spec.srq else "ibv_post_recv",
        lib.ERROR_POLL: "ibv_poll_cq",
        lib.ERROR_EVENT: "ibv_req_notify_cq or ibv_get_cq_event",
    }
    return verbs[endpoint.result.error]
