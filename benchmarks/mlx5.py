"""CPU cost per message through the real libmlx5, on a mock NIC that transfers no data."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Final, NamedTuple

from benchmarks.comparison import ROUND_COUNT, Comparison, measure_minimums
from benchmarks.loops import Stream
from benchmarks.programs import Device, measure_perftest_ns, run_case
from tests.mlx5.device import open_mlx5

MESSAGE_COUNT: Final = 5_000_000
PERFTEST_APIS: Final = {"ibv_post_send": False, "ibv_wr_*": True}
"""The value of `new_send` for each of perftest's post APIs."""


class DataPath(NamedTuple):
    name: str
    keys: Mapping[str, object]
    single_post_target: float
    post_list_target: float


DATA_PATHS: Final = (
    DataPath("ibv_post_send", {"new_send": False}, 1.8, 1),
    DataPath("ibv_wr_*", {"new_send": True}, 1.8, 1),
    DataPath("mlx5dv", {"data_path": "mlx5dv", "new_send": False}, 3, 2.5),
)
"""Each entry adds its rows to every mlx5 group."""

SINGLE_POST_STREAMS: Final = (
    Stream("write", "rc", 8, 1, 128),
    Stream("write", "xrc", 24, 1, 300),
    Stream("read", "rc", 100, 5, 128),
    Stream("read", "xrc", 56, 1, 200),
    Stream("write", "xrc", 200, 17, 128),
    Stream("read", "rc", 16, 48, 160),
)
POST_LIST_STREAMS: Final = (
    Stream("write", "rc", 8, 1, 128, 16),
    Stream("write", "xrc", 72, 6, 256, 32),
    Stream("read", "rc", 180, 1, 200, 8),
    Stream("read", "xrc", 40, 3, 96, 12),
    Stream("write", "rc", 28, 20, 512, 64),
)


def compare_single_posts(_null_device: Device) -> Iterator[Comparison]:
    for stream in SINGLE_POST_STREAMS:
        yield from compare_stream(stream)


def compare_post_lists(_null_device: Device) -> Iterator[Comparison]:
    for stream in POST_LIST_STREAMS:
        yield from compare_stream(stream)


def compare_stream(
    stream: Stream, message_count: int = MESSAGE_COUNT, round_count: int = ROUND_COUNT
) -> Iterator[Comparison]:
    costs = measure_minimums(
        *(partial(_measure_runner_ns, stream, path, message_count) for path in DATA_PATHS),
        *(
            partial(_measure_perftest_ns, stream._replace(new_send=new_send), message_count)
            for new_send in PERFTEST_APIS.values()
        ),
        round_count=round_count,
    )
    path_count = len(DATA_PATHS)
    for path, cost in zip(DATA_PATHS, costs[:path_count], strict=True):
        target = path.post_list_target if stream.post_list > 1 else path.single_post_target
        yield from compare_with_perftest(
            f"libmlx5: {stream}", "ns", path, cost, costs[path_count:], target
        )


def compare_with_perftest(
    label: str, unit: str, path: DataPath, cost: float, peer_costs: Sequence[float], target: float
) -> Iterator[Comparison]:
    """Yields a row for perftest's cheaper API, and for the API of `path` if that is the other.

    `peer_costs` has the order of PERFTEST_APIS.
    """
    for api, peer_cost in zip(PERFTEST_APIS, peer_costs, strict=True):
        is_cheapest = peer_cost == min(peer_costs)
        if is_cheapest or api == path.name:
            peer = f"perftest, `{api}`{' (its best)' if is_cheapest else ''}"
            yield Comparison(f"{label}, `{path.name}`", unit, cost, peer, peer_cost, target)


def _measure_runner_ns(stream: Stream, path: DataPath, message_count: int) -> float:
    keys = stream.build_scenario_keys(message_count) | dict(path.keys)
    with open_mlx5(discard=True) as device:
        (row,) = run_case(device, **keys, verify="none").rows
    return float(1e3 * row["usec_per_iter"])


def _measure_perftest_ns(stream: Stream, message_count: int) -> float:
    with open_mlx5(discard=True) as device:
        return measure_perftest_ns(device, stream.op, *stream.build_perftest_flags(message_count))
