"""The pingpongs against rdma-core's programs on Linux's own RDMA stack."""

import shlex
from concurrent.futures import as_completed

import pytest

from tests.support.runs import RUNNER

TIMEOUT_SECONDS = 180
PORT = 18515  # the default, and free in a guest
AWAIT_SERVER = f"until grep -qs ':{PORT:04X} 0*:0000 0A' /proc/net/tcp*; do sleep 0.3; done"


def build_command(implementation, variant, flags):
    """Only the rdma-core program gets an explicit GID index."""
    if implementation == "runner":
        return f"{shlex.join(RUNNER)} {variant}_pingpong --timeout 60 -n 50 -c {flags}"
    return f"ibv_{variant}_pingpong -g 1 -n 50 -c {flags}"


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("variant", "flags", "server", "client"),
    [
        ("rc", "", "runner", "rdma-core"),
        ("rc", "-N -s 200", "rdma-core", "runner"),
        ("rc", "-e", "runner", "runner"),
        ("uc", "-e", "runner", "rdma-core"),
        ("uc", "", "rdma-core", "runner"),
        ("ud", "", "runner", "rdma-core"),
        ("ud", "-e", "rdma-core", "runner"),
        ("srq", "-q 4", "runner", "rdma-core"),
        ("srq", "-q 4", "rdma-core", "runner"),
    ],
)
def test_on_soft_roce(guest, variant, flags, server, client):
    server_future = guest.start(build_command(server, variant, f"{flags} -d rxe0"), TIMEOUT_SECONDS)
    line = build_command(client, variant, f"{flags} -d rxe1 127.0.0.1")
    client_future = guest.start(f"{AWAIT_SERVER}; {line}", TIMEOUT_SECONDS)
    for process in (future.result() for future in as_completed([server_future, client_future])):
        assert (process.returncode, process.stderr) == (0, ""), process.stdout + process.stderr
        assert "GID ::ffff:192.0.2.1\n" in process.stdout
        assert "GID ::ffff:192.0.2.2\n" in process.stdout
        assert "\n50 iters in " in process.stdout
        assert "invalid" not in process.stdout
