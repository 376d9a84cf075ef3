"""SRD's reordering and DC's shared initiator, on the emulator."""

import json

import pytest

pytestmark = [pytest.mark.native, pytest.mark.slow]

STREAM = {"pattern": "stream", "iters": 400, "repeat": 2, "timeout": "90s"}
SRD_STREAM = STREAM | {"transport": "srd", "emulator": {"profile": "efa"}}
FAN_OUT = STREAM | {
    "transport": "dc",
    "topology": "fan_out",
    "hosts": {"hub": {}, "first": {}, "second": {}},
}
VERDICT_STATUSES = {0, 1, 3}
"""A topology's verdict compares the speeds of its flows, which depend on the machine's load."""


def test_srd_verifies_every_message_although_they_are_reordered(run):
    keys = {
        "op": ["send", "write_imm", "read"],
        "verify": "every",
        "post_list": [1, 3],
        "qps": 2,
        "tx_depth": 8,
        "rx_depth": 4,
    }
    rows = run(json.dumps(SRD_STREAM | keys)).assert_success()
    assert [(row["status"], row["messages"]) for row in rows] == [("ok", 1600)] * 6


def test_srd_size_limit_depends_on_the_operation(run):
    keys = {"op": ["send", "write"], "size": "64KiB", "iters": 20}
    rows = run(json.dumps(SRD_STREAM | keys)).assert_success()
    reason = "size=65536 exceeds emu0's limit of 8928 for this case"
    assert [row["reason"] for row in rows] == [reason, None]


def test_shared_dci_delivers_each_flow_to_its_target(run):
    variants = [
        {"op": "write", "qps": 2, "threads": 2},
        {"op": "write", "memory": "host", "post_list": 4},
        {"op": "send", "verify": "every", "bidirectional": True, "events": True},
        {"op": "read", "verify": "every", "tx_depth": 4},
        {"op": "cmp_swap", "verify": "every"},
    ]
    outcome = run(json.dumps(FAN_OUT | {"include": variants}))
    assert outcome.status in VERDICT_STATUSES, outcome.stdout + outcome.stderr
    assert {(row["status"], row["reason"]) for row in outcome.rows} == {("ok", None)}


def test_shared_dci_attributes_an_error_to_the_failing_target(run):
    hosts = {"hub": {}, "first": {}, "broken": {"emulator": {"loss": "100%"}}, "last": {}}
    outcome = run(json.dumps(FAN_OUT | {"op": "write", "hosts": hosts, "qp_timeout": 8}))
    failed_ids = [row["id"] for row in outcome.rows if row["status"] != "ok"]
    assert ["hub -> broken" in row_id for row_id in failed_ids] == [True], outcome.stdout
