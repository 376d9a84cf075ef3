import os

import pytest

from tests.verbs.on_device.endpoints import Endpoint
from verbs_cffi import verbs


@pytest.fixture
def device():
    with verbs.Device.open(os.environ["VERBS_DEVICE"]) as device:
        yield device


@pytest.fixture
def pd(device):
    return verbs.ProtectionDomain(device)


@pytest.fixture
def connected_pair(pd):
    return Endpoint(pd).connect_to(Endpoint(pd))


@pytest.fixture
def address():
    return os.environ["VERBS_ADDRESS"]
