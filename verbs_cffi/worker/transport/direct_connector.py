"""Connects an endpoint's QPs with ibv_modify_qp, from addresses that the coordinator relays."""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from verbs_cffi.model.protocol import ConnectionInfo, EndpointPlan, NegotiatedPath, RemoteBuffer
from verbs_cffi.verbs import (
    Access,
    AddressHandle,
    BaseQueuePair,
    Connection,
    Destination,
    Path,
    QPState,
    QPType,
)
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.queues import Destinations
from verbs_cffi.worker.transport.scheduler import Task


def generate_psn() -> int:
    """Returns a random initial PSN, so that stale packets for a reused QP number are rejected."""
    return int.from_bytes(os.urandom(3), "big")


class DirectConnector:
    """`qps` maps each QP to its remote access flags, in pairing order."""

    def __init__(
        self,
        context: DeviceContext,
        plan: EndpointPlan,
        qps: Mapping[BaseQueuePair, Access],
        cleanup: ExitStack,
        psn: int | None = None,
    ) -> None:
        self._context, self._plan, self._qps, self._cleanup = context, plan, qps, cleanup
        self._psn = generate_psn() if psn is None else psn
        gids = {gid.index: gid.raw for gid in context.port.gids}
        self._gid = None if plan.gid_index is None else gids[plan.gid_index]
        self.destinations: Destinations = {}
        self.negotiated_path: NegotiatedPath | None = None
        # A DC QP needs only local values, and a DCT has no number until it is in RTR.
        for qp in qps:
            if qp.type in (QPType.DCI, QPType.DCT):
                self._activate_qp(qp, self._build_connection(context.lid, self._gid, self._psn))

    def get_connection_info(self, buffers: tuple[RemoteBuffer, ...]) -> ConnectionInfo:
        return ConnectionInfo(
            lid=self._context.lid,
            gid=self._gid,
            psn=self._psn,
            qp_numbers=tuple(qp.number for qp in self._qps),
            buffers=buffers,
        )

    def connect(self, peer: ConnectionInfo) -> Task:
        """Activates every QP, and sets the destinations of the connectionless ones."""
        connection = self._build_connection(peer.lid, peer.gid, peer.psn)
        remote_qp_numbers = dict(zip(self._qps, peer.qp_numbers, strict=True))
        for qp, remote_qp_number in remote_qp_numbers.items():
            self._activate_qp(qp, connection._replace(remote_qp_num=remote_qp_number))
            yield None
        # A passive SRD target needs the handle too: it answers only peers for which it has one.
        if connectionless_qps := [qp for qp in self._qps if not qp.type.is_connected]:
            handle = self._cleanup.enter_context(AddressHandle(self._context.pd, connection.path))
            self.destinations = {
                qp: Destination(handle, remote_qp_numbers[qp]) for qp in connectionless_qps
            }

    def _activate_qp(self, qp: BaseQueuePair, connection: Connection) -> None:
        """Moves `qp` to its final state, unless this or another connector has done so."""
        if qp.last_set_state != QPState.RESET:
            return
        qp.to_init(connection.path.port, self._qps[qp], pkey_index=self._plan.pkey_index)
        qp.to_rtr(connection)
        if qp.type != QPType.DCT:
            qp.to_rts(connection)

    def _build_connection(self, lid: int, gid: bytes | None, remote_psn: int) -> Connection:
        case = self._plan.case
        path = Path(
            lid=lid,
            gid=gid,
            gid_index=self._plan.gid_index or 0,
            port=self._context.port.number,
            sl=case.sl,
            traffic_class=case.traffic_class,
            hop_limit=case.hop_limit,
            flow_label=case.flow_label,
        )
        return Connection(
            path,
            remote_qp_num=0,
            mtu=case.mtu,
            local_psn=self._psn,
            remote_psn=remote_psn,
            max_rd_atomic=case.rd_atomic,
            max_dest_rd_atomic=case.rd_atomic,
            timeout=case.qp_timeout,
            retry=case.retry,
        )
