"""Avoids and detects CPU contention between workers, which could be mistaken for a slow link."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from verbs_cffi.coordinator.execution.rounds import RoundResult
from verbs_cffi.coordinator.planning.placement import apply_host_overrides
from verbs_cffi.coordinator.planning.resolve import DEFAULT_TX_DEPTH
from verbs_cffi.coordinator.planning.validation import replace_auto
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.model.buffer_layout import get_endpoint_roles
from verbs_cffi.model.case import Case

_TIME_SLICE_SECONDS: Final = 0.004
_COPY_BITS_PER_SECOND: Final = 20e9
"""A conservative estimate of one core's memcpy rate."""
_MAX_DELAY_FRACTION: Final = 0.05
"""Of a repeat with fixed `iters`, which is lengthened by the time its sender waits for a core."""


def get_max_emulated_pairs(case: Case, workers: Sequence[WorkerProcess]) -> int:
    """Allows one core per thread, unless all links are slow enough for threads to share a core."""
    core_count = min(map(_get_core_count, workers))
    pair_count = core_count // (2 * case.threads)
    links = [apply_host_overrides(case, worker.host).emulator for worker in workers]
    rates = [link.rate if link else None for link in links]
    if case.is_stream and not case.rate and all(rates):
        max_rate = max(filter(None, rates))
        pair_count = max(pair_count, _get_max_paced_streams(case, max_rate, core_count))
    return max(1, pair_count)


def iter_warnings(round_result: RoundResult) -> Iterator[str]:
    """Yields a warning for each machine with more polling threads than cores."""
    if not (connections := round_result.connections):
        return
    case = next(iter(connections)).case
    polling_workers = {
        endpoint.worker
        for connection in connections
        for endpoint in connection.endpoints
        if _is_polling(case, endpoint.is_server)
    }
    workers_by_machine = defaultdict(list)
    for worker in polling_workers:
        workers_by_machine[worker.machine_id].append(worker)
    for workers in workers_by_machine.values():
        thread_count, core_count = len(workers) * case.threads, max(map(_get_core_count, workers))
        if thread_count > core_count:
            hostname = min(str(worker.hostname) for worker in workers)
            yield (
                f"{thread_count} polling threads shared {core_count} cores of {hostname},"
                " so the results may be limited by the CPU, not by the links"
            )


def _get_max_paced_streams(case: Case, link_rate: float, core_count: int) -> int:
    """While a sender waits for a core, its link stays saturated until its send queue is empty."""
    queued_messages: float = replace_auto(case.tx_depth, DEFAULT_TX_DEPTH)
    if case.iters > 0:
        queued_messages = min(queued_messages, case.iters * _MAX_DELAY_FRACTION)
    queued_time_slices = queued_messages * case.size * 8 / link_rate / _TIME_SLICE_SECONDS
    thread_count = case.threads * (1 + get_endpoint_roles(case, is_server=True).has_control_qp)
    copy_limit = _COPY_BITS_PER_SECOND / link_rate / (1 + case.bidirectional)
    return int(core_count * min(queued_time_slices / thread_count, copy_limit))


def _is_polling(case: Case, is_server: bool) -> bool:
    return not case.events and (not is_server or get_endpoint_roles(case, is_server).has_control_qp)


def _get_core_count(worker: WorkerProcess) -> int:
    return int(worker.handshake.metadata.get("cores") or 1) if worker.handshake else 1
