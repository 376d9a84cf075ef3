"""Seeded packet loss: RC retransmits; UC and UD do not."""

import pytest

from tests.conformance.qp_helpers import (
    Endpoint,
    connect_endpoints,
    create_connected_pair,
    poll_completions,
    poll_status_briefly,
)
from verbs_cffi import verbs
from verbs_cffi.verbs import QPType

MESSAGE_COUNT = 400
TEN_PERCENT_PPB = 10**8


def send_messages(pd, qp_type, size=8):
    """Sends MESSAGE_COUNT messages and returns the indices of those received."""
    depths = {"send_depth": MESSAGE_COUNT, "recv_depth": MESSAGE_COUNT}
    local, peer = connect_endpoints(
        Endpoint(pd, qp_type, **depths), Endpoint(pd, qp_type, **depths), timeout=1
    )
    destination = local.create_destination(peer) if qp_type == QPType.UD else None
    for index in range(MESSAGE_COUNT):
        peer.post_receive(8192)
        local.post_send(size, imm=index, to=destination)
    local.cq.wait(MESSAGE_COUNT)
    return [completion.imm for completion in poll_completions(peer.cq, MESSAGE_COUNT, 0.05)]


def test_rc_delivers_everything_in_order(open_pd):
    assert send_messages(open_pd(loss_ppb=TEN_PERCENT_PPB), QPType.RC, 4096) == list(
        range(MESSAGE_COUNT)
    )


@pytest.mark.parametrize("qp_type", [QPType.UC, QPType.UD])
def test_seed_determines_dropped_messages(open_pd, qp_type):
    first, same_seed, other_seed = (
        send_messages(open_pd(loss_ppb=TEN_PERCENT_PPB, seed=seed), qp_type) for seed in (1, 1, 2)
    )
    assert len(first) == pytest.approx(0.9 * MESSAGE_COUNT, abs=20)
    assert first == same_seed != other_seed


def test_any_lost_packet_drops_the_uc_message(open_pd):
    received = send_messages(open_pd(loss_ppb=TEN_PERCENT_PPB), QPType.UC, 8 * 1024)
    assert len(received) == pytest.approx(0.9**8 * MESSAGE_COUNT, abs=30)


@pytest.mark.parametrize(
    ("qp_type", "status"), [(QPType.RC, "RETRY_EXC_ERR"), (QPType.UC, "SUCCESS")]
)
def test_total_loss(open_pd, qp_type, status):
    local, peer = create_connected_pair(open_pd(loss_ppb=10**9), qp_type, timeout=1)
    local.mr.write(b"lost")
    peer.post_receive()
    assert local.execute_request(verbs.Write(local.mr, peer.mr.remote, imm=1)) == status
    assert poll_status_briefly(peer.cq) == "no completion"
    assert not any(peer.mr.read())
