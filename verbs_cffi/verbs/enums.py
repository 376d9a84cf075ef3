"""Verbs constants, without the IBV_ prefix. The values are fixed by the libibverbs ABI."""

from enum import IntEnum, IntFlag

from verbs_cffi._native import lib


class _ExtensibleEnum(IntEnum):
    """Accepts the values that a newer library or kernel may add."""

    @classmethod
    def _missing_(cls, value: object) -> _ExtensibleEnum | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"UNKNOWN_{value}", value
        return member


class Access(IntFlag):
    NONE = 0
    LOCAL_WRITE = lib.IBV_ACCESS_LOCAL_WRITE
    REMOTE_WRITE = lib.IBV_ACCESS_REMOTE_WRITE
    REMOTE_READ = lib.IBV_ACCESS_REMOTE_READ
    REMOTE_ATOMIC = lib.IBV_ACCESS_REMOTE_ATOMIC
    ZERO_BASED = lib.IBV_ACCESS_ZERO_BASED
    ON_DEMAND = lib.IBV_ACCESS_ON_DEMAND
    HUGETLB = lib.IBV_ACCESS_HUGETLB
    RELAXED_ORDERING = lib.IBV_ACCESS_RELAXED_ORDERING


class OdpSupport(IntFlag):
    """The operations of one transport that work on on-demand memory."""

    NONE = 0
    SEND = 1
    RECV = 2
    WRITE = 4
    READ = 8
    ATOMIC = 16
    SRQ_RECV = 32


class QPType(IntEnum):
    RC = 2
    UC = 3
    UD = 4
    XRC_SEND = 9
    XRC_RECV = 10
    # libibverbs has one type, IBV_QPT_DRIVER, for these.
    SRD = 0x100
    DCI = 0x101
    DCT = 0x102

    @property
    def is_connected(self) -> bool:
        """Whether the QP has one peer. Otherwise each request names its destination."""
        return self not in (QPType.UD, QPType.SRD, QPType.DCI, QPType.DCT)


class QPState(_ExtensibleEnum):
    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6


class Opcode(IntEnum):
    """The operation of a send work request."""

    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6


class CompletionOpcode(_ExtensibleEnum):
    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    RECV = 128
    RECV_RDMA_WITH_IMM = 129


class Status(_ExtensibleEnum):
    """The status of a work completion."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21

    @property
    def cause(self) -> str:
        """The most common cause of this status."""
        return _CAUSES.get(self, "the device reported an error" if self else "no error")


_CAUSES = {
    Status.LOC_LEN_ERR: "the message is longer than the receive buffer or the port's max_msg_sz",
    Status.LOC_QP_OP_ERR: "the request is invalid for this QP",
    Status.LOC_PROT_ERR: "a local buffer is outside its region, or its key, PD or access is wrong",
    Status.WR_FLUSH_ERR: "the QP is in the error state, after an earlier failure or a disconnect",
    Status.LOC_ACCESS_ERR: "the peer wrote to memory without remote write access",
    Status.REM_INV_REQ_ERR: (
        "the peer rejected the request: check its receive size, QP access, rd_atomic and SRQ number"
    ),
    Status.REM_ACCESS_ERR: "the rkey, address or length is wrong, or the peer denies this access",
    Status.REM_OP_ERR: "the peer failed to execute the request, e.g. invalid receive buffer",
    Status.RETRY_EXC_ERR: "no ACK from the peer: it is down, or the address or MTU is wrong",
    Status.RNR_RETRY_EXC_ERR: "the peer has no receive posted",
}


class EventType(_ExtensibleEnum):
    """Asynchronous event types."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    PATH_MIG = 6
    PATH_MIG_ERR = 7
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18
    WQ_FATAL = 19

    @property
    def is_error(self) -> bool:
        return self.name.endswith(("_ERR", "_FATAL"))


class NodeType(_ExtensibleEnum):
    CA = 1
    SWITCH = 2
    ROUTER = 3
    RNIC = 4
    USNIC = 5
    USNIC_UDP = 6
    UNSPECIFIED = 7


class TransportType(_ExtensibleEnum):
    """IB includes RoCE; the port's link layer distinguishes them."""

    IB = 0
    IWARP = 1
    USNIC = 2
    USNIC_UDP = 3
    UNSPECIFIED = 4


class PortState(_ExtensibleEnum):
    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


class LinkLayer(_ExtensibleEnum):
    UNSPECIFIED = 0
    INFINIBAND = 1
    ETHERNET = 2


class GidType(_ExtensibleEnum):
    IB = 0
    ROCE_V1 = 1
    ROCE_V2 = 2
