"""The runner, the bindings and the conformance behaviours on siw, Linux's software iWARP."""

import json
import sys

import pytest

from tests.conformance.iwarp_behaviours import SIW_RESULTS
from tests.runner import matrix
from tests.support.guest_runs import BASE_KEYS, build_two_device_hosts, run_in_guest
from tests.support.processes import get_output
from tests.verbs.test_on_devices import build_pytest_command, build_sum_command

pytestmark = [pytest.mark.guest, pytest.mark.timeout(300)]

HOSTS = build_two_device_hosts("siw")


def test_each_cell_passes_or_is_skipped_for_the_expected_reason(iwarp_guest):
    scenario = {"hosts": HOSTS, "scenarios": {"matrix": matrix.KEYS}}
    rows = run_in_guest(iwarp_guest, "matrix", scenario)
    matrix.assert_matrix_results(matrix.IWARP_FEATURES, rows)
    assert {row["case"]["connect"] for row in rows if row["status"] == "ok"} == {"rdma_cm"}


def test_streams_run_with_each_queue_layout(iwarp_guest):
    """A send that overran the receive queue would terminate the connection."""
    layouts = [
        {"rx_depth": 1},
        {"srq": True, "qps": 2},
        {"qps": 3, "threads": 2},
        {"bidirectional": True},
        {"loopback": True},
        {"size": 32, "inline": 32, "post_list": 4},
        {"op": "read", "bidirectional": True},
    ]
    keys = BASE_KEYS | {"pattern": "stream", "iters": 40, "verify": "every", "include": layouts}
    rows = run_in_guest(iwarp_guest, "layouts", {"hosts": HOSTS, "scenarios": {"layouts": keys}})
    assert [(row["status"], row["reason"]) for row in rows] == [("ok", None)] * len(layouts)
    for row in rows:
        assert row["messages"] == 40 * row["case"]["qps"] * (1 + row["case"]["bidirectional"])


def test_stream_is_verified_and_stays_below_the_line_rate(iwarp_guest):
    """siw completes a send or write when TCP accepts its bytes."""
    for link in "veth0", "veth1":
        iwarp_guest.run(f"tc qdisc add dev {link} root netem rate 1mbit", check=True)
    lengths = [{"iters": 4}, {"iters": 40}, {"iters": "auto", "duration": "300ms"}]
    keys = {"pattern": "stream", "op": ["write", "send"], "size": "2KiB", "tx_depth": 16}
    scenarios = {"paced": BASE_KEYS | keys | {"include": lengths}}
    rows = run_in_guest(iwarp_guest, "paced", {"hosts": HOSTS, "scenarios": scenarios})
    assert [(row["status"], row["reason"]) for row in rows] == [("ok", None)] * 6
    assert max(row["mbit_s"] for row in rows) <= 1


def test_rdma_cm_bindings(iwarp_guest):
    # iWARP has only RC, and no ECE, path attributes or reject reasons. siw reports a rejection as
    # ECONNRESET, and in Linux 6.1 it does not report QP states.
    selection = "not (xrc or ud_ or settings or no_listener or reject or disconnects or ece_)"
    command = build_pytest_command("siw0", "192.0.2.1", ["cm"], "-k", selection)
    assert "passed" in get_output(iwarp_guest.run(command, timeout=240))


def test_sum_example(iwarp_guest):
    result = iwarp_guest.run(build_sum_command("192.0.2.1", "192.0.2.2"), timeout=240)
    assert get_output(result) == "123 + -4567 = -4444\n"


def test_conformance_behaviours(iwarp_guest):
    command = [sys.executable, "-m", "tests.conformance.iwarp_behaviours", "siw0", "192.0.2.1"]
    assert json.loads(iwarp_guest.run(command, timeout=240, check=True).stdout) == SIW_RESULTS
