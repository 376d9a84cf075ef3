"""Runs the runner and the peer tools as subprocesses, on the same software device."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol

from verbs_cffi import emulator

RUNNER: Final = (sys.executable, str(Path(__file__).parents[1] / "runner.py"))
_TCP_LISTEN_STATE: Final = "0A"
_CLIENT_TIMEOUT: Final = 60


class SoftwareDevice(Protocol):
    """A `Device` or a mock NIC."""

    @property
    def name(self) -> str: ...
    def build_environment(self) -> dict[str, str]: ...


class Device(NamedTuple):
    name: str
    library: Path
    profile: str = "null"
    gbit_s: float = 0

    def build_environment(self) -> dict[str, str]:
        """Sets part ID 4119: perftest uses ibv_wr_* and inline data only for known part IDs."""
        if self.name != emulator.DEVICE:
            rate_limit = {"NULLDEV_GBPS": str(self.gbit_s)} if self.gbit_s else {}
            return (
                os.environ
                | {"LD_PRELOAD": str(self.library), "NULLDEV_PART_ID": "4119"}
                | rate_limit
            )
        link = emulator.build_link_environment(self.gbit_s * 1e9 or None, 0, 0, self.profile)
        return emulator.build_preload_environment(os.environ) | link | {"EMU0_PART_ID": "4119"}


NULL_DEVICE: Final = Device(emulator.DEVICE, emulator.LIBRARY)
DATA_DEVICE: Final = NULL_DEVICE._replace(profile="default")
"""The emulator's default profile, which transfers data."""


class CommandResult(NamedTuple):
    rows: list[dict[str, Any]]
    seconds: float
    """Wall time of the command, from start to exit."""


def run_case(device: SoftwareDevice, *options: str, **keys: object) -> CommandResult:
    with tempfile.TemporaryDirectory() as directory:
        scenario, record = Path(directory, "case.yaml"), Path(directory, "run.jsonl")
        scenario.write_text(json.dumps(keys))
        argv = [*RUNNER, str(scenario), "--device", device.name, "-o", str(record), *options]
        try:
            seconds = time_command(argv, device.build_environment())
        except subprocess.CalledProcessError as error:
            for row in _read_rows(record):
                error.add_note(f"{row['id']}: {row['status']}: {row['reason']}")
            raise
        return CommandResult(_read_rows(record), seconds)


def _read_rows(record: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, record.read_text().splitlines()[1:])) if record.exists() else []


def time_command(argv: Sequence[str], env: dict[str, str] | None = None) -> float:
    start_time = time.perf_counter()
    subprocess.run(argv, env=env, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start_time


def run_client_server(
    argv: Sequence[object],
    env: dict[str, str],
    client_prefix: Sequence[str] = (),
    server_prefix: Sequence[str] = (),
    waits_for_server: bool = False,
) -> tuple[str, float]:
    """Runs a server and its client, which take `-p PORT`. Returns the client's output and time."""
    port = _find_free_port()
    command = [*map(str, argv), "-p", str(port)]
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        [*server_prefix, *command], env=env, stdout=devnull, stderr=devnull
    ) as server:
        try:
            while not _is_listening(port) and server.poll() is None:
                time.sleep(0.001)
            start_time = time.perf_counter()
            output = subprocess.check_output(
                [*client_prefix, *command, "127.0.0.1"],
                env=env,
                text=True,
                timeout=_CLIENT_TIMEOUT,
            )
            seconds = time.perf_counter() - start_time
            if waits_for_server and server.wait(_CLIENT_TIMEOUT):
                raise subprocess.CalledProcessError(server.returncode, command)
            return output, seconds
        finally:
            server.kill()


def parse_last_row(output: str) -> list[float]:
    """Returns the last all-numeric line of `output`."""
    rows = [
        fields for line in output.splitlines() if (fields := line.removeprefix("Final:").split())
    ]
    return next(
        list(map(float, row))
        for row in reversed(rows)
        if all(field.replace(".", "", 1).isdigit() for field in row)
    )


def measure_perftest_ns(device: SoftwareDevice, op: str, *flags: object) -> float:
    """Returns perftest's nanoseconds per message, computed from its message rate."""
    output, _ = run_client_server([f"ib_{op}_bw", "-F", "-N", *flags], device.build_environment())
    return 1e3 / parse_last_row(output)[-1]


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _is_listening(port: int) -> bool:
    """Reads /proc/net/tcp*, because these servers accept only one connection."""
    tables = (path.read_text() for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == _TCP_LISTEN_STATE for row in rows)
