"""Twin connections get the same requests, one through libmlx5 and one through the mlx5dv path.

Runs with the mock and direct_probe.c preloaded; test_mlx5dv.py starts it.
"""

import ctypes
import random
import time
from contextlib import ExitStack, closing
from ctypes import c_uint32, c_uint64, c_void_p

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verbs_cffi import verbs
from verbs_cffi.coordinator.planning.resolve import resolve_case
from verbs_cffi.coordinator.planning.validation import apply_defaults
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.protocol import PortSelector
from verbs_cffi.verbs import Access, Opcode
from verbs_cffi.verbs.lifetime import get_pointer_address
from verbs_cffi.worker.transport.device_context import DeviceContext
from verbs_cffi.worker.transport.factories import create_queues

probe = ctypes.CDLL(None)
probe.open_connection.restype, probe.poll_completion.restype = c_void_p, ctypes.c_bool

REGION_NAMES = (
    *("send ring", "doorbell register", "send doorbell record"),
    *("receive ring", "receive doorbell record", "send CQ record", "receive CQ record"),
)
RECEIVING_OPCODES = Opcode.SEND, Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM
OPCODES = *RECEIVING_OPCODES, Opcode.RDMA_WRITE, Opcode.RDMA_READ
QUEUE_TYPES = {"rc": {}, "rc_srq": {"srq": True}, "xrc": {"transport": "xrc"}}
ACCESS = Access.REMOTE_WRITE | Access.REMOTE_READ
HALF_BYTES, MAX_INLINE = 2048, 700


class Sge(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("length", c_uint32), ("lkey", c_uint32))


class Connection:
    """Has a thread domain, and so a doorbell register, of its own."""

    def __init__(self, context, case, is_direct, region, cleanup):
        client, server = (
            create_queues(context, case, is_server, int(is_direct), cleanup, lambda: None)
            for is_server in (False, True)
        )
        (sender,), (receiver,) = client.send_qps, server.receive_qps
        sender.connect(receiver.address())
        receiver.connect(sender.address(), ACCESS)
        queues = sender, receiver, server.srq, client.send_cq, server.receive_cq
        pointers = (c_void_p(queue and get_pointer_address(queue.handle)) for queue in queues)
        self.handle = c_void_p(probe.open_connection(is_direct, *pointers))
        assert self.handle
        pairs = (c_uint64 * (2 * len(REGION_NAMES)))()
        probe.list_regions(self.handle, pairs)
        self.regions = dict(
            zip(REGION_NAMES, zip(pairs[::2], pairs[1::2], strict=True), strict=True)
        )
        self.region, self.qp_num, self.srq_number = region, sender.number, server.srq_number

    def read_region(self, name):
        return ctypes.string_at(*self.regions[name])

    def post_requests(self, opcode, size, is_inline, count, signals, first_id):
        """Clears the ring and the register first, so that both show exactly what is written."""
        for name in "send ring", "doorbell register":
            ctypes.memset(self.regions[name][0], 0, self.regions[name][1])
        address, lkey = self.region[:].address, self.region.lkey
        if opcode in RECEIVING_OPCODES:
            sink = ctypes.byref(Sge(address + HALF_BYTES, HALF_BYTES, lkey))
            assert probe.post_receives(self.handle, count, c_uint64(first_id), sink) == 0
        request = opcode, is_inline, count, c_uint64(signals), c_uint64(first_id)
        source = ctypes.byref(Sge(address, size, lkey))
        remote = c_uint64(address + HALF_BYTES), self.region.rkey, self.srq_number
        assert probe.post_sends(self.handle, *request, source, *remote) == 0

    def poll_completion(self, is_receive):
        fields, deadline = (c_uint64 * 5)(), time.monotonic() + 30
        while not probe.poll_completion(self.handle, is_receive, fields):
            assert time.monotonic() < deadline
        return list(fields)

    def execute_list(self, payload, opcode, size, is_inline, count, signals, first_id):
        """Returns all that the requests have written, and their completions."""
        self.region.write(payload + bytes(HALF_BYTES))
        self.post_requests(opcode, size, is_inline, count, signals, first_id)
        sends = [self.poll_completion(False) for _ in range(signals.bit_count())]
        receive_count = count * (opcode in RECEIVING_OPCODES)
        receives = [self.poll_completion(True) for _ in range(receive_count)]
        assert not any(status for status, *_ in sends + receives)
        state = {name: self.read_region(name) for name in REGION_NAMES}
        for name in "send ring", "doorbell register":
            state[name] = self.replace_numbers(state[name])
        return state | {"sends": sends, "receives": receives, "memory": self.region.read()}

    def replace_numbers(self, data):
        """The twins differ only in their QP and SRQ numbers, which have fixed offsets in a WQE."""
        data = bytearray(data)
        qp_num, srq_number = self.qp_num.to_bytes(3), self.srq_number.to_bytes(4)
        for block in range(0, len(data), 64):
            if data[block + 4 : block + 7] == qp_num:
                data[block + 4 : block + 7] = b"QPN"
                if self.srq_number and data[block + 16 : block + 20] == srq_number:
                    data[block + 16 : block + 20] = b"SRQN"
        return data


class Twins:
    def __init__(self, cleanup, queue_type, depth, inline):
        context = cleanup.enter_context(
            closing(DeviceContext(PortSelector(device="mlx5_0", ib_port=AUTO)))
        )
        keys = {"tx_depth": depth, "rx_depth": depth, "inline": inline} | QUEUE_TYPES[queue_type]
        case = apply_defaults(Case(pattern="stream", threads=2, **keys), emulated=False)
        case = resolve_case(case, [context.port])
        region = verbs.MemoryRegion(context.pd, bytearray(2 * HALF_BYTES), ACCESS)
        self.library, self.direct = (
            Connection(context, case, is_direct, region, cleanup) for is_direct in (False, True)
        )
        self.depth, self.inline, self.request_count = depth, inline, 0

    def compare_random_list(self, generator, count=None):
        opcode = generator.choice(OPCODES)
        is_inline = bool(self.inline) and opcode != Opcode.RDMA_READ and generator.random() < 0.6
        size = generator.randint(1, generator.choice([40, self.inline if is_inline else 1500]))
        size = min(size, self.inline) if is_inline else size
        count = count or generator.choice([1, 1, generator.randint(1, min(self.depth, 64))])
        signals = generator.getrandbits(count) | 1 << (count - 1)
        request = opcode, size, is_inline, count, signals, self.request_count
        payload = generator.randbytes(HALF_BYTES)
        expected = self.library.execute_list(payload, *request)
        assert self.direct.execute_list(payload, *request) == expected, request
        assert any(expected["send ring"])
        assert any(expected["doorbell register"])
        self.request_count += count
        return expected


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    queue_type=st.sampled_from(list(QUEUE_TYPES)),
    depth=st.integers(1, 100),
    inline=st.just(0) | st.integers(1, MAX_INLINE),
    seed=st.integers(0, 1000),
)
def test_wqes_doorbells_and_completions_equal_libmlx5s(queue_type, depth, inline, seed):
    generator = random.Random(seed)
    with ExitStack() as cleanup:
        twins = Twins(cleanup, queue_type, depth, inline)
        for _ in range(60):
            twins.compare_random_list(generator)


@pytest.mark.parametrize(("queue_type", "inline"), [("rc", 0), ("xrc", 200)])
def test_they_stay_equal_when_the_16_bit_indexes_wrap(queue_type, inline):
    generator, indexes, wrapped = random.Random(1), {}, set()
    with ExitStack() as cleanup:
        twins = Twins(cleanup, queue_type, 64, inline)
        while len(wrapped) < 2:
            is_near_wrap = any(not 200 < index < 65_300 for index in indexes.values())
            state = twins.compare_random_list(generator, None if is_near_wrap else 61)
            for name in "send doorbell record", "receive doorbell record":
                index = int.from_bytes(state[name])
                wrapped |= {name} if index < indexes.get(name, 0) else set()
                indexes[name] = index


def test_every_syndrome_gives_libmlx5s_status():
    statuses = set()
    with ExitStack() as cleanup:
        twins = Twins(cleanup, "rc", 8, 0)
        for syndrome in range(256):
            completions = []
            for connection in twins.library, twins.direct:
                connection.post_requests(Opcode.RDMA_WRITE, 8, False, 1, 1, syndrome)
                probe.set_syndrome(connection.handle, syndrome, syndrome)
                completions.append(connection.poll_completion(False))
            assert completions[0] == completions[1]
            statuses.add(completions[0][0])
    assert len(statuses) == 14
    assert 0 not in statuses
