"""Synthetic records for tests and benchmarks, with the structure that the runner writes."""

from datetime import date, datetime, timedelta

from msgspec.structs import replace

from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import to_json_keys
from verbs_cffi.model.measurement import CpuTime, Distribution, Interval, Repeat
from verbs_cffi.model.result import EndpointInfo, Header, Record, Result
from verbs_cffi.results.record import to_jsonl

DEFAULT_CASE = to_json_keys(Case()) | {"pattern": "stream", "op": "write", "size": 4096}
ENDPOINT_METADATA = {
    "device": "mlx5_0",
    "ib_port": 1,
    "firmware": "22.39.1002",
    "driver": "mlx5_core",
    "link_layer": "Ethernet",
    "link_mbit_s": 100_000,
    "active_mtu": 4096,
    "gid": "::ffff:192.0.2.1",
    "gid_index": 3,
    "gid_type": "RoCE v2",
    "numa_node": 0,
    "cpus": "0-15",
}
SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    "a|b",
    "[red]x",
    "-oProxyCommand=x",
    "a;b",
]


def make_endpoints(server="server", client="client", counters=None, **metadata):
    cpu = CpuTime(wall_seconds=1.0, user_seconds=0.1, system_seconds=0.6)
    return tuple(
        EndpointInfo(
            host=host, facts=ENDPOINT_METADATA | metadata, cpu=cpu, counters=counters or {}
        )
        for host in (server, client)
    )


def make_stream_result(mbit_s=8000.0, keys=None, *, scenario="bw", stdev=0.001, **fields):
    """Returns an ok result of five repeats whose relative standard deviation is about `stdev`."""
    keys = keys or {}
    case = DEFAULT_CASE | keys
    repeats = tuple(
        _make_repeat(mbit_s * (1 + step * stdev), case) for step in (0, -0.67, 0.67, -1.3, 1.3)
    )
    median_repeat = repeats[0]
    measured = {
        "status": "ok",
        "mbit_s": mbit_s,
        "usec_per_iter": median_repeat.usec_per_iter,
        "messages": median_repeat.messages,
        "bytes": median_repeat.bytes,
        "seconds": median_repeat.seconds,
        "lost": 0,
        "messages_per_s": median_repeat.messages / median_repeat.seconds,
        "repeats": repeats,
        "spread_percent": 130 * stdev,
        "ends": make_endpoints(),
    }
    return Result(**_make_identity_fields(scenario, keys, fields.get("flow")) | measured | fields)


def make_pingpong_result(usec=2.0, keys=None, *, scenario="lat", **fields):
    keys = {"pattern": "pingpong", "op": "send"} | (keys or {})
    fractions = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.995, 0.999, 0.9999)
    latency = Distribution(
        min=0.9 * usec,
        p50=usec,
        p99=1.5 * usec,
        p999=3 * usec,
        max=9 * usec,
        mean=1.1 * usec,
        stdev=0.2 * usec,
        count=50_000,
        quantiles=tuple((fraction, usec * 0.9 / (1 - fraction) ** 0.15) for fraction in fractions),
    )
    mbit_s = 16 * (DEFAULT_CASE | keys)["size"] / usec
    return make_stream_result(mbit_s, keys, scenario=scenario, **{"latency_usec": latency} | fields)


def make_unmeasured_result(status, reason, keys=None, *, scenario="bw", **fields):
    return Result(
        **_make_identity_fields(scenario, keys or {}), status=status, reason=reason, **fields
    )


def make_all_pairs_results(hosts, get_rate):
    keys = {"topology": "all_pairs"}
    return [
        make_stream_result(
            get_rate(source, target),
            keys,
            flow=f"{source} -> {target}",
            ends=make_endpoints(target, source),
        )
        for source in hosts
        for target in hosts
        if source != target
    ]


def make_interval(index, mbit_s=8000.0, **fields):
    """Returns the interval that ends `index` + 1 seconds after the start of `make_record`'s run."""
    end_time = datetime(2026, 1, 1, 2) + timedelta(seconds=index + 1)
    return Interval(time=f"{end_time.isoformat()}.000Z", seconds=1.0, mbit_s=mbit_s, **fields)


def make_snapshot(row, interval, seconds):
    """Returns what `on_interval` receives for `row` after `seconds` of traffic."""
    byte_count = int(seconds * row.mbit_s * 1e6 / 8)
    totals = {"seconds": seconds, "bytes": byte_count, "case": row.case | {"iters": seconds}}
    return replace(row, partial=True, intervals=(interval,), **totals)


def format_day(day_index):
    return str(date(2026, 1, 1) + timedelta(days=day_index))


def make_record(*results, emulated=False, day_index=0, **metadata):
    metadata = {"kernel": "6.8.0", "governor": "performance"} | metadata
    header = Header(
        emulated=emulated,
        started=f"{format_day(day_index)}T02:00:00Z",
        version="0.1.0",
        hosts={"server": metadata, "client": metadata},
    )
    return Record(header=header, results=results)


def write_record(path, *results, **header):
    path.write_bytes(to_jsonl(make_record(*results, **header)))
    return path


def _make_identity_fields(scenario, keys, flow=None):
    parameters = (f"{key}={value}" for key, value in keys.items())
    case_id = " ".join(filter(None, [scenario, flow, *parameters]))
    return {"id": case_id, "scenario": scenario, "requested": keys, "case": DEFAULT_CASE | keys}


def _make_repeat(mbit_s, case, iters=10_000):
    messages = iters * (2 if case["pattern"] == "pingpong" else 1)
    seconds = 8 * case["size"] * messages / mbit_s / 1e6
    return Repeat(
        iters=iters,
        messages=messages,
        bytes=messages * case["size"],
        seconds=seconds,
        lost=0,
        mbit_s=mbit_s,
        usec_per_iter=1e6 * seconds / iters,
    )
