"""The same Python loop, implemented for each library that bindings.py compares.

    python benchmarks/bindings_loops.py LIBRARY DEVICE MESSAGES

Each loop posts a window of prebuilt, signalled 8-byte RDMA writes, then checks each completion's
status and sums the wr_ids. Prints the ns per message of each shape as JSON.

pyverbs runs under the distribution's Python, so this file must be valid Python 3.11.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

SIZE = 8
DEPTH = 128
REPEAT_COUNT = 5


class Shape(NamedTuple):
    window: int  # messages posted before polling
    is_batched: bool  # whether one call posts the whole window


SHAPES = {
    "one at a time": Shape(1, is_batched=False),
    "48 single posts": Shape(48, is_batched=False),
    "batches of 12": Shape(12, is_batched=True),
    "batches of 48": Shape(48, is_batched=True),
}

Loop = Callable[[int], int]
"""Runs the given number of windows, and returns the sum of the wr_ids (1 to `window` in each)."""


class PollIdsBackend:
    def __init__(self, name: str, stack: ExitStack) -> None:
        from verbs_cffi import verbs

        self.verbs = verbs
        device = stack.enter_context(verbs.Device.open(name))
        pd, self.cq = verbs.ProtectionDomain(device), verbs.CompletionQueue(device, DEPTH)
        self.mr = verbs.MemoryRegion(pd, bytearray(SIZE), verbs.Access.REMOTE_WRITE)
        self.qp = verbs.QueuePair(pd, verbs.QPType.RC, self.cq, send_depth=DEPTH)
        self.qp.connect(self.qp.address(), verbs.Access.REMOTE_WRITE)

    def build_requests(self, shape: Shape) -> list[Any]:
        wr_ids = range(1, shape.window + 1)
        writes = [self.verbs.Write(self.mr, self.mr.remote, wr_id=wr_id) for wr_id in wr_ids]
        return [self.verbs.Batch(writes)] if shape.is_batched else writes

    def build_loop(self, shape: Shape) -> Loop:
        post, poll, requests = self.qp.post_send, self.cq.poll_ids, self.build_requests(shape)

        def run_windows(window_count: int, window: int = shape.window) -> int:
            wr_id_sum = 0
            for _ in range(window_count):
                for request in requests:
                    post(request)
                remaining = window
                while remaining:
                    for wr_id in poll(remaining):  # raises on an error status
                        wr_id_sum += wr_id
                        remaining -= 1
            return wr_id_sum

        return run_windows


class PollBackend(PollIdsBackend):
    def build_loop(self, shape: Shape) -> Loop:
        post, poll, requests = self.qp.post_send, self.cq.poll, self.build_requests(shape)

        def run_windows(window_count: int, window: int = shape.window) -> int:
            wr_id_sum = 0
            for _ in range(window_count):
                for request in requests:
                    post(request)
                remaining = window
                while remaining:
                    for completion in poll(remaining):  # raises on an error status
                        wr_id_sum += completion.wr_id
                        remaining -= 1
            return wr_id_sum

        return run_windows


class IbverbsBackend:
    def __init__(self, name: str, stack: ExitStack) -> None:
        import ibverbs as ib

        self.ib, enter = ib, stack.enter_context
        context = enter(
            next(device for device in ib.get_device_list() if device.name == name).open()
        )
        pd, self.cq = enter(context.alloc_pd()), enter(context.create_cq(DEPTH))
        self.buffer = ctypes.create_string_buffer(SIZE)
        access = ib.AccessFlags.LOCAL_WRITE | ib.AccessFlags.REMOTE_WRITE
        self.mr = enter(pd.reg_mr(ctypes.addressof(self.buffer), SIZE, access))
        self.qp = enter(pd.create_qp(ib.QPInitAttr(self.cq, self.cq, max_send_wr=DEPTH)))
        local_info = ib.local_qp_info(
            self.qp, context.query_port(1), context.query_gid(1, 0), port=1
        )
        ib.connect_rc(self.qp, local_info, port=1, sgid_index=0, access=access)

    def build_loop(self, shape: Shape) -> Loop:
        ib, mr = self.ib, self.mr
        opcode_and_flags = ib.WROpcode.RDMA_WRITE, ib.SendFlags.SIGNALED
        wr_ids = range(1, shape.window + 1)
        writes = [
            ib.SendWR(wr_id, [mr.sge()], *opcode_and_flags, mr.addr, mr.rkey) for wr_id in wr_ids
        ]
        post, poll, requests = (
            self.qp.post_send,
            self.cq.poll,
            [writes] if shape.is_batched else writes,
        )

        def run_windows(window_count: int, window: int = shape.window) -> int:
            wr_id_sum = 0
            for _ in range(window_count):
                for request in requests:
                    post(request)
                remaining = window
                while remaining:
                    for completion in poll(remaining):
                        if completion.status:
                            raise RuntimeError(completion.status)
                        wr_id_sum += completion.wr_id
                        remaining -= 1
            return wr_id_sum

        return run_windows


class PyverbsBackend:
    def __init__(self, name: str, stack: ExitStack) -> None:
        from pyverbs import addr, cq, device, enums, mr, pd, qp, wr

        self.enums, self.wr = enums, wr
        context = stack.enter_context(device.Context(name=name))
        domain, self.cq = pd.PD(context), cq.CQ(context, DEPTH)
        access = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE
        self.mr = mr.MR(domain, SIZE, access)
        capacity = qp.QPCap(max_send_wr=DEPTH)
        self.qp = qp.QP(
            domain, qp.QPInitAttr(enums.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=capacity)
        )
        attr = qp.QPAttr()
        attr.dest_qp_num, attr.qp_access_flags = self.qp.qp_num, access
        attr.ah_attr = addr.AHAttr(dlid=context.query_port(1).lid)
        self.qp.to_rts(attr)

    def build_write(self, wr_id: int, next_wr: Any) -> Any:
        mr, opcode, flags = self.mr, self.enums.IBV_WR_RDMA_WRITE, self.enums.IBV_SEND_SIGNALED
        write = self.wr.SendWR(wr_id, opcode, 1, sg=[self.wr.SGE(mr.buf, SIZE, mr.lkey)])
        write.send_flags = flags
        write.set_wr_rdma(mr.rkey, mr.buf)
        if next_wr:
            write.next_wr = next_wr
        return write

    def build_loop(self, shape: Shape) -> Loop:
        self.writes: list[Any] = []  # next_wr does not hold a reference
        for wr_id in range(shape.window, 0, -1):
            next_wr = self.writes[0] if shape.is_batched and self.writes else None
            self.writes.insert(0, self.build_write(wr_id, next_wr))
        post, poll = self.qp.post_send, self.cq.poll
        requests = self.writes[:1] if shape.is_batched else self.writes

        def run_windows(window_count: int, window: int = shape.window) -> int:
            wr_id_sum = 0
            for _ in range(window_count):
                for request in requests:
                    post(request)
                remaining = window
                while remaining:
                    for completion in poll(remaining)[1]:
                        if completion.status:
                            raise RuntimeError(completion.status)
                        wr_id_sum += completion.wr_id
                        remaining -= 1
            return wr_id_sum

        return run_windows


BACKENDS: dict[str, type[PollIdsBackend | IbverbsBackend | PyverbsBackend]] = {
    "poll_ids": PollIdsBackend,
    "poll": PollBackend,
    "ibverbs": IbverbsBackend,
    "pyverbs": PyverbsBackend,
}


def measure_cpu_ns_per_message(loop: Loop, window: int, message_count: int) -> float:
    window_count = max(1, message_count // window)
    start_ns = time.thread_time_ns()
    wr_id_sum = loop(window_count)
    elapsed_ns = time.thread_time_ns() - start_ns
    if wr_id_sum != window_count * sum(range(window + 1)):
        raise SystemExit("the completed wr_ids do not match the posted wr_ids")
    return elapsed_ns / (window_count * window)


def main(library: str, device: str, message_count: str) -> None:
    costs = {}
    with ExitStack() as stack:
        backend = BACKENDS[library](device, stack)
        for name, shape in SHAPES.items():
            loop = backend.build_loop(shape)
            samples = (
                measure_cpu_ns_per_message(loop, shape.window, int(message_count))
                for _ in range(REPEAT_COUNT)
            )
            costs[name] = min(samples)
    print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
