"""Groups the endpoints of a worker that post to the same send QPs."""

from collections.abc import Sequence

from verbs_cffi.model.protocol import EndpointPlan
from verbs_cffi.verbs import BaseQueuePair, CompletionQueue


class SendQueueGroup:
    """The first member creates the queues, with the capacity for all members."""

    def __init__(self, member_count: int = 1) -> None:
        self.member_count = member_count
        self.cqs_by_thread: dict[int, CompletionQueue] = {}
        self.qps_by_thread: dict[int, Sequence[BaseQueuePair]] = {}


def assign_send_queue_groups(plans: Sequence[EndpointPlan]) -> list[SendQueueGroup]:
    """Returns each plan's group. Members have equal QP attributes, such as the MTU."""
    keys = [
        (plan.case, plan.pkey_index) if plan.case.shares_send_qps and not plan.is_server else index
        for index, plan in enumerate(plans)
    ]
    groups: dict[object, SendQueueGroup] = {}
    for key in keys:
        groups.setdefault(key, SendQueueGroup(member_count=0)).member_count += 1
    return [groups[key] for key in keys]
