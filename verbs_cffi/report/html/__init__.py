"""The self-contained HTML report: verdicts, tables, charts, trends and the environment."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Final, NamedTuple

import jinja2
import msgspec

from verbs_cffi.model.result import Record
from verbs_cffi.report.annotations import iter_problems
from verbs_cffi.report.formatting import EMULATED_NOTICE, escape_unprintable
from verbs_cffi.report.html.charts import Chart, build_charts
from verbs_cffi.report.html.time_series import build_time_series
from verbs_cffi.report.html.trends import Trends, build_trends, format_sparkline
from verbs_cffi.report.sections import Section, build_sections, format_legend
from verbs_cffi.report.summary import (
    count_categories,
    format_comparison,
    format_tags,
    list_run_reasons,
)
from verbs_cffi.results.environment import (
    TRACKED_KEYS,
    format_hosts,
    format_values,
    get_environment,
)
from verbs_cffi.results.history import History
from verbs_cffi.results.outcome import ROW_CATEGORIES, classify_row, decide_outcome, get_row_effect

MAX_LISTED_FAILURES: Final = 10
_STYLES: Final = {"passed": "good", "failed": "bad", "incomplete": "bad", "inconclusive": "warn"}
"""The CSS class of each outcome."""


@dataclass(frozen=True)
class Panel:
    section: Section
    charts: list[Chart]
    trends: Trends | None


class Failure(NamedTuple):
    anchor: str
    case: str
    category: str
    text: str
    style: str


def render_html(record: Record, history: History | None = None) -> str:
    panels = [
        Panel(
            section,
            [*build_time_series(section), *build_charts(section)],
            build_trends(section, record, history or History()),
        )
        for section in build_sections(record)
    ]
    failures = sorted(_iter_failures(panels), key=lambda failure: failure.style != "bad")
    outcome = decide_outcome(record)
    return _load_template().render(
        header=record.header,
        outcome=outcome,
        reasons=list_run_reasons(outcome),
        comparison=format_comparison(record),
        tags=format_tags(record.header),
        styles=_STYLES,
        category_effects=ROW_CATEGORIES,
        get_row_effect=get_row_effect,
        emulated_notice=EMULATED_NOTICE,
        counts=count_categories(record),
        failures=failures[:MAX_LISTED_FAILURES],
        omitted_failure_count=len(failures[MAX_LISTED_FAILURES:]),
        panels=panels,
        legend=format_legend(record),
        environment=_group_environment(record),
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_function"] = lambda value: msgspec.json.encode(value).decode()
    environment.policies["json.dumps_kwargs"] = {}
    environment.filters["sparkline"] = format_sparkline
    return environment.get_template("report.html")


def _iter_failures(panels: list[Panel]) -> Iterator[Failure]:
    for panel_index, panel in enumerate(panels):
        section = panel.section
        for row, (result, label) in enumerate(
            zip(section.results, section.build_labels(), strict=True)
        ):
            if effect := get_row_effect(result):
                case = ": ".join(filter(None, (result.scenario, label)))
                text = "; ".join(annotation.text for annotation in iter_problems(result))
                anchor = f"r{panel_index}-{row}"
                yield Failure(anchor, case, classify_row(result), text, _STYLES[effect])


def _group_environment(record: Record) -> dict[str, dict[str, str]]:
    """Maps each metadata key to its values, and each value to its hosts ("" for all hosts)."""
    environment = get_environment(record)
    host_count = len({host for host, _ in environment})
    hosts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (host, key), values in environment.items():
        hosts[TRACKED_KEYS.get(key, key)][format_values(values)].append(host)
    return {
        key: {
            value: format_hosts(names) if len(names) < host_count else ""
            for value, names in values.items()
        }
        for key, values in hosts.items()
    }
