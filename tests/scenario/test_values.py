import json

import pytest

from verbs_cffi.model.case import OfferedLoad
from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.units import format_key, format_rate, format_time

EQUIVALENT_NOTATIONS = [
    ("size", 4096, ["4k", "4K", "4 KiB", "4kB", "4KB", "0x1000", "4096", "'4096'", "4096 B"]),
    ("size", 1536 << 10, ["1.5M", "1.5 MiB", "1536k"]),
    ("iters", 10**6, ["1e6", "1_000_000", "1000000", "1.0E+06"]),
    ("iters", 10, ["010", "10.0"]),
    ("iters", AUTO, ["auto", "Auto"]),
    ("transport", "rc", ["RC", "rc"]),
    ("op", "write_imm", ["write-imm", "WRITE_IMM"]),
    ("xrc", True, ["yes", "true", "On", "TRUE"]),
    ("relaxed_ordering", False, ["no", "false"]),
    ("verify", "none", ["none", "None"]),
    ("gid", "1:2:3:4:5:6:7:8", ["1:2:3:4:5:6:7:8", "0001:2:3:4:5:6:7:0008"]),
    ("gid", "10.0.0.1", ["10.0.0.1", "'::ffff:10.0.0.1'", "0:0:0:0:0:ffff:0a00:0001"]),
    ("gpu", "0000:3b:00.0", ["0000:3b:00.0", "3B:00.0", "00000000:3B:00.0"]),
    ("gpu", "0000:17:00.0", ["17:00.0", "0000:17:00.0"]),
    ("gid", 3, ["3", "03"]),
    ("cpu", "0-3,8", ["0-3,8", "0,1,2,3, 8"]),
    ("cpu", "6,2", ["6,2", "6, 2"]),
    ("duration", "forever", ["forever", "Forever"]),
    ("cpu", "2", ["2", "02"]),
    ("pkey", 0x8001, ["0x8001", "32769"]),
    ("mtu", 2048, ["2k", "2048"]),
    ("duration", 90.0, ["90", "90s", "1.5min", "90000 ms"]),
    ("duration", None, ["none", "null", "~"]),
    (
        "rate",
        OfferedLoad(amount=4e10, unit="bit/s"),
        ["40Gbit/s", "40 Gb/s", "40gbps", "40000Mbit/s"],
    ),
    ("rate", OfferedLoad(amount=8.0 * 2**30, unit="bit/s"), ["1GiB/s"]),
    ("rate", OfferedLoad(amount=2e6, unit="message/s"), ["2M/s", "2Mpps", "2000k/s", "2e6/s"]),
    ("emulator", EmulatedLink(delay=5e-5), ["{delay: 50us}", "{delay: 0.05ms}", "{delay: 50µs}"]),
    ("emulator", EmulatedLink(loss=0.07), ["{loss: 7%}", "{loss: 7 %}", "{loss: 7}"]),
    ("emulator", EmulatedLink(profile="null"), ["{profile: null}", "{profile: 'null'}"]),
    ("emulator", EmulatedLink(), ["{}"]),
    ("emulator", None, ["none"]),
]


@pytest.mark.parametrize(("key", "value", "notations"), EQUIVALENT_NOTATIONS)
def test_notations_are_equivalent_and_round_trip(load_text, key, value, notations):
    jobs = [load_text(f"{key}: {text}")[0] for text in notations]
    assert [getattr(job.case, key) for job in jobs] == [value] * len(notations)
    assert len({json.dumps(job.requested) for job in jobs}) == 1
    assert load_text(f"{key}: {format_key(key, jobs[0].requested[key])}") == jobs[:1]


def test_keys_take_dashes_and_capitals(load_text):
    assert load_text("rx-depth: 9") == load_text("rx_depth: 9") == load_text("RX_Depth: 9")


def test_requested_contains_only_explicit_keys_in_file_order(load_text):
    (job,) = load_text("size: 4k\ngid: auto\nrate: 2M/s\nemulator: {loss: 1%}")
    assert list(job.requested.items()) == [
        ("size", 4096),
        ("gid", "auto"),
        ("rate", {"amount": 2e6, "unit": "message/s"}),
        ("emulator", {"loss": 0.01}),
    ]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("size: [1,024]", "'1,024' is ambiguous"),
        ("size: [64, 65,536]", "'65,536' is ambiguous"),
        ("size: [64,1,024]", "ambiguous"),
        ("size: 1,024", "ambiguous"),
        ("iters: [100,000]", "ambiguous"),
        ("iters: 1.000", "write 1000"),
        ("iters: 1k", "write 1000 or 1024"),
        ("iters: 1.5", "not an integer"),
        ("iters: 0", "at least 1"),
        ("iters: -1", "found '-1'"),
        ("iters: true", "expected an integer"),
        ("iters:", "missing"),
        ("iters: {a: 1}", "found a mapping"),
        ("iters: [[1]]", "found a list"),
        ("iters: []", "empty list"),
        ("size: 4GiB", "at most 2GiB"),
        ("size: 1e99", "at most 2GiB"),
        ("size: 4 apples", "expected a size"),
        ("mtu: 1500", "one of 256, 512"),
        ("mtu: 256..1024 +256", "not 768"),
        ("op: wirte", "did you mean 'write'"),
        ("xrc: maybe", "true, false"),
        ("gid: 1.2.3.999", "IP address"),
        ("cpu: 3-1", "ascending"),
        ("cpu: 0-3,2", "twice"),
        ("rate: 40GB/s", "ambiguous"),
        ("rate: 40", "40Gbit/s or 2M/s"),
        ("rate: 0/s", "above 0"),
        ("rate: 1Gbit/s..2M/s", "expected a rate"),
        ("emulator: {delay: 5}", "needs a unit"),
        ("emulator: {loss: 1}", "needs a unit"),
        ("emulator: {loss: 0.01}", "needs a unit"),
        ("emulator: {loss: 101%}", "at most 100%"),
        ("emulator: {rtae: 1Gbit/s}", "did you mean 'emulator.rate'"),
        ("emulator: true", "expected none or keys"),
        ("size: 1MiB..64", "descending"),
        ("size: 1..64 x1", "at least 2"),
        ("size: 1..64 +0", "above 0"),
        ("sl: 0..7", "such as +1"),
    ],
)
def test_bad_value_is_rejected_with_a_reason(load_error, line, expected_message):
    (message,) = load_error(line).splitlines()
    assert message.startswith("s.yaml:1:")
    assert expected_message in message


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("size", "64..1k", [64, 128, 256, 512, 1024]),
        ("size", "64..1MiB x16", [64, 1024, 16384, 262144]),
        ("size", "0x10..0x100x4", [16, 64, 256]),
        ("size", "10..1000x10", [10, 100, 1000]),
        ("size", "1k .. 3k +1k", [1024, 2048, 3072]),
        ("size", "[1, 8..16, 8]", [1, 8, 16]),
        ("size", "[64,128,256]", [64, 128, 256]),
        ("size", "[100, 200]", [100, 200]),
        ("qps", "[1,2,3]", [1, 2, 3]),
        ("iters", "1e+1..1e+3 x10", [10, 100, 1000]),
        ("duration", "100ms..300ms +100ms", [0.1, 0.2, 0.3]),
    ],
)
def test_sweep(load_text, key, text, values):
    assert [getattr(job.case, key) for job in load_text(f"{key}: {text}")] == values


def test_measured_values_round_to_the_requested_digits():
    assert format_rate(123.456e9, 4) == "123.5Gbit/s"
    assert format_time(999.96e-6, 3) == "1ms"
