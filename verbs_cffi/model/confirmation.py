"""The RDMA reads that confirm the delivery of an iWARP stream. See shim/confirmation.c."""

import math
from typing import Final, NamedTuple

from verbs_cffi.model.buffer_layout import CACHE_LINE_BYTES
from verbs_cffi.model.case import Case

_INTERVAL_BYTES: Final = 256 << 10
_MAX_DEPTH: Final = 32


class ConfirmationPlan(NamedTuple):
    """All fields are 0 if the case needs no reads."""

    interval: int = 0
    """Messages per read, on a busy QP."""
    depth: int = 0
    """The maximum number of outstanding reads per QP."""
    buffer_bytes: int = 0
    """Per thread, for the responses."""


def plan_confirmations(case: Case, is_iwarp: bool) -> ConfirmationPlan:
    """Spreads at least two reads over the send queue, so that it does not drain between them."""
    if not (is_iwarp and case.is_stream) or case.is_fetch:
        return ConfirmationPlan()
    max_depth = min(max(1, case.rd_atomic), _MAX_DEPTH)
    interval = max(
        min(_INTERVAL_BYTES // case.size, case.tx_depth // 2),
        math.ceil(case.tx_depth / max_depth),
        case.post_list,
    )
    depth = min(max_depth, math.ceil(case.tx_depth / interval) + 1)
    return ConfirmationPlan(interval, depth, CACHE_LINE_BYTES)
