"""The full forms of the tests in tests/faults. docs/reliability.md has the method and results.

python -m benchmarks.faults campaign [--rounds 7] [--seed 1] [--only GROUP]
python -m benchmarks.faults cases [--count 3000] [--seed 1]
python -m benchmarks.faults soak [--count 10000]
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from tests.faults import campaign, case_generator, soak

CASES_PER_RUN = 100


def run_campaign(options: argparse.Namespace, directory: Path) -> Iterator[str]:
    fault_counts: Counter[str] = Counter()
    overruns = []
    for seed in range(options.seed, options.seed + options.rounds):
        for group in options.only or campaign.GENERATOR_BY_GROUP:
            fault_runs, violations = campaign.run_group(group, seed, directory, is_full=True)
            for fault_run in fault_runs:
                fault_counts.update(fault_run.fault_types)
                overruns += [overrun for overrun in fault_run.timeout_overruns if overrun > 0]
            yield from violations
    rows = [*fault_counts.items(), ("all", fault_counts.total())]
    print(tabulate(rows, ["fault", "count"], "github"))
    if overruns:
        median, maximum = statistics.median(overruns), max(overruns)
        print(f"timeout overrun: median {median:.2f} s, maximum {maximum:.2f} s")


def run_random_cases(options: argparse.Namespace, directory: Path) -> Iterator[str]:
    seeds = range(options.seed, options.seed + options.count)
    for batch in itertools.batched(seeds, CASES_PER_RUN, strict=False):
        yield from case_generator.run_random_cases(directory, batch)


def run_soak(options: argparse.Namespace, directory: Path) -> Iterator[str]:
    early_usage, final_usage = soak.measure_usage(directory, options.count)
    rows = [(name, *early_usage[name], *final_usage[name]) for name in early_usage]
    print(tabulate(rows, ["", "KiB", "descriptors", "KiB at the end", "descriptors"], "github"))
    yield from soak.find_leaks(early_usage, final_usage, options.count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    subparsers = parser.add_subparsers(required=True)
    campaign_parser, cases_parser, soak_parser = map(
        subparsers.add_parser, ("campaign", "cases", "soak")
    )
    campaign_parser.set_defaults(run_subcommand=run_campaign)
    campaign_parser.add_argument("--rounds", type=int, default=7)
    campaign_parser.add_argument("--only", action="append", choices=campaign.GENERATOR_BY_GROUP)
    cases_parser.set_defaults(run_subcommand=run_random_cases)
    cases_parser.add_argument("--count", type=int, default=3000)
    soak_parser.set_defaults(run_subcommand=run_soak)
    soak_parser.add_argument("--count", type=int, default=10_000)
    for subparser in (campaign_parser, cases_parser):
        subparser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    start_time, violation_count = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as directory:
        for violation in options.run_subcommand(options, Path(directory)):
            violation_count += 1
            print(violation, flush=True)
    print(f"{violation_count} violations in {time.monotonic() - start_time:.0f} s")
    return bool(violation_count)


if __name__ == "__main__":
    sys.exit(main())
