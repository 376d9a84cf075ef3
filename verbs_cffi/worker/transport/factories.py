"""The queue factory of each transport. Its traits are in `model.transports`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Final

from verbs_cffi.model.buffer_layout import get_endpoint_roles
from verbs_cffi.model.case import Case
from verbs_cffi.model.transports import Transport
from verbs_cffi.worker.transport.dc import DcQueueFactory
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.queues import (
    QueueFactory,
    QueueSet,
    RcQueueFactory,
    SrdQueueFactory,
    UcQueueFactory,
    UdQueueFactory,
)
from verbs_cffi.worker.transport.send_queue_groups import SendQueueGroup
from verbs_cffi.worker.transport.xrc import XrcQueueFactory

QUEUE_FACTORIES: Final[dict[Transport, type[QueueFactory]]] = {
    "rc": RcQueueFactory,
    "uc": UcQueueFactory,
    "ud": UdQueueFactory,
    "xrc": XrcQueueFactory,
    "srd": SrdQueueFactory,
    "dc": DcQueueFactory,
}


def create_queues(
    context: DeviceContext,
    case: Case,
    is_server: bool,
    thread_index: int,
    cleanup: ExitStack,
    send_heartbeat: Callable[[], None],
    with_control_qp: bool = True,
    send_group: SendQueueGroup | None = None,
) -> QueueSet:
    """Creates one thread's queues in the RESET state, and registers them with `cleanup`."""
    send_group = send_group or SendQueueGroup()
    arguments = context, case, is_server, thread_index, cleanup, send_heartbeat, send_group
    queues = QUEUE_FACTORIES[case.transport](*arguments).create_data_queues()
    if not (with_control_qp and get_endpoint_roles(case, is_server).has_control_qp):
        return queues
    control_factory = QUEUE_FACTORIES[case.transport_traits.control_transport](*arguments)
    control_cq, control_qp = control_factory.create_control_queues()
    return queues._replace(control_cq=control_cq, control_qp=control_qp)
