"""On-demand paging on Soft-RoCE, in a guest with a recent kernel.

The rxe driver of Linux 7.3 copies to and from the start of an on-demand page, whatever the offset
in the page. So the transfers here are whole pages, except in the test of that defect.
"""

import json
import mmap
import sys

import pytest

from tests.runner import matrix
from tests.support.guest_runs import BASE_KEYS, build_two_device_hosts, run_in_guest
from tests.verbs.odp_probe import UNALIGNED_OFFSET

pytestmark = [pytest.mark.guest, pytest.mark.timeout(300)]

SCENARIOS = {
    "pages": {"op": matrix.OPS[:5], "pattern": ["pingpong", "stream"], "size": mmap.PAGESIZE},
    "queues": {"size": mmap.PAGESIZE, "include": [{"srq": True}, {"new_send": True}]},
    "unaligned": {
        "pattern": "stream",
        "include": [{"op": "write", "size": 64}, {"op": "fetch_add"}, {"transport": "ud"}],
    },
    "prefetch": {"size": mmap.PAGESIZE, "prefetch": True},
    "unsupported": {"include": [{"transport": "uc"}, {"memory": "implicit_odp"}]},
}


@pytest.fixture(scope="module")
def probe(odp_guest):
    command = [sys.executable, "-m", "tests.verbs.odp_probe", "rxe0"]
    return json.loads(odp_guest.run(command, timeout=200, check=True).stdout)


@pytest.fixture(scope="module")
def rows_by_scenario(odp_guest):
    scenario = {"hosts": build_two_device_hosts("rxe"), "defaults": BASE_KEYS | {"memory": "odp"}}
    rows = run_in_guest(odp_guest, "odp", scenario | {"scenarios": SCENARIOS})
    return {name: [row for row in rows if row["scenario"] == name] for name in SCENARIOS}


def test_write_faults_in_a_new_or_discarded_page(probe):
    assert probe["has_rc_write"]
    assert probe["aligned_writes"] == [["SUCCESS", mmap.PAGESIZE]] * 2


def test_every_rc_transfer_is_verified(rows_by_scenario):
    rows = rows_by_scenario["pages"] + rows_by_scenario["queues"]
    assert [(row["status"], row["reason"]) for row in rows] == [("ok", None)] * 12
    assert {(row["case"]["memory"], row["case"]["verify"]) for row in rows} == {("odp", "final")}


def test_unaligned_cases_fail_exactly_if_the_driver_misplaces_data(probe, rows_by_scenario):
    status, offset = probe["unaligned_write"]
    assert status == "SUCCESS"
    assert offset in (UNALIGNED_OFFSET, UNALIGNED_OFFSET - UNALIGNED_OFFSET % mmap.PAGESIZE)
    expected = ("ok", False) if offset == UNALIGNED_OFFSET else ("failed", True)
    rows = rows_by_scenario["unaligned"]
    assert [(row["status"], "wrong data" in str(row["reason"])) for row in rows] == [expected] * 3


def test_prefetch_is_skipped_exactly_if_the_provider_lacks_it(probe, rows_by_scenario):
    """The rxe provider has ibv_advise_mr from rdma-core 59."""
    (row,) = rows_by_scenario["prefetch"]
    expected = {"accepted": ("ok", False), "ENOTSUP": ("skipped", True)}[probe["prefetch"]]
    assert (row["status"], "prefetch" in str(row["reason"])) == expected, row["reason"]


def test_unsupported_paging_is_skipped_with_its_reason(probe, rows_by_scenario):
    assert (probe["has_implicit"], probe["implicit"]) == (False, "ENOTSUP")
    assert [(row["status"], row["reason"]) for row in rows_by_scenario["unsupported"]] == [
        ("skipped", "rxe0 has no on-demand paging for UC SEND"),
        ("skipped", "rxe0 has no implicit on-demand paging"),
    ]
