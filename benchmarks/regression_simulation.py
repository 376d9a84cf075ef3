"""Simulated nightly runs through the real checker and retest policy, without files or workers."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from tests.support.record_factory import make_record, make_stream_result
from verbs_cffi.model.result import Record, Result
from verbs_cffi.results.history import History
from verbs_cffi.results.outcome import decide_outcome
from verbs_cffi.results.regression import RegressionChecker
from verbs_cffi.results.retest_policy import MAX_RETEST_COUNT, append_retest
from verbs_cffi.results.run_summary import summarize_record

CASE_COUNT = 30
RUN_NOISE = 0.01
"""Common to a measurement and its retests, so that no retest can average it out."""
RETEST_NOISE = 0.002
_TEMPLATES = [make_stream_result(keys={"qps": index + 1}) for index in range(CASE_COUNT)]


class Simulation:
    """One history. The first case of each run is the one that changes."""

    def __init__(self, rng: random.Random, case_count: int = CASE_COUNT) -> None:
        self._rng, self._history, self._templates = rng, History(), _TEMPLATES[:case_count]

    def add_run(
        self, first_factor: float = 1.0, other_factor: float = 1.0, *, accept: bool = False
    ) -> Record:
        checker = RegressionChecker(
            self._history, emulated=False, case_count=len(self._templates), accept=accept
        )
        factors = [first_factor, *[other_factor] * (len(self._templates) - 1)]
        levels = [1000 * factor * self._rng.gauss(1, RUN_NOISE) for factor in factors]
        header = make_record(day_index=len(self._history.runs)).header
        first_rows = tuple(map(self._measure_row, self._templates, levels, strict=True))
        record = checker.finalize_record(Record(header=header, results=first_rows))
        rows = list(record.results)
        for index, level in enumerate(levels):
            while len(rows[index].retests) < MAX_RETEST_COUNT and checker.needs_retest(rows[index]):
                retest = self._measure_row(self._templates[index], level)
                rows[index] = append_retest(rows[index], retest)
        if any(row.retests for row in rows):
            record = checker.finalize_record(Record(header=header, results=tuple(rows)))
        self._history.add_run(summarize_record(record))
        return record

    def _measure_row(self, template: Result, level: float) -> Result:
        return replace(template, mbit_s=level * self._rng.gauss(1, RETEST_NOISE))


def is_first_case_flagged(record: Record) -> bool:
    verdict = record.results[0].verdict
    return bool(verdict and verdict.is_flagged)


def simulate_large_regression(rng: random.Random) -> list[bool]:
    """Returns whether each of 12 runs after a 20% regression flags it.

    The history has 1 to 60 runs, with steps of 0.5x to 2x and outliers of 0.3x to 3x. Downward
    steps are accepted. The first run at each level is not an outlier, because a loss against a
    level that no run has measured leaves no trace in the data.
    """
    simulation, level, runs_at_level = Simulation(rng, rng.choice([1, 5, CASE_COUNT])), 1.0, 0
    is_uniform = rng.random() < 0.5
    run_count = rng.randint(1, 60)

    def add_run(factor: float, *, accept: bool = False) -> Record:
        return simulation.add_run(factor, factor if is_uniform else 1.0, accept=accept)

    for index in range(run_count):
        step = 2 ** rng.uniform(-1, 1) if index and rng.random() < 0.08 else 1.0
        level, runs_at_level = level * step, runs_at_level + 1 if step == 1 else 1
        is_outlier = runs_at_level > 1 and rng.random() < 0.1
        add_run(level * (3 ** rng.uniform(-1, 1) if is_outlier else 1), accept=step < 1)
    return [is_first_case_flagged(add_run(0.8 * level)) for _ in range(12)]


def simulate_small_step(rng: random.Random, history_length: int) -> tuple[bool, bool]:
    """Returns whether a 6% step is flagged within 3 runs, and also in every run up to the 12th."""
    simulation = Simulation(rng)
    for _ in range(history_length):
        simulation.add_run()
    flags = [is_first_case_flagged(simulation.add_run(0.94)) for _ in range(12)]
    is_detected = any(flags[:3])
    return is_detected, is_detected and all(flags[flags.index(True) :])


def simulate_no_change(rng: random.Random, run_count: int) -> Sequence[int]:
    """Returns the exit status of each run after the first. Nobody accepts a false positive."""
    simulation = Simulation(rng)
    records: Iterator[Record] = iter(simulation.add_run, None)
    return [decide_outcome(record).exit_status for record in islice(records, 1, run_count + 1)]
