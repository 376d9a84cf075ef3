"""The matrix and key tests on Soft-RoCE, in a guest kernel."""

import json

import pytest

from tests.runner import expected_calls, matrix
from tests.support.guest_runs import BASE_KEYS, build_two_device_hosts, run_in_guest

pytestmark = pytest.mark.timeout(300)  # a guest runs several times slower on a loaded host

EXPECTATIONS = expected_calls.COMMON_EXPECTATIONS | expected_calls.GUEST_EXPECTATIONS
TWO_DEVICE_HOSTS = build_two_device_hosts("rxe")


def test_each_cell_passes_or_is_skipped_for_the_expected_reason(guest):
    rows = run_in_guest(
        guest, "matrix", {"hosts": TWO_DEVICE_HOSTS, "scenarios": {"matrix": matrix.KEYS}}
    )
    matrix.assert_matrix_results(matrix.DeviceFeatures(("rc", "uc", "ud")), rows)
    assert any("has no XRC; --device emu0" in str(row["reason"]) for row in rows)
    assert [endpoint["facts"]["gid"] for endpoint in rows[0]["ends"]] == ["192.0.2.1", "192.0.2.2"]


@pytest.fixture(scope="module")
def traces(guest):
    (trace_directory := guest.shared_directory / "traces").mkdir()
    guest.run("echo 8 >/proc/sys/vm/nr_hugepages", check=True)
    scenario = json.loads(expected_calls.build_scenario_text(EXPECTATIONS, rx_depth=8))
    env = [
        f"PYTHONPATH={expected_calls.INSTRUMENTATION_PATH}",
        f"TRACE_DIRECTORY={trace_directory}",
    ]
    rows = run_in_guest(guest, "keys", scenario, env)
    guest.run("echo 0 >/proc/sys/vm/nr_hugepages", check=True)
    return expected_calls.load_traces(rows, trace_directory)


def test_every_key_causes_the_expected_calls(traces, subtests):
    for name, expectation in EXPECTATIONS.items():
        with subtests.test(name):
            expected_calls.assert_expectation(expectation, traces[name])


def test_flipped_bit_fails_every_op(guest):
    keys = BASE_KEYS | {"op": matrix.OPS, "size": 8, "rx_depth": 16, "verify": ["final", "every"]}
    rows = run_in_guest(
        guest,
        "flipped",
        keys,
        [f"PYTHONPATH={expected_calls.INSTRUMENTATION_PATH}", "CORRUPTION=byte"],
    )
    assert ["wrong data" in str(row["reason"]) for row in rows] == [True] * 14


def test_traffic_class_sets_the_dscp_with_both_connectors(guest):
    """The firewall passes only packets with the requested DSCP, and rdma_cm's packets to QP 1."""
    guest.run(
        "nft 'add table ip t; add chain ip t c { type filter hook prerouting priority 0; };"
        " add rule ip t c udp dport 4791 @th,104,24 != 1 ip dscp != 24 drop'",
        check=True,
    )
    rdma_cm_keys = {"connect": "rdma_cm", "transport": ["rc", "ud"], "pattern": "stream"}
    queue_layouts = [
        {"qps": 3, "threads": 2, "bidirectional": True},
        {"srq": True, "loopback": True},
    ]
    scenarios = {
        "cm": rdma_cm_keys | {"include": queue_layouts},
        "direct": {"transport": ["rc", "ud"], "verify": "every"},
        "unmarked": {"traffic_class": 0, "timeout": "1s"},
        "unsupported": {"include": [{"memory": "odp"}, {"memory": "nic"}, {"timestamps": True}]},
    }
    defaults = BASE_KEYS | {"traffic_class": 96}
    rows = run_in_guest(
        guest, "wire", {"hosts": TWO_DEVICE_HOSTS, "defaults": defaults, "scenarios": scenarios}
    )
    statuses = [row["status"] for row in rows]
    assert statuses == ["ok"] * 6 + ["failed"] + ["skipped"] * 3, [row["reason"] for row in rows]
