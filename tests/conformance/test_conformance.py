"""Checks the emulator, Soft-RoCE, libmlx5 and docs/emulator.md against one list of behaviours."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conformance.behaviours import BEHAVIOURS, get_expected_results
from verbs_cffi import emulator

EMULATOR_DOC = Path(__file__).parents[2] / "docs" / "emulator.md"
BEHAVIOURS_COMMAND = [sys.executable, "-m", "tests.conformance.behaviours"]
RESULTS_WITHOUT_ASYNC_EVENTS = {
    "receive_message_in_rtr": "SUCCESS, SUCCESS, no event",
    "trigger_cq_overrun": "no event",
    "trigger_access_error_event": "no event",
    "trigger_last_wqe_event": "no event",
}
"""The mlx5 mock raises no asynchronous events. That is its limit, not a difference of libmlx5."""


def run_behaviours(profile):
    env = emulator.build_preload_environment(os.environ) | emulator.build_link_environment(
        None, 0, 0, profile
    )
    return json.loads(
        subprocess.check_output([*BEHAVIOURS_COMMAND, emulator.DEVICE], env=env, timeout=90)
    )


@pytest.mark.native
def test_emulator_behaves_as_a_strict_nic():
    assert run_behaviours("nvidia-roce") == get_expected_results()


@pytest.mark.slow
def test_other_profiles_raise_no_event_for_an_earlier_completion():
    assert run_behaviours("default")["arm_cq_with_pending_completion"] == "no event"


@pytest.mark.timeout(400)
def test_soft_roce_matches_except_for_the_known_differences(guest):
    output = guest.run([*BEHAVIOURS_COMMAND, "rxe0"], timeout=240, check=True).stdout
    assert json.loads(output) == get_expected_results("soft_roce")


def test_libmlx5_matches_except_for_the_known_differences(mlx5, link_layer):
    expected = get_expected_results("mlx5") | RESULTS_WITHOUT_ASYNC_EVENTS
    if link_layer == "infiniband":
        expected["create_roce_ah_without_grh"] = "accepted"
    command = [*BEHAVIOURS_COMMAND, mlx5.name]
    output = subprocess.check_output(command, env=mlx5.build_environment(), timeout=90)
    assert json.loads(output) == expected
    # The invalid sequences must fail the mock's checks, not reach a command that it lacks.
    assert [error for error in mlx5.pop_errors() if "not implemented" in error] == []


def test_documentation_lists_exactly_the_known_differences():
    section = EMULATOR_DOC.read_text().partition("## Differences from Soft-RoCE")[2]
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \| (.+?) \| .+ \|$", section, re.MULTILINE)
    assert {name: (strict, soft_roce) for name, strict, soft_roce in rows} == {
        name: (behaviour.strict_result, behaviour.differences["soft_roce"])
        for name, behaviour in BEHAVIOURS.items()
        if "soft_roce" in behaviour.differences
    }
