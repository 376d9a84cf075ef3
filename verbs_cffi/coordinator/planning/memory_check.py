"""Rejects, before any worker starts, a case whose buffers exceed the available local memory."""

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.coordinator.planning.topology import iter_rounds
from verbs_cffi.coordinator.planning.validation import (
    apply_defaults,
    find_invalid_reason,
    replace_auto,
)
from verbs_cffi.model.buffer_layout import count_buffer_bytes
from verbs_cffi.model.job import Job
from verbs_cffi.model.units import format_size
from verbs_cffi.worker.host.system import get_available_memory

_CHECK_THRESHOLD_BYTES: Final = 16 << 20


def check_memory(jobs: Sequence[Job]) -> None:
    """Each worker repeats this check, which covers the remote machines."""
    available_bytes = get_available_memory()
    for job in filter(_needs_check, jobs):
        if (required_bytes := _count_local_bytes(job)) > available_bytes:
            raise SetupError(
                f"{job.scenario}: size {format_size(job.case.size)} needs"
                f" {required_bytes >> 20} MiB of buffers on this machine, which has"
                f" {available_bytes >> 20} MiB of memory available; lower size or qps"
            )


def _needs_check(job: Job) -> bool:
    case = job.case
    depth = max(1, case.rx_depth, case.tx_depth) if case.verify == "every" else 1
    return case.size * max(case.qps, case.threads) * depth * len(job.hosts) > _CHECK_THRESHOLD_BYTES


def _count_local_bytes(job: Job) -> int:
    case = apply_defaults(job.case, emulated=False)
    if find_invalid_reason(case):
        return 0
    case = replace(
        case, rx_depth=replace_auto(case.rx_depth, 1), tx_depth=replace_auto(case.tx_depth, 1)
    )
    client_bytes = count_buffer_bytes(case, is_server=False)
    server_bytes = count_buffer_bytes(case, is_server=True) if case.uses_device else 0
    return sum(
        client_bytes * client.is_local + server_bytes * server.is_local
        for client, server in next(iter_rounds(job))
    )
