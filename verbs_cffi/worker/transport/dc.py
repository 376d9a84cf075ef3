"""The queues of DC: initiators (DCIs), whose requests each name a target, and targets (DCTs)."""

from typing import override

from verbs_cffi.verbs import BaseQueuePair, DcTarget, QPType, SharedReceiveQueue, VerbsError
from verbs_cffi.worker.errors import UnsupportedError
from verbs_cffi.worker.transport.queues import SeparateReceiveQpFactory


class DcQueueFactory(SeparateReceiveQpFactory):
    qp_type = QPType.DCI

    @override
    def _create_receive_qp(self, srq: SharedReceiveQueue) -> BaseQueuePair:
        try:
            return DcTarget(self._domains.pd, self._receive_cq, srq)
        except VerbsError as error:
            if not error.unsupported:
                raise
            raise UnsupportedError("transport", f"{self._context.device.name} has no DC") from error
