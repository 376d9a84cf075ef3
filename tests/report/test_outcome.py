"""The outcome of a run, and its agreement in every view."""

import csv
import io

import junitparser
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from tests.support.record_factory import (
    make_interval,
    make_pingpong_result,
    make_record,
    make_stream_result,
    make_unmeasured_result,
)
from verbs_cffi import RunRecord
from verbs_cffi.model.verdict import Fault, Verdict
from verbs_cffi.results.outcome import count_rows

FAULT = Fault(kind="host", name="node5", detail="node5 is at half speed")
CRASHED = make_unmeasured_result("failed", "the worker crashed")


def make_run(*rows, **header_fields):
    header = replace(make_record().header, **header_fields)
    return RunRecord(header=header, results=rows)


def parse_samples(record):
    families = text_string_to_metric_families(record.render_view("prometheus"))
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize(
    ("row_fields", "header_fields", "kind", "exit_status"),
    [
        ({}, {}, "passed", 0),
        ({"verdict": Verdict(kind="slower", accepted=True)}, {}, "passed", 0),
        ({"status": "failed"}, {}, "failed", 1),
        ({"status": "skipped"}, {}, "failed", 1),
        ({"retests": (CRASHED, make_stream_result())}, {}, "failed", 1),
        ({"missed": ("too slow",), "inconclusive": ("too noisy",)}, {}, "failed", 1),
        ({"verdict": Verdict(kind="slower")}, {}, "failed", 1),
        ({"verdict": Verdict(kind="missing")}, {}, "failed", 1),
        ({"faults": (FAULT,)}, {}, "failed", 1),
        ({}, {"not_compared": "every case is new"}, "failed", 1),
        ({"inconclusive": ("too noisy",)}, {}, "inconclusive", 3),
        ({"verdict": Verdict(kind="inconclusive")}, {}, "inconclusive", 3),
        ({"partial": True}, {}, "incomplete", 1),
        ({}, {"incomplete": "the run was interrupted"}, "incomplete", 1),
    ],
)
def test_every_view_has_the_same_outcome(row_fields, header_fields, kind, exit_status):
    record = make_run(make_stream_result(**row_fields), **header_fields)
    assert (record.outcome.kind, record.outcome.exit_status) == (kind, exit_status)
    assert record.passed == (kind == "passed") == (not record.outcome.reasons)
    assert record.render_view("table").startswith(kind.upper())
    assert record.render_view("markdown").startswith(f"## RDMA benchmarks: {kind}\n")
    assert f">{kind}</span></h1>" in record.render_view("html")
    assert next(csv.DictReader(io.StringIO(record.render_view("csv"))))["run_outcome"] == kind
    junit = junitparser.JUnitXml.fromstring(record.render_view("junit").encode())
    assert (junit.failures + junit.errors == 0) == record.passed
    outcomes = (sample for sample in parse_samples(record) if sample.name.endswith("_outcome"))
    assert [sample.labels["outcome"] for sample in outcomes if sample.value] == [kind]


@pytest.mark.parametrize("name", ["table", "markdown", "html", "junit", "prometheus"])
def test_a_faulty_host_precedes_every_row(name):
    rows = make_stream_result(scenario="first"), make_stream_result(flow="total", faults=(FAULT,))
    text = make_run(*rows).render_view(name).split("</style>")[-1]
    assert text.index("node5") < text.index("first")


def test_counts_add_up_to_the_number_of_rows():
    rows = [make_stream_result(keys={"qps": qps}, missed=("x",) * (qps < 26)) for qps in range(57)]
    rows[0] = replace(rows[0], verdict=Verdict(kind="slower"), inconclusive=("y",))
    assert count_rows(make_run(*rows)) == {"missed a limit": 26, "ok": 31}
    assert "Cases: 31 ok, 26 missed a limit." in make_run(*rows).render_view()


def test_the_evidence_behind_a_row_is_in_the_table_and_the_csv():
    row = make_stream_result(
        stall_seconds=0.25,
        retransmits=17,
        discarded={"off_cpu": 3},
        is_cpu_limited=True,
        retests=(
            make_stream_result(22.0),
            CRASHED,
            make_stream_result(95.0, notes=("retested in isolation",)),
        ),
    )
    record = make_run(row, tags={"commit": "abc"})
    table = record.render_view()
    for expected in (
        *("stall ms", "250.0", "retransmits", "CPU-limited", "off its CPU", "commit=abc"),
        *("22.0, failed; 95.0 in isolation (Mbit/s)", "retest 2: the worker crashed"),
    ):
        assert expected in table
    (cells,) = csv.DictReader(io.StringIO(record.render_view("csv")))
    names = "stall_seconds", "retransmits", "discarded_samples", "is_cpu_limited", "tag_commit"
    assert [cells[name] for name in names] == ["0.25", "17", "3", "true", "abc"]


@pytest.mark.parametrize("name", ["table", "markdown", "html", "junit"])
def test_views_name_the_arrival_method_and_the_meaning_of_the_metrics(name):
    row = make_pingpong_result(keys={"op": "write"}, arrival="immediate")
    current, released = (make_run(row, format=number).render_view(name) for number in (2, 1))
    assert "each write carries an immediate" in current
    assert ("stalls included" in current, "median repeat" in current) == (True, False)
    assert ("stalls included" in released, "median repeat" in released) == (False, True)


def test_markdown_fits_a_step_summary_and_keeps_the_failure():
    template = make_stream_result()
    rows = [replace(template, notes=(f"{index}" + "é" * 2000,)) for index in range(400)]
    text = make_run(*rows, CRASHED).render_view("markdown")
    assert 500_000 < len(text.encode()) < 1 << 20
    assert "of 401 rows are shown" in text
    assert "the worker crashed" in text


def test_prometheus_has_base_units_and_the_last_interval():
    intervals = make_interval(0), make_interval(1, 2000.0, p99_usec=5.0)
    row = make_stream_result(8000.0, {"size": 100_000}, scenario='a"\\b', intervals=intervals)
    samples = parse_samples(make_run(row, emulated=True))
    values = {sample.name.removeprefix("verbs_runner_"): sample.value for sample in samples}
    assert values["bandwidth_bits_per_second"] == 8e9
    assert values["payload_bytes_total"] == 1e9
    assert values["interval_bandwidth_bits_per_second"] == 2e9
    assert values["interval_latency_seconds"] == pytest.approx(5e-6)
    assert values["interval_end_timestamp_seconds"] == 1_767_232_802
    assert {sample.labels["figures"] for sample in samples} == {"emulated"}
    assert samples[-1].labels["scenario"] == 'a"\\b'


def test_trackers_keep_a_partial_row_out_of_the_series():
    for name in ("bencher", "bencher-v0", "github-bigger", "github-smaller"):
        assert "bw (partial)" in make_run(make_stream_result(partial=True)).render_view(name)


@pytest.mark.parametrize("name", ["table", "markdown", "html", "junit", "github-bigger"])
@pytest.mark.parametrize("missed", [(), ("stall 2s is above the maximum",)])
def test_an_unfinished_run_says_whether_it_has_failed(name, missed):
    record = make_run(make_stream_result(partial=True, missed=missed), incomplete="interrupted")
    assert ("incomplete and failed" in record.render_view(name).lower()) == bool(missed)
    assert ("bw missed a limit: stall 2s" in record.outcome.reasons[0].text) == bool(missed)
    failed = [sample.value for sample in parse_samples(record) if sample.name.endswith("_failed")]
    assert failed == [bool(missed)]


def test_a_run_that_has_just_started_has_not_failed():
    assert make_run(incomplete="still running").outcome.title == "incomplete"
