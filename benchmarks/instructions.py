"""Instructions per message: callgrind's count in the tool's ELF object, from two run lengths."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from benchmarks import callgrind
from benchmarks.comparison import Comparison
from benchmarks.loops import Stream
from benchmarks.programs import Device, run_case, run_client_server

SHORT_MESSAGE_COUNT, LONG_MESSAGE_COUNT = 60_000, 360_000
STREAMS: Final = (
    Stream("write", "xrc", 8),
    Stream("write", "xrc", 8, new_send=True),
    Stream("read", "rc", 700, qps=6),
    Stream("write", "rc", 5000),
    Stream("write", "rc", 65536),
    Stream("write", "xrc", 65536, new_send=True),
    Stream("read", "xrc", 3 << 20, qps=3),
)

type RunFunction = Callable[[Device, Stream, int, list[str]], object]


def compare_instruction_counts(null_device: Device) -> Iterator[Comparison]:
    for stream in STREAMS:
        cost = _count_per_message(_run_verbs_cffi, "_native", null_device, stream)
        peer_cost = _count_per_message(_run_perftest, f"ib_{stream.op}_bw", null_device, stream)
        yield Comparison(f"Instructions per message: {stream}", "", cost, "perftest", peer_cost, 4)


def _run_verbs_cffi(
    null_device: Device, stream: Stream, message_count: int, valgrind: list[str]
) -> object:
    hosts = {"server": {}, "client": {"command": valgrind}}
    return run_case(
        null_device,
        **stream.build_scenario_keys(message_count),
        verify="none",
        timeout=120,
        hosts=hosts,
    )


def _run_perftest(
    null_device: Device, stream: Stream, message_count: int, valgrind: list[str]
) -> object:
    argv = [f"ib_{stream.op}_bw", "-F", "-N", *stream.build_perftest_flags(message_count)]
    return run_client_server(argv, null_device.build_environment(), valgrind)


def _count_per_message(
    run_stream: RunFunction, object_name: str, null_device: Device, stream: Stream
) -> float:
    counts = []
    for message_count in SHORT_MESSAGE_COUNT, LONG_MESSAGE_COUNT:
        with tempfile.TemporaryDirectory() as directory:
            profile = Path(directory, "profile")
            run_stream(null_device, stream, message_count, callgrind.build_prefix(profile))
            counts_by_object = callgrind.count_instructions_by_object(profile)
        counts.append(sum(count for name, count in counts_by_object.items() if object_name in name))
    return (counts[1] - counts[0]) / (LONG_MESSAGE_COUNT - SHORT_MESSAGE_COUNT)
