"""`python -m benchmarks [GROUP...]`: compares each benchmark with its peer tool or limit."""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tabulate import tabulate

from benchmarks import (
    bindings,
    commands,
    instructions,
    loops,
    mlx5,
    mlx5_instructions,
    shared_memory,
    vendor_transports,
)
from benchmarks.comparison import Comparison
from benchmarks.programs import NULL_DEVICE, Device

GROUPS: dict[str, Callable[[Device], Iterator[Comparison]]] = {
    "mlx5-single": mlx5.compare_single_posts,
    "mlx5-lists": mlx5.compare_post_lists,
    "mlx5-instructions": mlx5_instructions.compare_instruction_counts,
    "dc-srd": vendor_transports.compare_message_rates,
    "rate": loops.compare_message_rates,
    "instructions": instructions.compare_instruction_counts,
    "parity": loops.compare_parity_cases,
    "sweeps": commands.compare_sweeps,
    "overhead": commands.measure_overheads,
    "memory": commands.measure_worker_memory,
    "bindings": bindings.compare_bindings,
    "emulator": shared_memory.compare_emulator,
}
EXTRA_PROGRAMS = {
    "mlx5-instructions": "valgrind",
    "instructions": "valgrind",
    "memory": "time",
    "emulator": "ucx_perftest",
}
"""Programs that a group requires in addition to those that `scripts/test` installs."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of: {', '.join(GROUPS)}")
    parser.add_argument(
        "--null",
        nargs=2,
        metavar=("LIBRARY", "DEVICE"),
        help="preload this null device instead of the emulator's null profile",
    )
    options = parser.parse_args()
    if unknown_groups := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown_groups))}")
    groups = options.groups or list(GROUPS)
    required_programs = [EXTRA_PROGRAMS.get(group, "ib_write_bw") for group in groups]
    if missing_programs := sorted(
        {program for program in required_programs if not shutil.which(program)}
    ):
        install_hint = "the Debian packages are perftest, time, ucx-utils and valgrind"
        parser.error(f"not installed: {', '.join(missing_programs)}; {install_hint}")
    null_device = (
        Device(options.null[1], Path(options.null[0]).resolve()) if options.null else NULL_DEVICE
    )
    comparisons = []
    for group in groups:
        for comparison in GROUPS[group](null_device):
            print(comparison.label, file=sys.stderr)
            comparisons.append(comparison)
    headers = ("Benchmark", "verbs-cffi", "Peer", "Peer cost", "Ratio", "Target", "")
    rows = [comparison.format_cells() for comparison in comparisons]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    print("\nNo NIC was used: the devices are software, so the results are specific to this host.")
    return 0 if all(comparison.is_met for comparison in comparisons) else 1


sys.exit(main())
