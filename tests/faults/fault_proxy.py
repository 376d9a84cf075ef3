"""A launcher that forwards protocol messages and injects a fault at a specified point.

    fault_proxy.py DIRECTORY HOST WORKER_COMMAND...

DIRECTORY/plan.json maps a case index to its injection. The current case index is the row count of
DIRECTORY/run.jsonl. The proxy writes the time of each injection to DIRECTORY/injected-INDEX.
"""

import json
import os
import random
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PAUSE_SECONDS = 0.08
TIMING_FIELDS = ("length", "start_ns", "clock_ns", "timeout", "heartbeat_seconds")
"""Never corrupted: a different value in one of these fields is a valid request to run longer."""


def corrupt_line(line, seed):
    """Corrupts the bytes of `line` (20%), or replaces one value and keeps the JSON valid (80%)."""
    rng = random.Random(seed)
    if rng.random() < 0.2:
        offset = rng.randrange(len(line))
        return line[:offset] + rng.choice([b"", b"\xff", b"\n", b"[" * 9999, b"\0" + line[offset:]])
    document = json.loads(line)
    fields = list(_walk_fields(document))
    list_fields = [(parent, key) for parent, key in fields if isinstance(parent[key], list)]
    parent, key = rng.choice(rng.choice([fields, list_fields or fields]))
    parent[key] = rng.choice(_get_replacement_values(parent[key]))
    return json.dumps(document).encode()


def _walk_fields(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        if key not in TIMING_FIELDS:
            yield node, key
            if isinstance(node[key], dict | list):
                yield from _walk_fields(node[key])


def _get_replacement_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [0, -1, value + 1, None]
    if isinstance(value, list):
        return [[], value[1:], value * 2]
    return ["", "EmptyResponse", None, {}]


class FaultProxy:
    def __init__(self, directory, host, command):
        self._directory, self._host = Path(directory), host
        self._plan = json.loads((self._directory / "plan.json").read_text())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._worker = subprocess.Popen(command, bufsize=0, **pipes)
        self._pending_injection = None
        self._injection_time = None
        """When the pending injection is due; None if the next response triggers it."""

    def run(self):
        request_fd, response_fd = sys.stdin.fileno(), self._worker.stdout.fileno()
        buffers = {request_fd: b"", response_fd: b""}
        while response_fd in buffers:
            timeout = self._injection_time and max(0, self._injection_time - time.monotonic())
            for fd in select.select(buffers, [], [], timeout)[0]:
                if chunk := os.read(fd, 1 << 16):
                    *lines, buffers[fd] = (buffers[fd] + chunk).split(b"\n")
                    handle_line = (
                        self._handle_request if fd == request_fd else self._handle_response
                    )
                    for line in lines:
                        handle_line(line)
                else:
                    del buffers[fd]
                    self._worker.stdin.close()
            if self._injection_time and time.monotonic() >= self._injection_time:
                self._inject_signal()
        if (status := self._worker.wait()) < 0:
            os.kill(os.getpid(), -status)
        return status

    def _handle_request(self, line):
        if not line.startswith(b"{"):  # the shell script that sets the host's `env`
            self._worker.stdin.write(line + b"\n")
            return
        if self._injection_time:  # the previous request completed before the injection was due
            self._inject_signal()
        request = json.loads(line)["request"]
        point = "Warmup" if request.get("is_warmup") else request["type"]
        case_index = (self._directory / "run.jsonl").read_bytes().count(b"\n") - 1
        injection = self._plan.get(str(case_index), {})
        if point == "VerifyRequest" and not injection:
            self._log_descriptor_counts(case_index)
        marker_path = self._directory / f"injected-{case_index}"
        is_match = (injection.get("host"), injection.get("point")) == (self._host, point)
        if is_match and not marker_path.exists():
            line = self._start_injection(injection | {"marker_path": marker_path}, line)
        with suppress(BrokenPipeError, ValueError):
            self._worker.stdin.write(line + b"\n")

    def _start_injection(self, injection, line):
        """Injects or schedules the fault, and returns the request line to forward."""
        self._pending_injection = injection
        if injection["action"] == "corrupt_request":
            return corrupt_line(line, self._consume_injection()["seed"])
        if injection["delay"]:
            self._injection_time = time.monotonic() + injection["delay"]
        elif injection["action"] != "corrupt_response":
            self._inject_signal()
        return line

    def _handle_response(self, line):
        if line and self._pending_injection and not self._injection_time:
            line = corrupt_line(line, self._consume_injection()["seed"])
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.flush()

    def _consume_injection(self):
        """Clears and returns the pending injection, and writes the time to its marker file."""
        injection = self._pending_injection
        self._pending_injection = self._injection_time = None
        injection["marker_path"].write_text(str(time.monotonic()))
        return injection

    def _inject_signal(self):
        target, _, signal_name = self._consume_injection()["action"].partition("_")
        if target == "runner":
            os.kill(os.getppid(), signal.Signals[signal_name])
        elif signal_name == "pause":
            self._worker.send_signal(signal.SIGSTOP)
            time.sleep(PAUSE_SECONDS)
            self._worker.send_signal(signal.SIGCONT)
        else:
            self._worker.send_signal(signal.Signals[signal_name])

    def _log_descriptor_counts(self, case_index):
        pids = {"runner": os.getppid(), self._host: self._worker.pid}
        with suppress(OSError), (self._directory / "descriptors").open("a") as log:
            for name, pid in pids.items():
                print(case_index, name, len(list(Path(f"/proc/{pid}/fd").iterdir())), file=log)


if __name__ == "__main__":
    status = FaultProxy(sys.argv[1], sys.argv[2], sys.argv[3:]).run()
    os._exit(status)  # skips the flush at exit, which reports EPIPE if the runner has exited
