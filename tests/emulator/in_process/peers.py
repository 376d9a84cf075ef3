"""Child processes that act as the remote peer in a test."""

import mmap
import multiprocessing
import os
import random

from tests.conformance.qp_helpers import Endpoint, connect_qp
from verbs_cffi import verbs
from verbs_cffi.shim.libc import create_memfd

TIMEOUT = 60
_FORK = multiprocessing.get_context("fork")


class ChildProcess:
    """Runs `target(pipe, *arguments)` in a child process; `pipe` is connected to this object."""

    def __init__(self, target, *arguments):
        self._pipe, child_pipe = _FORK.Pipe()
        self._process = _FORK.Process(target=target, args=(child_pipe, *arguments))
        self._process.start()
        child_pipe.close()
        self.pid = self._process.pid

    # send and recv match multiprocessing's Connection, so helpers accept either.
    def send(self, value):
        self._pipe.send(value)

    def recv(self):
        assert self._pipe.poll(TIMEOUT), f"no message from process {self.pid} within {TIMEOUT} s"
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()
        self._process.close()


def allocate_memory(memory_type, size):
    if memory_type == "private":
        return bytearray(size)
    with os.fdopen(create_memfd("buffer"), "r+b") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)  # mmap duplicates the descriptor


def make_random_bytes(size, seed=0):
    return random.Random(seed).randbytes(size)


def create_pd():
    return verbs.ProtectionDomain(verbs.Device.open("emu0"))


def exchange_addresses(pipe, endpoint, **settings):
    """Connects `endpoint` to the peer calling this on `pipe`. Returns the peer's RemoteMemory."""
    pipe.send((endpoint.qp.address(), endpoint.mr.remote))
    address, remote = pipe.recv()
    connect_qp(endpoint.qp, address, **settings)
    pipe.send("ready")
    pipe.recv()
    return remote


def run_passive_target(pipe, memory_type, size):
    """Makes no verbs call once connected. On request, sends its memory and thread count."""
    endpoint = Endpoint(create_pd(), memory=allocate_memory(memory_type, size))
    exchange_addresses(pipe, endpoint)
    while pipe.recv():
        pipe.send((endpoint.mr.read(), len(os.listdir("/proc/self/task"))))  # noqa: PTH208
