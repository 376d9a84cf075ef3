"""Shared receive queues and XRC domains."""

import os

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.completion import CompletionQueue
from verbs_cffi.verbs.datapath import post_srq_recv
from verbs_cffi.verbs.device import Device, ProtectionDomain
from verbs_cffi.verbs.errors import CData, call_verb, create_handle
from verbs_cffi.verbs.lifetime import Resource, defer_close, get_pointer_address
from verbs_cffi.verbs.memory import check_same_device
from verbs_cffi.verbs.requests import Work

_ENTRY_BYTES = 32
_XRC_FIELDS = (
    lib.IBV_SRQ_INIT_ATTR_TYPE
    | lib.IBV_SRQ_INIT_ATTR_PD
    | lib.IBV_SRQ_INIT_ATTR_XRCD
    | lib.IBV_SRQ_INIT_ATTR_CQ
)


class XrcDomain(Resource):
    """Associates XRC receive QPs with SRQs. Private, unless processes open the same `file`."""

    _destructor = "ibv_close_xrcd"

    @defer_close
    def __init__(self, device: Device, file: str | os.PathLike[str] | None = None) -> None:
        context = device.handle
        attr = ffi.new("struct ibv_xrcd_init_attr *")
        attr.comp_mask = lib.IBV_XRCD_INIT_ATTR_FD | lib.IBV_XRCD_INIT_ATTR_OFLAGS
        attr.oflags = os.O_CREAT
        attr.fd = -1 if file is None else os.open(file, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            super().__init__(create_handle("ibv_open_xrcd", context, attr), device)
        finally:
            if file is not None:
                os.close(attr.fd)  # the domain keeps a reference to the inode
        self.device = device


class SharedReceiveQueue(Resource):
    """A receive queue shared by RC or UD QPs. `depth` is the size that the device allocated."""

    _destructor = "ibv_destroy_srq"

    @defer_close
    def __init__(self, pd: ProtectionDomain, depth: int, *, max_sge: int = 1) -> None:
        attr = ffi.new("struct ibv_srq_init_attr *")
        self._create_srq("ibv_create_srq", pd.handle, attr, depth, max_sge, pd)

    def _create_srq(
        self,
        verb: str,
        owner: CData,
        attr: CData,
        depth: int,
        max_sge: int,
        pd: ProtectionDomain,
        *parents: Resource,
    ) -> None:
        attr.attr.max_wr, attr.attr.max_sge = depth, max_sge
        with pd.device._report_count_limit(SharedReceiveQueue, "max_srq"):
            handle = create_handle(
                verb, owner, attr, detail=f"{depth} entries", pinned_bytes=depth * _ENTRY_BYTES
            )
        super().__init__(handle, pd, *parents)
        self.pd = pd
        self.device = pd.device
        self.depth: int = attr.attr.max_wr
        self._max_sge: int = attr.attr.max_sge
        self._srq_address = get_pointer_address(handle)

    def post_recv(self, work: Work) -> None:
        """Posts a Receive, or a Batch of them. Their regions stay open until they are closed."""
        if not work._has_retained_regions:
            work._retain_regions()  # an SRQ completes out of order, so counting cannot track them
        if result := post_srq_recv(self._srq_address, work._work_address):
            _ = self.handle
            raise work._build_error("ibv_post_srq_recv", result, self._max_sge)

    def _invalidate_handle(self) -> None:
        super()._invalidate_handle()
        self._srq_address = 0


class XrcReceiveQueue(SharedReceiveQueue):
    """An XRC SRQ. Senders address it by `number`, and its receives complete on `cq`."""

    @defer_close
    def __init__(
        self,
        pd: ProtectionDomain,
        domain: XrcDomain,
        cq: CompletionQueue,
        depth: int,
        *,
        max_sge: int = 1,
    ) -> None:
        check_same_device(pd.device, domain.device, cq.device)
        attr = ffi.new("struct ibv_srq_init_attr_ex *")
        attr.comp_mask, attr.srq_type = _XRC_FIELDS, lib.IBV_SRQT_XRC
        attr.pd, attr.xrcd, attr.cq = pd.handle, domain.handle, cq.handle
        self._create_srq(
            "ibv_create_srq_ex", pd.device.handle, attr, depth, max_sge, pd, domain, cq
        )

    @property
    @defer_close
    def number(self) -> int:
        number = ffi.new("uint32_t *")
        call_verb("ibv_get_srq_num", self.handle, number)
        return int(number[0])
