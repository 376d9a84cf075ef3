"""Measures the coordinator's CPU time and memory per flow, by cluster size.

python -m benchmarks.scaling [--workers 8 32 128]

Each size is a complete all_pairs command on the emulator, including its record and table, with five
repeats of one message per flow. All pairs of a round run concurrently, as they do on NICs. Worker
time and import time are excluded.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tabulate import tabulate

from verbs_cffi.cli import run
from verbs_cffi.coordinator.fabric import cpu_contention

SCENARIO = """\
hosts: {{"node[1-{worker_count}]": {{}}}}
scenarios:
  fabric: {{topology: all_pairs, pattern: stream, op: write, size: 64, iters: 1, timeout: 60s}}
"""
PROJECTED_HOSTS = 1024


def get_peak_rss_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def measure_coordinator(worker_count: int) -> tuple[float, int]:
    """Returns the CPU seconds and the bytes that the command added to this process."""
    importlib.import_module("ClusterShell.NodeSet")
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(cpu_contention, "get_max_emulated_pairs", return_value=worker_count),
        contextlib.redirect_stdout(io.StringIO()) as table,
    ):
        scenario = Path(directory, "fabric.yaml")
        scenario.write_text(SCENARIO.format(worker_count=worker_count))
        seconds, memory_bytes = time.process_time(), get_peak_rss_bytes()
        status = run.main([str(scenario), "--device", "emu0", "-o", f"{directory}/fabric.jsonl"])
        cost = time.process_time() - seconds, get_peak_rss_bytes() - memory_bytes
    if status:
        raise RuntimeError(table.getvalue())
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 32, 128])
    rows = []
    for worker_count in parser.parse_args().workers:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, memory_bytes = executor.submit(measure_coordinator, worker_count).result()
        flow_count = worker_count * (worker_count - 1)
        rows.append(
            [
                worker_count,
                flow_count,
                seconds,
                1e3 * seconds / flow_count,
                memory_bytes / flow_count / 1e3,
            ]
        )
    headers = ["workers", "flows", "CPU s", "CPU ms per flow", "kB per flow"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    flow_count, (*_, milliseconds, kilobytes) = PROJECTED_HOSTS * (PROJECTED_HOSTS - 1), rows[-1]
    print(
        f"\nAt the last row's rates, {PROJECTED_HOSTS:,} hosts ({flow_count:,} flows) take"
        f" {flow_count * milliseconds / 6e4:.0f} CPU minutes"
        f" and {flow_count * kilobytes / 1e6:.1f} GB."
    )


if __name__ == "__main__":
    main()
