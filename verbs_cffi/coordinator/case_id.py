"""The `id` that matches a case across runs. It contains requested values, never resolved ones."""

import zlib
from collections.abc import Iterable
from typing import Final

from verbs_cffi.coordinator.planning.placement import get_job_hosts
from verbs_cffi.model.job import Job
from verbs_cffi.model.units import format_key

TOTAL: Final = "total"
"""The `flow` of the row that aggregates the flows of a topology."""


def build_case_id(job: Job, flow: str | None = None) -> str:
    """Includes `emulator` only if it is swept; otherwise it represents the fabric under test."""
    keys = (name for name in sorted(job.requested) if name != "emulator" or job.sweeps_link)
    return " ".join([job.scenario, f"[{_format_hosts(job, flow)}]", *_format_keys(job, keys)])


def describe_case(job: Job) -> str:
    """Returns a label for display, with the keys in the order of the scenario file."""
    return " ".join([f"{job.scenario}:", *_format_keys(job, job.requested)])


def _format_keys(job: Job, keys: Iterable[str]) -> list[str]:
    return [f"{name}={format_key(name, job.requested[name])}" for name in keys]


def _format_hosts(job: Job, flow: str | None) -> str:
    if flow and flow != TOTAL:
        return flow
    names = [host.name for host in get_job_hosts(job)]
    if not flow:
        return " -> ".join(reversed(names))
    digest = zlib.crc32("\0".join(names).encode(errors="replace"))
    return f"{TOTAL} of {len(names)} hosts {digest:08x}"
