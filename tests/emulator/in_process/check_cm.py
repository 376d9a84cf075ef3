"""rdma_cm on each device profile, and its error cases."""

import contextlib
import time

import pytest

from tests.conformance.qp_helpers import (
    Endpoint,
    get_errno_name,
    poll_status_briefly,
    poll_statuses,
)
from tests.emulator.in_process.peers import create_pd
from verbs_cffi import verbs
from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import QPState, QPType, cm

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def connect_with_cm(pd, address=LOOPBACK, prepare_client=lambda qp: None):
    client, server = Endpoint(pd), Endpoint(pd)
    prepare_client(client.qp)
    with cm.Listener() as listener, cm.resolve(address, listener.port) as outgoing:
        outgoing.attach(client.qp)
        outgoing.start(b"hello")
        with listener.get_request() as incoming:
            incoming.attach(server.qp)
            incoming.start()
            outgoing.finish()
            incoming.finish()
            yield client, server, outgoing, incoming


@pytest.fixture
def open_cm_pd(monkeypatch, open_pd):
    """Like `open_pd`, but the variables stay set, because rdma_cm also opens the device."""

    def open_with_settings(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"EMU0_{name.upper()}", str(value))
        return open_pd()

    return open_with_settings


@pytest.mark.parametrize(
    ("profile", "mtu", "gid_index", "padded_size"),
    [("nvidia-ib", 4096, 0, 56), ("nvidia-roce", 4096, 5, 56), ("intel", 1024, 1, 56)],
)
def test_path_matches_the_profile(open_cm_pd, profile, mtu, gid_index, padded_size):
    with connect_with_cm(open_cm_pd(profile=profile)) as (client, server, outgoing, incoming):
        assert (outgoing.mtu, outgoing.path.gid_index) == (mtu, gid_index)
        assert incoming.private_data == b"hello".ljust(padded_size, b"\0")
        assert server.execute_request(verbs.Read(server.mr, client.mr.remote)) == "SUCCESS"


def test_gid_table_address_is_local(open_cm_pd):
    pd = open_cm_pd(profile="intel", gids="2=v2/192.0.2.8,3=v2/192.0.2.9")
    with connect_with_cm(pd, "192.0.2.9") as (*_, incoming):
        assert incoming.path.gid_index == 3
    assert get_errno_name(cm.Listener, "192.0.2.10") == "EADDRNOTAVAIL"


def test_iwarp_client_must_send_first(open_cm_pd):
    with connect_with_cm(open_cm_pd(profile="iwarp")) as (client, server, _, incoming):
        assert incoming.private_data == b"hello"
        server.qp.post_send(verbs.Write(server.mr, client.mr.remote))
        assert poll_status_briefly(server.cq) == "no completion"
        assert client.execute_request(verbs.Write(client.mr, server.mr.remote)) == "SUCCESS"
        assert poll_statuses(server.cq) == "SUCCESS"


def test_iwarp_send_without_a_receive_succeeds_and_ends_the_connection(open_cm_pd):
    with connect_with_cm(open_cm_pd(profile="iwarp")) as (client, server, *_):
        assert client.execute_request(verbs.Send(client.mr[:8])) == "SUCCESS"
        assert client.qp.state == server.qp.state == QPState.ERR


def test_iwarp_rejects_a_send_before_connecting_and_a_receive_without_sges(open_cm_pd):
    endpoint = Endpoint(open_cm_pd(profile="iwarp"))
    endpoint.qp.to_init()
    assert get_errno_name(endpoint.post_send) == "ENOTCONN"
    assert get_errno_name(endpoint.qp.post_recv, verbs.Receive([])) == "EINVAL"


def test_iwarp_read_requires_remote_write_on_the_local_mr(open_cm_pd):
    with connect_with_cm(pd := open_cm_pd(profile="iwarp")) as (client, server, *_):
        assert client.execute_request(verbs.Read(client.mr, server.mr.remote)) == "SUCCESS"
        local_only = verbs.MemoryRegion(pd, bytearray(8))
        assert client.execute_request(verbs.Read(local_only, server.mr.remote)) == "LOC_PROT_ERR"


def test_iwarp_disconnect_moves_the_qp_to_error(open_cm_pd):
    with connect_with_cm(open_cm_pd(profile="iwarp")) as (_, server, outgoing, incoming):
        outgoing.disconnect()
        incoming.wait_disconnected()
        assert server.qp.state == QPState.ERR


def test_resolve_fails_when_the_port_is_down(open_cm_pd):
    open_cm_pd(port_state="down")
    assert get_errno_name(cm.resolve, LOOPBACK, 1) == "ENETUNREACH"


def test_oversized_private_data_is_rejected(pd):
    with cm.Listener() as listener, cm.resolve(LOOPBACK, listener.port) as link:
        link.attach(Endpoint(pd).qp)
        assert get_errno_name(link.start, bytes(57)) == "EINVAL"


def test_listener_rejects_a_different_qp_type(pd):
    with cm.Listener(kind=QPType.UD) as listener, cm.resolve(LOOPBACK, listener.port) as link:
        link.attach(Endpoint(pd).qp)
        assert get_errno_name(link.connect) == "ECONNREFUSED"


def accept_and_wait(pipe):
    endpoint = Endpoint(create_pd())
    with cm.Listener() as listener:
        pipe.send(listener.port)
        link = listener.get_request(60)
        link.attach(endpoint.qp)
        link.accept(timeout=60)
        pipe.recv()


def test_killed_peer_disconnects_and_releases_its_port(pd, spawn):
    server = spawn(accept_and_wait)
    with cm.resolve(LOOPBACK, port := server.recv()) as link:
        link.attach(Endpoint(pd).qp)
        link.connect(timeout=60)
        assert get_errno_name(cm.Listener, LOOPBACK, port) == "EADDRINUSE"
        server.kill()
        link.wait_disconnected()
    with cm.Listener(LOOPBACK, port) as listener:
        assert listener.port == port


def test_iwarp_completes_a_write_before_it_arrives_and_a_read_after(open_cm_pd):
    with connect_with_cm(open_cm_pd(profile="iwarp", delay_ns=10**8)) as (client, server, *_):
        client.mr.write(b"buffered")
        start = time.monotonic()
        client.qp.post_send(verbs.Write(client.mr[:8], server.mr.remote))
        assert client.cq.poll_ids()
        client.mr.write(b"replaced")
        assert not any(server.mr.read()) or time.monotonic() - start > 0.1
        assert client.execute_request(verbs.Read(client.mr[:8], server.mr.remote)) == "SUCCESS"
        assert client.mr.read()[:8] == server.mr.read()[:8] == b"buffered"


@pytest.mark.parametrize(("offered", "expected"), [(0x3, 0x3), (0x1, 0x1), (0x6, 0x2)])
def test_both_qps_get_the_ece_options_that_both_support(open_cm_pd, offered, expected):
    def offer_options(qp):
        assert lib.vc_ibv_set_ece(qp.handle, ffi.new("struct vc_ece *", [0x15B3, offered])) == 0

    ece = ffi.new("struct vc_ece *")
    with connect_with_cm(open_cm_pd(profile="nvidia-roce"), prepare_client=offer_options) as ends:
        for endpoint in ends[:2]:
            assert lib.vc_ibv_query_ece(endpoint.qp.handle, ece) == 0
            assert ece.options == expected
