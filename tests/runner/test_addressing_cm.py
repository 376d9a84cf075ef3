"""`connect: rdma_cm` combined with other keys, and the recording of the negotiated path."""

import json
import time

import pytest

from tests.runner.expected_calls import INSTRUMENTATION_PATH

pytestmark = pytest.mark.slow

BASE_KEYS = {"connect": "rdma_cm", "iters": 20, "repeat": 1, "warmup": 0, "timeout": "20s"}
INSTRUMENTED_ENV = {"PYTHONPATH": INSTRUMENTATION_PATH}


def build_scenario_text(profile, **keys):
    return json.dumps(BASE_KEYS | {"emulator": {"profile": profile}} | keys)


@pytest.mark.parametrize(
    ("profile", "transports"), [("nvidia-roce", ["rc", "ud", "xrc"]), ("iwarp", ["rc"])]
)
def test_rdma_cm_connects_every_queue_layout(run, profile, transports):
    queue_layouts = [{"qps": 5, "threads": 2}, {"qps": 3, "srq": profile != "iwarp"}, {"qps": 40}]
    modes = {"bidirectional": [False, True], "loopback": [False, True]}
    rows = run(
        build_scenario_text(
            profile, transport=transports, pattern="stream", include=queue_layouts, **modes
        )
    ).assert_success()
    assert len(rows) == 12 * len(transports)
    for row in rows:
        messages = 20 * row["case"]["qps"] * (1 + row["case"]["bidirectional"])
        assert (row["status"], row["messages"], row["lost"]) == ("ok", messages, 0), row["id"]


def test_iwarp_stream_never_overruns_the_receive_queue(run):
    keys = {"connect": "auto", "pattern": "stream", "iters": 3000, "bidirectional": [False, True]}
    rows = run(
        build_scenario_text("iwarp", rx_depth=[1, 7], loopback=[False, True], **keys)
    ).assert_success()
    assert [row["status"] for row in rows] == ["ok"] * 8


def test_workers_that_connect_and_accept_do_not_deadlock(run):
    keys = {"transport": ["rc", "ud", "xrc"], "pattern": "stream", "qps": 2}
    topologies = {"topology": ["ring", "all_pairs", "incast", "fan_out"]}
    scenario = {
        "hosts": {name: {} for name in "abc"},
        "scenarios": {"s": BASE_KEYS | keys | topologies},
    }
    rows = run(json.dumps(scenario)).assert_success()
    assert [row["status"] for row in rows] == ["ok"] * 3 * (4 + 7 + 3 + 3)


def test_missing_connect_request_times_out(run):
    """The wait exceeds the coordinator's heartbeat timeout, so heartbeats must continue."""
    start_time = time.monotonic()
    row = run(
        build_scenario_text("default", timeout="500ms"),
        env=INSTRUMENTED_ENV | {"CORRUPTION": "no_connect_request"},
    ).row
    assert "in phase connect" in row["reason"]
    assert "no rdma_cm event from the peer within timeout=0.5s" in row["reason"]
    assert time.monotonic() - start_time < 20


def test_negotiated_path_is_recorded_and_explicit_keys_are_preserved(run):
    explicit_keys = {"sl": 1, "traffic_class": 8, "mtu": 1024}
    profiles = [{"profile": "nvidia-ib"}, {"profile": "nvidia-roce"}]
    scenarios = {
        "unset": {"emulator": profiles},
        "explicit": {"emulator": profiles[1], **explicit_keys},
    }
    text = json.dumps({"defaults": BASE_KEYS, "scenarios": scenarios})
    infiniband, roce, explicit_row = run(
        text, env=INSTRUMENTED_ENV | {"CORRUPTION": "path_defaults"}
    ).assert_success()
    assert [infiniband["case"][key] for key in explicit_keys] == [3, 0, 2048]
    assert [roce["case"][key] for key in explicit_keys] == [3, 106, 4096]
    assert "client: rdma_cm chose traffic_class 106" in roce["notes"]
    assert ({key: explicit_row["case"][key] for key in explicit_keys}, explicit_row["notes"]) == (
        explicit_keys,
        [],
    )


def test_negotiated_path_that_conflicts_with_a_key_is_rejected(run):
    version_1, version_2, ipv6 = run(
        build_scenario_text("nvidia-roce", gid=[4, 5, 9])
    ).assert_success()
    assert "rdma_cm chose GID 5, not 4" in version_1["reason"]
    assert [row["ends"][0]["facts"]["gid_index"] for row in (version_2, ipv6)] == [5, 9]
    assert (
        "without a GID, which flow_label needs"
        in run(build_scenario_text("default", flow_label=7)).row["reason"]
    )


@pytest.mark.parametrize(("profile", "remedy"), [("nvidia-ib", "IPoIB"), ("iwarp", "interface up")])
def test_port_without_an_ip_address_is_reported(run, profile, remedy):
    row = run(build_scenario_text(profile), env=INSTRUMENTED_ENV | {"CORRUPTION": "no_address"}).row
    assert row["status"] == "failed"
    assert "server: port 1 of emu0 has no IP address" in row["reason"]
    assert remedy in row["reason"]
