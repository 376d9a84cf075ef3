"""A row of the benchmark table, and interleaved measurement of its values."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Final, NamedTuple

ROUND_COUNT: Final = 5
PARITY_ROUND_COUNT: Final = 15
"""For parity cases, where a variable core-to-core cache latency dominates the cost."""


class Comparison(NamedTuple):
    """`cost` and `peer_cost` are lower-is-better, so `ratio` is the factor of improvement."""

    label: str
    unit: str
    cost: float
    peer: str
    peer_cost: float
    target: float

    @property
    def ratio(self) -> float:
        return self.peer_cost / self.cost

    @property
    def is_met(self) -> bool:
        return round(self.ratio, 2) >= self.target

    def format_cells(self) -> tuple[str, ...]:
        cost, peer_cost = (
            f"{_format_number(value)} {self.unit}" for value in (self.cost, self.peer_cost)
        )
        verdict = "met" if self.is_met else "MISSED"
        ratio, target = f"{self.ratio:.2f}", f"{self.target:g}"
        return self.label, cost, self.peer, peer_cost, ratio, target, verdict


def measure_minimums(
    *benchmarks: Callable[[], float], round_count: int = ROUND_COUNT
) -> list[float]:
    """Returns each benchmark's minimum: other VMs on the host can double a loop's cost."""
    return list(map(min, _measure_interleaved(benchmarks, round_count)))


def measure_medians(*benchmarks: Callable[[], float]) -> list[float]:
    return list(map(median, _measure_interleaved(benchmarks, ROUND_COUNT)))


def _measure_interleaved(
    benchmarks: Sequence[Callable[[], float]], round_count: int
) -> Iterator[tuple[float, ...]]:
    """Returns each benchmark's values. Interleaving exposes all to the same CPU speed drift."""
    return zip(
        *([benchmark() for benchmark in benchmarks] for _ in range(round_count)), strict=True
    )


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
