"""Checks the EFA mock with programs that use only libibverbs and libefa."""

import os
import subprocess
from pathlib import Path

import pytest

import build_ffi
from benchmarks.programs import parse_last_row, run_client_server
from tests.efa.device import open_efa
from verbs_cffi import emulator

pytestmark = pytest.mark.slow


@pytest.fixture
def efa():
    with open_efa() as device:
        yield device


@pytest.mark.parametrize(("op", "size"), [("send", 8192), ("read", 100_000)])
def test_perftest_runs_on_srd(efa, op, size):
    argv = [f"ib_{op}_bw", "-c", "SRD", "-x", 0, "-F", "-s", size, "-n", 1000]
    output, _ = run_client_server(argv, efa.build_environment(), waits_for_server=True)
    assert parse_last_row(output)[:2] == [size, 1000]


def test_ud_pingpong_runs(efa):
    argv = ["ibv_ud_pingpong", "-g", 0, "-s", 1000, "-n", 50, "-c"]
    output, _ = run_client_server(argv, efa.build_environment(), waits_for_server=True)
    assert "50 iters in" in output


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = Path(__file__).with_name("srd_rules.c")
    program = tmp_path_factory.mktemp("efa") / "srd_rules"
    compiler = [*build_ffi.COMPILER, *build_ffi.COMPILER_FLAGS, "-Werror"]
    subprocess.run([*compiler, source, "-o", program, "-libverbs", "-lefa"], check=True)
    return program


def test_emulator_reorders_srd_too(program):
    env = emulator.build_preload_environment(os.environ) | {"EMU0_PROFILE": "efa"}
    output = subprocess.check_output([program, "order"], env=env, text=True, timeout=60)
    results = dict(line.split(": ") for line in output.splitlines())
    for order in results["completion order"].split(), results["delivery order"].split():
        assert sorted(order) == list("0123") != order
    assert results["received data"] == "sent"


def test_srd_is_unordered_and_invalid_requests_fail(efa, program):
    output = subprocess.check_output(program, env=efa.build_environment(), text=True, timeout=60)
    assert dict(line.split(": ") for line in output.splitlines()) == {
        "completion order": "3 2 1 0",
        "delivery order": "3 2 1 0",
        "received data": "sent",
        "send without a receive": "status 10",
        "send above max_msg_sz": "status 6",
        "read from a peer without an AH": "status 14",
        "read": "status 0",
        "read data": "fetched",
        "AH without a GRH": "EINVAL",
        "access flags": "EOPNOTSUPP",
        "atomic MR": "EOPNOTSUPP",
    }
    assert len(efa.pop_errors()) == 6
