"""JUnit XML: a test suite for each scenario and a test case for each result."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from verbs_cffi.model.result import Header, Record, Result
from verbs_cffi.report.annotations import format_retests, iter_annotations, iter_problems
from verbs_cffi.report.formatting import escape_unprintable, get_device_label
from verbs_cffi.report.sections import format_legend, group_by_scenario
from verbs_cffi.report.summary import format_case_counts, list_run_reasons
from verbs_cffi.results.outcome import Outcome, classify_row, decide_outcome, get_row_effect


def render_junit(record: Record) -> str:
    label = get_device_label(record.header, ())
    root = Element("testsuites", name=f"verbs-runner{label}")
    outcome = decide_outcome(record)
    if list_run_reasons(outcome):
        root.append(_build_run_suite(record, outcome))
    properties = {"outcome": outcome.kind, "legend": format_legend(record)}
    properties |= {f"tag.{key}": value for key, value in record.header.tags.items()}
    for name, results in group_by_scenario(record).items():
        suite = SubElement(root, "testsuite", name=escape_unprintable(name) + label)
        if record.header.started:
            suite.set("timestamp", escape_unprintable(record.header.started[:19]))
        container = SubElement(suite, "properties")
        for key, value in properties.items():
            SubElement(
                container, "property", name=escape_unprintable(key), value=escape_unprintable(value)
            )
        suite.extend(
            [_build_test_case(result, suite.attrib["name"], record.header) for result in results]
        )
    for element in (root, *root):
        _set_totals(element)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _build_run_suite(record: Record, outcome: Outcome) -> Element:
    """Fails for the reasons that belong to no row, such as an interrupt."""
    suite = Element("testsuite", name="verbs-runner")
    test_case = SubElement(suite, "testcase", name="outcome of the run", classname="run")
    message = escape_unprintable(f"{outcome.title}: {'; '.join(list_run_reasons(outcome))}")
    failure = SubElement(test_case, "failure", type=outcome.kind, message=message)
    failure.text = f"{message}\n{format_case_counts(record)}"
    return suite


def _build_test_case(result: Result, suite_name: str, header: Header) -> Element:
    test_case = Element(
        "testcase",
        name=escape_unprintable(result.id),
        classname=suite_name,
        time=f"{sum(repeat.seconds for repeat in result.repeats) or result.seconds or 0:.6f}",
    )
    message = escape_unprintable(
        "; ".join(f"{category}: {text}" for category, text in iter_problems(result))
    )
    if effect := get_row_effect(result):
        # JUnit has no third state, and a check that is inconclusive or partial must not be green.
        tag = "error" if classify_row(result) == "failed" else "failure"
        SubElement(test_case, tag, type=effect, message=message).text = message
    elif result.status == "skipped":
        SubElement(test_case, "skipped", message=message)
    metrics = {
        "Mbit/s": result.mbit_s,
        "Mbit/s offered": result.offered_mbit_s,
        "usec/iter": result.usec_per_iter,
        "s longest stall": result.stall_seconds,
        "retransmits": result.retransmits or None,
        "samples discarded": sum(result.discarded.values()) or None,
    }
    lines = [f"{value:.7g} {unit}" for unit, value in metrics.items() if value is not None]
    if result.retests:
        lines.append(f"retests: {format_retests(result)}")
    lines += [
        escape_unprintable(f"{category}: {text}")
        for category, text in iter_annotations(result, header)
    ]
    SubElement(test_case, "system-out").text = "\n".join(lines)
    return test_case


def _set_totals(element: Element) -> None:
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for attribute, tag in tags.items():
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    element.set(
        "time",
        f"{sum(float(test_case.get('time', 0)) for test_case in element.iter('testcase')):.6f}",
    )
