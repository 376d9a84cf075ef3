"""Tests of the QEMU guest fixtures."""

import subprocess

import pytest

PINGPONG = "ibv_rc_pingpong -g 1 -n 20"
SEND_DATAGRAM = (
    'python -c \'from socket import *; s = socket(type=SOCK_DGRAM); s.bind(("192.0.2.1", 0));'
    ' r = socket(type=SOCK_DGRAM); r.bind(("192.0.2.2", 0)); r.settimeout(0.5);'
    ' s.sendto(b"x", r.getsockname()); r.recv(1)\''
)


def run_pingpong_client(guest, server, arguments):
    """Retries the ibv_rc_pingpong client until `server` listens. Returns the server's stdout."""
    while (client := guest.run(f"{PINGPONG} {arguments}")).returncode and not server.done():
        pass
    assert server.result().returncode == 0, server.result().stderr
    assert "20 iters" in client.stdout
    return server.result().stdout


def test_command_returns_output_and_status(guest):
    completed = guest.run("echo out; echo err >&2; exit 3")
    assert (completed.returncode, completed.stdout, completed.stderr) == (3, "out\n", "err\n")
    assert guest.run(["echo", "a  $b"]).stdout == "a  $b\n"
    assert len(guest.run("head -c 300000 /dev/zero | tr '\\0' x").stdout) == 300_000


def test_timeout_kills_only_the_command(guest):
    with pytest.raises(subprocess.TimeoutExpired):
        guest.run("sleep 100", timeout=0.2)
    assert guest.run("true").returncode == 0


def test_only_the_shared_directory_is_written_through(guest, tmp_path):
    for text in ("first", "second"):
        (guest.shared_directory / "in").write_text(text)
        guest.run("cp in out", check=True)
        assert (guest.shared_directory / "out").read_text() == text
    guest.run(["install", "-D", "in", tmp_path / "inside"], check=True)
    assert not (tmp_path / "inside").exists()


def test_rxe0_connects_to_rxe1(guest):
    server = guest.start(f"{PINGPONG} -d rxe0")
    assert "GID ::ffff:192.0.2.2" in run_pingpong_client(guest, server, "-d rxe1 127.0.0.1")


@pytest.mark.parametrize(
    "fault",
    [
        "tc qdisc add dev veth0 root netem loss 100%",
        "nft 'table ip t { chain c { type filter hook input priority 0; policy drop; }; }'",
        "ip link set veth0 down",
    ],
)
def test_fault_blocks_traffic_until_reset(guest, fault):
    guest.run(fault, check=True)
    assert guest.run(SEND_DATAGRAM).returncode == 1
    guest.reset_state()
    guest.run(SEND_DATAGRAM, check=True)
    gid = guest.run("cat /sys/class/infiniband/rxe0/ports/1/gids/1").stdout
    assert gid.endswith("ffff:c000:0201\n")


def test_yama_applies_to_unprivileged_commands(guest):
    read_sibling_memory = "sleep 9 & head -c0 /proc/$!/mem"
    assert guest.run(read_sibling_memory, privileged=False).returncode == 0
    guest.run("sysctl kernel.yama.ptrace_scope=1", check=True)
    assert "Permission denied" in guest.run(read_sibling_memory, privileged=False).stderr


def test_linked_guests_connect_over_ssh_and_rdma(linked_guests):
    node_a, _ = linked_guests
    server = node_a.start(f"ssh node-b 'uname -n; {PINGPONG}'")
    assert run_pingpong_client(node_a, server, "192.0.2.2").startswith("node-b\n")
