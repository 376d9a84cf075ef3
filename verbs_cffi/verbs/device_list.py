"""Device enumeration. The runner calls it at start-up, so it imports little."""

from collections.abc import Iterator
from contextlib import contextmanager

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.errors import CData, VerbsError, create_handle


def device_names() -> list[str]:
    """Returns the names of this host's RDMA devices."""
    with open_device_list() as devices:
        return list(devices)


@contextmanager
def open_device_list() -> Iterator[dict[str, CData]]:
    count = ffi.new("int *")
    try:
        devices = create_handle("ibv_get_device_list", count)
    except VerbsError as error:
        if not error.unsupported:
            raise
        devices = None  # the kernel has no RDMA support
    try:
        yield {get_device_name(devices[index]): devices[index] for index in range(count[0])}
    finally:
        if devices is not None:
            lib.ibv_free_device_list(devices)


def get_device_name(device: CData) -> str:
    return str(ffi.string(lib.ibv_get_device_name(device)).decode())
