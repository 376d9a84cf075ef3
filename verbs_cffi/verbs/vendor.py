"""Device queries of libefa and libmlx5."""

from typing import NamedTuple

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.device import Device
from verbs_cffi.verbs.errors import VerbsError, call_verb
from verbs_cffi.verbs.lifetime import defer_close


class EfaAttributes(NamedTuple):
    """The capabilities of SRD on one EFA device."""

    supports_read: bool
    supports_write: bool
    max_rdma_size: int
    """Of a read or write. The port's `max_msg_sz` limits a send."""
    max_inline: int


@defer_close
def query_efa_attributes(device: Device) -> EfaAttributes | None:
    """Returns None unless `device` is an EFA."""
    attr = ffi.new("struct vc_efa_device_attr *")
    try:
        call_verb("vc_efadv_query_device", device.handle, attr)
    except VerbsError as error:
        if error.unsupported:
            return None
        raise
    return EfaAttributes(
        supports_read=bool(attr.device_caps & lib.VC_EFA_CAPS_RDMA_READ),
        supports_write=bool(attr.device_caps & lib.VC_EFA_CAPS_RDMA_WRITE),
        max_rdma_size=attr.max_rdma_size,
        max_inline=attr.inline_buf_size,
    )


@defer_close
def is_mlx5_device(device: Device) -> bool:
    """Whether libmlx5 drives `device`. Only creating a DC QP shows whether it supports DC."""
    return bool(lib.vc_is_mlx5_device(device.handle))
