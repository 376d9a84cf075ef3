"""The queues of XRC, whose requests each name an SRQ."""

from typing import override

from verbs_cffi.verbs import (
    BaseQueuePair,
    QPType,
    SharedReceiveQueue,
    XrcReceiveQP,
    XrcReceiveQueue,
)
from verbs_cffi.worker.transport.queues import SeparateReceiveQpFactory


class XrcQueueFactory(SeparateReceiveQpFactory):
    qp_type = QPType.XRC_SEND

    @override
    def _create_srq(self) -> tuple[SharedReceiveQueue, int]:
        context = self._context
        srq = self._register_cleanup(
            XrcReceiveQueue(self._domains.pd, context.xrc_domain, self._receive_cq, self._rx_depth)
        )
        return srq, srq.number

    @override
    def _create_receive_qp(self, srq: SharedReceiveQueue) -> BaseQueuePair:
        """`srq` belongs to the XRC domain, so no QP is attached to it."""
        return XrcReceiveQP(self._context.xrc_domain)
