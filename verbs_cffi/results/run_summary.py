"""The part of a record that a history keeps, so that a year of runs fits in memory."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from verbs_cffi.model.result import Header, Metadata, Record, Result
from verbs_cffi.results.environment import Environment, add_tags, build_environment
from verbs_cffi.results.primary_metric import ResultSummary, compute_scores, get_primary_metric
from verbs_cffi.results.retest_policy import select_comparable_retests
from verbs_cffi.results.series import Endpoint, RowSummary, parse_case_id

type _EndpointKey = tuple[str, Hashable]
"""A host's name, and its metadata in a hashable form."""


class RunSummary(NamedTuple):
    path: Path
    header: Header
    environment: Environment
    rows: list[RowSummary]

    @property
    def date(self) -> str:
        return self.header.started[:10] or "an unknown date"

    @property
    def machines(self) -> dict[str, str]:
        return _get_machines(self.header)

    @property
    def has_measurements(self) -> bool:
        return any(row.scores for row in self.rows)

    @property
    def fingerprint(self) -> Hashable:
        """Equal for all copies of one run, whatever their file format and verdicts."""
        scores = frozenset((row.case_id, row.scores) for row in self.rows if row.scores)
        return self.header.started, self.header.emulated, *self.machines.items(), hash(scores)


def summarize_record(record: Record) -> RunSummary:
    return summarize_run(Path(), record.header, record.results, lambda m: tuple(m.items()), dict)


def summarize_run(
    path: Path,
    header: Header,
    results: Iterable[Result | ResultSummary],
    freeze_metadata: Callable[[Any], Hashable],
    decode_metadata: Callable[[Any], Metadata],
) -> RunSummary:
    """Rows repeat the same endpoint metadata, so it is frozen, and decoded once for each value."""
    machines = _get_machines(header)
    metadata_by_key: dict[_EndpointKey, Metadata] = {}

    @cache
    def build_endpoint(key: _EndpointKey) -> Endpoint:
        host, frozen_metadata = key
        metadata = metadata_by_key[key] = decode_metadata(frozen_metadata)
        device, port = metadata.get("device") or "", metadata.get("ib_port") or 1
        port_name = f"{device}:{port}".removesuffix(":1")
        return Endpoint(host, machines.get(host, ""), port_name, _format_memory(metadata))

    rows = []
    for result in results:
        endpoints = [build_endpoint((end.host, freeze_metadata(end.facts))) for end in result.ends]
        rows.append(_summarize_row(result, _intern_endpoints(tuple(endpoints))))
    metadata = ((host, metadata) for (host, _), metadata in metadata_by_key.items())
    environment = add_tags(build_environment(header, metadata), header)
    return RunSummary(path, header, environment, _assign_total_endpoints(rows))


def _format_memory(metadata: Metadata) -> str:
    values = (metadata.get(key) for key in ("memory", "gpu", "gpu_registration"))
    return "/".join(str(value) for value in values if value)


def _summarize_row(result: Result | ResultSummary, endpoints: tuple[Endpoint, ...]) -> RowSummary:
    measurement, verdict = result, result.verdict
    if result.is_cpu_limited and verdict and not verdict.is_flagged:
        # A retest stands in for a first measurement that was dismissed on evidence.
        retests: Sequence[Result | ResultSummary] = select_comparable_retests(result).retests
        measurement = next((row for row in reversed(retests) if not row.partial), result)
    metric = get_primary_metric(measurement) if result.status == "ok" else None
    is_relevant = verdict and (verdict.kind != "same" or verdict.accepted or verdict.median_offset)
    return RowSummary(
        sys.intern(result.id),
        *parse_case_id(result.id, result.scenario),
        endpoints,
        metric.unit if metric else "",
        compute_scores(measurement, metric) if metric else None,
        measurement.spread_percent or 0.0,
        verdict if is_relevant else None,
        result.partial,
    )


def _assign_total_endpoints(rows: list[RowSummary]) -> list[RowSummary]:
    """A total has no endpoints of its own, so it takes those of the first flow of its case."""
    if not any(row.name.is_total for row in rows):
        return rows
    first_flows = {
        (row.name.scenario, row.name.keys, *row.settings.items()): row.endpoints
        for row in reversed(rows)
        if row.endpoints and not row.name.is_total
    }
    return [
        row._replace(
            endpoints=first_flows.get((name.scenario, name.keys, *row.settings.items()), ())
        )
        if (name := row.name).is_total
        else row
        for row in rows
    ]


@cache
def _intern_endpoints(endpoints: tuple[Endpoint, ...]) -> tuple[Endpoint, ...]:
    return endpoints


def _get_machines(header: Header) -> dict[str, str]:
    if header.emulated:
        return {}
    return {host: str(metadata.get("hostname") or "") for host, metadata in header.hosts.items()}
