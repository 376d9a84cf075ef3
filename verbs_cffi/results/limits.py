"""Checks a result against the `expect` limits of its scenario."""

import math
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from msgspec.structs import replace

from verbs_cffi.model.job import Limit, MetricName
from verbs_cffi.model.keys import Unit
from verbs_cffi.model.result import Result
from verbs_cffi.model.units import EXACT_DIGITS, format_quantity

_PRECISE_SPREAD_PERCENT: Final = 1
"""With a confidence interval up to this wide, the measured value alone decides."""
_MAX_UNCERTAIN_MISS: Final = 0.1
"""A value that misses its bound by a larger fraction is a miss, however wide its interval is."""

# By metric: the result field, the unit of the limit, and the factor from field to limit unit.
_METRIC_FIELDS: Final[dict[MetricName, tuple[str, Unit | None, float]]] = {
    "bandwidth": ("mbit_s", "bit/s", 1e6),
    "line_rate": ("line_rate_percent", "percent", 1),
    "message_rate": ("messages_per_s", "message/s", 1),
    "loss": ("loss_percent", "percent", 1),
    "latency": ("latency_usec.mean", "seconds", 1e-6),
    "p50": ("latency_usec.p50", "seconds", 1e-6),
    "p99": ("latency_usec.p99", "seconds", 1e-6),
    "p999": ("latency_usec.p999", "seconds", 1e-6),
    "stall": ("stall_seconds", "seconds", 1),
    "retransmits": ("retransmits", None, 1),
    "link_rate": ("link_mbit_s", "bit/s", 1e6),
}
_THROUGHPUT_METRICS: Final = ("bandwidth", "line_rate", "message_rate")
_LATENCY_METRICS: Final = ("latency", "p50", "p99", "p999")


class _Finding(NamedTuple):
    text: str
    is_miss: bool
    """False if the data cannot tell."""


def apply_limits(result: Result, limits: Iterable[Limit]) -> Result:
    """Returns `result` with `missed` set and `inconclusive` extended. It is idempotent."""
    findings = [finding for limit in limits for finding in _check_limit(result, limit)]
    undecided = (finding.text for finding in findings if not finding.is_miss)
    return replace(
        result,
        missed=tuple(finding.text for finding in findings if finding.is_miss),
        inconclusive=tuple(dict.fromkeys([*result.inconclusive, *undecided])),
    )


def is_cpu_suspected(result: Result) -> bool:
    """Whether a descheduled thread, and not the link, may have made `result` slow."""
    return result.is_cpu_limited and not result.retransmits


def _check_limit(result: Result, limit: Limit) -> Iterator[_Finding]:
    value = _get_measured_value(result, limit.metric)
    if value is None:
        yield _Finding(_describe_unmeasured_metric(limit), is_miss=True)
        return
    for bound, is_minimum in ((limit.min, True), (limit.max, False)):
        if bound is not None:
            yield from _check_bound(result, limit.metric, value, bound, is_minimum)


def _check_bound(
    result: Result, metric: MetricName, value: float, bound: float, is_minimum: bool
) -> Iterator[_Finding]:
    is_met = math.isclose(value, bound, rel_tol=1e-12) or (value > bound) == is_minimum
    spread_percent = _get_spread_percent(result, metric)
    is_in_interval = bound > 0 and abs(value - bound) < value * spread_percent / 100
    if is_met and not is_in_interval:
        return
    relation = "meets" if is_met else "is below" if is_minimum else "is above"
    value_text, bound_text = _format_distinctly(value, bound, _METRIC_FIELDS[metric][1])
    bound_name = "minimum" if is_minimum else "maximum"
    text = f"{metric} {value_text} {relation} the {bound_name} of {bound_text}"
    if is_in_interval and (is_met or abs(value - bound) <= _MAX_UNCERTAIN_MISS * bound):
        reason = f"that bound is inside the 95% confidence interval of +/-{spread_percent:.1f}%"
        yield _Finding(f"{text}, but {reason}; raise duration", is_miss=False)
    elif is_cpu_suspected(result) and _is_met_with_more_cpu(result, metric, value, bound):
        reason = "a worker thread was off its CPU; stop other work on the hosts"
        yield _Finding(f"{text}, but {reason}", is_miss=False)
    else:
        yield _Finding(text, is_miss=True)


def _get_measured_value(result: Result, metric: MetricName) -> float | None:
    path, _, scale = _METRIC_FIELDS[metric]
    value: object = result
    for field in ("usec_per_iter" if _is_round_trip_mean(result, metric) else path).split("."):
        value = getattr(value, field, None)
    return value * scale if isinstance(value, int | float) else None


def _is_round_trip_mean(result: Result, metric: MetricName) -> bool:
    """A pingpong's latency is its usec/iter. A stream's usec/iter is not a latency."""
    return metric == "latency" and result.case.get("pattern") != "stream"


def _get_spread_percent(result: Result, metric: MetricName) -> float:
    """Returns 0 if `metric` has no confidence interval, or a narrow one."""
    has_interval = metric in _THROUGHPUT_METRICS or _is_round_trip_mean(result, metric)
    spread_percent = result.spread_percent or 0
    return spread_percent if has_interval and spread_percent > _PRECISE_SPREAD_PERCENT else 0


def _is_met_with_more_cpu(result: Result, metric: MetricName, value: float, bound: float) -> bool:
    """Whether the missed `bound` is possible on this link if no thread is descheduled."""
    if metric in _THROUGHPUT_METRICS:
        percent = result.line_rate_percent
        return value < bound <= (100 * value / percent if percent else math.inf)
    if metric in _LATENCY_METRICS:
        return (result.latency_usec.min * 1e-6 if result.latency_usec else 0) <= bound < value
    return metric == "stall" and bound < value


def _describe_unmeasured_metric(limit: Limit) -> str:
    unit = _METRIC_FIELDS[limit.metric][1]
    expected = (
        f"{relation} {_format_value(bound, unit)}"
        for relation, bound in (("at least", limit.min), ("at most", limit.max))
        if bound is not None
    )
    return f"{limit.metric} was not measured, but must be {' and '.join(expected)}"


def _format_distinctly(value: float, bound: float, unit: Unit | None) -> tuple[str, str]:
    """Gives `value` as many digits as it needs to differ from `bound`."""
    bound_text = _format_value(bound, unit)
    candidates = (_format_value(value, unit, digits) for digits in range(4, EXACT_DIGITS + 1))
    return next((text for text in candidates if text != bound_text), bound_text), bound_text


def _format_value(value: float, unit: Unit | None, digits: int = EXACT_DIGITS) -> str:
    return format_quantity(value, unit, digits) if unit else f"{value:.{EXACT_DIGITS}g}"
