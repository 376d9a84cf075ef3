from dataclasses import dataclass
from typing import final

@final
@dataclass(frozen=True, eq=False)
class Completion:
    """A work completion. Fields undefined for its status and opcode are zero."""

    wr_id: int = 0
    status: int = 0  # a Status
    opcode: int = 0  # a CompletionOpcode
    byte_len: int = 0  # of a receive; on UD it includes the 40 bytes of the GRH
    has_imm: bool = False
    imm: int = 0
    qp_num: int = 0
    src_qp: int = 0  # of a UD receive
    vendor_err: int = 0
    timestamp: int = 0  # in device ticks, if the CQ was created with timestamps=True

class PollError(Exception):
    """The argument is an errno, or all polled completions if any has an error status."""

@final
class WorkQueue:
    """A QP's send or receive queue. It references each posted Work until that completes."""

    def attach(self, qp: int, poller: int, depth: int, is_receive: bool, /) -> None: ...
    def detach(self) -> None: ...
    def post(self, work: object, work_address: int, /) -> int: ...
    def release_all_work(self) -> None: ...

def poll(poller: int, limit: int, /) -> list[Completion]: ...
def poll_ids(poller: int, limit: int, /) -> list[int]: ...
def post_srq_recv(srq: int, work: int, /) -> int: ...
