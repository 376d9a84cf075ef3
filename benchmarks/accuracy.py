"""`python -m benchmarks.accuracy`: default runs against long runs, on faulty emulated links.

Each default run has a limit that the long runs miss by 20%, and must never pass. Its confidence
interval must cover a long run's figure in 90% of all pairs of a default and a long run. There are
several long runs because on a lossy link each is itself off by up to 20%.
"""

import argparse
import sys
from statistics import fmean
from typing import Any, NamedTuple

from tabulate import tabulate

import verbs_cffi
from verbs_cffi.model.result import Result

MIN_COVERAGE = 0.9
LIMIT_SHORTFALL = 0.2
REFERENCE_COUNT = 3


class Link(NamedTuple):
    name: str
    loss: str = "0%"
    environment: dict[str, str] = {}  # noqa: RUF012


def build_stalling_link(length_ms: int, period_ms: int) -> Link:
    environment = {
        "EMU0_DISTURBANCE_LENGTH_NS": str(length_ms * 10**6),
        "EMU0_DISTURBANCE_PERIOD_NS": str(period_ms * 10**6),
    }
    return Link(f"{length_ms} ms stall every {period_ms} ms", environment=environment)


LINKS = (
    *(Link(f"{loss} loss", loss) for loss in ("0.1%", "0.5%", "1%", "2%")),
    build_stalling_link(20, 100),
    build_stalling_link(67, 250),
)


def measure_link(link: Link, seed: int, **keys: Any) -> tuple[Result, bool]:
    """Returns the row, and whether the run passed. The hosts' names seed the packet loss."""
    hosts = {f"{role}{seed}": {"env": link.environment} for role in ("server", "client")}
    emulator = {"rate": "10Gbit/s", "delay": "5us", "loss": link.loss}
    scenario = {"pattern": "stream", "op": "write", "size": "64KiB", "emulator": emulator, **keys}
    record = verbs_cffi.run_scenarios({"hosts": hosts, "scenarios": {"accuracy": scenario}})
    return record.results[0], record.passed


def evaluate_link(link: Link, run_count: int, reference_seconds: float) -> dict[str, Any]:
    references = [
        measure_link(link, run_count + index, duration=f"{reference_seconds}s")[0].mbit_s or 0.0
        for index in range(1, REFERENCE_COUNT + 1)
    ]
    expect = {"bandwidth": {"min": f"{fmean(references) / (1 - LIMIT_SHORTFALL):.0f}Mbit/s"}}
    runs = [measure_link(link, seed, expect=expect) for seed in range(1, run_count + 1)]
    figures = [(row.mbit_s or 0.0, row.spread_percent or 0.0) for row, _ in runs]
    coverage = fmean(
        abs(mbit_s - reference) <= mbit_s * spread / 100
        for mbit_s, spread in figures
        for reference in references
    )
    pass_count = sum(has_passed for _, has_passed in runs)
    return {
        "link": link.name,
        "long runs Mbit/s": f"{min(references):.0f} to {max(references):.0f}",
        "mean Mbit/s": round(sum(mbit_s for mbit_s, _ in figures) / run_count),
        "mean spread %": round(sum(spread for _, spread in figures) / run_count, 1),
        "covered": f"{coverage:.0%}",
        "passed": pass_count,
        "CPU-limited": sum(row.is_cpu_limited for row, _ in runs),
        "target met": coverage >= MIN_COVERAGE and not pass_count,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="default runs for each link")
    parser.add_argument("--reference-seconds", type=float, default=10.0)
    options = parser.parse_args()
    rows = [evaluate_link(link, options.runs, options.reference_seconds) for link in LINKS]
    print(tabulate(rows, headers="keys"))
    print("emulated: these results test the method, and say nothing about a NIC.")
    return 0 if all(row["target met"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
