"""Message rates of DC and SRD through the real libmlx5 and libefa, on mock NICs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Final

from benchmarks.comparison import ROUND_COUNT, Comparison, measure_minimums
from benchmarks.loops import Stream
from benchmarks.programs import Device, measure_perftest_ns, run_case
from tests.efa.device import open_efa
from tests.mlx5.device import open_mlx5
from tests.support.mock_device import MockDevice

TARGET: Final = 1.5
MESSAGE_COUNT: Final = 2_000_000
PROVIDERS: Final[dict[str, tuple[str, Callable[[], AbstractContextManager[MockDevice]]]]] = {
    "dc": ("libmlx5", partial(open_mlx5, discard=True)),
    "srd": ("libefa", partial(open_efa, discard=True)),
}
# libefa has no RDMA write before rdma-core 46, and a send's rate depends on the mock's receiver.
STREAMS: Final = (
    Stream("write", "dc", 8, new_send=True),
    Stream("read", "dc", 72, 5, 200, new_send=True),
    Stream("read", "srd", 8, new_send=True),
    Stream("read", "srd", 120, 4, 200, new_send=True),
)


def compare_message_rates(_null_device: Device) -> Iterator[Comparison]:
    return map(compare_stream, STREAMS)


def compare_stream(
    stream: Stream, message_count: int = MESSAGE_COUNT, round_count: int = ROUND_COUNT
) -> Comparison:
    provider, open_device = PROVIDERS[stream.transport]

    def measure_runner_ns() -> float:
        with open_device() as device:
            keys = stream.build_scenario_keys(message_count)
            (row,) = run_case(device, **keys, verify="none").rows
        return float(1e3 * row["usec_per_iter"])

    def measure_peer_ns() -> float:
        flags = stream.build_perftest_flags(message_count)
        with open_device() as device:
            return measure_perftest_ns(device, stream.op, *flags, "-x", 0)

    cost, peer_cost = measure_minimums(measure_runner_ns, measure_peer_ns, round_count=round_count)
    return Comparison(f"{provider}: {stream}", "ns", cost, "perftest", peer_cost, TARGET)
