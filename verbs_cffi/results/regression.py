"""Regression detection: compares a run with a baseline or a history."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from msgspec.structs import replace

from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.model.verdict import DEFAULT_THRESHOLD_PERCENT, Verdict
from verbs_cffi.results import retest_policy
from verbs_cffi.results.acceptance import format_inherit_command, infer_renames
from verbs_cffi.results.case_comparison import CaseComparator
from verbs_cffi.results.environment import describe_changes
from verbs_cffi.results.history import (
    History,
    load_baseline,
    load_history,
    prepare_directory,
)
from verbs_cffi.results.primary_metric import Metric, get_primary_metric
from verbs_cffi.results.record import RecordError
from verbs_cffi.results.run_summary import RunSummary, summarize_record
from verbs_cffi.results.series import Series

MISSING_CASE_RUN_COUNT: Final = 7
"""A case that was removed from the scenario file is reported as missing in this many runs."""
ABSENT_REASON: Final = "not part of this run"
"""Stored in records and compared on reading, so it must not change."""


class _MatchedRun(NamedTuple):
    run: RunSummary
    series: list[Series | None]
    """For each row. None if the history has no reference level for it."""


class RegressionChecker:
    """Compares the results of one run with earlier runs. Invalid input raises RecordError.

    `is_baseline`: the user chose `history` for this run, so it may be from other endpoints.
    """

    def __init__(
        self,
        history: History,
        *,
        emulated: bool,
        case_count: int,
        threshold_percent: float = DEFAULT_THRESHOLD_PERCENT,
        accept: bool = False,
        history_directory: Path | None = None,
        is_baseline: bool = False,
    ) -> None:
        if not 0 <= threshold_percent < 100:
            raise RecordError(
                f"threshold={threshold_percent:g}% must be at least 0% and below 100%"
            )
        history.check_comparable(emulated, "this run")
        self.history, self.history_directory = history, history_directory
        self._comparator = CaseComparator(history, threshold_percent, case_count)
        self._accept, self._is_baseline = accept, is_baseline
        self._series_by_id: dict[str, Series | None] = {}

    @classmethod
    def open(
        cls,
        *,
        baseline: Path | None = None,
        history_directory: Path | None = None,
        emulated: bool,
        case_count: int,
        threshold_percent: float = DEFAULT_THRESHOLD_PERCENT,
        accept: bool = False,
    ) -> RegressionChecker:
        """Compares with `baseline` if given, else with `history_directory`; saves to the latter."""
        history = History()
        if history_directory:
            prepare_directory(history_directory)
            history = load_history([history_directory])
            history.check_comparable(emulated, "this run")
        if baseline:
            history = load_baseline(baseline)
        return cls(
            history,
            emulated=emulated,
            case_count=case_count,
            threshold_percent=threshold_percent,
            accept=accept,
            history_directory=history_directory,
            is_baseline=baseline is not None,
        )

    def compare_result(self, result: Result, header: Header) -> Result:
        """Adds the verdict. It is provisional until `compare_results` has seen the whole run."""
        if result.id not in self._series_by_id:
            self._match_run(Record(header=header, results=(result,)))
        return replace(result, verdict=self._build_verdict(result))

    def compare_results(self, results: Sequence[Result], header: Header) -> list[Result]:
        """Adds the verdicts, with the noise that the cases of the run have in common."""
        return self._compare_run(Record(header=header, results=tuple(results)))[1]

    def needs_retest(self, result: Result) -> bool:
        series = self._series_by_id[result.id]
        if not (series and result.verdict and result.verdict.is_flagged):
            return False
        # The caller limits the count, since `result` can already have a topology's retests.
        is_slow = partial(self._comparator.is_slow, series)
        result = retest_policy.select_comparable_retests(result)
        return retest_policy.needs_retest(result, is_slow, len(result.retests) + 1)

    def finalize_record(self, record: Record, *, is_partial: bool = False) -> Record:
        """Computes the final verdicts, the missing cases and the comparison fields of the header.

        `is_partial` (a filtered or interrupted run) disables the check for missing cases.
        """
        rows = tuple(row for row in record.results if row.reason != ABSENT_REASON)
        matched, results = self._compare_run(Record(header=record.header, results=rows))
        header = replace(record.header, compared_with="", changes=(), not_compared="")
        run_indexes = self._find_related_runs(matched)
        absent = list(self._iter_absent_series(matched, run_indexes))
        if run_indexes:
            runs = [self.history.runs[index] for index in sorted(run_indexes)]
            changes = describe_changes(runs[-1].environment, matched.run.environment)
            header = replace(header, compared_with=_describe_runs(runs), changes=changes)
        if not any(matched.series):
            header, results = self._report_nothing_compared(header, matched, results)
        if not (is_partial or header.incomplete):
            results += self._build_absent_results(absent, matched)
        return Record(header=header, results=tuple(results))

    def _match_run(self, record: Record) -> _MatchedRun:
        run = summarize_record(record)
        matches = self.history.series.match_rows(
            run.rows, run.machines, any_endpoints=self._is_baseline
        )
        matches = [series if series and series.has_reference else None for series in matches]
        self._series_by_id.update(zip((row.case_id for row in run.rows), matches, strict=True))
        self._comparator.is_format_1 = record.header.format == 1
        return _MatchedRun(run, matches)

    def _compare_run(self, record: Record) -> tuple[_MatchedRun, list[Result]]:
        matched = self._match_run(record)
        pairs = zip(matched.series, record.results, strict=True)
        self._comparator.pool_noise((s, row) for s, row in pairs if s and get_primary_metric(row))
        return matched, [replace(row, verdict=self._build_verdict(row)) for row in record.results]

    def _build_verdict(self, result: Result) -> Verdict | None:
        series = self._series_by_id[result.id]
        if not get_primary_metric(result):
            if not series or series.is_retired:
                return None
            verdict = self._build_missing_verdict(series, f"now {result.status}")
            return replace(verdict, accepted=self._accept and result.status != "failed")
        if not series:
            return Verdict(kind="new")
        verdict = self._comparator.compare_result(series, result)
        return replace(verdict, accepted=self._accept and verdict.is_flagged and not result.partial)

    def _find_related_runs(self, matched: _MatchedRun) -> set[int]:
        """Returns the runs that share a series with this one; other jobs may share the history."""
        if self._is_baseline and len(self.history.runs) == 1:
            return {0}
        return {point.run_index for s in filter(None, matched.series) for point in s.points}

    def _iter_absent_series(self, matched: _MatchedRun, run_indexes: set[int]) -> Iterator[Series]:
        present = set(filter(None, matched.series))
        replaced = set(self._iter_replaced_series(matched))
        # A run that was never compared could not report a missing case, but counts like one.
        uncompared = [i for i in run_indexes if not self.history.runs[i].header.compared_with]
        for series in self.history.series:
            if series in present or series.is_retired or not series.has_reference:
                continue
            last_index = series.points[-1].run_index
            report_count = series.missing_count + sum(index > last_index for index in uncompared)
            is_related = last_index in run_indexes or series in replaced
            if is_related and report_count < MISSING_CASE_RUN_COUNT:
                yield series

    def _iter_replaced_series(self, matched: _MatchedRun) -> Iterator[Series]:
        """Yields the series that `device: auto` left for another port, as when a link is down."""
        for row, series in zip(matched.run.rows, matched.series, strict=True):
            first_index = series.points[0].run_index if series else len(self.history.runs)
            machines = [endpoint[:2] for endpoint in row.endpoints]
            for other in self.history.series.get_candidates(row.name):
                if (
                    not {"device", "ib_port"} & {*row.settings, *other.settings}
                    and other.points[-1].run_index < first_index
                    and other.endpoints != row.endpoints
                    and [endpoint[:2] for endpoint in other.endpoints] == machines
                ):
                    yield other

    def _build_absent_results(self, absent: Sequence[Series], matched: _MatchedRun) -> list[Result]:
        suggestion = self._suggest_inheritance(absent, matched)
        present_ids = {row.case_id for row in matched.run.rows}
        results = []
        for series in absent:
            last = self.history.get_last_result(series)
            devices = sorted({endpoint.device for endpoint in series.endpoints})
            # The same id is in use on another device, and ids are unique in a record.
            suffix = f" device={devices[0]}" if last.id in present_ids and devices else ""
            names = sorted({f"{end.device} {end.memory}".strip() for end in series.endpoints})
            state = f"now absent from {' and '.join(names)}" if suffix else "now absent"
            results.append(
                Result(
                    id=last.id + suffix,
                    scenario=last.scenario,
                    requested=last.requested,
                    case=last.case,
                    flow=last.flow,
                    status="skipped",
                    reason=ABSENT_REASON,
                    verdict=self._build_missing_verdict(series, state + suggestion),
                )
            )
        return results

    def _report_nothing_compared(
        self, header: Header, matched: _MatchedRun, results: list[Result]
    ) -> tuple[Header, list[Result]]:
        """An empty history is the only one that a run may leave unused."""
        history, location = self.history, self.history_directory or "the baseline"
        references = [series for series in history.series if series.has_reference]
        is_empty = not (any(history.series) or history.warnings)
        if is_empty or self._accept or not matched.run.has_measurements:
            return header, results
        if references:
            scenarios = ", ".join(sorted({series.name.scenario for series in references})[:8])
            cause = f"no case has the scenario, keys, hosts and devices of one in {location}"
            cause += f" (scenarios: {scenarios}){self._suggest_inheritance(references, matched)}"
        else:
            cause = "; ".join([f"{location} has no usable run", *history.warnings[:3]])
        if self.history_directory:
            cause += "; to start new series, use `verbs-runner accept` or --accept"
        # Otherwise a second run would pass, against this one.
        cases = {(series.name[1:], series.endpoints) for series in references}
        if not references or any((r.name[1:], r.endpoints) in cases for r in matched.run.rows):
            verdict = Verdict(kind="new", needs_acceptance=True)
            results = [replace(row, verdict=row.verdict and verdict) for row in results]
        return replace(header, not_compared=f"nothing was compared: {cause}"), results

    def _suggest_inheritance(self, absent: Sequence[Series], matched: _MatchedRun) -> str:
        if not (absent and self.history_directory) or self._is_baseline or self._accept:
            return ""
        present = [
            series or Series(row.name, row.endpoints, row.unit)
            for row, series in zip(matched.run.rows, matched.series, strict=True)
            if row.scores
        ]
        if renames := infer_renames(absent, present):
            command = format_inherit_command(self.history_directory, renames)
            return f"; to continue the earlier series, run `{command}`"
        return ""

    def _build_missing_verdict(self, series: Series, state: str) -> Verdict:
        last_point = series.points[-1]
        return Verdict(
            kind="missing",
            detail=f"ok on {self.history.runs[last_point.run_index].date}, {state}",
            reference=Metric.from_log_score(last_point.scores[0], series.unit).value,
            unit=series.unit,
            accepted=self._accept,
        )


def _describe_runs(runs: Sequence[RunSummary]) -> str:
    subject = "the run" if len(runs) == 1 else f"{len(runs)} runs"
    first_date, last_date = runs[0].date, runs[-1].date
    return (
        f"{subject} of {first_date}"
        if first_date == last_date
        else f"{subject} from {first_date} to {last_date}"
    )
