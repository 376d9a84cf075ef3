"""Each output format, read back by an independent parser."""

import csv
import io
import json
from xml.etree import ElementTree

import junitparser
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from tests.support.record_factory import (
    SPECIAL_CHARACTER_NAMES,
    make_endpoints,
    make_pingpong_result,
    make_record,
    make_stream_result,
    make_unmeasured_result,
)
from verbs_cffi.model.verdict import Verdict
from verbs_cffi.report import formats

GIGABYTE_PER_SECOND = make_stream_result(8000.0, {"size": 100_000})
NAMES = [*SPECIAL_CHARACTER_NAMES, "@team *a* _b_ `c` [d](e) www.f.gh &amp;", "``` ~~x~~"]


def render_rows(name, *rows, **header):
    return formats.encode_record(name, make_record(*rows, **header)).decode()


def parse_csv(*rows, **header):
    return list(csv.DictReader(io.StringIO(render_rows("csv", *rows, **header))))


def parse_markdown(*rows):
    render_html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    return ElementTree.fromstring(f"<body>{render_html(render_rows('markdown', *rows))}</body>")


def parse_junit(*rows):
    return junitparser.JUnitXml.fromstring(render_rows("junit", *rows).encode())


def make_named_rows(name):
    failed = make_unmeasured_result("failed", name, {"device": "other"}, scenario=name)
    return make_stream_result(
        keys={"device": name}, scenario=name, ends=make_endpoints(name)
    ), failed


def test_one_gigabyte_per_second_is_8000_mbit_s_in_every_format():
    row = GIGABYTE_PER_SECOND
    assert (row.bytes, row.seconds) == (10**9, 1)
    assert json.loads(render_rows("json", row))["results"][0]["mbit_s"] == 8000
    assert json.loads(render_rows("jsonl", row).splitlines()[1])["usec_per_iter"] == 100
    (cells,) = parse_csv(row)
    assert [cells[name] for name in ("mbit_s", "usec_per_iter", "size_bytes")] == [
        "8000.0",
        "100.0",
        "100000",
    ]
    assert "8000 Mbit/s\n100 usec/iter" in render_rows("junit", row)
    tree = parse_markdown(row)
    assert [cell.text for cell in tree.iter("th")][:2] == ["Mbit/s", "usec/iter"]
    assert [cell.text for cell in tree.iter("td")][:2] == ["8000.0", "100.00"]


def test_github_action_benchmark_gets_name_unit_and_value():
    rows = GIGABYTE_PER_SECOND, make_unmeasured_result("skipped", "no XRC")
    assert json.loads(render_rows("github-bigger", *rows)) == [
        {"name": "bw size=100000", "unit": "Mbit/s", "value": 8000, "range": "± 10.4"}
    ]
    assert json.loads(render_rows("github-smaller", *rows)) == [
        {"name": "bw size=100000", "unit": "usec/iter", "value": 100, "range": "± 0.13"}
    ]


def test_bencher_gets_both_versions_of_its_format():
    rows = (
        GIGABYTE_PER_SECOND,
        make_pingpong_result(2.0),
        make_unmeasured_result("skipped", "no XRC"),
    )
    bounded = {"value": 8000, "lower_value": 7989.6, "upper_value": 8010.4}
    bandwidth, latency = json.loads(render_rows("bencher-v0", *rows)).values()
    assert bandwidth["bandwidth-mbit-s"] == bounded
    assert latency["latency-p99-usec"] == {"value": 3}
    (bandwidth,), (latency,) = json.loads(render_rows("bencher", *rows)).values()
    assert bandwidth["parameters"]["size"] == 100_000
    assert bandwidth["measures"]["bandwidth-mbit-s"] == bounded
    assert latency["measures"]["latency-usec"] == {"p50": 2, "p99": 3, "p999": 6, "max": 18}


@pytest.mark.parametrize("name", formats.VIEWS)
def test_every_view_labels_emulated_and_loopback_results(name):
    def render_without_scripts(row, **header):
        return render_rows(name, row, **header).split("<script>")[0]

    assert "emulated" in render_without_scripts(make_stream_result(), emulated=True)
    assert "loopback" in render_without_scripts(make_stream_result(same_nic=True))
    assert not any(
        label in render_without_scripts(make_stream_result()) for label in ("emulated", "loopback")
    )


@pytest.mark.parametrize("name", formats.NAMES)
def test_every_format_accepts_a_run_without_measurements(name):
    assert render_rows(name)
    assert (
        "8000"
        not in render_rows(name, make_unmeasured_result("failed", "timed out")).split("<script>")[0]
    )


def test_csv_has_the_cpu_percent_of_each_endpoint():
    (cells,) = parse_csv(make_stream_result())  # 0.1 s as user and 0.6 s as system, in 1 s
    assert [float(cells[f"{role}_cpu_percent"]) for role in ("server", "client")] == [70, 70]


def test_csv_leaves_unmeasured_metrics_empty():
    (cells,) = parse_csv(make_unmeasured_result("skipped", "no XRC"))
    assert (cells["mbit_s"], cells["latency_p99_usec"], cells["reason"]) == ("", "", "no XRC")


def test_junit_distinguishes_failures_errors_and_skips():
    report = parse_junit(
        make_stream_result(),
        make_stream_result(keys={"qps": 2}, missed=("bandwidth is too low",)),
        make_stream_result(keys={"qps": 3}, verdict=Verdict(kind="slower", detail="by half")),
        make_unmeasured_result("skipped", "no XRC", {"qps": 4}, verdict=Verdict(kind="missing")),
        make_unmeasured_result("skipped", "no UC", {"qps": 5}),
        make_unmeasured_result("failed", "timed out", {"qps": 6}),
    )
    (suite,) = report
    outcomes = [type(case.result[0]).__name__ if case.result else None for case in suite]
    assert outcomes == [None, "Failure", "Failure", "Failure", "Skipped", "Error"]
    assert (report.tests, report.failures, report.errors, report.skipped) == (6, 3, 1, 1)


def test_run_with_only_skipped_cases_does_not_pass():
    skipped = make_unmeasured_result("skipped", "no XRC")
    assert parse_junit(skipped).failures == 1
    assert "nothing was measured" in render_rows("markdown", skipped)


def test_markdown_shows_failures_in_bold():
    slower = make_stream_result(keys={"qps": 2}, verdict=Verdict(kind="slower", change_percent=-9))
    tree = parse_markdown(
        replace(make_stream_result(keys={"qps": 1}), verdict=Verdict(kind="same")), slower
    )
    assert tree.find("h2").text == "RDMA benchmarks: failed"
    assert [bold.text for bold in tree.iter("strong")] == ["-9.0%", "slower", "[1]"]


@pytest.mark.parametrize("name", NAMES)
def test_special_characters_in_names_are_escaped(name):
    rows = make_named_rows(name)
    assert f"{name}: transport" in render_rows("table", *rows)

    tree = parse_markdown(*rows)
    assert tree.find("h3").text == tree.find(".//td").text == name
    assert tree.findall(".//li")[1].text == f"[1] failed: {name}"

    (suite,) = parse_junit(*rows)
    assert suite.name == name

    cells = parse_csv(*rows)[1]
    assert cells["scenario"] == cells["reason"] == (f"'{name}" if name[0] in "=-@" else name)

    for tracker in ("bencher", "bencher-v0"):
        assert list(json.loads(render_rows(tracker, *rows))) == [rows[0].id]
    assert json.loads(render_rows("github-bigger", *rows))[0]["name"] == rows[0].id


@pytest.mark.parametrize("name", formats.NAMES)
def test_control_characters_are_escaped(name):
    text = render_rows(name, *make_named_rows("a\x1b[2J\x00\nb")).split("<script>")[0]
    assert not {"\x1b", "\x00"} & set(text)
    assert "\nb" not in text.replace("\nbw", "").replace("\nbody", "")
