"""Decides whether a PCIe link, and not the network, limited the bandwidth of a row."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Final, NamedTuple

from verbs_cffi.coordinator.execution.connection import EndpointState
from verbs_cffi.coordinator.execution.flows import Flow
from verbs_cffi.model.pcie import PAYLOAD_EFFICIENCY
from verbs_cffi.model.units import format_rate

_MIN_UTILIZATION: Final = 0.8
"""Of the estimated payload rate. The overhead is higher with reads and small PCIe packets."""
_MIN_ATTAINED_LOAD: Final = 0.97
"""A flow that attains this share of its `rate` key is limited by that."""


class _Transfer(NamedTuple):
    """One flow's traffic through one endpoint's NIC."""

    endpoint: EndpointState
    peer: EndpointState
    rate: float
    """In bit/s."""
    is_paced: bool


def describe_pcie_bottlenecks(flow_rates: Iterable[tuple[Flow, float]]) -> tuple[str, ...]:
    """`flow_rates` has each flow's payload in bit/s, of both directions if it is echoed."""
    transfers_by_direction = defaultdict(list)
    for flow, rate in flow_rates:
        case = flow.connection.case
        offered_rate = case.rate and case.rate.get_messages_per_second(case.size) * case.size * 8
        is_paced = bool(offered_rate and rate * case.threads >= _MIN_ATTAINED_LOAD * offered_rate)
        for endpoint, peer in (flow.source, flow.target), (flow.target, flow.source):
            transfer = _Transfer(endpoint, peer, rate / 2 if case.is_echoed else rate, is_paced)
            transfers_by_direction[_get_nic_id(endpoint), endpoint is flow.source].append(transfer)
    texts = (text for group in transfers_by_direction.values() for text in _check_direction(group))
    return tuple(dict.fromkeys(texts))


def _check_direction(transfers: list[_Transfer]) -> Iterator[str]:
    endpoint = transfers[0].endpoint
    if not (port := endpoint.port) or endpoint.case.memory_traits.is_on_nic:
        return
    metadata = port.metadata | endpoint.metadata  # the latter has the path to GPU memory
    link_mbit_s = metadata.get("pcie_mbit_s")
    if not isinstance(link_mbit_s, int | float) or all(part.is_paced for part in transfers):
        return
    payload_rate = PAYLOAD_EFFICIENCY * link_mbit_s * 1e6
    # Above the link's bit rate, the NIC has a second link, or sysfs is emulated.
    is_saturated = (
        _MIN_UTILIZATION * payload_rate <= sum(part.rate for part in transfers) <= link_mbit_s * 1e6
    )
    if is_saturated and payload_rate < _compute_network_rate(transfers):
        yield (
            f"{endpoint.host.name}: bound by PCIe: the slowest link on the path of {port.device},"
            f" {metadata['pcie_link']}, carries about {format_rate(payload_rate, 3)} of payload"
            " in each direction"
        )


def _compute_network_rate(transfers: list[_Transfer]) -> float:
    """Returns the line rate that the transfers can use. Traffic within one NIC has no limit."""
    endpoint = transfers[0].endpoint
    peer_rates = {_get_nic_id(part.peer): _get_line_rate(part.peer) for part in transfers}
    if _get_nic_id(endpoint) in peer_rates:
        return float("inf")
    return min(_get_line_rate(endpoint), sum(peer_rates.values()))


def _get_line_rate(endpoint: EndpointState) -> float:
    return (endpoint.port and endpoint.port.line_rate) or float("inf")


def _get_nic_id(endpoint: EndpointState) -> Hashable:
    return endpoint.worker.machine_id, endpoint.port and endpoint.port.device
