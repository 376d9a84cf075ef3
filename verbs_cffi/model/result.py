"""The record of a run: a header, then one result for each case. Unmeasured metrics are None."""

from typing import Any, Final, Literal

from verbs_cffi.model.keys import RecordStruct
from verbs_cffi.model.measurement import CpuTime, Distribution, FlowResult, Interval, Repeat
from verbs_cffi.model.verdict import Fault, Verdict

FORMAT: Final = 2
"""The metrics cover all measured time. In format 1, they are those of the median repeat."""

Status = Literal["ok", "failed", "skipped"]
Metadata = dict[str, str | int | float | None]


class Header(RecordStruct, frozen=True, kw_only=True):
    format: int = FORMAT
    emulated: bool
    started: str = ""
    """ISO 8601, in UTC."""
    version: str = ""
    hosts: dict[str, Metadata] = {}
    """By host name: hostname, kernel, cpu_model, governor, memlock_bytes and the like."""
    tags: dict[str, str] = {}
    """From `--tag`."""
    compared_with: str = ""
    """The baseline or history behind the verdicts, as text."""
    changes: tuple[str, ...] = ()
    """How the environment differs from that baseline, or from the last run in that history."""
    not_compared: str = ""
    """Why no case was compared although a comparison was requested. It fails the run."""
    incomplete: str = ""
    """Why the run did not finish. A journal has it from the start, until the run finishes."""
    case_count: int | None = None
    """The number of planned cases, in output to a pipe, whose header cannot be rewritten."""


class EndpointInfo(RecordStruct, frozen=True, kw_only=True):
    """The metadata of one endpoint of a case."""

    host: str
    facts: Metadata = {}
    """device, ib_port, firmware, driver, link_layer, link_mbit_s, active_mtu, gid, gid_index,
    gid_type, numa_node, pcie_link, pcie_mbit_s, cpus, emulated_link; memory if the host sets it or
    it is on a GPU; gpu, gpu_index, gpu_name, gpu_distance, gpu_registration."""
    cpu: CpuTime | None = None
    counters: dict[str, int] = {}
    """The port counters that changed during the case, with their deltas."""


class PerftestResult(RecordStruct, frozen=True, kw_only=True):
    """What perftest measured for the same case, in the runner's units."""

    command: str = ""
    """The client's, without the port."""
    mbit_s: float | None = None
    usec_per_iter: float | None = None
    ratio: float | None = None
    """The runner's speed over perftest's: above 1 the runner was faster, for a latency too."""
    differences: tuple[str, ...] = ()
    """The settings that perftest did not apply."""
    reason: str | None = None
    """Why there is no result."""


class Result(RecordStruct, frozen=True, kw_only=True):
    id: str
    scenario: str
    requested: dict[str, Any]
    case: dict[str, Any]
    status: Status
    reason: str | None = None
    flow: str | None = None
    """Under a topology, `source -> target` or `total`."""

    mbit_s: float | None = None
    usec_per_iter: float | None = None
    messages: int | None = None
    bytes: int | None = None
    seconds: float | None = None
    lost: int | None = None
    offered_mbit_s: float | None = None
    messages_per_s: float | None = None
    loss_percent: float | None = None
    """Over all traffic, discarded samples included."""
    line_rate_percent: float | None = None
    lowest_interval_mbit_s: float | None = None
    stall_seconds: float | None = None
    """The longest time without progress on any flow."""
    retransmits: int | None = None
    """The retransmit counters' increase at both endpoints; None if the ports have none."""
    link_mbit_s: float | None = None
    """The lowest link rate of the endpoints."""
    latency_usec: Distribution | None = None
    completion_gap_ns: Distribution | None = None

    partial: bool = False
    """The case was interrupted or failed, and the metrics cover only the time until then."""
    intervals: tuple[Interval, ...] = ()
    discarded: dict[str, int] = {}
    """The number of samples that were excluded, by the evidence against them."""
    is_cpu_limited: bool = False
    """Samples in the totals were taken while a worker thread was off its CPU."""
    is_pcie_bound: bool = False
    """The bandwidth is near the capacity of a PCIe link that is slower than the network."""
    repeats: tuple[Repeat, ...] = ()
    spread_percent: float | None = None
    """Half the width of the 95% confidence interval of `mbit_s`, in percent of it."""
    stopped: Literal["precise", "budget"] | None = None
    """Why the repeats ended, where their number was left to the runner."""
    arrival: Literal["last_byte", "immediate"] | None = None
    """How a write pingpong detected the arrival of a message."""
    same_nic: bool = False
    """Both endpoints were on one NIC, so the bandwidth may exceed the line rate."""
    flows: tuple[FlowResult, ...] = ()
    ends: tuple[EndpointInfo, ...] = ()
    """Server, then client."""
    notes: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()
    """The expectations that this case missed, as text."""
    inconclusive: tuple[str, ...] = ()
    """The limits and topology checks that the data cannot decide, as text."""
    faults: tuple[Fault, ...] = ()
    """On the total row of a topology."""
    perftest: PerftestResult | None = None
    verdict: Verdict | None = None
    measurements: int = 1
    """How often the case was measured. In format 1, the row is the best of them."""
    retests: tuple[Result, ...] = ()
    """Every later measurement of this row, failed ones included."""
    figure_in_round: float | None = None
    """Only in format 1: the first Mbit/s or usec of a flow that all_pairs retested alone."""


class Record(RecordStruct, frozen=True, kw_only=True):
    header: Header
    results: tuple[Result, ...]
