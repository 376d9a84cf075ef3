"""Converts raw counts to Mbit/s and usec/iter. These metrics are defined only here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from verbs_cffi.model.case import Case
from verbs_cffi.model.measurement import Repeat


class Traffic(NamedTuple):
    """One thread's traffic in one direction (for a pingpong, in both). Every field is a sum."""

    completed: int = 0
    """Messages of a stream that arrived, or answered round trips of a pingpong."""
    lost: int = 0
    elapsed_ns: int = 0
    """Includes stalls and the waits for lost pings."""
    delay_ns: int = 0
    """By which the flow started after the first of its concurrent flows."""
    stalled_ns: int = 0
    off_cpu_ns: int = 0
    """Of the flow's threads at both endpoints."""
    latency_count: int = 0
    weighted_median_ns: int = 0
    """Under an offered load: each sample's median latency, times its `latency_count`."""


def sum_traffic(parts: Iterable[Traffic]) -> Traffic:
    return Traffic(*map(sum, zip(*parts, strict=True)))


def is_counted(case: Case) -> bool:
    """False for a stream of UC writes without immediate data: neither endpoint sees arrivals."""
    return case.is_reliable or not case.is_stream or case.op != "write"


def is_counted_at_receiver(case: Case) -> bool:
    return case.is_stream and case.uses_device and case.uses_receives and not case.is_reliable


def compute_seconds(flows: Sequence[Traffic], *, is_timed: bool) -> float:
    """Returns the time in which the concurrent `flows` moved their messages."""
    rate = sum(flow.completed / flow.elapsed_ns for flow in flows if flow.elapsed_ns)
    if is_timed and rate and len({flow.elapsed_ns for flow in flows}) > 1:
        return sum(flow.completed for flow in flows) / rate / 1e9
    # From the first start to the last end, because flows that do not overlap inflate a total.
    end_ns = max(flow.delay_ns + flow.elapsed_ns for flow in flows)
    return max(1, end_ns - min(flow.delay_ns for flow in flows)) / 1e9


def build_repeat(case: Case, flows: Sequence[Traffic], qp_count: int, seconds: float) -> Repeat:
    """Aggregates concurrent `flows` with `qp_count` QPs in total."""
    total = sum_traffic(flows)
    # Concurrent round trips overlap, and each counts in full.
    is_pingpong = case.uses_device and not case.is_stream
    iteration_seconds = total.elapsed_ns / 1e9 if is_pingpong else seconds
    payload_bytes, lost = count_bytes(case, total.completed), max(0, total.lost)
    mbit_s, has_arrival_count = payload_bytes * 8 / seconds / 1e6, is_counted(case)
    return Repeat(
        iters=max(1, (total.completed + lost) // qp_count),
        messages=count_messages(case, total.completed + lost),
        bytes=payload_bytes if has_arrival_count else None,
        seconds=seconds,
        lost=lost if has_arrival_count else None,
        mbit_s=mbit_s if has_arrival_count else None,
        usec_per_iter=iteration_seconds / max(1, total.completed) * 1e6,
        offered_mbit_s=None if has_arrival_count else mbit_s,
        p50_usec=total.weighted_median_ns / total.latency_count / 1e3
        if total.latency_count
        else None,
    )


def count_messages(case: Case, iterations: int) -> int:
    return iterations * (2 if case.is_echoed else 1)


def count_bytes(case: Case, iterations: int) -> int:
    return count_messages(case, iterations) * case.size
