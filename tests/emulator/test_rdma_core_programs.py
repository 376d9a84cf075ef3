"""Unmodified rdma-core and perftest programs run on the emulator."""

import os
import signal
import subprocess
import sys

import pytest

from tests.emulator.launch import parse_perftest_row, run_emulated, run_pair
from tests.support.processes import get_output
from verbs_cffi import emulator

slow = pytest.mark.slow


def mark_slow(*values):
    return [pytest.param(value, marks=slow) for value in values]


@pytest.mark.native
@pytest.mark.parametrize("transport", ["rc", *mark_slow("uc", "ud", "srq")])
def test_pingpongs(transport):
    client, server = run_pair(f"ibv_{transport}_pingpong -c -n 100")
    assert "100 iters in" in client
    assert "100 iters in" in server
    assert "invalid data" not in server


@slow
@pytest.mark.parametrize("flags", ["-e", "-N", "-t", "-j", "-o -P", "-O", "-g 0", "-s 3000001"])
def test_flags_of_rc_pingpong(flags):
    client, server = run_pair(f"ibv_rc_pingpong -c -n 20 {flags}")
    assert "20 iters in" in client
    assert "invalid data" not in server


@pytest.mark.native
def test_xsrq_pingpong():
    assert all("success" in output for output in run_pair("ibv_xsrq_pingpong"))


@slow
@pytest.mark.parametrize("profile", emulator.PROFILES)
def test_devinfo(profile):
    output = get_output(run_emulated(["ibv_devinfo", "-v"], "--profile", profile))
    assert "hca_id:\temu0" in output
    assert f"emulated-{profile}" in output
    assert "PORT_ACTIVE" in output


@slow
@pytest.mark.parametrize(
    "command",
    [
        *(
            f"ib_{op}_{metric}"
            for op in ("send", "write", "read", "atomic")
            for metric in ("bw", "lat")
        ),
        *(
            f"ib_{op}_bw {flag}"
            for op in ("send", "write", "read", "atomic")
            for flag in ("-cXRC", "-R")
        ),
        "ib_send_lat -cUD -R",
        "ib_send_bw -cUC -e",
    ],
)
def test_perftest(command):
    _, iterations, *metrics = parse_perftest_row(run_pair(f"{command} -F -n 200")[0])
    assert iterations == 200
    assert metrics[1] > 0


@slow
@pytest.mark.parametrize("command", ["ib_write_bw -cXRC", "ib_read_bw"])
def test_perftest_posts_with_the_new_api_on_the_null_profile(command):
    client, _ = run_pair(f"{command} -F -s 8", options=["--profile", "null"], EMU0_PART_ID="4119")
    assert "ibv_wr* API     : ON" in client
    assert parse_perftest_row(client)[3] > 0


@pytest.mark.native
@pytest.mark.parametrize(
    ("profile", "flags"),
    [
        ("default", ""),
        pytest.param("nvidia-roce", "-q", marks=slow),
        pytest.param("iwarp", "", marks=slow),
    ],
)
def test_rping(profile, flags):
    base_command = f"rping {flags} -a 127.0.0.1 -C 3 -V -v"
    client, _ = run_pair(f"{base_command} -s", f"{base_command} -c", options=["--profile", profile])
    assert "rdma-ping-2:" in client


RPING_EXIT_SEQUENCE = """
import signal
from verbs_cffi._native import ffi, lib
channel, event = lib.rdma_create_event_channel(), ffi.new("struct rdma_cm_event **")
signal.setitimer(signal.ITIMER_REAL, 0.1)
lib.rdma_destroy_event_channel(channel)
lib.rdma_get_cm_event(channel, event)
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.native
def test_rping_event_thread_blocks_after_its_channel_is_destroyed():
    env = emulator.build_preload_environment(os.environ)
    result = subprocess.run([sys.executable, "-c", RPING_EXIT_SEQUENCE], env=env)
    assert result.returncode == -signal.SIGALRM


@slow
@pytest.mark.native
@pytest.mark.parametrize(
    ("server", "client", "success_text"),
    [
        ("rdma_xserver -c x", "rdma_xclient -c x", "end 0"),
        ("rdma_server", "rdma_client -s 127.0.0.1", "end 0"),
        ("ucmatose -c 3 -m", "ucmatose -c 3 -m -s 127.0.0.1", "return status 0"),
    ],
)
def test_rdma_cm_examples(server, client, success_text):
    assert all(success_text in output for output in run_pair(server, client))


@slow
@pytest.mark.alone
def test_perftest_measures_the_configured_rate():
    """CPU load only lowers the measured rate, so the best of up to 10 runs is used."""
    command, options = "ib_read_bw -F --report_gbits", ["--rate", "10Gbit/s", "--profile", "null"]
    rates = (parse_perftest_row(run_pair(command, options=options)[0])[3] for _ in range(10))
    assert any(rate == pytest.approx(10, rel=0.01) for rate in rates)


@slow
@pytest.mark.alone
@pytest.mark.parametrize(("op", "round_trip_factor"), [("send", 2), ("write", 2), ("read", 1)])
def test_perftest_measures_the_configured_delay(op, round_trip_factor):
    command, options = f"ib_{op}_lat -F -n 300", ["--delay", "50us"]
    min_latencies = (
        parse_perftest_row(run_pair(command, options=options)[0])[2] for _ in range(10)
    )
    assert any(usec * round_trip_factor == pytest.approx(100, rel=0.03) for usec in min_latencies)
