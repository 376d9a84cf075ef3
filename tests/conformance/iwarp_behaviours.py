"""The behaviours that apply to iWARP, with their results on siw and connections through rdma_cm.

As a program, takes a device name and its IP address, and prints each result as JSON. The other
behaviours need UC, UD, atomics, immediates or InfiniBand's retry attributes, or their result
depends on when TCP closes the connection.
"""

import contextlib
import functools
import json
import re
import sys
from unittest import mock

from tests.conformance import behaviours, qp_helpers
from verbs_cffi.verbs import cm

ARRIVAL_TIMEOUT = 0.25  # seconds; a completion at the sender does not imply arrival

STRICT_BEHAVIOURS = (
    "modify_qp_with_invalid_port",
    "send_with_multiple_sges",
    "post_unsignalled_writes",
    "write_zero_bytes_without_rkey",
    "trigger_cq_overrun",
    "read_into_read_only_memory",
    "register_remote_write_without_local_write",
    "register_read_only_pages_as_writable",
    "flush_receives_in_order",
    "receive_from_srq_on_two_qps",
    "receive_from_srq_after_qp_error",
    "count_events_per_arming",
    "destroy_resources_in_use",
)
SIW_RESULTS = {name: behaviours.BEHAVIOURS[name].strict_result for name in STRICT_BEHAVIOURS} | {
    # A send or write completes when TCP accepts its bytes, so it never has a remote error status.
    "write_with_valid_rkey": "SUCCESS, written",
    "write_with_invalid_rkey": "SUCCESS, unmodified",
    "write_out_of_bounds": "SUCCESS, unmodified",
    "write_to_mr_without_remote_write": "SUCCESS, unmodified",
    "write_to_mr_of_another_pd": "SUCCESS, unmodified",
    "write_to_deregistered_mr": "SUCCESS, unmodified",
    "receive_into_short_buffer": "SUCCESS, LOC_LEN_ERR",
    "receive_with_invalid_lkey": "SUCCESS, GENERAL_ERR",
    "post_receive_after_send": "SUCCESS, WR_FLUSH_ERR, no completion",
    # The kernel does not check an iWARP QP's attribute mask.
    "modify_qp_with_missing_attribute": "accepted",
    "modify_qp_with_extra_attribute": "accepted",
    "create_roce_ah_without_grh": "ENOTSUP",
    "post_send_before_rts": "ENOTCONN",
    "write_with_invalid_lkey": "LOC_QP_OP_ERR",
    "query_granted_cq_depth": "8",
    "arm_cq_with_pending_completion": "no event",
    "poll_cq_after_destroying_qp": "SUCCESS",
}


def connect_through_cm(links, address, first, second, access=None):
    """Replaces `qp_helpers.connect_endpoints`. rdma_cm sets an iWARP QP's `access`."""
    with cm.Listener(address) as listener:
        outgoing = links.enter_context(cm.resolve(address, listener.port, source=address))
        outgoing.attach(first.qp)
        outgoing.start()
        incoming = links.enter_context(listener.get_request())
    incoming.attach(second.qp)
    incoming.start()
    outgoing.finish()
    incoming.finish()
    return first, second


def run_iwarp_behaviour(name, device_name, address):
    with contextlib.ExitStack() as stack:
        connect = functools.partial(connect_through_cm, stack, address)
        for module in behaviours, qp_helpers:
            stack.enter_context(
                mock.patch.multiple(
                    module, connect_endpoints=connect, SHORT_TIMEOUT=ARRIVAL_TIMEOUT
                )
            )
        result = behaviours.run_behaviour(behaviours.BEHAVIOURS[name], device_name)
    # Omit QP states, because ibv_query_qp does not report them on siw in Linux 6.1.
    return re.sub(r", (RESET|RTS|ERR)\b", "", result)


if __name__ == "__main__":
    print(json.dumps({name: run_iwarp_behaviour(name, *sys.argv[1:]) for name in SIW_RESULTS}))
