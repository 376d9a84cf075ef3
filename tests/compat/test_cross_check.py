"""`--cross-check`: perftest on the same hosts, unit conversion, and process cleanup."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from tests.support.runs import RUNNER, read_record
from verbs_cffi.compat.perftest.flags import NoEquivalentError
from verbs_cffi.compat.perftest.output import find_differences, parse_usec_per_iter
from verbs_cffi.model.case import Case

BANDWIDTH = " #bytes  #iterations  BW peak[MB/sec]  BW average[MB/sec]  MsgRate[Mpps]\n"
LATENCY = " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] t_stdev[usec]\n"
TIMED_LATENCY = " #bytes  #iterations  t_avg[usec]  tps average\n"
WRITES = "pattern: stream\nop: write\nsize: 64KiB\niters: 20\nrepeat: 1\n"
QUICK = {"iters": 20, "repeat": 1, "timeout": "90s"}


@pytest.mark.parametrize(
    ("keys", "output", "usec"),
    [
        ({"pattern": "stream", "size": 1 << 20}, f"{BANDWIDTH} 1048576 9 0.00 12.50 0.000013", 8e4),
        ({"pattern": "stream", "size": 8}, f"{BANDWIDTH} 8 1000 0.00 0.02\t\t 0.002500", 400),
        ({"op": "send"}, f"{LATENCY} 2 1000 1.00 9.00 1.10 1.25 0.00", 2.5),
        ({"op": "write"}, f"{LATENCY}Conflicting CPU frequency\n 2 9 1.00 9.00 1.10 1.25 0.0", 2.5),
        ({"op": "read"}, f"{LATENCY} 2 1000 1.00 9.00 1.10 1.25 0.00", 1.25),
        ({"op": "fetch_add"}, f"{TIMED_LATENCY} 8 800000 1.25 800000.00", 1.25),
    ],
)
def test_perftests_units_are_converted(keys, output, usec):
    assert parse_usec_per_iter(Case(**keys), output) == pytest.approx(usec)


@pytest.mark.parametrize("row", ["", " 8 9 0.00 0.00 0.000000", " 8 9 -nan inf", " 8 9 1.2.3"])
def test_a_malformed_table_is_rejected(row):
    with pytest.raises(NoEquivalentError, match="no valid result"):
        parse_usec_per_iter(Case(pattern="stream", size=8), BANDWIDTH + row)


def install_fake_perftest(directory, script):
    """Writes an ib_write_bw that logs its pid, launcher and arguments. Returns its environment."""
    program = directory / "ib_write_bw"
    program.write_text(f'#!/bin/sh\necho "$$ $WHERE $*" >>{directory}/calls\n{script}\n')
    program.chmod(0o755)
    return {"PATH": f"{directory}:{os.environ['PATH']}"}


def read_calls(directory):
    path = directory / "calls"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def is_running(pid):
    try:
        return " Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_perftest_uses_the_launchers_and_appears_in_every_output(run, tmp_path):
    env = install_fake_perftest(tmp_path, f"printf '{BANDWIDTH} 65536 20 0.00 1000.00 0.016000\\n'")
    hosts = "hosts: {a: {command: [env, WHERE=a]}, b: {command: [env, WHERE=b]}}\n"
    keys = ", ".join([*WRITES.splitlines(), "tx_depth: 7", "qps: 2"])
    outcome = run(f"{hosts}scenarios: {{s: {{{keys}}}}}", "--cross-check", "-o", "a.csv", env=env)
    (row,) = outcome.assert_success()
    assert row["perftest"]["mbit_s"] == pytest.approx(8388.608)
    assert row["perftest"]["ratio"] == pytest.approx(row["mbit_s"] / 8388.608)
    for expected in ("perftest Mbit/s", "8388.6", f"{row['perftest']['ratio']:.3f}"):
        assert expected in outcome.stdout
    assert "8388.6" in (tmp_path / "a.csv").read_text()
    server, client = sorted(" ".join(call[1:]) for call in read_calls(tmp_path))
    for flags in ("-s 65536", "-n 20", "-t 7", "-q 2", "-d emu0", f"-p {server.split()[-1]}"):
        assert f" {flags} " in f"{server} "
        assert f" {flags} " in f"{client} "
    assert (server[0], client[0], "127.0.0.1" in server, "127.0.0.1" in client) == (
        *"ab",
        False,
        True,
    )


def test_a_case_that_perftest_cannot_run_reports_the_reason_and_still_passes(run, tmp_path):
    env = install_fake_perftest(tmp_path, "echo \"unrecognized option '--odp'\" >&2; exit 1")
    variants = "include: [{threads: 2}, {loopback: true}, {iters: 3}, {memory: odp}]"
    outcome = run(WRITES + variants, "--cross-check", env=env)
    reasons = [
        "no equivalent of threads",
        "no equivalent of loopback",
        "at least 5",
        "newer perftest",
    ]
    for row, reason in zip(outcome.assert_success(), reasons, strict=True):
        assert reason in row["perftest"]["reason"]
        assert reason in outcome.stdout
        assert row["perftest"]["ratio"] is None


@pytest.mark.parametrize(
    ("label", "flag"), [("Enhanced Reorder", "--no_enhanced_reorder"), ("DDP", "--no_ddp")]
)
def test_out_of_order_placement_is_disabled_if_perftest_reports_it(run, tmp_path, label, flag):
    script = (
        f'if [ "$1" = {flag} ]; then state=OFF rate=100; else state=ON rate=200; fi\n'
        f'echo "Using {label}      : $state"; echo "{BANDWIDTH} 65536 20 0.00 $rate 0.0016"'
    )
    env = install_fake_perftest(tmp_path, script)
    (row,) = run(WRITES, "--cross-check", env=env).assert_success()
    assert [flag in call for call in read_calls(tmp_path)] == [False, False, True, True]
    assert flag in row["perftest"]["command"]
    assert row["perftest"]["mbit_s"] == pytest.approx(100 * 8.388608)


def test_perftest_runs_in_the_partition_of_the_case(run):
    scenario = WRITES + "pkey: 0x8001\nemulator: {profile: nvidia-ib}"
    (row,) = run(scenario, "--cross-check").assert_success()
    assert "--pkey_index=1" in row["perftest"]["command"]
    assert row["perftest"]["mbit_s"] > 0


def test_relaxed_ordering_that_perftest_disabled_is_reported():
    case = Case(op="write_imm", relaxed_ordering=True)
    assert [*find_differences(case, "PCIe relax order: ON")] == []
    assert [*find_differences(case, "PCIe relax order: OFF")] == [
        "perftest did not use relaxed ordering"
    ]


def test_a_missing_perftest_is_named(run):
    (row,) = run(WRITES, "--cross-check", env={"PATH": "/nonexistent"}).assert_success()
    assert row["perftest"]["reason"] == "server: ib_write_bw is not on the PATH; install perftest"


@pytest.mark.slow
def test_a_hung_perftest_is_terminated(run, tmp_path):
    env = install_fake_perftest(tmp_path, "exec sleep 100")
    (row,) = run(f"{WRITES}timeout: 1s", "--cross-check", env=env).assert_success()
    assert "did not finish in" in row["perftest"]["reason"]
    assert [is_running(pid) for pid, *_ in read_calls(tmp_path)] == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["runner", "workers"])
def test_perftest_does_not_outlive_the_run(tmp_path, target):
    env = os.environ | install_fake_perftest(tmp_path, "exec sleep 100")
    (tmp_path / "s.yaml").write_text(f"{WRITES}timeout: 60s")
    argv = [*RUNNER, "s.yaml", "--device", "emu0", "--cross-check", "-o", "s.jsonl"]
    with subprocess.Popen(argv, cwd=tmp_path, env=env) as runner:
        wait_until(lambda: len(read_calls(tmp_path)) == 2)
        pids = [pid for pid, *_ in read_calls(tmp_path)]
        if target == "runner":
            runner.send_signal(signal.SIGINT)
        else:
            stats = [Path(f"/proc/{pid}/stat").read_text() for pid in pids]
            for stat in stats:
                os.kill(int(stat.rpartition(")")[2].split()[1]), signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)))
    assert [row["status"] for row in read_record(tmp_path / "s.jsonl")[1]] == ["ok"]


def assert_compared(rows, count):
    assert [row["perftest"]["reason"] for row in rows] == [None] * count
    assert all(row["perftest"]["ratio"] > 0 for row in rows)


@pytest.mark.slow
def test_the_real_programs_accept_the_flags(run):
    variants = [
        {"op": "write", "xrc": True, "pattern": "stream", "qps": 2, "post_list": 4},
        {"op": "send", "transport": "ud", "pattern": "stream"},
        {"op": "read", "connect": "rdma_cm", "pattern": "stream"},
        {"op": "cmp_swap", "pattern": "stream", "bidirectional": True},
        {"op": "send", "events": True, "emulator": {"profile": "nvidia-roce"}},
        {"op": "write", "transport": "uc"},
        {"op": "read", "emulator": {"profile": "iwarp"}},
        {"op": "fetch_add"},
    ]
    assert_compared(
        run(json.dumps(QUICK | {"include": variants}), "--cross-check").assert_success(), 8
    )


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    ("op", "size"), [("write", 4096), ("send", 4096), ("read", 65536), ("write", 1 << 20)]
)
def test_runner_and_perftest_agree_on_a_paced_link(run, op, size):
    """CPU contention only lowers bandwidth, so compare the maxima. Deep queues absorb stalls."""
    depth = min(8192, (64 << 20) // size)
    keys = {"op": op, "size": size, "iters": (128 << 20) // size, "tx_depth": depth}
    keys |= {"pattern": "stream", "rx_depth": depth, "repeat": 1, "emulator": {"rate": "10Gbit/s"}}
    runner_mbit_s = perftest_mbit_s = 0
    for _ in range(20):
        (row,) = run(json.dumps(keys), "--cross-check").assert_success()
        runner_mbit_s, perftest_mbit_s = (
            max(runner_mbit_s, row["mbit_s"]),
            max(perftest_mbit_s, row["perftest"]["mbit_s"]),
        )
        if min(runner_mbit_s, perftest_mbit_s) > 9950:
            break
    assert runner_mbit_s == pytest.approx(perftest_mbit_s, rel=0.01)
    assert perftest_mbit_s == pytest.approx(10_000, rel=0.01)


@pytest.mark.timeout(300)
def test_on_soft_roce(guest):
    variants = [{"op": "write", "pattern": "stream"}, {"op": "send"}]
    hosts = {"server": {"device": "rxe0"}, "client": {"device": "rxe1"}}
    scenario = {"hosts": hosts, "scenarios": {"s": QUICK | {"include": variants}}}
    (guest.shared_directory / "cross.yaml").write_text(json.dumps(scenario))
    guest.run([*RUNNER, "cross.yaml", "--cross-check", "-o", "cross.jsonl"], 280, check=True)
    assert_compared(read_record(guest.shared_directory / "cross.jsonl")[1], 2)


def test_perftest_uses_each_endpoints_gpu_and_registration(run, tmp_path):
    env = install_fake_perftest(tmp_path, f"printf '{BANDWIDTH} 65536 20 0.00 1000.00 0.016000\\n'")
    hosts = "hosts: {a: {memory: rocm, gpu_registration: peermem}, b: {memory: cuda, gpu: 1}}\n"
    run(f"{hosts}{WRITES}emulator: {{gpus: 2}}", "--cross-check", env=env).assert_success()
    flags = [
        [flag for flag in call if flag.startswith(("--use_cuda", "--use_rocm"))]
        for call in read_calls(tmp_path)
    ]
    assert sorted(flags) == [["--use_cuda=1", "--use_cuda_dmabuf"], ["--use_rocm=0"]]
