"""`verbs-runner accept DIR -m REASON`: accepts changed results as reference levels, offline."""

import argparse
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from verbs_cffi.cli import console
from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Job
from verbs_cffi.model.keys import get_declared_keys
from verbs_cffi.model.result import Result
from verbs_cffi.model.verdict import DEFAULT_THRESHOLD_PERCENT
from verbs_cffi.report.formatting import escape_unprintable
from verbs_cffi.results.acceptance import Acceptance, SeriesKey, find_successors, save_acceptance
from verbs_cffi.results.history import History, load_history
from verbs_cffi.results.primary_metric import PRIMARY
from verbs_cffi.results.record import RecordError
from verbs_cffi.results.reference_level import Criteria, ReferenceLevel
from verbs_cffi.results.regression import MISSING_CASE_RUN_COUNT
from verbs_cffi.results.series import Series
from verbs_cffi.results.statistics import Noise
from verbs_cffi.scenario import ScenarioError
from verbs_cffi.scenario.errors import ErrorCollector
from verbs_cffi.scenario.overrides import JobFilter
from verbs_cffi.scenario.sweeps import SweepReader


def main(argv: list[str]) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    if not options.message.strip():
        parser.error("-m needs a reason, which the trend shows")
    try:
        history = _load_directory(options.directory)
        selected = _select_series(history, options.only)
        if options.inherit:
            pairs = _find_inheritances(history, selected, dict(options.inherit))
            changed, missing = [], []
        else:
            pairs = []
            missing = list(filter(_is_missing, selected))
            changed = [series for series in selected if _is_changed(series)]
        to_key, last_run = SeriesKey.from_series, history.runs[-1]
        acceptance = Acceptance(
            time=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            reason=options.message,
            last_run_name=last_run.path.name,
            last_run_started=last_run.header.started,
            accepted=tuple(map(to_key, changed)),
            retired=tuple(map(to_key, missing)),
            inherited=tuple((to_key(old), to_key(new)) for old, new in pairs),
        )
        if changed or missing or pairs:
            save_acceptance(options.directory, acceptance)
    except (RecordError, ScenarioError) as error:
        console.print_error(f"{parser.prog}: {error}")
        return 2
    lines = [
        *(f"new reference level: {series.case_id}" for series in changed),
        *(f"no longer reported as missing: {series.case_id}" for series in missing),
        *(f"inherited: {new.case_id} continues {old.case_id}" for old, new in pairs),
    ] or ["nothing to accept: no selected case is slower, inconclusive or missing"]
    return 0 if console.print_output("\n".join(map(escape_unprintable, lines))) else 1


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="verbs-runner accept",
        description="Makes the last result of each slower or inconclusive case its reference level,"
        " and stops reporting missing cases. Nothing is measured.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="a history directory")
    parser.add_argument("-m", "--message", required=True, metavar="REASON", help="shown on trends")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="accept the cases that match; scenario=NAME selects a scenario",
    )
    parser.add_argument(
        "--inherit",
        action="append",
        default=[],
        type=_parse_rename,
        metavar="OLD=NEW",
        help="instead, continue the series of a scenario, host, hostname or device under a new"
        " name; the reference levels stay",
    )
    return parser


def _parse_rename(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, got {text!r}")
    return old, new


def _load_directory(directory: Path) -> History:
    if not directory.is_dir():
        raise RecordError(f"{directory} is not a history directory")
    history = load_history([directory])
    for warning in history.warnings:
        console.print_error(warning)
    if not any(history.series):
        raise RecordError(f"{directory}: no case was measured")
    return history


def _select_series(history: History, only: Sequence[str]) -> list[Series]:
    """Applies the `--only` filter of a run to the last settings of each series."""
    all_series = list(history.series)
    if not only:
        return all_series
    errors = ErrorCollector()
    job_filter = JobFilter(only, SweepReader(errors))
    errors.raise_if_any()
    jobs = [_rebuild_job(history.get_last_result(series)) for series in all_series]
    selected = job_filter.select_jobs(jobs, {job.scenario: job.scenario for job in jobs}, errors)
    errors.raise_if_any()
    selected_ids = set(map(id, selected))
    return [series for series, job in zip(all_series, jobs, strict=True) if id(job) in selected_ids]


def _rebuild_job(result: Result) -> Job:
    declared = get_declared_keys(Case)
    keys = {k: v for k, v in result.requested.items() if k in declared and v != "auto"}
    if result.case.get("transport") == "xrc":
        keys |= {"transport": "xrc", "xrc": True}
    try:
        case = msgspec.convert(keys, Case)
    except msgspec.ValidationError as error:
        raise RecordError(f"{result.id}: invalid keys in the record: {error}") from error
    return Job(scenario=result.scenario, requested=result.requested, case=case, hosts=())


def _find_inheritances(
    history: History, selected: Sequence[Series], renames: dict[str, str]
) -> list[tuple[Series, Series]]:
    selection = set(selected)
    pairs = find_successors(list(history.series), renames)
    if pairs := [pair for pair in pairs if not selection.isdisjoint(pair)]:
        return pairs
    changes = ", ".join(f"{old}={new}" for old, new in renames.items())
    raise RecordError(
        f"--inherit {changes} matches no pair of series; run the renamed cases once with --history,"
        " and name every scenario, host, hostname and device that changed"
    )


def _is_missing(series: Series) -> bool:
    return 0 < series.missing_count < MISSING_CASE_RUN_COUNT and not series.is_retired


def _is_changed(series: Series) -> bool:
    """A record that was never compared has no verdict, so its last value is tested here."""
    last_point = series.points[-1]
    if last_point.is_flagged:
        return True
    level = ReferenceLevel(series, PRIMARY)
    threshold = -math.log1p(-DEFAULT_THRESHOLD_PERCENT / 100)
    criteria = Criteria(threshold, level.estimate_noise(Noise()), alpha=0.01)
    return level.compare_score(last_point.scores[0], criteria).is_slow
