import contextlib

import pytest

from tests.emulator.in_process.peers import ChildProcess
from verbs_cffi import verbs


@pytest.fixture
def open_pd(monkeypatch):
    """Opens emu0 and allocates a PD. Each keyword `name` sets EMU0_NAME during the open."""
    with contextlib.ExitStack() as devices:

        def open_with_settings(**settings):
            with monkeypatch.context() as patch:
                for name, value in settings.items():
                    patch.setenv(f"EMU0_{name.upper()}", str(value))
                return verbs.ProtectionDomain(devices.enter_context(verbs.Device.open("emu0")))

        yield open_with_settings


@pytest.fixture
def pd(open_pd):
    return open_pd()


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as processes:
        yield lambda *arguments: processes.enter_context(ChildProcess(*arguments))
