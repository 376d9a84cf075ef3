"""Data transfer between processes, with shared and private memory."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.conformance.qp_helpers import (
    REMOTE_ACCESS,
    Endpoint,
    connect_qp,
    poll_status_briefly,
    poll_statuses,
)
from tests.emulator.in_process.peers import (
    allocate_memory,
    create_pd,
    exchange_addresses,
    make_random_bytes,
    run_passive_target,
)
from verbs_cffi import verbs
from verbs_cffi.verbs import QPType

parametrize_memory_type = pytest.mark.parametrize("memory_type", ["shared", "private"])
SIZES = [1, 63, 4097, (64 << 10) + 1, (3 << 20) + 5]


@parametrize_memory_type
def test_write_and_read_of_a_passive_target(pd, spawn, memory_type):
    size = SIZES[-1] + 2
    target = spawn(run_passive_target, memory_type, size)
    endpoint = Endpoint(pd, memory=bytearray(size))
    remote, expected = exchange_addresses(target, endpoint), bytearray(size)
    for length in SIZES:
        endpoint.mr.write(data := make_random_bytes(length, length))
        expected[1 : 1 + length] = data
        assert (
            endpoint.execute_request(verbs.Write(endpoint.mr[:length], remote.at(1))) == "SUCCESS"
        )
        target.send("report")
        actual, thread_count = target.recv()
        assert actual == expected
        assert thread_count == (1 if memory_type == "shared" else 2)
    assert endpoint.execute_request(verbs.Read(endpoint.mr, remote)) == "SUCCESS"
    assert endpoint.mr.read() == expected


def run_blocking_receiver(pipe, memory_type):
    pd, slot_size = create_pd(), SIZES[-1]
    cq = verbs.CompletionQueue(pd.device, 16, verbs.CompletionChannel(pd.device))
    endpoint = Endpoint(pd, cq=cq, memory=allocate_memory(memory_type, slot_size * len(SIZES)))
    exchange_addresses(pipe, endpoint)
    for slot in range(len(SIZES)):
        endpoint.qp.post_recv(
            verbs.Receive(endpoint.mr[slot * slot_size : (slot + 1) * slot_size], wr_id=slot)
        )
    completions = cq.wait(len(SIZES), 60)
    pipe.send([endpoint.mr.read(wc.byte_len, wc.wr_id * slot_size) for wc in completions])


@parametrize_memory_type
def test_sends_wake_a_receiver(pd, spawn, memory_type):
    receiver, data = spawn(run_blocking_receiver, memory_type), make_random_bytes(SIZES[-1])
    endpoint = Endpoint(pd, memory=bytearray(data))
    exchange_addresses(receiver, endpoint)
    for size in SIZES:
        endpoint.post_send(size)
    assert receiver.recv() == [data[:size] for size in SIZES]  # the sender has not polled its CQ
    assert len(endpoint.cq.wait(len(SIZES))) == len(SIZES)


def run_counter_server(pipe, memory_type, count):
    pd = create_pd()
    counter = verbs.MemoryRegion(pd, allocate_memory(memory_type, 8), REMOTE_ACCESS)
    for endpoint in [Endpoint(pd) for _ in range(count)]:
        endpoint.mr = counter
        exchange_addresses(pipe, endpoint)
    pipe.recv()
    pipe.send(int.from_bytes(counter.read(), sys.byteorder))


def run_fetch_add_client(pipe, count):
    endpoint = Endpoint(create_pd())
    remote, old_values = exchange_addresses(pipe, endpoint), []
    pipe.recv()
    for _ in range(count):
        assert endpoint.execute_request(verbs.FetchAdd(endpoint.mr[:8], remote, 1)) == "SUCCESS"
        old_values.append(int.from_bytes(endpoint.mr.read(8), sys.byteorder))
    pipe.send(old_values)


def forward_handshake(first, second):
    """Forwards the two messages of `exchange_addresses` between two child processes."""
    for _ in range(2):
        from_first, from_second = first.recv(), second.recv()
        first.send(from_second)
        second.send(from_first)


@parametrize_memory_type
def test_atomics_from_sibling_processes_lose_no_update(spawn, memory_type):
    target = spawn(run_counter_server, memory_type, 3)
    adders = [spawn(run_fetch_add_client, 200) for _ in range(3)]
    for adder in adders:
        forward_handshake(target, adder)
    for adder in adders:
        adder.send("start")
    assert sorted(value for adder in adders for value in adder.recv()) == list(range(600))
    target.send("report")
    assert target.recv() == 600


@parametrize_memory_type
def test_threads_share_a_device(pd, spawn, memory_type):
    def write_and_read(endpoint, remote, seed):
        for iteration in range(100):
            endpoint.mr.write(data := make_random_bytes(4096, seed + iteration))
            endpoint.qp.post_send(verbs.Write(endpoint.mr[:4096], remote, signalled=False))
            endpoint.execute_request(verbs.Read(endpoint.mr[4096:], remote))
            matches.append(endpoint.mr.read(4096, 4096) == data)

    matches, targets = [], [spawn(run_passive_target, memory_type, 4096) for _ in range(3)]
    endpoints = [Endpoint(pd) for _ in targets]
    threads = [
        threading.Thread(
            target=write_and_read,
            args=(endpoint, exchange_addresses(target, endpoint), 1000 * index),
        )
        for index, (endpoint, target) in enumerate(zip(endpoints, targets, strict=True))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert matches == [True] * 300


def run_xrc_srq_owner(pipe, domain_path):
    pd = create_pd()
    cq, region = verbs.CompletionQueue(pd.device, 4), verbs.MemoryRegion(pd, bytearray(8))
    srq = verbs.XrcReceiveQueue(pd, verbs.XrcDomain(pd.device, domain_path), cq, 4)
    srq.post_recv(verbs.Receive(region))
    pipe.send(srq.number)
    pipe.send((cq.wait(1, 60)[0].qp_num, region.read()))


def test_xrc_reaches_an_srq_in_another_process(pd, spawn, tmp_path):
    srq_owner = spawn(run_xrc_srq_owner, tmp_path / "domain")
    sender = Endpoint(pd, QPType.XRC_SEND)
    receiver = verbs.XrcReceiveQP(verbs.XrcDomain(pd.device, tmp_path / "domain"))
    connect_qp(sender.qp, receiver.address())
    connect_qp(receiver, sender.qp.address(), rts=False)
    sender.mr.write(b"shared!!")
    assert sender.execute_request(verbs.Send(sender.mr[:8], srq_num=srq_owner.recv())) == "SUCCESS"
    assert srq_owner.recv() == (receiver.number, b"shared!!")


@parametrize_memory_type
def test_killed_peer_causes_retry_error_and_leaks_no_resources(pd, spawn, memory_type):
    def read_unix_sockets():
        return Path("/proc/net/unix").read_text(errors="replace")

    target, endpoint = spawn(run_passive_target, memory_type, 8), Endpoint(pd)
    write = verbs.Write(endpoint.mr[:8], exchange_addresses(target, endpoint, timeout=8))
    fd_targets = [str(fd.readlink()) for fd in Path(f"/proc/{target.pid}/fd").iterdir()]
    (node,) = {name.split("-")[2].split()[0] for name in fd_targets if "emu0-node" in name}
    assert not [name for name in fd_targets if name.startswith("/dev/shm")]
    assert f"/{os.geteuid()}/node/{node}\n" in read_unix_sockets()
    target.kill()
    assert f"/{os.geteuid()}/node/{node}\n" not in read_unix_sockets()
    poll_status_briefly(endpoint.cq)  # a peer's exit is detected within one kernel timer tick
    assert endpoint.execute_request(write) == "RETRY_EXC_ERR"


def test_stopped_peer_blocks_only_its_own_qp(pd, spawn):
    stopped, running = (spawn(run_passive_target, "private", 8) for _ in range(2))
    first, second = Endpoint(pd), Endpoint(pd)
    stopped_memory = exchange_addresses(stopped, first)
    running_memory = exchange_addresses(running, second)
    os.kill(stopped.pid, signal.SIGSTOP)
    os.waitpid(stopped.pid, os.WUNTRACED)
    first.qp.post_send(verbs.Write(first.mr[:8], stopped_memory))
    assert second.execute_request(verbs.Write(second.mr[:8], running_memory)) == "SUCCESS"
    assert poll_status_briefly(first.cq) == "no completion"
    os.kill(stopped.pid, signal.SIGCONT)
    assert poll_statuses(first.cq) == "SUCCESS"
