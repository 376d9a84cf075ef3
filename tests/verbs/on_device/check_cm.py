import errno
import gc
import os
from pathlib import Path

import pytest

from tests.verbs.on_device.endpoints import Endpoint, XrcTarget
from verbs_cffi import verbs
from verbs_cffi._native import lib
from verbs_cffi.verbs import QPType, cm, errors, transitions


@pytest.fixture
def listener(address):
    with cm.Listener(address) as listener:
        yield listener


def send_connect_request(listener, address, qp, settings=cm.Settings(), **options):  # noqa: B008 - immutable
    """Returns the outgoing and incoming links once the listener has received the request."""
    outgoing = cm.resolve(address, listener.port, qp.type, source=address, **options)
    outgoing.attach(qp, settings)
    outgoing.start(b"request")
    return outgoing, listener.get_request()


def accept_request(outgoing, incoming, qp, settings=cm.Settings()):  # noqa: B008 - immutable
    incoming.attach(qp, settings)
    incoming.start(b"response")
    outgoing.finish()
    incoming.finish()


def test_rc_connects_transfers_data_and_disconnects(pd, listener, address):
    client = Endpoint(pd)
    outgoing, incoming = send_connect_request(listener, address, client.qp)
    with outgoing, incoming:
        server = Endpoint(verbs.ProtectionDomain(incoming.device))
        accept_request(outgoing, incoming, server.qp)
        assert incoming.private_data.startswith(b"request")
        assert outgoing.private_data.startswith(b"response")
        server.mr.write(b"served")
        client.post_and_wait(verbs.Read(client.mr[:6], server.mr.remote))
        assert client.mr.read(6) == b"served"
        outgoing.disconnect()
        incoming.wait_disconnected()
        assert client.qp.state == server.qp.state == verbs.QPState.ERR
    assert server.qp.closed
    assert not client.qp.closed


def test_settings_are_applied_to_the_qp(pd, listener, address):
    client, server = Endpoint(pd), Endpoint(pd)
    settings = cm.Settings(access=verbs.Access.REMOTE_WRITE, mtu=512, timeout=12, sl=1)
    outgoing, incoming = send_connect_request(listener, address, client.qp, settings, tos=32)
    with outgoing, incoming:
        accept_request(outgoing, incoming, server.qp, settings)
        assert (outgoing.mtu, incoming.mtu, outgoing.path.sl) == (512, 512, 1)
        if pd.device.port().link_layer == verbs.LinkLayer.ETHERNET:
            assert outgoing.path.traffic_class == 32
        client.post_and_wait(verbs.Write(client.mr, server.mr.remote))
        with pytest.raises(verbs.CompletionError, match="REM_"):
            client.post_and_wait(verbs.Read(client.mr, server.mr.remote))


def test_ud_link_resolves_a_destination(pd, address):
    client, server = Endpoint(pd, QPType.UD), Endpoint(pd, QPType.UD)
    with cm.Listener(address, kind=QPType.UD) as listener:
        outgoing, incoming = send_connect_request(listener, address, client.qp)
    with outgoing, incoming:
        accept_request(outgoing, incoming, server.qp)
        server.qp.post_recv(verbs.Receive(server.mr))
        client.post_and_wait(verbs.Send(client.mr[:9], to=outgoing.destination(pd)))
        assert server.cq.wait()[0].byte_len == verbs.GRH_BYTES + 9


def test_xrc_connects_a_sender_to_a_receiver(pd, address):
    client, target = Endpoint(pd, QPType.XRC_SEND), XrcTarget(pd)
    with cm.Listener(address, kind=QPType.XRC_RECV) as listener:
        outgoing, incoming = send_connect_request(listener, address, client.qp)
    with outgoing, incoming:
        accept_request(outgoing, incoming, target.qp)
        target.srq.post_recv(verbs.Receive(target.mr))
        client.post_and_wait(verbs.Send(client.mr[:9], srq_num=target.srq.number))
        assert target.cq.wait()[0].byte_len == 9


class FakeEceLibrary:
    """Adds ECE to `lib`. As in libmlx5, new options take effect at the next transition."""

    def __init__(self, capabilities):
        """`capabilities` maps a QP to its vendor ID and options; vendor ID 0 means no ECE."""
        self.capabilities = {qp.handle: values for qp, values in capabilities.items()}
        self.options = {handle: options for handle, (_, options) in self.capabilities.items()}
        self.requested_options, self.options_at_rtr, self.offers = {}, {}, {}

    def __getattr__(self, verb):
        return getattr(lib, verb)

    def vc_ibv_query_ece(self, qp, ece):
        ece.vendor_id, ece.options = self.capabilities[qp][0], self.options[qp]
        return 0 if ece.vendor_id else errno.EOPNOTSUPP

    def vc_ibv_set_ece(self, qp, ece):
        self.requested_options[qp], self.options[qp] = ece.options, 0
        return 0 if ece.vendor_id == self.capabilities[qp][0] else errno.EINVAL

    def ibv_modify_qp(self, qp, attr, mask):
        if qp in self.requested_options:
            self.options[qp] = self.requested_options.pop(qp) & self.capabilities[qp][1]
        if attr.qp_state == verbs.QPState.RTR:
            self.options_at_rtr[qp] = self.options[qp]
        return lib.ibv_modify_qp(qp, attr, mask)

    def vc_rdma_set_local_ece(self, cm_id, ece):
        self.offers[cm_id] = ece.vendor_id, ece.options
        return 0

    def vc_rdma_get_remote_ece(self, cm_id, ece):
        """A reply has the request's vendor ID."""
        for other_id, (_, options) in self.offers.items():
            if other_id != cm_id:
                ece.vendor_id, ece.options = next(iter(self.offers.values()))[0], options
        return 0


@pytest.mark.parametrize(
    ("server_capability", "expected_options"),
    [((0x15B3, 0b0110), 0b0010), ((0x14E4, 0b0110), 0), ((0, 0), 0)],
)
def test_ece_options_are_negotiated_before_rtr(
    pd, listener, address, monkeypatch, server_capability, expected_options
):
    client, server = Endpoint(pd), Endpoint(pd)
    library = FakeEceLibrary({client.qp: (0x15B3, 0b1011), server.qp: server_capability})
    monkeypatch.setattr(errors, "lib", library)
    outgoing, incoming = send_connect_request(listener, address, client.qp)
    with outgoing, incoming:
        accept_request(outgoing, incoming, server.qp)
    assert list(library.options_at_rtr.values()) == [expected_options] * 2


class FakeQueuePair:
    """Records a link's QP transitions, for a QP type that the device may not support."""

    def __init__(self, device, qp_type, number):
        self.device, self.type, self.number = device, qp_type, number
        self.masks, self.remote_qp_num = {}, None
        self.handle = Endpoint(verbs.ProtectionDomain(device)).qp.handle  # for the ECE calls

    def to_error(self):
        """Does nothing."""

    def _modify_qp(self, attr, mask):
        self.masks[attr.qp_state] = mask
        if attr.qp_state == verbs.QPState.RTR:
            self.remote_qp_num = attr.dest_qp_num


def test_xrc_handshake_sets_required_qp_attributes(device, address):
    """Soft-RoCE has no XRC QPs, but the kernel's connection manager still accepts the type."""
    sender, receiver = (
        FakeQueuePair(device, QPType.XRC_SEND, 700),
        FakeQueuePair(device, QPType.XRC_RECV, 800),
    )
    with cm.Listener(address, kind=QPType.XRC_RECV) as listener:
        outgoing, incoming = send_connect_request(listener, address, sender)
    with outgoing, incoming:
        accept_request(outgoing, incoming, receiver)
        connection = verbs.Connection(outgoing.path, 0)
    assert (sender.remote_qp_num, receiver.remote_qp_num) == (800, 700)
    for qp in sender, receiver:
        required = [
            transitions.build_init_fields(qp.type, 1, 0, 0, 0),
            transitions.build_rtr_fields(qp.type, connection),
            transitions.build_rts_fields(qp.type, connection),
        ]
        assert qp.masks == {
            fields["qp_state"]: transitions.get_attribute_mask(fields) for fields in required
        }


def test_reject_raises_econnrefused(pd, listener, address):
    outgoing, incoming = send_connect_request(listener, address, Endpoint(pd).qp)
    incoming.reject()
    with outgoing, pytest.raises(verbs.VerbsError) as raised:
        outgoing.finish()
    assert raised.value.errno == errno.ECONNREFUSED


def test_connect_to_closed_port_reports_no_listener(pd, listener, address):
    listener.close()
    with cm.resolve(address, listener.port, source=address) as link:
        link.attach(Endpoint(pd).qp)
        with pytest.raises(verbs.VerbsError, match=f"{address}:{listener.port}.*no listener"):
            link.connect()


def test_waits_time_out(pd, listener, address):
    with pytest.raises(TimeoutError, match=r"timeout=0\.01s"):
        listener.get_request(timeout=0.01)
    outgoing, incoming = send_connect_request(listener, address, Endpoint(pd).qp)
    with outgoing, incoming, pytest.raises(TimeoutError, match="rdma_connect"):
        outgoing.finish(timeout=0.01)


def test_invalid_use_raises_descriptive_errors(pd, listener, address):
    with pytest.raises(verbs.VerbsError, match="EADDRINUSE"):
        cm.Listener(address, listener.port)
    with pytest.raises(ValueError, match="not UC"):
        cm.resolve(address, listener.port, QPType.UC)
    with cm.resolve(address, listener.port, source=address) as link:
        assert link.device_name == os.environ["VERBS_DEVICE"]
        with pytest.raises(ValueError, match="attach"):
            link.connect()
        with pytest.raises(ValueError, match="RC, not UD"):
            link.attach(FakeQueuePair(pd.device, QPType.UD, 700))
        with pytest.raises(ValueError, match="retry"):
            link.attach(Endpoint(pd).qp, cm.Settings(retry=8))
    with pytest.raises(verbs.ClosedError):
        link.attach(Endpoint(pd).qp)


def test_source_address_defaults_to_the_routing_table(listener, address):
    with cm.resolve(address, listener.port) as link:
        assert link.device_name == os.environ["VERBS_DEVICE"]


def test_links_do_not_leak_descriptors(pd, listener, address):
    def count_descriptors_after_connection():
        client, server = Endpoint(pd), Endpoint(pd)
        outgoing, incoming = send_connect_request(listener, address, client.qp)
        with client.cq, client.mr, server.cq, server.mr, outgoing, incoming:
            accept_request(outgoing, incoming, server.qp)
        return len(list(Path("/proc/self/fd").iterdir()))

    gc.collect()
    assert count_descriptors_after_connection() == count_descriptors_after_connection()
