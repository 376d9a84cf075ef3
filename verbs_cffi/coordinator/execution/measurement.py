"""What was measured for each flow of a round, and the statistics of any subset of the flows."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from verbs_cffi import emulator
from verbs_cffi.coordinator.execution.connection import EndpointState
from verbs_cffi.coordinator.execution.flows import Flow
from verbs_cffi.coordinator.execution.totals import (
    BATCH_COUNT,
    MIN_BATCH_COUNT,
    FlowTotals,
    merge_flow_totals,
    split_evenly,
)
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model.counters import count_retransmits
from verbs_cffi.model.measurement import CpuTime
from verbs_cffi.model.protocol import CounterReport
from verbs_cffi.results import confidence
from verbs_cffi.results.metrics import Traffic, compute_seconds, sum_traffic

_ACK_TIMEOUT_UNIT_SECONDS: Final = 4.096e-6
_MAX_OFF_CPU_FRACTION: Final = 0.02


class FlowMeasurement(NamedTuple):
    flow: Flow
    totals: FlowTotals
    repeats: Sequence[Traffic]
    """The parts of the total: the runs that the case requests, or else the batches."""
    batches: Sequence[Traffic]
    all_traffic: Traffic | None
    """Discarded slots included. None if the loss is unknown, because a run did not finish."""
    longest_stall_ns: int

    @property
    def traffic(self) -> Traffic:
        return sum_traffic(self.repeats)


class Measurement(NamedTuple):
    flows: Sequence[FlowMeasurement]
    is_timed: bool
    """The flows share a time window, instead of an iteration count."""
    has_separate_repeats: bool
    warmup_iters: int
    discarded: dict[str, int]
    counters: Mapping[WorkerProcess, CounterReport]
    cpu_times: Mapping[WorkerProcess, CpuTime]
    stop_reason: Literal["precise", "budget"] | None = None
    is_partial: bool = False

    @property
    def endpoints(self) -> list[EndpointState]:
        return list(
            dict.fromkeys(
                endpoint for part in self.flows for endpoint in (part.flow.target, part.flow.source)
            )
        )

    @property
    def elapsed_seconds(self) -> float:
        """Discarded samples included, where that is known."""
        return max((flow.all_traffic or flow.traffic).elapsed_ns for flow in self.flows) / 1e9

    @property
    def is_cpu_limited(self) -> bool:
        """Whether off-CPU time is material in a flow's total, and exceeds the link's stalls."""
        return any(
            traffic.off_cpu_ns > max(_MAX_OFF_CPU_FRACTION * traffic.elapsed_ns, traffic.stalled_ns)
            for traffic in (flow.traffic for flow in self.flows)
        )

    def get_repeats(self) -> list[Sequence[Traffic]]:
        """Returns the flows' traffic in each repeat."""
        return _transpose([flow.repeats for flow in self.flows])

    def get_batches(self) -> list[confidence.Batch]:
        return _to_batches(_transpose([flow.batches for flow in self.flows]), is_timed=True)

    def sum_counters(self) -> dict[str, int]:
        """Counts each port once, even if several workers use it."""
        reports = {
            _get_port_key(endpoint): self.counters[endpoint.worker]
            for endpoint in self.endpoints
            if endpoint.worker in self.counters
        }
        return _sum_counts(report.deltas for report in reports.values())

    def compute_spread_percent(self) -> float | None:
        stalls = self._summarize_stalls()
        if self.has_separate_repeats and len(repeats := self.get_repeats()) > 1:
            batches = _to_batches(repeats, is_timed=self.is_timed)
            return confidence.compute_spread_percent(batches, stalls=stalls)
        if len(batches := self.get_batches()) < MIN_BATCH_COUNT:
            return None
        return confidence.compute_spread_percent(batches, is_continuous=True, stalls=stalls)

    def _summarize_stalls(self) -> confidence.Stalls:
        """A link that retransmits is liable to ACK timeouts, even if the run contains none."""
        case = self.flows[0].flow.connection.case
        stalls = [flow.longest_stall_ns / 1e9 for flow in self.flows if flow.traffic.stalled_ns]
        if case.is_reliable and count_retransmits(self.sum_counters()):
            stalls.append(_ACK_TIMEOUT_UNIT_SECONDS * 2**case.qp_timeout)
        # Separate flows stall independently, and each is a part of the total.
        scale = 1 / math.sqrt(len(self.flows))
        mean_stalled_ns = sum(flow.traffic.stalled_ns for flow in self.flows) / len(self.flows)
        return confidence.Stalls(scale * max(stalls, default=0.0), scale * mean_stalled_ns / 1e9)


def merge_measurements(measurements: Sequence[Measurement]) -> Measurement:
    """Combines rounds that ran one after another, such that the total is the sum of their rates."""
    return measurements[0]._replace(
        flows=[flow for measurement in measurements for flow in measurement.flows],
        is_timed=True,
        discarded=_sum_counts(part.discarded for part in measurements),
        counters={key: value for part in measurements for key, value in part.counters.items()},
        stop_reason=None,
    )


def concatenate_measurements(earlier: Measurement | None, later: Measurement) -> Measurement:
    """Adds to the flows of `later` what they measured before a restart."""
    if not earlier:
        return later
    earlier_flows = {part.flow.key: part for part in earlier.flows}
    repeat_count = len(later.flows[0].repeats) if later.has_separate_repeats else BATCH_COUNT
    counters = dict(later.counters)
    for worker in counters.keys() & earlier.counters.keys():
        deltas = _sum_counts((earlier.counters[worker].deltas, counters[worker].deltas))
        counters[worker] = replace(counters[worker], deltas=deltas)
    return later._replace(
        flows=[
            _concatenate_flow(earlier_flows[part.flow.key], part, repeat_count)
            for part in later.flows
        ],
        discarded=_sum_counts((earlier.discarded, later.discarded)),
        counters={**earlier.counters, **counters},
    )


def distribute_loss(parts: Sequence[Traffic], lost: int) -> list[Traffic]:
    """A stream's loss is known only for a whole run. Divides it in proportion to the arrivals."""
    sums = [0, *accumulate(part.completed for part in parts)]
    shares = pairwise(round(lost * completed / max(1, sums[-1])) for completed in sums)
    return [
        part._replace(lost=end - start) for part, (start, end) in zip(parts, shares, strict=True)
    ]


def _concatenate_flow(
    earlier: FlowMeasurement, later: FlowMeasurement, repeat_count: int
) -> FlowMeasurement:
    """The loss of an aborted UC or UD stream is unknown, so then only `later` gives the loss."""
    return FlowMeasurement(
        later.flow,
        merge_flow_totals((earlier.totals, later.totals)),
        repeats=_regroup_parts([*earlier.repeats, *later.repeats], repeat_count),
        batches=_regroup_parts([*earlier.batches, *later.batches], BATCH_COUNT),
        all_traffic=later.all_traffic
        and sum_traffic(filter(None, (earlier.all_traffic, later.all_traffic))),
        longest_stall_ns=max(earlier.longest_stall_ns, later.longest_stall_ns),
    )


def _sum_counts(mappings: Iterable[Mapping[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for mapping in mappings:
        sums.update(mapping)
    return dict(sums)


def _regroup_parts(parts: Sequence[Traffic], count: int) -> list[Traffic]:
    return list(map(sum_traffic, split_evenly(parts, count)))


def _transpose(parts_by_flow: Sequence[Sequence[Traffic]]) -> list[Sequence[Traffic]]:
    """The flows of merged measurements can have different numbers of parts."""
    count = min(map(len, parts_by_flow))
    columns = (_regroup_parts(parts, count) for parts in parts_by_flow)
    return list(zip(*columns, strict=True))


def _to_batches(parts: Sequence[Sequence[Traffic]], *, is_timed: bool) -> list[confidence.Batch]:
    return [
        (sum(flow.completed for flow in flows), compute_seconds(flows, is_timed=is_timed))
        for flows in parts
    ]


def _get_port_key(endpoint: EndpointState) -> object:
    """On the emulator, each process has a separate port."""
    port = endpoint.port
    if not port or port.device == emulator.DEVICE:
        return endpoint.worker
    return endpoint.worker.machine_id, port.device, port.node_guid, port.number
