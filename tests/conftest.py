"""Suite-wide pytest hooks, Hypothesis settings and fixture plugins."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.runs",
    "tests.support.sshd",
    "tests.support.slurm",
    "tests.support.guest",
    "tests.mlx5.fixtures",
]

ROOT = Path(__file__).resolve().parents[1]

# Child processes import the source tree under test, even if another version is installed.
os.environ["PYTHONPATH"] = str(ROOT)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


MARKER_BY_FIXTURE = {
    "guest": "guest",
    "linked_guests": "guest",
    "sshd": "slow",
    "slurm": "slow",
    "mlx5": "slow",
}


def pytest_itemcollected(item):
    for fixture in MARKER_BY_FIXTURE.keys() & item.fixturenames:
        item.add_marker(MARKER_BY_FIXTURE[fixture])


def fail_if_skipped(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"skipped tests count as failures: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
