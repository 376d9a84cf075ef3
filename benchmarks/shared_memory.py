"""Compares the emulator with UCX shared memory and with memcpy."""

import os
from collections.abc import Iterator
from functools import partial

from benchmarks.comparison import PARITY_ROUND_COUNT, Comparison, measure_minimums
from benchmarks.programs import DATA_DEVICE, Device, parse_last_row, run_case, run_client_server


def compare_emulator(_null_device: Device) -> Iterator[Comparison]:
    for size, message_count in (64 << 10, 50_000), (1 << 20, 4000):
        cost, peer_cost = measure_minimums(
            partial(_measure_emulator_usec, pattern="stream", size=size, iters=message_count),
            partial(_measure_ucx_usec, "tag_bw", size, message_count),
        )
        yield Comparison(
            f"Emulator: send stream, {size >> 10} KiB", "us", cost, "UCX tag_bw", peer_cost, 2
        )
    measure_1_mib_stream = partial(
        _measure_emulator_usec, pattern="stream", size=1 << 20, iters=4000
    )
    cost, peer_cost = measure_minimums(
        partial(measure_1_mib_stream, op="write"), partial(measure_1_mib_stream, op="memcpy")
    )
    yield Comparison("Emulator: write stream, 1 MiB", "us", cost, "memcpy", peer_cost, 0.9)
    cost, one_way_usec = measure_minimums(
        partial(_measure_emulator_usec, size=8, iters=200_000),
        partial(_measure_ucx_usec, "tag_lat", 8, 200_000),
        round_count=PARITY_ROUND_COUNT,
    )
    yield Comparison(
        "Emulator: 8 B round trip", "us", cost, "twice UCX tag_lat", 2 * one_way_usec, 1
    )


def _measure_emulator_usec(**keys: object) -> float:
    return float(run_case(DATA_DEVICE, repeat=1, **keys).rows[0]["usec_per_iter"])


def _measure_ucx_usec(test: str, size: int, message_count: int) -> float:
    argv = ["ucx_perftest", "-t", test, "-s", size, "-n", message_count, "-f"]
    output, _ = run_client_server(
        argv, os.environ | {"UCX_TLS": "sm,self", "UCX_LOG_LEVEL": "error"}
    )
    return 1e6 / parse_last_row(output)[-1]  # the last column is the overall message rate
