"""Results as flat rows, unrounded, with the unit in each column name. For CSV and pandas."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import get_declared_keys
from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.model.units import format_key
from verbs_cffi.report.annotations import format_retests
from verbs_cffi.report.columns import get_direction_rates
from verbs_cffi.report.formatting import get_figure_source
from verbs_cffi.report.parameters import PRIMARY_KEYS
from verbs_cffi.report.summary import list_run_reasons
from verbs_cffi.results.outcome import classify_row, decide_outcome

_METRIC_FIELDS: Final = (
    *("mbit_s", "usec_per_iter", "spread_percent", "messages", "bytes", "seconds", "lost"),
    *("loss_percent", "offered_mbit_s", "messages_per_s", "line_rate_percent"),
    "lowest_interval_mbit_s",
)
_DIAGNOSTIC_FIELDS: Final = (
    *("stall_seconds", "retransmits", "link_mbit_s", "partial", "is_cpu_limited", "arrival"),
    "is_pcie_bound",
)
_LATENCY_FIELDS: Final = ("min", "p50", "p99", "p999", "max", "mean", "stdev")
_PERFTEST_FIELDS: Final = ("mbit_s", "usec_per_iter", "ratio", "reason")
METRIC_COLUMNS: Final = (
    *_METRIC_FIELDS,
    *("to_server_mbit_s", "to_client_mbit_s", "server_cpu_percent", "client_cpu_percent"),
    *(f"latency_{name}_usec" for name in _LATENCY_FIELDS),
    *(f"perftest_{name}" for name in _PERFTEST_FIELDS if name != "reason"),
    *("change_percent", "stall_seconds", "retransmits", "link_mbit_s", "discarded_samples"),
)
"""The columns that hold a number or None."""


def build_flat_rows(records: Sequence[Record]) -> tuple[list[str], Iterator[list[Any]]]:
    """Returns the column names and the rows of all `records`."""
    requested = (name for record in records for row in record.results for name in row.requested)
    keys = list(dict.fromkeys((*PRIMARY_KEYS, *requested)))
    empty_result = Result(id="", scenario="", requested={}, case={}, status="skipped")
    tag_keys = list(dict.fromkeys(key for record in records for key in record.header.tags))

    def iter_cells(record: Record) -> Iterator[dict[str, Any]]:
        run_cells = _build_run_cells(record, tag_keys)
        return (_build_row(result, record.header, keys) | run_cells for result in record.results)

    columns = next(iter_cells(Record(header=Header(emulated=False), results=(empty_result,))))
    return list(columns), (list(row.values()) for record in records for row in iter_cells(record))


def _build_run_cells(record: Record, tag_keys: list[str]) -> dict[str, Any]:
    outcome = decide_outcome(record)
    return {
        "run_outcome": outcome.kind,
        "run_reasons": "; ".join(list_run_reasons(outcome)),
        "record_format": record.header.format,
        **{f"tag_{key}": record.header.tags.get(key) for key in tag_keys},
    }


def _build_row(result: Result, header: Header, keys: list[str]) -> dict[str, Any]:
    to_server, to_client = get_direction_rates(result)
    return {
        "scenario": result.scenario,
        **dict(
            _build_parameter_cell(name, result.case.get(name, result.requested.get(name)))
            for name in keys
        ),
        "flow": result.flow,
        "status": result.status,
        **{name: getattr(result, name) for name in _METRIC_FIELDS},
        "to_server_mbit_s": to_server,
        "to_client_mbit_s": to_client,
        **{
            f"latency_{name}_usec": getattr(result.latency_usec, name, None)
            for name in _LATENCY_FIELDS
        },
        **{f"{role}_cpu_percent": _get_cpu_percent(result, role) for role in ("server", "client")},
        **{f"perftest_{name}": getattr(result.perftest, name, None) for name in _PERFTEST_FIELDS},
        "verdict": result.verdict.kind if result.verdict else None,
        "change_percent": result.verdict.change_percent if result.verdict else None,
        "missed": "; ".join(result.missed),
        "reason": result.reason,
        "notes": "; ".join(result.notes),
        "figures": get_figure_source(header, [result]),
        "started": header.started,
        "id": result.id,
        "category": classify_row(result),
        **{name: getattr(result, name) for name in _DIAGNOSTIC_FIELDS},
        "discarded_samples": sum(result.discarded.values()),
        "retests": format_retests(result),
        "inconclusive": "; ".join(result.inconclusive),
        "faults": "; ".join(fault.name for fault in result.faults),
    }


def _get_cpu_percent(result: Result, role: str) -> float | None:
    """Returns the CPU usage in percent of one core. op=memcpy has only a client endpoint."""
    endpoint = dict(zip(("client", "server"), reversed(result.ends), strict=False)).get(role)
    return endpoint.cpu.percent_of_core if endpoint and endpoint.cpu else None


def _build_parameter_cell(name: str, value: Any) -> tuple[str, Any]:
    declaration = get_declared_keys(Case).get(name)
    title = (
        f"{name}_{declaration.unit}"
        if declaration and declaration.unit in ("bytes", "seconds")
        else name
    )
    return title, format_key(name, value) if isinstance(value, dict) else value
