"""A mock EFA device under the real libibverbs and libefa. mock/efa.h lists its limits."""

from contextlib import AbstractContextManager

from tests.support.mock_device import MockDevice, open_mock


def open_efa(*, discard: bool = False, trace: bool = False) -> AbstractContextManager[MockDevice]:
    """With `discard`, reads complete without transferring data."""
    return open_mock("efa", "efa_0", MOCK_EFA_DISCARD=discard, MOCK_UVERBS_TRACE=trace)
