"""The pingpongs on the emulator, against rdma-core's programs and against themselves."""

import os
import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.emulator.launch import find_free_port, is_listening
from tests.support.runs import RUNNER
from verbs_cffi import emulator

VARIANTS = ["rc", "uc", "ud", "srq", "xsrq"]
PAIRINGS = [("runner", "rdma-core"), ("rdma-core", "runner"), ("runner", "runner")]
TIMEOUT_FLAG = "--timeout 30"
RECORD = b"0001:001234:00abcd:" + b"0" * 32 + b"\0"
slow = pytest.mark.slow


class PingpongLauncher:
    """Starts the endpoints of one pingpong on a free port."""

    def __init__(self, cleanup):
        self.port, self._cleanup = find_free_port(), cleanup

    def start_program(self, implementation, variant, flags="", **variables):
        program = [f"ibv_{variant}_pingpong"]
        if implementation == "runner":
            program = [*RUNNER, f"{variant}_pingpong", *TIMEOUT_FLAG.split()]
        env = emulator.build_preload_environment(os.environ) | variables
        if implementation == "rdma-core":
            env["ASAN_OPTIONS"] = "detect_leaks=0"
        return self.spawn_process([*program, "-p", str(self.port), *flags.split()], env)

    def spawn_process(self, argv, env=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self._cleanup.enter_context(subprocess.Popen(argv, env=env, **pipes))
        self._cleanup.callback(process.kill)
        return process

    def start_server(self, implementation, variant, flags="", **variables):
        return self.wait_until_listening(
            self.start_program(implementation, variant, flags, **variables)
        )

    def wait_until_listening(self, server):
        while not is_listening(self.port):
            assert server.poll() is None, server.communicate()
            time.sleep(0.005)
        return server

    def start_client(self, implementation, variant, flags="", **variables):
        return self.start_program(implementation, variant, f"{flags} 127.0.0.1", **variables)

    def run_pair(self, pairing, variant, flags="", **variables):
        """Returns the stdout of the server and the client."""
        server = self.start_server(pairing[0], variant, flags, **variables)
        client_output = assert_success(self.start_client(pairing[1], variant, flags, **variables))
        return assert_success(server), client_output

    def connect(self):
        return self._cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port), 30))


@pytest.fixture
def launcher():
    with ExitStack() as cleanup:
        yield PingpongLauncher(cleanup)


def assert_success(process):
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stdout + stderr
    return stdout


def assert_failure(process, expected_message, status=1):
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == status, stdout + stderr
    assert re.search(expected_message, stderr), stderr
    assert "Traceback" not in stderr
    assert not re.search("Mbit|success", stdout)
    return stdout


def normalize_output(output):
    """Keeps the words, spacing, widths and counts, and masks the values that vary between runs."""
    output = re.sub(r"\d+\.(\d+)", lambda match: "#." + "#" * len(match[1]), output)
    output = re.sub(r"cycles = \d+", "cycles = #", output)
    address = r"\b(LID|QPN|RECV|SEND|PSN|SRQN) (0x)?([0-9a-f]+)"
    return re.sub(address, lambda match: f"{match[1]} {match[2]}{len(match[3])}", output)


def parse_addresses(output, side):
    return [re.findall(r"\b[0-9a-fx]{4,8}\b", line) for line in find_lines(output, side)]


def find_lines(output, side):
    return [line for line in output.splitlines() if side in line]


def wait_for_traffic(process):
    while "remote" not in (line := process.stdout.readline()):
        assert line, process.communicate()


@pytest.mark.native
@pytest.mark.parametrize(
    "variant", ["rc", *(pytest.param(variant, marks=slow) for variant in VARIANTS[1:])]
)
def test_either_endpoint_can_replace_rdma_core(launcher, variant):
    flags = "" if variant == "xsrq" else "-n 200 -c"
    expected = [
        normalize_output(output)
        for output in launcher.run_pair(("rdma-core", "rdma-core"), variant, flags)
    ]
    for pairing in PAIRINGS:
        server_output, client_output = launcher.run_pair(pairing, variant, flags)
        assert [normalize_output(server_output), normalize_output(client_output)] == expected
        assert (
            parse_addresses(server_output, "local")
            == parse_addresses(client_output, "remote")
            != []
        )
        assert parse_addresses(server_output, "remote") == parse_addresses(client_output, "local")


@slow
@pytest.mark.parametrize("pairing", PAIRINGS[:2], ids="-".join)
@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("rc", "-o -P -c -n 20"),
        ("rc", "--iodp --prefetch --iters=20 --size 0x3001"),
        ("rc", "-j -c -n 20"),
        ("rc", "-N -e -s 100 -r 1 -n 20 -m 256 -l 3 -i 1 -g 0"),
        ("rc", "-n 1 -s 1"),
        ("uc", "-e -s 20000 -n 20"),
        ("ud", "-e -s 4096 -n 20"),
        ("srq", "-o -e -q 3 -r 3 -n 100"),
        ("srq", "-q 255 -n 300 -s 64"),
        ("xsrq", "-o -e --num_tests 50"),
    ],
)
def test_flags(launcher, pairing, variant, flags):
    for output in launcher.run_pair(pairing, variant, flags):
        assert output.endswith("success\n" if variant == "xsrq" else "usec/iter\n")
        assert "invalid" not in output


@slow
def test_timestamps(launcher):
    for pairing in PAIRINGS[:2]:
        server_output, client_output = launcher.run_pair(pairing, "rc", "-t -n 20")
        assert normalize_output(server_output) == normalize_output(client_output)
        maximum, minimum, mean = map(
            float,
            re.findall(
                r"cycles = (.*)", server_output if pairing[0] == "runner" else client_output
            ),
        )
        assert 0 < minimum <= mean <= maximum


@slow
@pytest.mark.parametrize(("variant", "iters", "rounds"), [("rc", 4, 4), ("srq", 48, 3)])
def test_summary_counts_full_round_trips(launcher, variant, iters, rounds):
    for output in launcher.run_pair(
        ("runner", "runner"), variant, f"-n {iters}", EMU0_DELAY_NS="50000000"
    ):
        payload, mbit_s = re.search(r"(\d+) bytes in .* = (.*) Mbit", output).groups()
        usec = float(re.search(r"= (.*) usec", output)[1])
        assert int(payload) == 2 * 4096 * iters
        assert usec * iters > 0.85 * rounds * 100_000
        assert float(mbit_s) == pytest.approx(2 * 4096 * 8 / usec, abs=0.01)


@slow
@pytest.mark.parametrize("server", ["runner", "rdma-core"])
def test_xsrq_with_several_clients(launcher, server):
    server_process = launcher.start_server(server, "xsrq", "-c 3 -n 20")
    clients = [
        launcher.start_client(implementation, "xsrq", "-n 20")
        for implementation in ("runner", "runner", "rdma-core")
    ]
    assert all(assert_success(client).endswith("success\n") for client in clients)
    assert len(find_lines(assert_success(server_process), "remote")) == 3


@slow
@pytest.mark.parametrize("profile", ["nvidia-roce", "broadcom", "intel"])
def test_a_gid_is_selected_on_roce(launcher, profile):
    for output in launcher.run_pair(
        ("runner", "runner"), "rc", "-n 20 -s 200", EMU0_PROFILE=profile
    ):
        assert output.count("GID ::ffff:") == 2


@slow
def test_the_server_matches_the_family_of_the_clients_gid(launcher):
    roce = {"EMU0_PROFILE": "nvidia-roce", "EMU0_GIDS": "1=v2/link,4=v2/ipv4,6=v2/ipv6"}
    server = launcher.start_server("runner", "ud", "-n 20", **roce)
    assert (
        assert_success(launcher.start_client("rdma-core", "ud", "-n 20 -g 1", **roce)).count(
            "GID fe80"
        )
        == 2
    )
    assert "responding from GID 1" in server.communicate()[1]
    server = launcher.start_server("runner", "rc", **roce)
    launcher.start_client("rdma-core", "rc", **roce)
    assert_failure(server, "sent no GID.*give the peer -g")
    server = launcher.start_server("runner", "rc", "-g 4", **roce)
    launcher.start_client("rdma-core", "rc", "-g 6", **roce)
    assert_failure(server, "not of the same family")


def test_emu0_by_name_warns_that_it_is_emulated(launcher):
    argv = [*RUNNER, "rc_pingpong", "-d", "emu0", "-n", "20", "-p", str(launcher.port)]
    server = launcher.wait_until_listening(launcher.spawn_process([*argv, *TIMEOUT_FLAG.split()]))
    for process in launcher.spawn_process([*argv, "127.0.0.1"]), server:
        stdout, stderr = process.communicate(timeout=60)
        assert (process.returncode, "emulated" in stderr, "20 iters" in stdout) == (0, True, True)


def test_the_emulator_is_never_used_implicitly(launcher):
    argv = [*RUNNER, "rc_pingpong", "-p", str(launcher.port), "127.0.0.1"]
    assert_failure(launcher.spawn_process([*argv, "-d", "absent0"]), "no device is named absent0")
    # With a device, real or emulated, the client proceeds to the closed port.
    has_nic = any(Path("/dev/infiniband").glob("uverbs*"))
    assert_failure(launcher.spawn_process(argv), "cannot connect" if has_nic else "no RDMA device")
    assert_failure(launcher.spawn_process([*argv, "-d", "emu0"]), "cannot connect")


@slow
@pytest.mark.parametrize(
    ("variant", "flags", "profile", "expected_message"),
    [
        ("ud", "-s 2048", "intel", "above the MTU of 1024"),
        ("uc", "", "broadcom", "has no UC"),
        ("xsrq", "", "broadcom", "has no XRC"),
        ("rc", "-o", "intel", "no on-demand paging"),
        ("rc", "-N", "intel", "no ibv_wr_"),
        ("rc", "", "iwarp", "only through rdma_cm"),
        ("rc", "-g 99", "nvidia-roce", "has no GID 99"),
        ("rc", "-i 2", "default", "has no port 2"),
        ("rc", "", "default", "cannot connect to 127.0.0.1:.*start the server first"),
    ],
)
def test_errors_report_their_cause(launcher, variant, flags, profile, expected_message):
    assert_failure(
        launcher.start_client("runner", variant, flags, EMU0_PROFILE=profile), expected_message
    )


def test_a_port_in_use_is_named(launcher):
    with socket.create_server(("127.0.0.1", launcher.port)):
        assert_failure(
            launcher.start_program("runner", "rc"),
            f"cannot listen on port {launcher.port}: Address already",
        )


@slow
@pytest.mark.parametrize(
    ("sent", "closes_connection", "expected_message"),
    [
        (RECORD[:20], True, "closed the connection after 20 of the 52 bytes"),
        (RECORD[:20], False, r"timed out \(1 s\) after 20 of the 52 bytes"),
        (b"\x1b[2J" + RECORD[4:], False, r"malformed address record '\\x1b"),
        (RECORD + RECORD, False, "instead of 'done'"),
        (RECORD, False, "timed out .* of 'done'"),
        (RECORD + b"done\0", True, "no progress within timeout=1 ?s at iteration 1"),
    ],
)
def test_a_server_fails_on_a_bad_client(launcher, sent, closes_connection, expected_message):
    server = launcher.start_server("runner", "uc", "--timeout 1")
    client = launcher.connect()
    client.sendall(sent[:7])
    time.sleep(0.02)
    client.sendall(sent[7:])
    if closes_connection:
        client.shutdown(socket.SHUT_WR)
    assert_failure(server, expected_message)


@slow
def test_a_client_times_out_on_an_unresponsive_server(launcher):
    with socket.create_server(("127.0.0.1", launcher.port)):
        assert_failure(launcher.start_client("runner", "rc", "--timeout 1"), "the server timed out")


@slow
@pytest.mark.parametrize(
    ("variant", "runner_flags", "rdma_core_flags", "expected_message"),
    [
        ("rc", "-s 4096", "-s 100", "received a message of 100 bytes"),
        ("rc", "-n 20 --timeout 1", "-n 10", "at iteration 11"),
        ("srq", "-q 4", "-q 8", "8 QPs and this endpoint 4"),
        ("xsrq", "-c 2 --timeout 1", "", "only 1 of 2 clients"),
    ],
)
def test_mismatched_flags_fail_the_run(
    launcher, variant, runner_flags, rdma_core_flags, expected_message
):
    server = launcher.start_server("runner", variant, runner_flags)
    launcher.start_client("rdma-core", variant, rdma_core_flags)
    assert_failure(server, expected_message)


@slow
def test_a_lost_datagram_ends_the_run(launcher):
    launcher.start_server("rdma-core", "ud", EMU0_LOSS_PPB="100000000")
    assert_failure(launcher.start_client("runner", "ud", "--timeout 1"), "no progress")


@slow
def test_an_xsrq_client_detects_a_server_disconnect(launcher):
    server = launcher.start_server("runner", "xsrq", "-c 2")
    client = launcher.start_client("runner", "xsrq")
    wait_for_traffic(client)
    server.kill()
    assert_failure(client, "the server disconnected")


def test_chk_requires_the_page_marks(launcher):
    server = launcher.start_server("runner", "rc", "-c -n 5 -s 8192")
    assert_success(launcher.start_client("rdma-core", "rc", "-n 5 -s 8192"))
    assert "invalid data in page 0\n" in assert_failure(server, "wrong data")


CORRUPTING_PROGRAM = """
import sys
from verbs_cffi.cli import main
from verbs_cffi.compat.pingpong.endpoint import PingpongEndpoint

def build_and_corrupt(endpoint, build_requests=PingpongEndpoint.build_requests):
    build_requests(endpoint)
    endpoint.buffer.ring.memory[-1] ^= 1

PingpongEndpoint.build_requests = build_and_corrupt
sys.exit(main())
"""


@slow
@pytest.mark.parametrize("server", ["runner", "rdma-core"])
def test_one_wrong_bit_in_the_first_round_fails_the_run(launcher, server):
    server_process = launcher.start_server(server, "rc", "-n 50")
    argv = [
        *RUNNER[:2],
        CORRUPTING_PROGRAM,
        "rc_pingpong",
        "-n50",
        f"-p{launcher.port}",
        "127.0.0.1",
    ]
    client = launcher.spawn_process(argv, emulator.build_preload_environment(os.environ))
    for process in [client, server_process] if server == "runner" else [client]:
        assert assert_failure(process, "wrong data").endswith("invalid data in page 0\n")


@slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_loop(launcher, signal_number):
    flags = "-n 4000000000"
    launcher.start_server("rdma-core", "rc", flags)
    client = launcher.start_client("runner", "rc", flags)
    wait_for_traffic(client)
    time.sleep(0.2)
    client.send_signal(signal_number)
    assert_failure(client, "", 128 + signal_number)
