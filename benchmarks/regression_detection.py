"""Measures the false positive and detection rates of the regression check.

python -m benchmarks.regression_detection [GROUP...] [--seeds 100] [--first-seed 1000] [--runs N]

Simulated groups use fixed seeds. In an emulated group each run is a complete command, and the
machine should be otherwise idle.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from benchmarks import regression_simulation as simulation
from benchmarks.programs import RUNNER
from verbs_cffi.model.result import Record
from verbs_cffi.results.outcome import decide_outcome
from verbs_cffi.results.record import read

HISTORY_RUN_COUNT = 10
PACED_STREAM = "{pattern: stream, op: write, size: 64KiB, emulator: {rate: 10Gbit/s}}"
PACED_STREAMS = (
    "{pattern: stream, op: [write, read], size: [64KiB, 512KiB], emulator: {rate: 10Gbit/s}}"
)
UNPACED_STREAMS = "{pattern: stream, op: write, size: [4KiB, 64KiB, 512KiB], emulator: {}}"
PERIODIC_SLOWDOWN = {
    "EMU0_DISTURBANCE_PERIOD_NS": "100000000",
    "EMU0_DISTURBANCE_LENGTH_NS": "50000000",
    "EMU0_DISTURBANCE_RATE_PERCENT": "70",
}

type Line = tuple[str, str, str]
"""The situation, the result and the target."""


def format_share(flags: Sequence[object]) -> str:
    count = sum(map(bool, flags))
    return f"{count} of {len(flags)} ({count / len(flags):.1%})"


def measure_large_regression(seeds: range) -> Iterator[Line]:
    histories = [simulation.simulate_large_regression(random.Random(seed)) for seed in seeds]
    passes = [not is_flagged for flags in histories for is_flagged in flags]
    yield "20% regression: runs that do not flag it", format_share(passes), "none"


def measure_small_step(seeds: range) -> Iterator[Line]:
    for length in (1, 2, 5, 30):
        rngs = (random.Random(f"{seed} {length}") for seed in seeds)
        detected, kept = zip(
            *(simulation.simulate_small_step(r, length) for r in rngs), strict=True
        )
        yield f"6% step after {length} runs: flagged within 3 runs", format_share(detected), "95%"
        yield "  and in every later run, up to the 12th", format_share(kept), "95%"


def measure_no_change(seeds: range) -> Iterator[Line]:
    histories = [simulation.simulate_no_change(random.Random(seed), 50) for seed in seeds]
    for first, last in ((1, 1), (2, 5), (1, 50)):
        statuses = [status for history in histories for status in history[first - 1 : last]]
        situation = f"no change, after {first} to {last} runs: non-zero exit"
        yield situation, format_share(statuses), "at most 2%"


def run_scenario(
    directory: Path, scenario: str, *options: str | Path, variables: dict[str, str] | None = None
) -> Record:
    scenario_path, record_path = directory / "scenario.yaml", directory / "run.jsonl"
    scenario_path.write_text(scenario)
    record_path.unlink(missing_ok=True)
    completed = subprocess.run(
        [*RUNNER, scenario_path, "-o", record_path, *options],
        capture_output=True,
        text=True,
        env=os.environ | (variables or {}),
    )
    record = read(record_path) if record_path.exists() else None
    if not record or any(row.status != "ok" for row in record.results):
        sys.exit(completed.stdout + completed.stderr)
    assert completed.returncode == decide_outcome(record).exit_status
    return record


def run_against_baseline(
    directory: Path, scenario: str, run_count: int, variables: dict[str, str] | None = None
) -> list[int]:
    """Returns the exit statuses. `variables` do not apply to the baseline."""
    baseline = directory / "baseline.jsonl"
    run_scenario(directory, scenario, "-o", baseline)
    records = (
        run_scenario(directory, scenario, "--baseline", baseline, variables=variables)
        for _ in range(run_count)
    )
    return [decide_outcome(record).exit_status for record in records]


def measure_periodic_slowdown(directory: Path, run_count: int | None) -> Iterator[Line]:
    statuses = run_against_baseline(directory, PACED_STREAM, run_count or 20, PERIODIC_SLOWDOWN)
    situation = "30% slower for every other 50 ms: exit 0"
    yield situation, format_share([status == 0 for status in statuses]), "none"


def measure_paced_link(directory: Path, run_count: int | None) -> Iterator[Line]:
    statuses = run_against_baseline(directory, PACED_STREAMS, run_count or 50)
    yield "unchanged paced link: non-zero exit", format_share(statuses), "at most 2%"


def measure_unpaced_link(directory: Path, run_count: int | None) -> Iterator[Line]:
    records = [
        run_scenario(directory, UNPACED_STREAMS, "--history", directory / "history")
        for _ in range(HISTORY_RUN_COUNT + (run_count or 50))
    ][HISTORY_RUN_COUNT:]
    kinds = [{row.verdict.kind for row in record.results if row.verdict} for record in records]
    for kind, target in (("slower", "at most 2%"), ("inconclusive", "")):
        situation = f"unchanged unpaced link: runs with a case {kind}"
        yield situation, format_share([kind in run_kinds for run_kinds in kinds]), target


SIMULATED_GROUPS = {
    "large-regression": measure_large_regression,
    "small-step": measure_small_step,
    "no-change": measure_no_change,
}
EMULATED_GROUPS = {
    "periodic": measure_periodic_slowdown,
    "paced": measure_paced_link,
    "unpaced": measure_unpaced_link,
}


def main() -> None:
    group_names = [*SIMULATED_GROUPS, *EMULATED_GROUPS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", choices=group_names, help="default: all")
    parser.add_argument("--seeds", type=int, default=100, help="histories per simulated line")
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--runs", type=int, help="runs per emulated line (default: 20 or 50)")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    lines: list[Line] = []
    for name in options.groups or group_names:
        if name in SIMULATED_GROUPS:
            lines += SIMULATED_GROUPS[name](seeds)
        else:
            with tempfile.TemporaryDirectory() as directory:
                lines += EMULATED_GROUPS[name](Path(directory), options.runs)
    print(tabulate(lines, ("situation", "result", "target")))


if __name__ == "__main__":
    main()
