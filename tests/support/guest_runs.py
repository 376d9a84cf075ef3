"""Runs verbs-runner in a guest."""

import json

from tests.support.runs import RUNNER, read_record

BASE_KEYS = {"iters": 10, "repeat": 1, "warmup": 0, "rx_depth": 8, "timeout": "90s"}
# On a loaded host, a worker in a guest takes longer to start than the local launcher allows.
SET_START_TIMEOUT = (
    "from verbs_cffi.coordinator.workers.launchers import Local; Local.start_timeout = 90"
)
GUEST_RUNNER = [*RUNNER[:-1], f"{SET_START_TIMEOUT}; {RUNNER[-1]}"]


def build_two_device_hosts(driver):
    return {"server": {"device": f"{driver}0"}, "client": {"device": f"{driver}1"}}


def run_in_guest(guest, name, scenario, env=()):
    """Runs the mapping `scenario` from the file `name`.yaml, and returns the result rows."""
    (guest.shared_directory / f"{name}.yaml").write_text(json.dumps(scenario))
    process = guest.run(
        ["env", *env, *GUEST_RUNNER, f"{name}.yaml", "-o", f"{name}.jsonl"], timeout=280
    )
    assert "Traceback" not in process.stderr, process.stderr
    header, rows = read_record(guest.shared_directory / f"{name}.jsonl")
    assert header.get("emulated") is False, process.stderr
    return rows
