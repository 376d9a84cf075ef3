"""Runs a list of steps in one runner process, and checks the invariants that hold for any fault."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.faults.injectors import HOSTS, Step
from tests.faults.oracle import find_row_violations
from tests.support.runs import RUNNER, read_record

PROXY_COMMAND = [sys.executable, "-IS", str(Path(__file__).with_name("fault_proxy.py"))]
TIMEOUT_TOLERANCE_SECONDS = 2.5
"""Scheduling delay that may be added to a timeout before it counts as a hang."""
HANG_TIMEOUT = 30
LAZY_DESCRIPTOR_COUNT = 6
"""Descriptors that libraries such as librdmacm open on first use and never close."""
MOUNT_PRIVATE_SHM = "mount --bind shm /dev/shm"


def find_processes(directory):
    """Returns the PIDs whose working directory is `directory`; a run's children inherit it."""
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (entry / "cwd").readlink() == directory.resolve():
                pids.append(int(entry.name))
    return pids


def kill_leaked_processes(directory):
    """Kills the processes in `directory` that do not exit in time, and returns their PIDs."""
    deadline = time.monotonic() + TIMEOUT_TOLERANCE_SECONDS
    while (leaked_pids := find_processes(directory)) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in leaked_pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return leaked_pids


@dataclass
class FaultRun:
    steps: list[Step]
    condition: str = ""
    """The name of a fault that lasts for the whole run; `shell_command` and `options` cause it."""
    shell_command: str = 'exec "$@"'
    """Starts the runner, as root of a user and mount namespace."""
    options: tuple = ()
    expected_stderr: str = ""
    """If set, the run must fail and its stderr must contain this text."""
    is_table_expected: bool = True
    timeout_overruns: list[float] = field(default_factory=list)
    """For each killed or stopped worker, the seconds from the timeout until its row was written."""

    @property
    def fault_types(self):
        return list(filter(None, (self.condition, *(step.fault_type for step in self.steps))))

    def run(self, directory):
        """Executes the steps in `directory`, and returns the invariant violations."""
        self._directory = directory
        scenario_files = self._write_input_files()
        script = f"{MOUNT_PRIVATE_SHM}; {self.shell_command}"
        unshare_command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script]
        command = [*RUNNER, *scenario_files, "--device", "emu0", "-o", "run.jsonl", *self.options]
        with (directory / "stdout").open("w") as stdout, (directory / "stderr").open("w") as stderr:
            runner = subprocess.Popen(
                [*unshare_command, "sh", *command],
                cwd=directory,
                # Workers restart hundreds of times, so enable the bytecode cache.
                env=os.environ | {"TMPDIR": str(directory / "tmp"), "PYTHONDONTWRITEBYTECODE": ""},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        self._row_times = self._wait_for_runner(runner)
        self._rows = read_record(directory / "run.jsonl")[1]
        violations = [
            *self._check_cleanup(),
            *self._check_exit(runner.returncode),
            *self._check_descriptor_counts(),
        ]
        for index, (step, row) in enumerate(zip(self.steps, self._rows, strict=False)):
            violations += [f"{text}\n  {step}" for text in self._check_row(index, step, row)]
        return [f"{self.condition or directory.name}: {text}" for text in violations]

    def _write_input_files(self):
        directory = self._directory
        for name in ("shm", "tmp"):
            (directory / name).mkdir(parents=True)
        plan = {index: step.injection for index, step in enumerate(self.steps) if step.injection}
        (directory / "plan.json").write_text(json.dumps(plan))
        file_names = [f"step{index:04}.yaml" for index in range(len(self.steps))]
        for name, step in zip(file_names, self.steps, strict=True):
            hosts = {
                host: {"command": [*PROXY_COMMAND, ".", host]} if plan else {} for host in HOSTS
            }
            for host, env in step.env.items():
                hosts[host]["env"] = env
            scenario = {"hosts": hosts, "scenarios": {name: step.case}}
            (directory / name).write_text(json.dumps(scenario))
        return file_names

    def _wait_for_runner(self, runner):
        """Waits for the runner to exit, and returns the time at which each row was written."""
        record_path, row_times, line_count = self._directory / "run.jsonl", [time.monotonic()], 0
        while True:
            with suppress(subprocess.TimeoutExpired):
                runner.wait(0.02)
            with suppress(FileNotFoundError):
                line_count = record_path.read_bytes().count(b"\n")
            row_times += [time.monotonic()] * (line_count - len(row_times))
            if runner.returncode is not None:
                self._exit_time = time.monotonic()
                return row_times[1:]
            if time.monotonic() > row_times[-1] + HANG_TIMEOUT:
                runner.kill()

    def _read_file(self, name):
        path = self._directory / name
        return path.read_text(errors="replace") if path.exists() else ""

    def _check_cleanup(self):
        if leaked_pids := kill_leaked_processes(self._directory):
            yield f"leaked processes: {leaked_pids}"
        for pattern in ("shm/*", "tmp/*", ".*"):
            yield from (f"leaked file: {path}" for path in self._directory.glob(pattern))

    def _check_descriptor_counts(self):
        """The proxy counts descriptors at the VerifyRequest of each healthy case."""
        counts_by_process = {}
        for line in self._read_file("descriptors").splitlines():
            index, process_name, count = line.split()
            if not self.steps[int(index)].fault_type:
                counts_by_process.setdefault(process_name, []).append(int(count))
        for process_name, process_counts in counts_by_process.items():
            if max(process_counts) > process_counts[0] + LAZY_DESCRIPTOR_COUNT:
                yield f"descriptor leak in the {process_name}; counts by case: {process_counts}"

    def _check_exit(self, status):
        stderr, table = self._read_file("stderr"), self._read_file("stdout")
        has_failed_row = any(row["status"] == "failed" for row in self._rows)
        expected_status = int(has_failed_row or bool(self.expected_stderr))
        expected_row_counts = [len(self.steps)]
        target, _, signal_name = self.steps[-1].injection.get("action", "").partition("_")
        if target == "runner":
            signal_number, last_index = signal.Signals[signal_name], len(self.steps) - 1
            expected_status = -signal_number if signal_name == "SIGKILL" else 128 + signal_number
            expected_row_counts = [last_index, last_index + 1]
            injection_time = float(self._read_file(f"injected-{last_index}") or 0)
            if self._exit_time > injection_time + TIMEOUT_TOLERANCE_SECONDS:
                yield f"runner still running {TIMEOUT_TOLERANCE_SECONDS} s after {signal_name}"
        if (
            status != expected_status
            or len(self._rows) not in expected_row_counts
            or self.expected_stderr not in stderr
        ):
            yield f"status {status} after {len(self._rows)} of {len(self.steps)} rows: {stderr}"
        if "Traceback" in stderr or "Exception ignored" in stderr:
            yield f"traceback on stderr: {stderr}"
        if self.is_table_expected and signal_name != "SIGKILL":
            for row in self._rows:
                if row["scenario"] not in table:
                    yield f"{row['scenario']} is missing from the table"

    def _check_row(self, index, step, row):
        reason = row["reason"] or ""
        is_reason_expected = not reason or re.search(step.reason_pattern, reason)
        if row["status"] not in step.expected_statuses or not is_reason_expected:
            yield f"{row['status']}: {reason}"
        if not step.fault_type.endswith("corrupted"):  # the runner cannot detect a corrupted count
            yield from find_row_violations(row, step.case)
        injection_time = self._read_file(f"injected-{index}")
        if step.injection and not injection_time:
            yield f"the fault was not injected: {reason}"
        if step.fault_type and row["status"] == "failed" and (injection_time or index):
            start_time = float(injection_time) if injection_time else self._row_times[index - 1]
            overrun = self._row_times[index] - start_time - row["case"]["timeout"]
            if step.fault_type.startswith("worker"):
                self.timeout_overruns.append(overrun)
            # Under partial loss, each completion restarts the timeout.
            if overrun > TIMEOUT_TOLERANCE_SECONDS and step.fault_type != "loss":
                yield f"the case failed {overrun:.1f} s after its timeout: {reason}"
