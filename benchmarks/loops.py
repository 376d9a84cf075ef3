"""Compares the timed loops with perftest and ibv_rc_pingpong, using the same settings."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Final, NamedTuple

from benchmarks.comparison import PARITY_ROUND_COUNT, ROUND_COUNT, Comparison, measure_minimums
from benchmarks.programs import (
    DATA_DEVICE,
    Device,
    measure_perftest_ns,
    parse_last_row,
    run_case,
    run_client_server,
)


class Stream(NamedTuple):
    op: str
    transport: str = "rc"
    size: int = 8
    qps: int = 1
    tx_depth: int = 128
    post_list: int = 1
    new_send: bool = False

    def __str__(self) -> str:
        post_list_text = f", lists of {self.post_list}" if self.post_list > 1 else ""
        api = ", `ibv_wr_*`" if self.new_send else ""
        shape = f"{self.size} B, {self.qps} QP x {self.tx_depth}{post_list_text}{api}"
        return f"{self.transport.upper()} {self.op}, {shape}"

    def build_scenario_keys(self, message_count: int) -> dict[str, object]:
        length_keys = {"iters": self._compute_iters(message_count), "repeat": 1, "warmup": 0}
        return self._asdict() | length_keys | {"pattern": "stream", "memory": "host"}

    def build_perftest_flags(self, message_count: int) -> list[object]:
        flags = ["-c", self.transport.upper(), "-s", self.size, "-q", self.qps, "-t", self.tx_depth]
        flags += ["-l", self.post_list, "-n", self._compute_iters(message_count)]
        return flags if self.new_send else [*flags, "--use_old_post_send"]

    def _compute_iters(self, message_count: int) -> int:
        """perftest can hang on a count that its signalling interval does not divide."""
        step = 100 * self.post_list
        return message_count // self.qps // step * step


SINGLE_POST_STREAMS: Final = [
    Stream(*shape, new_send=new_send)
    for new_send in (False, True)
    for shape in (
        ("write", "rc", 8, 1, 128),
        ("write", "xrc", 24, 1, 300),
        ("read", "rc", 100, 5, 128),
        ("read", "xrc", 56, 1, 200),
        ("write", "xrc", 8, 17, 128),
        ("write", "rc", 200, 64, 128),
        ("read", "xrc", 16, 64, 160),
    )
]


def compare_message_rates(null_device: Device) -> Iterator[Comparison]:
    for stream in SINGLE_POST_STREAMS:
        yield _compare_stream(
            null_device, stream, 20_000_000, 1.8 if stream.new_send else 2, verify="none"
        )


def compare_parity_cases(null_device: Device) -> Iterator[Comparison]:
    for stream in Stream("write", post_list=16), Stream("read", "xrc", 40, 3, 96, 12, True):
        yield _compare_stream(null_device, stream, 20_000_000, 1, verify="none")
    for stream, message_count in (
        (Stream("write", size=48, post_list=8), 2_000_000),
        (Stream("send", size=72), 2_000_000),
        (Stream("send", "xrc", size=3000), 500_000),
        (Stream("send", size=100_000), 20_000),
    ):
        yield _compare_stream(DATA_DEVICE, stream, message_count, 1)
    for op, size in ("send", 24), ("write", 24), ("read", 24), ("send", 3000):
        cost, peer_cost = measure_minimums(
            partial(_measure_round_trip_ns, op, size),
            partial(_measure_perftest_round_trip_ns, op, size),
            round_count=PARITY_ROUND_COUNT,
        )
        yield Comparison(
            f"RC {op} pingpong, {size} B, with data transfer", "ns", cost, "perftest", peer_cost, 1
        )
    cost, peer_cost = measure_minimums(
        partial(_measure_round_trip_ns, "send", 4096),
        partial(_measure_rc_pingpong_round_trip_ns, 4096),
        round_count=PARITY_ROUND_COUNT,
    )
    yield Comparison(
        "RC send pingpong, 4096 B, with data transfer", "ns", cost, "ibv_rc_pingpong", peer_cost, 1
    )


def _compare_stream(
    device: Device, stream: Stream, message_count: int, target: float, **extra_keys: object
) -> Comparison:
    keys = stream.build_scenario_keys(message_count) | extra_keys
    flags = stream.build_perftest_flags(message_count)
    cost, peer_cost = measure_minimums(
        lambda: 1e3 * run_case(device, **keys).rows[0]["usec_per_iter"],
        lambda: measure_perftest_ns(device, stream.op, *flags),
        round_count=PARITY_ROUND_COUNT if target == 1 else ROUND_COUNT,
    )
    label = f"{stream}, with data transfer" if device is DATA_DEVICE else str(stream)
    return Comparison(label, "ns", cost, "perftest", peer_cost, target)


_PINGPONG_ITERS: Final = 100_000


def _measure_round_trip_ns(op: str, size: int) -> float:
    (row,) = run_case(
        DATA_DEVICE, op=op, size=size, iters=_PINGPONG_ITERS, repeat=1, warmup=0, memory="host"
    ).rows
    return float(1e3 * row["usec_per_iter"])


def _measure_perftest_round_trip_ns(op: str, size: int) -> float:
    argv = [f"ib_{op}_lat", "-F", "-s", size, "-n", _PINGPONG_ITERS, "--use_old_post_send"]
    average_usec = parse_last_row(run_client_server(argv, DATA_DEVICE.build_environment())[0])[5]
    return 1e3 * average_usec * (1 if op == "read" else 2)  # perftest halves send and write latency


def _measure_rc_pingpong_round_trip_ns(size: int) -> float:
    argv = ["ibv_rc_pingpong", "-s", size, "-n", _PINGPONG_ITERS, "-m", 4096]
    output, _ = run_client_server(argv, DATA_DEVICE.build_environment())
    mbit_s = re.findall(r"([\d.]+) Mbit/sec", output)[0]
    return 2 * size * 8 / float(mbit_s) * 1e3  # the usec/iter output has too few digits
