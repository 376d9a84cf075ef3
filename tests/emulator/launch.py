"""Starts programs on the emulator."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.processes import get_output

ROOT = Path(__file__).parents[2]
TIMEOUT = 60


def build_emulate_prefix(*options):
    """Returns the argv prefix that runs a command on the emulator."""
    return [sys.executable, str(ROOT / "runner.py"), "emulate", *options, "--"]


def run_emulated(command, *options, **environment):
    return subprocess.run(
        [*build_emulate_prefix(*options), *command],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    """Reads /proc instead of connecting: the server would accept a probe as its client."""
    tcp_tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
    rdma_cm_pattern = rf" 00010000 .* @emu0/\d+/{os.geteuid()}/cm-\w+/{port}$"
    return re.search(rf":{port:04X} 0+:0000 0A ", tcp_tables) or re.search(
        rdma_cm_pattern, Path("/proc/net/unix").read_text(errors="replace"), re.MULTILINE
    )


def run_pair(server, client=None, *, options=(), **environment):
    """Runs the server and client command lines on a free port. Returns (client, server) output."""
    port = find_free_port()
    server_argv, client_argv = (
        [*line.split(), "-p", str(port)] for line in (server, client or server)
    )
    with subprocess.Popen(
        [*build_emulate_prefix(*options), *server_argv],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            deadline = time.monotonic() + TIMEOUT
            while not is_listening(port):
                assert process.poll() is None, process.stdout.read()
                assert time.monotonic() < deadline, f"no listener on port {port} within {TIMEOUT} s"
                time.sleep(0.005)
            client_output = get_output(
                run_emulated(
                    client_argv + ([] if client else ["127.0.0.1"]), *options, **environment
                )
            )
            server_output = process.communicate(timeout=TIMEOUT)[0]
        finally:
            process.kill()
    assert process.returncode == 0, server_output
    return client_output, server_output


def parse_perftest_row(output):
    """Returns the numbers in the row below perftest's header line."""
    return [float(field) for field in re.search(r"#bytes.*\n(.*)", output)[1].split()]
