"""Faults that require a guest kernel: a real link failure, and Yama ptrace restrictions."""

import pytest

from tests.faults.oracle import find_row_violations
from tests.support.runs import RUNNER, read_record

pytestmark = pytest.mark.timeout(300)  # host load can make a guest several times slower

LINK_DOWN_SCENARIO = """
hosts: {server: {device: rxe0}, client: {device: rxe1}}
defaults: {size: 1KiB, warmup: 1, repeat: 1, rx_depth: 16, tx_depth: 16, timeout: 30}
scenarios:
  before: {iters: 5}
  reliable: {duration: 600, op: write, pattern: stream, rate: 50/s, events: true}
  while down: {iters: 5}
"""
# Sets the link down after 100 packets. The first case and the warm-up send far fewer.
LINK_DOWN_SCRIPT = """
counter=/sys/class/net/veth0/statistics/rx_packets
read start <$counter
while read now <$counter; ((now < start + 100)); do sleep 0.5; done
ip link set veth0 down
"""
YAMA_SCENARIO = """
{op: [send, write, read], memory: [shared, host], iters: 20, warmup: 1, repeat: 1, timeout: 60}
"""


def run_in_guest(guest, name, text, *options, privileged=True):
    (guest.shared_directory / f"{name}.yaml").write_text(text)
    command = [*RUNNER, f"{name}.yaml", "-o", f"{name}.jsonl", *options]
    return guest.run(command, 280, privileged=privileged)


def read_rows(guest, name):
    return read_record(guest.shared_directory / f"{name}.jsonl")[1]


def test_link_down_fails_the_affected_cases_on_soft_roce(guest):
    guest.start(LINK_DOWN_SCRIPT, 280)
    completed = run_in_guest(guest, "link_down", LINK_DOWN_SCENARIO)
    before, during, after = rows = read_rows(guest, "link_down")
    assert (completed.returncode, before["status"]) == (1, "ok"), (
        completed.stdout + completed.stderr
    )
    assert ", in phase measure: " in during["reason"]
    assert ", in phase open: " in after["reason"]
    assert "down" in after["reason"].lower()
    assert "Traceback" not in completed.stderr
    assert not [violation for row in rows for violation in find_row_violations(row, {})]
    assert guest.run("rdma resource show qp").stdout.count("type RC") == 0


def test_emulator_runs_with_yama_ptrace_scope_1(guest):
    guest.run("sysctl kernel.yama.ptrace_scope=1", check=True)
    completed = run_in_guest(guest, "yama", YAMA_SCENARIO, "--device", "emu0", privileged=False)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert [row["status"] for row in read_rows(guest, "yama")] == ["ok"] * 6
