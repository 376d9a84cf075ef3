"""A case that exceeds the available memory is rejected before its buffers are allocated."""

import pytest

OVERSIZED_KEYS = "size: 2GiB, qps: 4000"


@pytest.mark.parametrize(
    "keys",
    [OVERSIZED_KEYS, "size: 2GiB, rx_depth: 8000, verify: every, pattern: stream"],
)
def test_oversized_local_case_rejects_the_whole_run(run, keys):
    outcome = run(f"scenarios: {{small: {{size: 8}}, large: {{{keys}}}}}")
    assert (outcome.status, outcome.rows) == (2, [])
    assert "large: size 2GiB needs" in outcome.stderr
    assert "of memory available" in outcome.stderr


def test_oversized_remote_case_fails_only_that_case(run):
    large, small = run(f"""
        hosts: {{server: {{command: [env]}}, client: {{command: [env]}}}}
        scenarios: {{large: {{{OVERSIZED_KEYS}}}, small: {{size: 8, iters: 5}}}}
    """).rows
    assert "in phase prepare: the buffers need" in large["reason"]
    assert (large["status"], small["status"]) == ("failed", "ok")


def test_allocation_failure_fails_only_that_case(run):
    prlimit = ["prlimit", f"--data={1 << 30}"]
    large, small = run("{size: [1GiB, 8], iters: 1, memory: host}", prefix=prlimit).rows
    assert "in phase prepare" in large["reason"]
    assert "memory" in large["reason"]
    assert small["status"] == "ok"
