"""The test matrix and the expected skip reasons of its cells, from the manuals and drivers."""

from typing import NamedTuple

OPS = ("send", "send_imm", "write", "write_imm", "read", "fetch_add", "cmp_swap")
ITERS = 12
KEYS = {
    "transport": ["rc", "uc", "ud", "xrc", "srd", "dc"],
    "op": OPS,
    "pattern": ["pingpong", "stream"],
    "new_send": [False, True],
    "events": [False, True],
    "gid": "auto",
    "iters": ITERS,
    "repeat": 1,
    "warmup": 0,
    "rx_depth": 8,
    "tx_depth": 8,
    "timeout": "90s",
}
CELL_COUNT = 6 * 7 * 2 * 2 * 2
OPS_BY_TRANSPORT = {"rc": OPS, "xrc": OPS, "uc": OPS[:4], "ud": OPS[:2], "srd": OPS[:5], "dc": OPS}


class DeviceFeatures(NamedTuple):
    transports: tuple = ("rc", "uc", "ud", "xrc")
    atomics: bool = True
    new_send: bool = True
    immediates: bool = True
    in_order: bool = False
    writes: bool = True
    events: bool = True


MLX5_FEATURES = DeviceFeatures(("rc", "uc", "ud", "xrc", "dc"), in_order=True)
IWARP_FEATURES = DeviceFeatures(("rc",), atomics=False, new_send=False, immediates=False)


def get_expected_skip_reasons(device, case):
    """Returns substrings of which the skip reason must contain one; empty if the cell must run."""
    transport, op = case["transport"], case["op"]
    if op not in OPS_BY_TRANSPORT[transport]:
        return [f"{transport.upper()} does not support op={op}"]
    echoes_writes = (op, case["pattern"]) == ("write", "pingpong")
    conditions = {
        f"no {transport.upper()}": transport not in device.transports,
        "no atomics": op in ("fetch_add", "cmp_swap") and not device.atomics,
        "no RDMA write": op.startswith("write") and not device.writes,
        "no completion events": case["events"] and not device.events,
        "no ibv_wr_* API": case["new_send"] and not device.new_send,
        "immediate": (op.endswith("_imm") or echoes_writes) and not device.immediates,
    }
    return [substring for substring, applies in conditions.items() if applies]


def assert_matrix_results(device, rows):
    assert len(rows) == CELL_COUNT
    for row in rows:
        case, description = row["case"], f"{row['id']}: {row['reason']}"
        if reasons := get_expected_skip_reasons(device, case):
            assert row["status"] == "skipped", description
            assert any(substring in row["reason"] for substring in reasons), description
            continue
        is_echoed = case["pattern"] == "pingpong" and case["op"] in OPS[:4]
        assert (row["status"], case["verify"]) == ("ok", "final"), description
        assert row["messages"] == ITERS * (1 + is_echoed), description
        if (case["transport"], case["op"], case["pattern"]) == ("uc", "write", "stream"):
            assert row["mbit_s"] is None, description
        else:
            assert (row["bytes"], row["lost"]) == (row["messages"] * case["size"], 0), description
        if is_echoed and case["op"] == "write":
            can_poll_last_byte = (
                device.in_order and case["transport"] == "rc" and not case["events"]
            )
            assert row["arrival"] == ("last_byte" if can_poll_last_byte else "immediate"), (
                description
            )
