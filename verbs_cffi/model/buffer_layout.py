"""The roles of each endpoint of a resolved case, and the buffers that they require."""

from typing import Final, NamedTuple

from verbs_cffi.model.case import Case

CACHE_LINE_BYTES: Final = 64
PAGE_BYTES: Final = 4096
MAX_SLOTS: Final = 16384
"""Over all QPs, where the slots only serve to step through cache lines."""


class EndpointRoles(NamedTuple):
    is_initiator: bool
    is_target: bool
    """The peer posts."""
    has_receive_queue: bool
    """A write pingpong may need one for immediates."""
    has_control_qp: bool
    """Both endpoints are active; a control QP carries the start barrier and the final count."""


def get_endpoint_roles(case: Case, is_server: bool) -> EndpointRoles:
    if not case.uses_device:
        return EndpointRoles(
            is_initiator=True, is_target=True, has_receive_queue=False, has_control_qp=False
        )
    both_post = case.bidirectional or case.is_echoed
    is_target = is_server or both_post
    return EndpointRoles(
        is_initiator=not is_server or both_post,
        is_target=is_target,
        has_receive_queue=is_target and (case.uses_receives or case.is_echoed),
        has_control_qp=both_post or case.uses_receives,
    )


def split_qps(case: Case) -> list[int]:
    """Returns the QP count of each thread."""
    quotient, remainder = divmod(case.qps, case.threads)
    return [quotient + (thread < remainder) for thread in range(case.threads)]


def get_credit_window(case: Case, is_iwarp: bool = False) -> int:
    """Returns how many messages a QP may send ahead of the receiver; 0 means unlimited.

    A message that finds no receive is dropped on UC and UD, and ends the connection on iWARP.
    """
    is_required = is_iwarp or (case.credits and not case.is_reliable)
    if not (is_required and case.is_stream and case.uses_receives):
        return 0
    return max(1, case.rx_depth // split_qps(case)[0]) if case.srq else case.rx_depth


def get_slot_stride(case: Case) -> int:
    return get_header_bytes(case) + _align_to_cache_line(case.size)


def get_header_bytes(case: Case) -> int:
    """Space for the receive header, in whole cache lines so that the payload stays aligned."""
    return _align_to_cache_line(case.transport_traits.receive_header_bytes)


def _align_to_cache_line(size: int) -> int:
    return -(-size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


class SlotCounts(NamedTuple):
    """Message slots for each QP. Data is read from a source slot and written to a sink slot."""

    source: int
    sink: int


def count_slots(case: Case, is_server: bool, page_bytes: int) -> SlotCounts:
    roles = get_endpoint_roles(case, is_server)
    has_source, has_sink = (
        (roles.is_target, roles.is_initiator)
        if case.is_fetch
        else (roles.is_initiator, roles.is_target)
    )
    slots_per_page = max(1, min(page_bytes // get_slot_stride(case), MAX_SLOTS // case.qps))
    sink = max(slots_per_page, _count_unverified_messages(case))
    # The result of an atomic is checked against its word, so each slot has a word of its own.
    source = sink if case.is_atomic else slots_per_page
    return SlotCounts(source * has_source, sink * has_sink)


def count_buffer_bytes(case: Case, is_server: bool, page_bytes: int = PAGE_BYTES) -> int:
    return sum(count_slots(case, is_server, page_bytes)) * get_slot_stride(case) * case.qps


def _count_unverified_messages(case: Case) -> int:
    """Under `verify: every`, each message that may have arrived unverified needs its own slot."""
    if case.verify != "every" or not case.uses_device or (case.is_reliable and not case.is_stream):
        return 1
    if case.is_fetch:
        return case.tx_depth
    if not case.is_send:
        # Without ordering, up to tx_depth later messages can precede a message in the CQ.
        return case.rx_depth + case.tx_depth * (1 if case.transport_traits.is_ordered else 2)
    return -(-case.rx_depth // split_qps(case)[-1]) if case.uses_srq else case.rx_depth
