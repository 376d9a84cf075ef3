"""Formats the summary lines that rdma-core's programs print after a run."""

from verbs_cffi.model.sample import Histogram, Sample


def compute_elapsed_ns(sample: Sample, is_initiator: bool, wall_ns: int) -> float:
    """A responder times the rounds after the first pings, and extrapolates to all rounds."""
    if is_initiator:
        return sample.sent.last_ns - sample.sent.first_ns
    received = sample.received
    timed_count = received.count - received.first_count
    if timed_count < received.first_count or not received.first_count:  # too few to extrapolate
        return wall_ns
    return (received.last_ns - received.first_ns) * received.count / timed_count


def format_rate_lines(size: int, iters: int, elapsed_ns: float) -> list[str]:
    payload, usec = 2 * size * iters, max(elapsed_ns, 1) / 1e3
    return [
        f"{payload} bytes in {usec / 1e6:.2f} seconds = {payload * 8 / usec:.2f} Mbit/sec",
        f"{iters} iters in {usec / 1e6:.2f} seconds = {usec / iters:.2f} usec/iter",
    ]


def format_gap_lines(gaps: Histogram) -> list[str]:
    statistics = {"Max": gaps.max, "Min": gaps.min, "Average": f"{gaps.sum / gaps.count:f}"}
    return [
        f"{name} receive completion clock cycles = {value}" for name, value in statistics.items()
    ]
