"""Python object wrappers for RDMA verbs. Connection management is in `verbs_cffi.verbs.cm`.

Each object takes its parent as its first argument, and closing a parent closes its children:

    with Device.open() as device:
        pd, cq = ProtectionDomain(device), CompletionQueue(device, 256)
        qp = QueuePair(pd, QPType.RC, cq)
        qp.connect(peer_address)
        qp.post_send(Send(MemoryRegion(pd, b"hello")))
        cq.wait()
"""

lazy from verbs_cffi.verbs.attributes import DeviceAttributes, OdpCaps, PortAttributes
lazy from verbs_cffi.verbs.completion import (
    CompletionChannel,
    CompletionError,
    CompletionQueue,
    CompletionTimeout,
)
lazy from verbs_cffi.verbs.datapath import Completion
lazy from verbs_cffi.verbs.device import AsyncEvent, Device, ProtectionDomain
lazy from verbs_cffi.verbs.device_list import device_names
lazy from verbs_cffi.verbs.domains import ParentDomain, ThreadDomain
lazy from verbs_cffi.verbs.enums import (
    Access,
    CompletionOpcode,
    EventType,
    GidType,
    LinkLayer,
    NodeType,
    OdpSupport,
    Opcode,
    PortState,
    QPState,
    QPType,
    Status,
    TransportType,
)
lazy from verbs_cffi.verbs.errors import ClosedError, VerbsError
lazy from verbs_cffi.verbs.gids import GidEntry
lazy from verbs_cffi.verbs.lifetime import Resource
lazy from verbs_cffi.verbs.memory import (
    DeviceMemory,
    DevicePointer,
    DmaBuf,
    ImplicitRegion,
    MemoryRegion,
    Region,
    RemoteMemory,
    Span,
)
lazy from verbs_cffi.verbs.paths import (
    DEFAULT_QKEY,
    GRH_BYTES,
    Address,
    AddressHandle,
    Connection,
    Destination,
    Path,
)
lazy from verbs_cffi.verbs.qp import BaseQueuePair, Capacity, DcTarget, QueuePair, XrcReceiveQP
lazy from verbs_cffi.verbs.requests import (
    Batch,
    CompareSwap,
    FetchAdd,
    Read,
    Receive,
    Request,
    Send,
    Work,
    Write,
)
lazy from verbs_cffi.verbs.srq import SharedReceiveQueue, XrcDomain, XrcReceiveQueue
lazy from verbs_cffi.verbs.vendor import EfaAttributes, is_mlx5_device, query_efa_attributes

__all__ = [
    "DEFAULT_QKEY",
    "GRH_BYTES",
    "Access",
    "Address",
    "AddressHandle",
    "AsyncEvent",
    "BaseQueuePair",
    "Batch",
    "Capacity",
    "ClosedError",
    "CompareSwap",
    "Completion",
    "CompletionChannel",
    "CompletionError",
    "CompletionOpcode",
    "CompletionQueue",
    "CompletionTimeout",
    "Connection",
    "DcTarget",
    "Destination",
    "Device",
    "DeviceAttributes",
    "DeviceMemory",
    "DevicePointer",
    "DmaBuf",
    "EfaAttributes",
    "EventType",
    "FetchAdd",
    "GidEntry",
    "GidType",
    "ImplicitRegion",
    "LinkLayer",
    "MemoryRegion",
    "NodeType",
    "OdpCaps",
    "OdpSupport",
    "Opcode",
    "ParentDomain",
    "Path",
    "PortAttributes",
    "PortState",
    "ProtectionDomain",
    "QPState",
    "QPType",
    "QueuePair",
    "Read",
    "Receive",
    "Region",
    "RemoteMemory",
    "Request",
    "Resource",
    "Send",
    "SharedReceiveQueue",
    "Span",
    "Status",
    "ThreadDomain",
    "TransportType",
    "VerbsError",
    "Work",
    "Write",
    "XrcDomain",
    "XrcReceiveQP",
    "XrcReceiveQueue",
    "device_names",
    "is_mlx5_device",
    "query_efa_attributes",
]
