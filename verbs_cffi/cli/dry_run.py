"""`--dry-run`: one line for each case, with nothing started."""

from collections.abc import Sequence
from itertools import batched
from typing import Final

from verbs_cffi.cli import console
from verbs_cffi.coordinator.case_id import describe_case
from verbs_cffi.coordinator.planning.placement import get_job_hosts
from verbs_cffi.coordinator.planning.validation import apply_defaults, find_invalid_reason
from verbs_cffi.model.job import Job
from verbs_cffi.report.formatting import escape_unprintable

_LINES_PER_WRITE: Final = 1000


def list_cases(jobs: Sequence[Job]) -> int:
    for batch in batched(jobs, _LINES_PER_WRITE, strict=False):
        if not console.print_output("\n".join(map(_format_job, batch))):
            return 1
    console.print_error(f"{len(jobs)} case{'s' * (len(jobs) != 1)}; nothing was run")
    return 0


def _format_job(job: Job) -> str:
    name = describe_case(job)
    hosts = get_job_hosts(job)
    reason = find_invalid_reason(apply_defaults(job.case, emulated=False, hosts=hosts), hosts)
    return escape_unprintable(f"{name}  (will be skipped: {reason})" if reason else name)
