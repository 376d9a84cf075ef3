"""Limits and rates that a device reports incompletely."""

import os
import sys

import pytest

from tests.verbs.test_on_devices import run_on_emulator
from verbs_cffi.worker.host.interfaces import read_ethernet_rate


def run_python(tmp_path, program):
    (tmp_path / "program.py").write_text(program)
    completed = run_on_emulator(f"'{sys.executable}' '{tmp_path}/program.py'")
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ("pattern: stream", 4095),
        ("pattern: stream\nthreads: 2", 4094),
        ("pattern: stream\nop: write\nloopback: true", 2048),
        ("pattern: pingpong\ntransport: xrc", 2047),
    ],
)
def test_qps_limit_counts_every_qp_of_the_case(run, keys, limit):
    row = run(f"qps: 4096\nsize: 8\n{keys}").row
    assert row["status"] == "skipped"
    assert f"qps=4096 exceeds emu0's limit of {limit} " in row["reason"]


def test_exhausting_max_qp_does_not_blame_locked_memory(tmp_path):
    program = """
from verbs_cffi import verbs
device = verbs.Device.open()
pd, cq = verbs.ProtectionDomain(device), verbs.CompletionQueue(device, 1)
try:
    while True:
        verbs.QueuePair(pd, verbs.QPType.RC, cq, send_depth=1, recv_depth=1)
except verbs.VerbsError as error:
    print(error.remedy)
"""
    assert run_python(tmp_path, program) == "emu0 has reached its limit of max_qp=4096\n"


@pytest.mark.parametrize("page_bytes", [4096, 65536])
def test_small_messages_cycle_through_one_page(run, tmp_path, page_bytes):
    (tmp_path / "sitecustomize.py").write_text(f"""
import os
from verbs_cffi.worker.memory.arena import Arena
def get_configuration(name, original=os.sysconf):
    return {page_bytes} if name == "SC_PAGE_SIZE" else original(name)
def allocate_buffer(arena, length, original=Arena.allocate_buffer):
    with open("{tmp_path}/lengths", "a") as file:
        print(length, file=file)
    return original(arena, length)
os.sysconf, Arena.allocate_buffer = get_configuration, allocate_buffer
""")
    environment = {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    scenario = "pattern: stream\nop: write\nsize: 64\niters: 2000\nrepeat: 1"
    (row,) = run(scenario, env=environment).assert_success()
    assert max(map(int, (tmp_path / "lengths").read_text().split())) == page_bytes
    assert [end["facts"]["thread_domains"] for end in row["ends"]] == ["unsupported"] * 2


def test_port_without_max_msg_sz_allows_messages(tmp_path):
    program = """
from verbs_cffi import verbs
from verbs_cffi.worker.host.discovery import describe_port
device = verbs.Device.open()
print(describe_port(device, device.port()._replace(max_msg_sz=0)).max_message)
"""
    assert int(run_python(tmp_path, program)) == 1 << 31


@pytest.mark.parametrize(
    ("other_function", "has_rdma_device", "states", "other_speed", "expected_rate"),
    [
        ("0000:03:00.1", False, ("active", "active"), "100000", 200e9),
        ("0000:03:00.1", False, ("active", "active"), "-1", 100e9),
        ("0000:03:00.1", False, ("backup", "active"), "25000", 25e9),
        ("0000:03:00.1", True, ("active", "active"), "100000", 100e9),
        ("0000:04:00.0", False, ("active", "active"), "100000", 100e9),
    ],
)
def test_bond_rate_is_the_sum_of_the_offloaded_active_members(
    tmp_path, other_function, has_rdma_device, states, other_speed, expected_rate
):
    bond = tmp_path / "bond0"
    (bond / "bonding").mkdir(parents=True)
    (bond / "bonding/slaves").write_text("eth0 eth1\n")
    members = zip(("0000:03:00.0", other_function), ("100000", other_speed), states, strict=True)
    for index, (function, speed, state) in enumerate(members):
        interface = tmp_path / function / f"net/eth{index}"
        (interface / "bonding_slave").mkdir(parents=True)
        (interface / "bonding_slave/state").write_text(f"{state}\n")
        (interface / "speed").write_text(f"{speed}\n")
        (interface / "device").symlink_to(tmp_path / function)
        (interface / "master").symlink_to(bond)
        (bond / f"lower_eth{index}").symlink_to(interface)
    if has_rdma_device:
        (tmp_path / other_function / "infiniband/mlx5_1").mkdir(parents=True)
    rdma_device = tmp_path / "0000:03:00.0/infiniband/mlx5_bond_0"
    rdma_device.mkdir(parents=True)
    (rdma_device / "device").symlink_to(tmp_path / "0000:03:00.0")
    assert read_ethernet_rate(str(rdma_device)) == expected_rate
