"""Soak test: compares each process's memory and descriptor count early and late in a long run."""

import json
import os
import subprocess
import time
from pathlib import Path

from tests.support.runs import RUNNER

CASE_VARIANTS = [
    {"transport": "rc", "op": "write", "memory": "host", "threads": 2},
    {"transport": "xrc", "op": "read", "events": True},
    {"transport": "uc", "op": "write_imm", "emulator": {"delay": "1us"}},
    {"transport": "ud", "srq": True, "verify": "every"},
    {"transport": "rc", "connect": "rdma_cm", "new_send": True},
]
PATTERNS = ["pingpong", "stream"]
IDLE_SECONDS = 1.0
MAX_GROWTH_KIB = 1024
"""Total heap growth that is allowed in each process."""
MAX_KIB_PER_ROW = 8
"""Additional growth allowed in the runner, which retains each row for the final outputs."""


def measure_usage(directory, case_count):
    """Returns (KiB, descriptors) by process after a tenth of the cases, and after the last."""
    (directory / "soak.yaml").write_text(json.dumps(_build_scenario(case_count)))
    os.mkfifo(directory / "soak.jsonl")
    command = [*RUNNER, "soak.yaml", "--device", "emu0", "-o", "soak.jsonl"]
    readings, ok_row_count = [], 0
    with (
        subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as runner,
        (directory / "soak.jsonl").open() as lines,
    ):
        for row in map(json.loads, lines):
            ok_row_count += row.get("status") == "ok"
            if row.get("scenario", "").startswith("before"):
                time.sleep(IDLE_SECONDS / 2)
                readings.append(_read_usage_by_process(runner.pid))
    assert (runner.returncode, ok_row_count) == (0, case_count + 4)
    return readings


def find_leaks(early_usage, final_usage, case_count):
    for name, (kib, descriptor_count) in early_usage.items():
        allowed_kib = MAX_GROWTH_KIB + MAX_KIB_PER_ROW * case_count * (name == "runner")
        if final_usage[name][0] > kib + allowed_kib or final_usage[name][1] > descriptor_count:
            yield f"{name}: (KiB, descriptors) grew from {early_usage[name]} to {final_usage[name]}"


def _build_scenario(case_count):
    """Both readings are taken during an identical idle case, so that they are comparable."""
    size_count = case_count // len(CASE_VARIANTS) // len(PATTERNS)
    idle_case = {"duration": IDLE_SECONDS, "events": True, "pattern": "stream", "rate": "100/s"}
    scenarios = {}
    size_ranges = {
        "early": f"1..{size_count // 10}",
        "late": f"{size_count // 10 + 1}..{size_count}",
    }
    for name, sizes in size_ranges.items():
        scenarios[name] = {"size": f"{sizes} +1", "pattern": PATTERNS, "include": CASE_VARIANTS}
        scenarios |= {f"before {name} idle": {}, f"{name} idle": idle_case}
    defaults = {"iters": 3, "warmup": 0, "repeat": 1, "rx_depth": 8, "tx_depth": 8}
    return {"defaults": defaults, "scenarios": scenarios}


def _read_usage_by_process(runner_pid):
    worker_pids = Path(f"/proc/{runner_pid}/task/{runner_pid}/children").read_text().split()
    pids = dict(zip(("runner", "server", "client"), (runner_pid, *worker_pids), strict=True))
    return {name: _read_usage(Path(f"/proc/{pid}")) for name, pid in pids.items()}


def _read_usage(proc_directory):
    """Counts only private memory: the emulator's fixed-size shared tables fault in gradually."""
    lines = (proc_directory / "status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status["RssAnon"].split()[0]), len(list((proc_directory / "fd").iterdir()))
