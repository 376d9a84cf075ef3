"""DC's shared initiator through the real libmlx5."""

import json
import re

import pytest

from tests.mlx5.device import open_mlx5
from tests.runner.test_srd_and_dc import FAN_OUT, VERDICT_STATUSES


@pytest.mark.slow
def test_one_dci_alternates_between_the_targets_of_a_fan_out(run):
    keys = FAN_OUT | {"op": "write", "iters": 50, "repeat": 1, "warmup": 0}
    with open_mlx5(trace=True) as device:
        outcome = run(json.dumps(keys), device=device.name, env=device.environment)
        trace = "\n".join(device.read_log("trace"))
    assert outcome.status in VERDICT_STATUSES, outcome.stdout + outcome.stderr
    assert {row["status"] for row in outcome.rows} == {"ok"}
    assert re.findall(r"DCI QP \w+: (\d+) WQEs", trace) == ["100"]
    assert re.findall(r"(\d+) target changes", trace) == ["100"]
