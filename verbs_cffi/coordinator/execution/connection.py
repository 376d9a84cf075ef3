"""A pair of hosts with its resolved case, and the state collected for each endpoint."""

from collections.abc import Sequence

from msgspec.structs import replace

from verbs_cffi import emulator
from verbs_cffi.coordinator.errors import SkipError
from verbs_cffi.coordinator.planning.addressing import (
    HostPort,
    get_routing_keys,
    select_addresses,
    select_gids,
    select_pkey,
)
from verbs_cffi.coordinator.planning.placement import apply_host_overrides
from verbs_cffi.coordinator.planning.resolve import resolve_case
from verbs_cffi.coordinator.planning.topology import Pair
from verbs_cffi.coordinator.planning.validation import apply_defaults
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model.buffer_layout import PAGE_BYTES
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.port import Gid, Port
from verbs_cffi.model.protocol import EndpointPlan, NegotiatedPath
from verbs_cffi.model.result import Metadata


class EndpointState:
    """The coordinator's state for one endpoint. Each phase of the case fills in more of it."""

    def __init__(
        self, host: Host, worker: WorkerProcess, case: Case, *, is_server: bool, context: int = 0
    ) -> None:
        self.host, self.worker, self.is_server = host, worker, is_server
        self.case = apply_host_overrides(case, host)
        self.context = context
        """Index of the worker's device context."""
        self.port: Port | None = None
        self.gid: Gid | None = None
        self.pkey_index = 0
        self.address = ""
        """The IP address, for rdma_cm."""
        self.cpus: str | None = None
        self.metadata: Metadata = {}
        """What the worker reported about this endpoint's queues."""
        self.warnings: tuple[str, ...] = ()


class Connection:
    """For op=memcpy, `client` and `server` are the same endpoint."""

    def __init__(
        self, pair: Pair, case: Case, client: WorkerProcess, server: WorkerProcess
    ) -> None:
        self.pair = pair
        self.client = self.server = EndpointState(pair.client, client, case, is_server=False)
        if case.uses_device:
            context = 1 if case.loopback else 0
            self.server = EndpointState(pair.server, server, case, is_server=True, context=context)
        self.polls_last_byte = False
        self._cm_selected_keys: tuple[str, ...] = ()
        self._host_ports: list[HostPort] = []
        """For each endpoint, with its case as it was before `resolve_case`."""

    @property
    def endpoints(self) -> list[EndpointState]:
        return [self.client] if self.server is self.client else [self.server, self.client]

    @property
    def case(self) -> Case:
        return self.client.case

    @property
    def is_on_one_nic(self) -> bool:
        """False on the emulator, where each process has a separate port."""
        nics = {
            (port.device, port.node_guid, port.number)
            for endpoint in self.endpoints
            if (port := endpoint.port) and port.device != emulator.DEVICE
        }
        return len(nics) == 1 and self.is_on_one_machine

    @property
    def is_on_one_machine(self) -> bool:
        return self.client.worker.machine_id == self.server.worker.machine_id

    @property
    def page_bytes(self) -> int:
        """The larger page size of the two hosts. Small messages cycle through one page."""
        # On-card memory has no host pages, and little space.
        if any(endpoint.case.memory_traits.is_on_nic for endpoint in self.endpoints):
            return PAGE_BYTES
        return max((host.port.page_bytes for host in self._host_ports), default=PAGE_BYTES)

    def get_peer(self, endpoint: EndpointState) -> EndpointState:
        return self.client if endpoint is self.server else self.server

    def resolve_case(self) -> None:
        """Resolves each endpoint's case against the open ports. Raises CaseError."""
        self._host_ports = hosts = [
            HostPort(endpoint.host.name, endpoint.port, endpoint.case)
            for endpoint in self.endpoints
            if endpoint.port
        ]
        is_emulated = any(host.port.device == emulator.DEVICE for host in hosts)
        for endpoint in self.endpoints:
            case = apply_defaults(endpoint.case, is_emulated)  # a host may set `memory: auto`
            endpoint.case = resolve_case(case, [host.port for host in hosts])
        if not hosts:
            return
        server, client = hosts
        gids = select_gids(server, client)
        uses_cm = self.case.connect == "rdma_cm"
        interface_pkey = self._resolve_cm_addresses(server, client) if uses_cm else None
        pkey, *pkey_indexes = select_pkey(server, client, interface_pkey)
        for endpoint, host, gid, pkey_index in zip(
            self.endpoints, hosts, gids, pkey_indexes, strict=True
        ):
            endpoint.gid, endpoint.pkey_index = gid, pkey_index
            endpoint.case = replace(
                endpoint.case,
                device=host.port.device,
                ib_port=host.port.number,
                gid=gid.index if gid else "none",
                pkey=pkey,
            )

    def _resolve_cm_addresses(self, server: HostPort, client: HostPort) -> int | None:
        """Returns the partition key of the addresses. rdma_cm selects the keys left unset.

        It selects the MTU only on InfiniBand, where only the subnet manager knows the switches'
        MTU. On RoCE, rdma_cm ignores the peer's MTU.
        """
        server_interface, client_interface = select_addresses(server, client)
        self.server.address = server_interface.address
        self.client.address = client_interface.address
        requested = client.case
        is_cm_selected = {
            "mtu": requested.mtu == AUTO and client.port.link_layer == "InfiniBand",
            "sl": not requested.sl,
            "traffic_class": not requested.traffic_class,
        }
        self._cm_selected_keys = tuple(key for key in is_cm_selected if is_cm_selected[key])
        return client_interface.pkey

    def apply_paths(self, paths: Sequence[NegotiatedPath | None]) -> None:
        """Updates each endpoint's case with the values that the connection actually uses."""
        for endpoint, host, path in zip(self.endpoints, self._host_ports, paths, strict=True):
            if path:
                _validate_path(host, endpoint, path)
                self._apply_path(endpoint, host.port, path)
        case, port = self.case, self._host_ports[0].port
        if port.link_layer == "Ethernet" and "hop_limit" in get_routing_keys(case):
            subject = "Linux takes" if case.transport_traits.is_connected else "some drivers take"
            self.client.warnings += (
                f"on RoCE {subject} the hop limit from the IP route, instead of hop_limit",
            )

    def _apply_path(self, endpoint: EndpointState, port: Port, path: NegotiatedPath) -> None:
        selected = {key: getattr(path, key) for key in self._cm_selected_keys}
        if endpoint is self.client:
            endpoint.warnings += tuple(
                f"rdma_cm chose {key} {value}"
                for key, value in selected.items()
                if value != getattr(endpoint.case, key)
            )
        endpoint.gid = gid = next((gid for gid in port.gids if gid.index == path.gid_index), None)
        endpoint.case = replace(endpoint.case, gid=gid.index if gid else "none", **selected)

    def select_arrival_detection(self, is_data_in_order: bool) -> None:
        """A write pingpong polls the last byte only if that proves that the message is complete."""
        case, port = self.case, self.client.port
        if case.op != "write" or not case.is_echoed:
            return
        traits = case.transport_traits
        is_pollable = all(end.case.memory_traits.is_cpu_accessible for end in self.endpoints)
        needs_completions = case.events or case.timestamps or not is_pollable
        is_ordered = is_data_in_order and traits.is_ordered and not case.relaxed_ordering
        self.polls_last_byte = is_ordered and traits.is_reliable and not needs_completions
        if not self.polls_last_byte and port and port.link_layer == "iWARP":
            raise SkipError(
                "a write pingpong needs an immediate or in-order data to detect arrivals,"
                " and iWARP provides neither for this case"
            )

    def build_plan(self, endpoint: EndpointState, connection_index: int) -> EndpointPlan:
        return EndpointPlan(
            case=endpoint.case,
            is_server=endpoint.is_server,
            context=endpoint.context,
            gid_index=endpoint.gid.index if endpoint.gid else None,
            pkey_index=endpoint.pkey_index,
            connection=connection_index,
            is_iwarp=bool(endpoint.port and endpoint.port.link_layer == "iWARP"),
            page_bytes=self.page_bytes,
            address=endpoint.address,
            cm_selected_keys=self._cm_selected_keys,
        )


def _validate_path(host: HostPort, endpoint: EndpointState, path: NegotiatedPath) -> None:
    """rdma_cm derives port, RoCE version and routing from the address; they cannot be set."""
    requested, remedy = host.case, "connect: direct uses the requested value"
    if path.ib_port != host.port.number:
        raise SkipError(
            f"{host.name}: rdma_cm chose port {path.ib_port}, not {host.port.number}; {remedy}"
        )
    if path.gid_index is None:
        for key in get_routing_keys(requested) + ["gid"] * (requested.gid != AUTO):
            raise SkipError(f"rdma_cm chose a path without a GID, which {key} needs; {remedy}")
    elif isinstance(requested.gid, int) and requested.gid not in (AUTO, path.gid_index):
        raise SkipError(
            f"{host.name}: rdma_cm chose GID {path.gid_index}, not {endpoint.gid}; {remedy}"
        )
