"""A corrupt message, rkey or SRQ number fails the case."""

import json

import pytest

from tests.runner.expected_calls import INSTRUMENTATION_PATH

FETCH_OPS = ("read", "fetch_add", "cmp_swap")


def run_with_corruption(run, corruption, host, **keys):
    hosts = {"server": {}, "client": {}} | {host: {"env": {"CORRUPTION": corruption}}}
    sized = {"op": ["send", "send_imm", "write", "write_imm", "read"], "size": 300}
    scenarios = {"sized": sized, "atomic": {"op": ["fetch_add", "cmp_swap"]}}
    defaults = {"iters": 40, "repeat": 1, "warmup": 0, "pattern": ["pingpong", "stream"]} | keys
    text = json.dumps({"hosts": hosts, "defaults": defaults, "scenarios": scenarios})
    outcome = run(text, env={"PYTHONPATH": INSTRUMENTATION_PATH})
    assert outcome.status == 1
    return [row for row in outcome.rows if row["status"] != "skipped"]


def is_data_source(host, case):
    if case["op"] in FETCH_OPS:
        return host == "server"
    return host == "client" or case["pattern"] == "pingpong"


@pytest.mark.parametrize("host", ["client", "server"])
def test_flipped_bit_fails_every_op_unless_verify_is_none(run, host):
    keys = {"transport": ["rc", "uc", "ud", "xrc"], "verify": ["final", "every", "none"]}
    rows = run_with_corruption(run, "byte", host, **keys)
    # There are 20 valid pairs of transport and op; a write stream has no `verify: every`.
    assert len(rows) == 20 * 2 * 3 - 3
    for row in rows:
        is_detected = is_data_source(host, row["case"]) and row["case"]["verify"] != "none"
        assert row["status"] == ("failed" if is_detected else "ok"), row["id"]
        if is_detected:
            assert "wrong data" in row["reason"], row["id"]
            assert row["mbit_s"] is None or row["partial"], row["id"]


def test_only_verify_every_detects_an_overwritten_corrupt_message(run, tmp_path):
    text = (
        "op: [send, write_imm]\npattern: [pingpong, stream]\nverify: [final, every]\n"
        "size: 200\ninline: 200\niters: 40\nrepeat: 1\nwarmup: 0\n"
    )
    env = {
        "PYTHONPATH": INSTRUMENTATION_PATH,
        "TRACE_DIRECTORY": str(tmp_path),
        "CORRUPTION": "first_message",
    }
    rows = run(text, env=env).rows
    assert [row["status"] for row in rows] == ["ok", "failed"] * 4
    assert all("wrong data at byte 100" in row["reason"] for row in rows[1::2])


def test_flipped_bit_is_detected_in_device_memory(run):
    for row in run_with_corruption(run, "byte", "client", memory="nic"):
        assert (row["status"] == "failed") == is_data_source("client", row["case"]), row["id"]


def test_invalid_rkey_fails_every_one_sided_op(run):
    rows = run_with_corruption(
        run, "rkey", "server", transport=["rc", "xrc"], new_send=[False, True]
    )
    assert len(rows) == 56
    for row in rows:
        if row["case"]["op"].startswith("send"):
            assert row["status"] == "ok"
        else:
            assert "ACCESS_ERR" in row["reason"], row["id"]


@pytest.mark.slow
def test_invalid_rkey_fails_uc_writes_without_an_error_completion(run):
    rows = run_with_corruption(run, "rkey", "server", transport="uc", timeout="300ms")
    writes = [row["status"] for row in rows if row["case"]["op"].startswith("write")]
    assert writes == ["failed"] * 4


def test_invalid_srq_number_fails_every_op_on_xrc(run):
    rows = run_with_corruption(run, "srq_number", "server", transport="xrc", new_send=[False, True])
    assert [row["status"] for row in rows] == ["failed"] * 28
    assert all("REQ_ERR" in row["reason"] for row in rows)
