"""The efa profile's restrictions. tests/efa/test_mock.py checks its reordering."""

import errno

import pytest

from verbs_cffi import verbs
from verbs_cffi.verbs import QPType


@pytest.fixture
def efa_pd(open_pd):
    return open_pd(profile="efa")


def create_loopback(pd, qp_type):
    """Returns a QP in RTS and the destination that addresses it."""
    qp = verbs.QueuePair(pd, qp_type, verbs.CompletionQueue(pd.device, 1))
    qp.connect(qp.address())
    return qp, verbs.Destination(verbs.AddressHandle(pd, qp.path_to(qp.address())), qp.number)


def test_only_the_efa_profile_reports_efa_attributes(efa_pd, pd):
    assert verbs.query_efa_attributes(efa_pd.device) == (True, True, 1 << 30, 32)
    assert verbs.query_efa_attributes(pd.device) is None
    assert efa_pd.device.port().link_layer == verbs.LinkLayer.UNSPECIFIED


@pytest.mark.parametrize("qp_type", [QPType.RC, QPType.UC, QPType.DCI])
def test_other_transports_are_refused(efa_pd, qp_type):
    with pytest.raises(verbs.VerbsError) as raised:
        verbs.QueuePair(efa_pd, qp_type, verbs.CompletionQueue(efa_pd.device, 1))
    assert raised.value.unsupported


def test_unsignalled_send_is_refused(efa_pd):
    qp, destination = create_loopback(efa_pd, QPType.UD)
    region = verbs.MemoryRegion(efa_pd, bytearray(8))
    with pytest.raises(verbs.VerbsError) as raised:
        qp.post_send(verbs.Send(region, to=destination, signalled=False))
    assert raised.value.errno == errno.EINVAL


def test_post_send_names_the_alternative_for_srd(efa_pd):
    qp, destination = create_loopback(efa_pd, QPType.SRD)
    with pytest.raises(ValueError, match="does not support SRD; post through handle_ex"):
        qp.post_send(verbs.Send(verbs.MemoryRegion(efa_pd, bytearray(8)), to=destination))
