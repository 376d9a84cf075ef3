"""The flows of a case: one for each direction and thread of each connection."""

from collections.abc import Sequence
from typing import NamedTuple

from verbs_cffi.coordinator.execution.connection import Connection, EndpointState
from verbs_cffi.model.buffer_layout import split_qps


class Flow(NamedTuple):
    connection: Connection
    source: EndpointState
    """The initiator, also for a read."""
    target: EndpointState
    thread_index: int
    qp_count: int

    @property
    def key(self) -> tuple[tuple[str, ...], bool, int]:
        """Identifies the flow across a restart of its connection."""
        return get_host_names(self.connection), self.source.is_server, self.thread_index


def get_host_names(connection: Connection) -> tuple[str, ...]:
    return tuple(host.name for host in connection.pair)


def list_flows(connections: Sequence[Connection]) -> list[Flow]:
    return [
        Flow(connection, source, connection.get_peer(source), thread_index, qp_count)
        for connection in connections
        for source in (connection.client, connection.server)[: 1 + connection.case.bidirectional]
        for thread_index, qp_count in enumerate(split_qps(connection.case))
    ]
