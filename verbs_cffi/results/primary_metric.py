"""The metrics of a result that verdicts compare. Trends show the primary one."""

import math
from typing import Any, Final, NamedTuple, TypedDict
lazy from statistics import median_low

import msgspec

from verbs_cffi.model.result import Result, Status
from verbs_cffi.model.verdict import Verdict

LOADED_LATENCY_UNIT: Final = "usec p50"
PRIMARY, P50, P99, DELIVERED = range(4)
SECONDARY_UNITS: Final = {P50: LOADED_LATENCY_UNIT, P99: "usec p99", DELIVERED: "% delivered"}
MAX_TOLERATED_LOSS: Final = -math.log(0.9)
"""In log score. Noise excuses a loss of at most 10%."""

type Scores = tuple[float, float | None, float | None, float | None]
"""The log scores of a measurement, indexed by PRIMARY, P50, P99 and DELIVERED."""


class _CaseSummary(TypedDict, total=False):
    pattern: Any
    rate: Any
    topology: Any


class _LatencySummary(msgspec.Struct, gc=False):
    p50: float
    p99: float


class _EndpointSummary(msgspec.Struct, gc=False):
    host: str
    facts: msgspec.Raw = msgspec.Raw(b"{}")


class ResultSummary(msgspec.Struct, gc=False):
    """The subset of Result fields that is decoded when loading a history."""

    id: str
    scenario: str
    status: Status
    case: _CaseSummary
    mbit_s: float | None = None
    usec_per_iter: float | None = None
    offered_mbit_s: float | None = None
    loss_percent: float | None = None
    spread_percent: float | None = None
    partial: bool = False
    is_cpu_limited: bool = False
    retests: tuple[ResultSummary, ...] = ()
    notes: tuple[str, ...] = ()
    latency_usec: _LatencySummary | None = None
    ends: tuple[_EndpointSummary, ...] = ()
    verdict: Verdict | None = None


class Metric(NamedTuple):
    value: float
    unit: str

    @property
    def is_time(self) -> bool:
        return _get_score_sign(self.unit) < 0

    @property
    def log_score(self) -> float:
        """The logarithm of `value`, negated for a time, so that higher is always faster."""
        return _get_score_sign(self.unit) * math.log(self.value)

    @classmethod
    def from_log_score(cls, log_score: float, unit: str) -> Metric:
        return cls(math.exp(_get_score_sign(unit) * log_score), unit)


def get_primary_metric(result: Result | ResultSummary) -> Metric | None:
    """Returns a stream's bandwidth (p50 latency if `rate` is set), or a pingpong's usec/iter."""
    if result.status != "ok":
        return None
    if result.case.get("pattern") != "stream":
        value, unit = result.usec_per_iter, "usec/iter"
    elif result.case.get("rate") and result.latency_usec:
        value, unit = result.latency_usec.p50, LOADED_LATENCY_UNIT
    elif result.mbit_s is None:
        value, unit = result.offered_mbit_s, "Mbit/s offered"
    else:
        value, unit = result.mbit_s, "Mbit/s"
    return Metric(value, unit) if value and value > 0 else None


def compute_scores(result: Result | ResultSummary, metric: Metric) -> Scores:
    """`metric` is the primary metric of `result`. Loss is scored by the share that arrived."""
    p50 = p99 = delivered = None
    if (latency := result.latency_usec) and min(latency.p50, latency.p99) > 0:
        p50 = None if metric.unit == LOADED_LATENCY_UNIT else -math.log(latency.p50)
        p99 = -math.log(latency.p99)
    if result.loss_percent is not None and result.loss_percent < 100:
        delivered = math.log(100 - result.loss_percent)
    return metric.log_score, p50, p99, delivered


def compute_median_offset(result: Result, metric: Metric) -> float:
    """Returns the primary log score minus that of the median repeat, which format 1 reported."""
    if metric.unit == LOADED_LATENCY_UNIT:
        return 0.0
    values = (
        repeat.usec_per_iter if metric.is_time else repeat.mbit_s or repeat.offered_mbit_s
        for repeat in result.repeats
    )
    scores = [Metric(value, metric.unit).log_score for value in values if value and value > 0]
    return metric.log_score - median_low(scores) if scores else 0.0


def _get_score_sign(unit: str) -> int:
    return -1 if unit.startswith("usec") else 1
