"""Measures the rounds of a topology, then locates the cause of its slow and failed flows."""

from collections.abc import Iterator, Sequence
from itertools import batched

from msgspec.structs import replace

from verbs_cffi.coordinator.execution.rounds import (
    Route,
    append_notes,
    build_flow_results,
    build_total_result,
    merge_round_results,
    run_round,
)
from verbs_cffi.coordinator.fabric import cpu_contention
from verbs_cffi.coordinator.fabric.diagnosis import FabricDiagnosis
from verbs_cffi.coordinator.planning.topology import Pair, iter_rounds
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Job
from verbs_cffi.model.result import Result


class TopologyRunner:
    def __init__(self, pool: WorkerPool, job: Job, case: Case) -> None:
        self._pool, self._job, self._case = pool, job, case
        self._diagnosis = FabricDiagnosis(job, case, pool.emulated, self._retest_pairs)
        self._round_totals: list[Result] = []

    def iter_results(self) -> Iterator[Result]:
        """Yields each flow's row when measured, and again after each retest. The total is last."""
        batch_size = self._get_batch_size()
        for pairs in iter_rounds(self._job):
            yield from self._run_round(pairs, batch_size or len(pairs))
        yield from self._diagnosis.retest_flows()
        faults, inconclusive = self._diagnosis.locate_faults()
        yield replace(self._select_median_total(), faults=faults, inconclusive=inconclusive)

    def _get_batch_size(self) -> int | None:
        """Returns how many pairs may run concurrently, or None for a whole round."""
        if self._case.topology != "all_pairs":
            return None
        workers = self._pool.launch_workers(self._job.hosts)
        self._pool.wait_for_handshakes(workers)
        started = [worker for worker in workers if worker.handshake]
        if self._pool.emulated and started:
            return cpu_contention.get_max_emulated_pairs(self._case, started)
        return None

    def _run_round(self, pairs: Sequence[Pair], batch_size: int) -> Iterator[Result]:
        batches = []
        for batch_pairs in batched(pairs, batch_size, strict=False):
            batches.append(run_round(self._pool, self._case, batch_pairs, self._job))
            results = dict(build_flow_results(self._job, batches[-1]))
            self._diagnosis.add_round(batch_pairs, results)
            yield from results.values()
        if len(batches) > 1:
            round_result = merge_round_results(batches)
            notes = [
                f"the emulated pairs ran {batch_size} at a time to avoid CPU contention;"
                " the total is the sum of a round's flows"
            ]
        else:
            (round_result,) = batches
            is_batch_limited = self._pool.emulated and self._case.topology == "all_pairs"
            notes = [] if is_batch_limited else list(cpu_contention.iter_warnings(round_result))
        total = build_total_result(self._job, self._case, round_result)
        self._round_totals.append(append_notes(total, *notes))

    def _select_median_total(self) -> Result:
        totals = self._round_totals
        measured = sorted((total for total in totals if total.status == "ok"), key=_get_bandwidth)
        return measured[(len(measured) - 1) // 2] if measured else totals[0]

    def _retest_pairs(self, case: Case, pairs: Sequence[Pair]) -> dict[Route, Result]:
        return dict(build_flow_results(self._job, run_round(self._pool, case, pairs, self._job)))


def _get_bandwidth(result: Result) -> float:
    return result.mbit_s or result.offered_mbit_s or 0.0
