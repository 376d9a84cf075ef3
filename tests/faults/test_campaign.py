"""The short form of the fault campaign. fault_run.py defines the invariants."""

import random

import pytest

from tests.faults import campaign
from tests.faults.fault_run import FaultRun
from tests.faults.injectors import Step, make_healthy_step, make_worker_signal_step


@pytest.mark.slow
@pytest.mark.parametrize("group", campaign.GENERATOR_BY_GROUP)
def test_fault_affects_only_the_current_case(group, tmp_path):
    _, violations = campaign.run_group(group, 0, tmp_path)
    assert not violations, "\n".join(violations)


@pytest.mark.slow
def test_fault_run_detects_invariant_violations(tmp_path):
    failing_step = Step(make_healthy_step().case | {"cpu": "1000"})
    uninjected_step = make_worker_signal_step(random.Random(0), "SIGKILL", "server", "OpenRequest")
    uninjected_step.injection["point"] = "Never"
    leaking_command = 'touch /dev/shm/extra; sleep 60 & exec "$@"'
    fault_run = FaultRun([failing_step, uninjected_step], shell_command=leaking_command)
    violations = "\n".join(fault_run.run(tmp_path))
    leaked_file = f"leaked file: {tmp_path}/shm/extra"
    for expected in ("leaked processes", leaked_file, "cpu 1000", "was not injected"):
        assert expected in violations
