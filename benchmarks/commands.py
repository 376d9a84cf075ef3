"""End-to-end command times: sweeps compared with perftest, and the runner's overheads."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Final

from benchmarks.comparison import ROUND_COUNT, Comparison, measure_medians
from benchmarks.programs import (
    DATA_DEVICE,
    RUNNER,
    Device,
    run_case,
    run_client_server,
    time_command,
)

SIZES: Final = [2 << power for power in range(23)]
TRANSPORTS: Final = ("rc", "uc", "xrc")
WRITE_STREAM_KEYS: Final = {"pattern": "stream", "op": "write", "verify": "none"}
"""`verify: none` because the null device transfers no data."""


def compare_sweeps(null_device: Device) -> Iterator[Comparison]:
    paced_device = null_device._replace(gbit_s=100)
    runs = [run_case(paced_device, **WRITE_STREAM_KEYS, size=SIZES) for _ in range(ROUND_COUNT)]
    seconds = median(run.seconds for run in runs)
    peer_cost = _time_perftest(paced_device, "-a")
    yield Comparison(
        "23 sizes paced to 100 Gbit/s", "s", seconds, "`ib_write_bw -a`", peer_cost, 20
    )
    rows = [row for run in runs for row in run.rows if row["case"]["size"] >= 4096]
    max_error_percent = max(abs(row["mbit_s"] / 1e3 - 100) for row in rows)
    yield Comparison("Maximum rate error at 4 KiB and above", "%", max_error_percent, "limit", 1, 1)

    run_fixed_count = partial(
        run_case, null_device, **WRITE_STREAM_KEYS, size=SIZES, iters=5000, repeat=1
    )
    cost, peer_cost = measure_medians(
        lambda: run_fixed_count().seconds, lambda: _time_perftest(null_device, "-a")
    )
    yield Comparison("23 sizes x 5,000 writes", "s", cost, "`ib_write_bw -a`", peer_cost, 20)
    (cost,) = measure_medians(lambda: run_fixed_count(transport=TRANSPORTS).seconds)
    points = [("-c", transport.upper(), "-s", size) for transport in TRANSPORTS for size in SIZES]
    peer_cost = sum(_time_perftest(null_device, *point) for point in points)
    yield Comparison(
        "RC, UC and XRC x 23 sizes x 5,000", "s", cost, "one process pair per case", peer_cost, 100
    )


def measure_overheads(_null_device: Device) -> Iterator[Comparison]:
    def time_cases(case_count: int) -> float:
        return run_case(
            DATA_DEVICE, size=f"1..{case_count} +1", iters=1, repeat=1, warmup=0
        ).seconds

    seconds_for_1, seconds_for_1001 = measure_medians(
        partial(time_cases, 1), partial(time_cases, 1001)
    )
    yield Comparison(
        "Each additional case, verified", "ms", seconds_for_1001 - seconds_for_1, "limit", 2, 1
    )
    yield Comparison("Start to first row, and exit", "s", seconds_for_1, "limit", 0.2, 1)
    with tempfile.TemporaryDirectory() as directory:
        for case_count in 10_000, 100_000:
            (seconds,) = measure_medians(
                partial(time_command, _build_dry_run_command(Path(directory), case_count))
            )
            yield Comparison(f"`--dry-run` of {case_count:,} cases", "s", seconds, "limit", 2, 1)
        record = _create_record(Path(directory), 10_000)
        for view in "txt", "md", "csv", "xml", "html":
            output = [] if view == "txt" else ["-o", f"{directory}/report.{view}"]
            (seconds,) = measure_medians(
                partial(time_command, [*RUNNER, "report", str(record), *output])
            )
            name = "the table" if view == "txt" else f".{view}"
            yield Comparison(f"Report of 10,000 rows, as {name}", "s", seconds, "limit", 2, 1)


def measure_worker_memory(null_device: Device) -> Iterator[Comparison]:
    short_run_mb, long_run_mb = (
        _measure_peak_megabytes(null_device, iters) for iters in (10**4, 10**9)
    )
    yield Comparison(
        "Worker memory at 10^9 messages", "MB", long_run_mb, "at 10^4", short_run_mb, 0.98
    )
    yield Comparison("Worker memory at 10^9 messages", "MB", long_run_mb, "limit", 30, 1)


def _time_perftest(device: Device, *flags: object) -> float:
    return run_client_server(["ib_write_bw", "-F", *flags], device.build_environment())[1]


def _build_dry_run_command(directory: Path, case_count: int) -> list[str]:
    sweep = {
        "size": f"1..{case_count // 100} +1",
        "qps": "1..25 +1",
        "transport": [*TRANSPORTS, "ud"],
    }
    (directory / "many.yaml").write_text(json.dumps(sweep))
    return [*RUNNER, str(directory / "many.yaml"), "--dry-run"]


def _create_record(directory: Path, case_count: int) -> Path:
    record = directory / "many.jsonl"
    run_case(DATA_DEVICE, "-o", str(record), size=f"1..{case_count} +1", iters=2)
    return record


def _measure_peak_megabytes(null_device: Device, iters: int) -> float:
    with tempfile.NamedTemporaryFile("r") as peak_file:
        hosts = {"server": {}, "client": {"command": ["time", "-f", "%M", "-o", peak_file.name]}}
        run_case(null_device, **WRITE_STREAM_KEYS, size=8, iters=iters, repeat=1, hosts=hosts)
        return int(peak_file.read()) * 1024 / 1e6
