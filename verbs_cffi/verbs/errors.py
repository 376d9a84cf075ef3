"""Converts the error conventions of the verbs API to one exception with a suggested remedy."""

import errno
import os
from typing import Any
lazy import resource

from verbs_cffi._native import ffi, lib

type CData = Any
"""A cffi pointer, array or structure."""

_UNSUPPORTED_ERRNOS = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EPROTONOSUPPORT)
_NO_ROUTE = "check that the peer's GID is reachable from the local GID, and of the same type"
_OVER_LIMIT = "a size may exceed the device's limit, or the queue type may be unsupported"
_NO_ADDRESS = "specify the IP address of an RDMA device's network interface (IPoIB on InfiniBand)"
_NO_CM = "rdma_cm requires an RDMA device, the rdma_ucm module and /dev/infiniband/rdma_cm"
_NO_DMABUF = "dma-buf requires rdma-core 34, Linux 5.12 and a NIC whose driver supports it"
_NO_DATA_DIRECT = "Data Direct requires rdma-core 54, a NIC that has it, and a page-aligned iova"
_REMEDIES = {
    ("ibv_open_device", errno.EACCES): "check the permissions of /dev/infiniband/uverbs*",
    ("ibv_open_device", errno.EPERM): "in a container, allow the devices in /dev/infiniband",
    ("ibv_open_device", errno.ENOENT): "load ib_uverbs, or pass /dev/infiniband to the container",
    ("ibv_query_port", errno.EINVAL): "the device has no such port; port numbers start at 1",
    ("ibv_reg_mr", errno.EINVAL): "REMOTE_WRITE and REMOTE_ATOMIC access require LOCAL_WRITE",
    ("ibv_reg_mr", errno.EFAULT): (
        "the memory is unmapped, read-only, or cannot be pinned, as GPU memory without a"
        " peer-memory module"
    ),
    ("ibv_reg_dmabuf_mr", errno.EOPNOTSUPP): _NO_DMABUF,
    ("ibv_reg_dmabuf_mr", errno.EPROTONOSUPPORT): _NO_DMABUF,
    ("ibv_reg_dmabuf_mr", errno.EINVAL): (
        "fd must be a dma-buf that contains the range, and offset and iova must be equal modulo the"
        " page size"
    ),
    ("mlx5dv_reg_dmabuf_mr", errno.EOPNOTSUPP): _NO_DATA_DIRECT,
    ("mlx5dv_reg_dmabuf_mr", errno.EINVAL): _NO_DATA_DIRECT,
    ("ibv_alloc_dm", errno.ENOMEM): "device memory is limited to max_dm_size across all processes",
    ("ibv_create_cq", errno.EINVAL): _OVER_LIMIT,
    ("ibv_create_cq_ex", errno.EINVAL): _OVER_LIMIT,
    ("ibv_create_srq", errno.EINVAL): _OVER_LIMIT,
    ("ibv_create_srq_ex", errno.EINVAL): _OVER_LIMIT,
    ("ibv_create_qp_ex", errno.EINVAL): _OVER_LIMIT,
    ("ibv_open_qp", errno.EINVAL): "the XRC domain has no receive QP with that number",
    ("ibv_create_ah", errno.EINVAL): "check the port and GID index; RoCE requires a GID",
    ("ibv_create_ah", errno.ETIMEDOUT): _NO_ROUTE,
    ("ibv_create_ah", errno.ENETUNREACH): _NO_ROUTE,
    ("ibv_create_ah", errno.EHOSTUNREACH): _NO_ROUTE,
    ("ibv_modify_qp", errno.EINVAL): (
        "check the QP's state, port, GID index, MTU and rd_atomic; RoCE requires a GID"
    ),
    ("ibv_modify_qp", errno.ENODATA): "the local GID index is an empty entry",
    ("ibv_modify_qp", errno.ETIMEDOUT): _NO_ROUTE,
    ("ibv_modify_qp", errno.ENETUNREACH): _NO_ROUTE,
    ("ibv_modify_qp", errno.EHOSTUNREACH): _NO_ROUTE,
    ("ibv_post_send", errno.ENOMEM): "the send queue is full; polling a signalled send frees it",
    ("ibv_post_send", errno.EINVAL): "the QP must be in RTS, and must support the opcode",
    ("ibv_post_recv", errno.ENOMEM): "the receive queue is full",
    ("ibv_post_recv", errno.EINVAL): "the QP must not be in RESET",
    ("ibv_post_srq_recv", errno.ENOMEM): "the shared receive queue is full",
    ("ibv_poll_cq", errno.EIO): "the completion queue may have overrun; increase its depth",
    ("rdma_create_ep", errno.ENODEV): f"{_NO_ADDRESS}, and load the rdma_ucm module",
    ("rdma_create_ep", errno.ENOENT): _NO_CM,
    ("rdma_create_ep", errno.ENOMEM): _NO_CM,  # librdmacm reports any open failure as ENOMEM
    ("rdma_create_ep", errno.EADDRNOTAVAIL): _NO_ADDRESS,
    ("rdma_connect", errno.EINVAL): (
        "private_data is limited to 56 bytes (UD: 180), and rd_atomic to the device's maximum"
    ),
    ("rdma_accept", errno.EINVAL): (
        "the peer has disconnected, the QP was connected before, or private_data exceeds 196 bytes"
        " (UD: 136)"
    ),
    ("rdma_resolve_addr", errno.ENODEV): _NO_ADDRESS,
    ("rdma_resolve_addr", errno.EADDRNOTAVAIL): _NO_ADDRESS,
}


class VerbsError(OSError):
    """A failed call: its `verb`, its `errno`, and the likely `remedy` (empty if none is known)."""

    errno: int
    posted = 0
    """For a failed post, the number of requests in the batch that the device accepted."""

    def __init__(self, verb: str, code: int, detail: str = "", remedy: str = "") -> None:
        super().__init__(code, os.strerror(code))
        self.verb = verb
        self.detail = detail
        default_remedy = (
            "the device or its driver does not support this" if self.unsupported else ""
        )
        self.remedy = remedy or _REMEDIES.get((verb, code), default_remedy)

    @property
    def unsupported(self) -> bool:
        """Whether `errno` indicates an unsupported feature. Some providers use EINVAL instead."""
        return self.errno in _UNSUPPORTED_ERRNOS

    def __str__(self) -> str:
        call_text = f"{self.verb}({self.detail})" if self.detail else self.verb
        errno_name = (
            "EOPNOTSUPP" if self.errno == errno.EOPNOTSUPP else errno.errorcode.get(self.errno)
        )
        return f"{call_text} failed: {errno_name or self.errno}; {self.remedy or self.strerror}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verb, self.errno, self.detail, self.remedy), self.__dict__


class ClosedError(ValueError):
    """An object was used after it, or its parent, was closed."""


def create_handle(verb: str, *arguments: object, detail: str = "", pinned_bytes: int = 0) -> CData:
    """Calls a verb that returns NULL on failure. `pinned_bytes` estimates the memory it locks."""
    ffi.errno = 0
    if pointer := getattr(lib, verb)(*arguments):
        return pointer
    code = ffi.errno or errno.EIO
    is_over_limit = pinned_bytes and code in (errno.ENOMEM, errno.EPERM)
    remedy = _format_memlock_remedy(pinned_bytes) if is_over_limit else ""
    raise VerbsError(verb.removeprefix("vc_"), code, detail, remedy)


def call_verb(verb: str, *arguments: object, detail: str = "") -> None:
    """Calls a verb that returns 0, and otherwise an errno, its negative, or -1 with errno set."""
    ffi.errno = 0
    if result := getattr(lib, verb)(*arguments):
        code = (ffi.errno or errno.EIO) if result == -1 else abs(result)
        raise VerbsError(verb.removeprefix("vc_"), code, detail)


def format_byte_count(size: int) -> str:
    """Formats `size` for messages, rounded to 4 significant digits: "64 MiB", "1.5 GiB"."""
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def _format_memlock_remedy(required_bytes: int) -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    requirement = f"the call needs about {format_byte_count(required_bytes)} of locked memory"
    if limit == resource.RLIM_INFINITY:
        return f"{requirement}, and there is no limit, so the host or device is out of memory"
    return (
        f"{requirement}, and the locked-memory limit is {format_byte_count(limit)} "
        "for the whole process; raise it with `ulimit -l unlimited`, "
        "or memlock in /etc/security/limits.conf"
    )
