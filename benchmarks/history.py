"""Times commands with large inputs: `compare` and `report` on a year of runs, and a long record.

python -m benchmarks.history [--runs 365] [--cases 500] [--rows 10000]

The records are synthetic, with every field that a run writes. Each time is the median of three
commands. The HTML report is timed in headless Chromium until its first chart is drawn.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright
from tabulate import tabulate

from benchmarks.programs import RUNNER
from tests.support import record_factory
from verbs_cffi.model.result import Result

REPEAT_COUNT = 3
CASES_PER_SCENARIO = 50


def generate_results(row_count: int, rng: random.Random) -> Iterator[Result]:
    """Yields alternating stream and pingpong scenarios, each with 10 sizes x 5 QP counts."""
    for index in range(row_count):
        scenario, case_index = divmod(index, CASES_PER_SCENARIO)
        keys = {"qps": 1 << case_index // 10, "size": 64 << case_index % 10}
        noise_factor = rng.gauss(1, 0.005)
        if scenario % 2:
            yield record_factory.make_pingpong_result(
                noise_factor * (2 + keys["size"] / 6000), keys, scenario=f"s{scenario}"
            )
        else:
            mbit_s = noise_factor * 96_000 * keys["size"] / (keys["size"] + 1000)
            yield record_factory.make_stream_result(mbit_s, keys, scenario=f"s{scenario}")


def run_command(*argv: str | Path) -> tuple[float, float]:
    """Returns the seconds and the peak memory in MB."""
    start_time = time.perf_counter()
    child = subprocess.Popen([*RUNNER, *argv], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{argv[0]} exited with status {child.returncode}")
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e6


def measure_command(*argv: str | Path) -> tuple[float, float]:
    seconds, megabytes = zip(*(run_command(*argv) for _ in range(REPEAT_COUNT)), strict=True)
    return statistics.median(seconds), max(megabytes)


def measure_load_seconds(path: Path) -> float:
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(REPEAT_COUNT):
            with browser.new_page() as page:
                start_time = time.perf_counter()
                page.goto(path.as_uri())
                page.wait_for_selector(".chart .trace", state="attached")
                times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def run_benchmarks(
    directory: Path, run_count: int, case_count: int, base_row_count: int
) -> Iterator[tuple[object, ...]]:
    rng = random.Random(1)
    history, report_path = directory / "history", directory / "report.html"
    history.mkdir()
    for day_index in range(run_count):
        record_factory.write_record(
            history / f"{day_index}.jsonl", *generate_results(case_count, rng), day_index=day_index
        )
    current_record = record_factory.write_record(
        directory / "current.jsonl", *generate_results(case_count, rng), day_index=run_count
    )
    history_mb = sum(file.stat().st_size for file in history.iterdir()) / 1e6
    label = f"compare {case_count} cases with {run_count} runs ({history_mb:.0f} MB)"
    yield label, *measure_command("compare", history, current_record), "5 s, 500 MB"
    yield "write the HTML report", *measure_command("report", history, "-o", report_path), ""
    label = f"load the HTML report ({report_path.stat().st_size / 1e6:.1f} MB)"
    yield label, measure_load_seconds(report_path), None, "3 s"

    for row_count in (base_row_count, 2 * base_row_count):
        large_record = record_factory.write_record(
            directory / "long.jsonl", *generate_results(row_count, rng)
        )
        for view in ("table", "markdown", "csv", "junit", "html"):
            target = "2 s" if row_count == base_row_count else "linear"
            yield (
                f"{view} of {row_count} rows",
                *measure_command("report", large_record, "-o", f"{view}:-"),
                target,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=365)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        table_rows = list(
            run_benchmarks(Path(directory), options.runs, options.cases, options.rows)
        )
    print(tabulate(table_rows, ["", "seconds", "peak MB", "target"], floatfmt=("", ".2f", ".0f")))


if __name__ == "__main__":
    main()
