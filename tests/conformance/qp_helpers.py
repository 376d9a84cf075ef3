"""Helpers that create and connect QPs, and return the device's responses as strings."""

import errno
import select
import time

from verbs_cffi import verbs
from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import Access, QPType

REMOTE_ACCESS = Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC
TIMEOUT = 5  # seconds to wait for an expected event
SHORT_TIMEOUT = 0.05  # seconds to wait when no event is expected


class Endpoint:
    """A QP with its own CQ and two pages of memory."""

    def __init__(self, pd, qp_type=QPType.RC, *, cq=None, memory=None, **options):
        self.pd = pd
        self.cq = cq or verbs.CompletionQueue(pd.device, 512)
        self.qp = verbs.QueuePair(pd, qp_type, self.cq, **options)
        self.mr = verbs.MemoryRegion(
            pd, bytearray(8192) if memory is None else memory, REMOTE_ACCESS
        )

    def post_send(self, length=8, **options):
        self.qp.post_send(verbs.Send(self.mr[:length], **options))

    def post_receive(self, length=64, **options):
        (self.qp.srq or self.qp).post_recv(verbs.Receive(self.mr[:length], **options))

    def execute_request(self, request):
        """Posts `request` and returns the name of its completion status."""
        self.qp.post_send(request)
        return poll_statuses(self.cq)

    def create_destination(self, peer, **options):
        handle = verbs.AddressHandle(self.pd, self.qp.path_to(peer.qp.address()))
        return verbs.Destination(handle, peer.qp.number, **options)


def connect_qp(qp, peer, access=REMOTE_ACCESS, *, rts=True, **settings):
    """Connects `qp` to the QP at address `peer`. With `rts=False`, it stays in RTR."""
    connection = verbs.Connection(qp.path_to(peer), peer.qp_num, **settings)
    qp.to_init(access=access)
    qp.to_rtr(connection)
    if rts:
        qp.to_rts(connection)


def connect_endpoints(first, second, access=REMOTE_ACCESS, **settings):
    connect_qp(first.qp, second.qp.address(), access, **settings)
    connect_qp(second.qp, first.qp.address(), access, **settings)
    return first, second


def create_connected_pair(pd, qp_type=QPType.RC, access=REMOTE_ACCESS, **settings):
    return connect_endpoints(Endpoint(pd, qp_type), Endpoint(pd, qp_type), access, **settings)


def poll_completions(cq, count=1, timeout=TIMEOUT):
    """Returns up to `count` completions, including failed ones."""
    completions, deadline = [], time.monotonic() + timeout
    while len(completions) < count:
        is_expired = time.monotonic() > deadline
        try:
            batch = cq.poll(count - len(completions))
        except verbs.CompletionError as error:
            batch = error.completions
        if is_expired and not batch:
            break
        completions += batch
    return completions


def poll_statuses(cq, count=1, timeout=TIMEOUT):
    names = (
        verbs.Status(completion.status).name for completion in poll_completions(cq, count, timeout)
    )
    return " ".join(names) or "no completion"


def poll_status_briefly(cq):
    return poll_statuses(cq, 1, SHORT_TIMEOUT)


def read_async_events(device, timeout=TIMEOUT):
    select.select([device.async_fd], [], [], timeout)
    return " ".join(event.type.name for event in device.async_events()) or "no event"


def get_errno_name(function, *arguments, **options):
    """Calls a binding or a raw library function. Returns the errno's name, or "accepted"."""
    try:
        result = function(*arguments, **options)
    except verbs.VerbsError as error:
        return errno.errorcode[error.errno]
    if isinstance(result, ffi.CData) and not result:
        return errno.errorcode[ffi.errno]
    return errno.errorcode[result] if isinstance(result, int) and result else "accepted"


def modify_qp(qp, mask, **fields):
    attr = ffi.new("struct ibv_qp_attr *", fields)
    return get_errno_name(lib.ibv_modify_qp, qp.handle, attr, lib.IBV_QP_STATE | mask)
