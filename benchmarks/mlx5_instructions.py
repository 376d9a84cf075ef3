"""Instructions per message through the real libmlx5: every library counts, except the mock."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Final, Literal, NamedTuple

from benchmarks import callgrind
from benchmarks.comparison import Comparison
from benchmarks.loops import Stream
from benchmarks.mlx5 import DATA_PATHS, PERFTEST_APIS, DataPath, compare_with_perftest
from benchmarks.programs import Device, SoftwareDevice, run_case, run_client_server
from tests.mlx5.device import open_mlx5

WINDOW_SOURCE: Final = Path("benchmarks/callgrind_window.c")
MESSAGE_COUNT: Final = 16_000
"""Must exceed WINDOW_END in WINDOW_SOURCE."""


class Workload(NamedTuple):
    shape: Stream
    pattern: Literal["stream", "pingpong"] = "stream"
    endpoint: Literal["client", "server"] = "client"
    """The endpoint whose instructions are counted."""

    def __str__(self) -> str:
        if self.pattern == "pingpong":
            return f"{self.shape.transport.upper()} {self.shape.op} pingpong, {self.shape.size} B"
        return f"{self.shape}{', receiver' if self.endpoint == 'server' else ''}"


# No write pingpong: it spins on memory, so its count depends on the peer's speed.
WORKLOADS: Final = (
    Workload(Stream("write", "rc", 8)),
    Workload(Stream("read", "xrc", 56, 5, 200)),
    Workload(Stream("write", "xrc", 24, post_list=16)),
    Workload(Stream("send", "rc", 40)),
    Workload(Stream("send", "rc", 40), endpoint="server"),
    Workload(Stream("send", "xrc", 300), endpoint="server"),
    Workload(Stream("send", "rc", 24), "pingpong"),
    Workload(Stream("read", "rc", 64), "pingpong"),
)


def compare_instruction_counts(_null_device: Device) -> Iterator[Comparison]:
    for workload in WORKLOADS:
        peer_costs = [
            _count_per_message(partial(_run_perftest, workload, new_send))
            for new_send in PERFTEST_APIS.values()
        ]
        for path in DATA_PATHS:
            cost = _count_per_message(partial(_run_verbs_cffi, workload, path))
            label = f"libmlx5, instructions: {workload}"
            yield from compare_with_perftest(label, "", path, cost, peer_costs, 1)


def _run_verbs_cffi(
    workload: Workload, path: DataPath, device: SoftwareDevice, valgrind: list[str]
) -> None:
    keys = workload.shape.build_scenario_keys(MESSAGE_COUNT) | dict(path.keys)
    keys["pattern"] = workload.pattern
    hosts = {"server": {}, "client": {}, workload.endpoint: {"command": valgrind}}
    run_case(device, **keys, verify="none", timeout=120, hosts=hosts)


def _run_perftest(
    workload: Workload, new_send: bool, device: SoftwareDevice, valgrind: list[str]
) -> None:
    shape = workload.shape._replace(new_send=new_send)
    if workload.pattern == "stream":
        argv = [f"ib_{shape.op}_bw", "-F", "-N", *shape.build_perftest_flags(MESSAGE_COUNT)]
    else:
        argv = [f"ib_{shape.op}_lat", "-F", "-c", shape.transport.upper(), "-s", shape.size]
        argv += ["-n", MESSAGE_COUNT, *([] if new_send else ["--use_old_post_send"])]
    client_prefix, server_prefix = (
        (valgrind, []) if workload.endpoint == "client" else ([], valgrind)
    )
    run_client_server(argv, device.build_environment(), client_prefix, server_prefix)


def _count_per_message(run_workload: Callable[[SoftwareDevice, list[str]], None]) -> float:
    with open_mlx5(discard=True, extension=WINDOW_SOURCE) as device:
        profile = device.directory / "profile"
        options = "--instr-atstart=no", "--collect-atstart=no"
        run_workload(device, callgrind.build_prefix(profile, *options))
        (window_entry,) = device.read_log("window")
        counts = callgrind.count_instructions_by_object(profile.with_suffix(".1"))
    if not any(name.startswith(("ib_", "_native")) for name in counts):
        raise RuntimeError(f"callgrind attributed no instructions to the tool's loop: {counts}")
    instruction_count = sum(count for name, count in counts.items() if "libmock" not in name)
    return instruction_count / int(window_entry.split()[-1])
