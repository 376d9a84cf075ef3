"""Port counters, read as the worker reads them."""

import pytest

from tests.conformance.qp_helpers import create_connected_pair
from tests.emulator.in_process.check_loss import MESSAGE_COUNT, TEN_PERCENT_PPB, send_messages
from verbs_cffi import verbs
from verbs_cffi.model.counters import count_retransmits
from verbs_cffi.verbs import QPType
from verbs_cffi.worker.host.port_counters import PortCounters


@pytest.fixture
def counters(pd):
    port_counters = PortCounters(f"{pd.device.sysfs_path}/ports/1")
    port_counters.take_snapshot()
    return port_counters


def test_a_clean_link_increments_no_counter(pd, counters):
    send_messages(pd, QPType.RC)
    assert counters.has_retransmit_counters
    assert counters.read_increments() == {}


def test_each_lost_packet_is_one_retransmit(open_pd, counters):
    send_messages(open_pd(loss_ppb=TEN_PERCENT_PPB), QPType.RC, 4096)
    deltas = counters.read_increments()
    assert deltas["packet_seq_err"] == deltas["out_of_sequence"]
    assert count_retransmits(deltas) == deltas["packet_seq_err"] + deltas["local_ack_timeout_err"]
    assert count_retransmits(deltas) == pytest.approx(4 * MESSAGE_COUNT / 9, rel=0.2)


def test_uc_does_not_retransmit(open_pd, counters):
    send_messages(open_pd(loss_ppb=TEN_PERCENT_PPB), QPType.UC)
    assert counters.read_increments() == {}


def test_a_send_without_a_receive_counts_as_rnr(pd, counters):
    local, _ = create_connected_pair(pd, QPType.RC, rnr_retry=1, min_rnr_timer=1)
    assert local.execute_request(verbs.Send(local.mr[:8])) == "RNR_RETRY_EXC_ERR"
    assert counters.read_increments() == {"out_of_buffer": 1, "rnr_nak_retry_err": 1}
