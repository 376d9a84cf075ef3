"""The HTML report, in offline headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.record_factory import (
    SPECIAL_CHARACTER_NAMES,
    format_day,
    make_all_pairs_results,
    make_endpoints,
    make_interval,
    make_pingpong_result,
    make_stream_result,
    write_record,
)
from verbs_cffi.cli import report

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=TIMEOUT_MS)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def report_loader(browser, tmp_path):
    """A function that opens the report of tmp_path. Any error, dialog or request fails the test."""
    errors, path = [], tmp_path / "report.html"
    with browser.new_page(offline=True, viewport={"width": 1280, "height": 4000}) as page:
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on(
            "request", lambda request: request.url == path.as_uri() or errors.append(request.url)
        )

        def open_report():
            assert report.main([str(tmp_path), "-o", str(path)]) == 0
            page.goto(path.as_uri())
            expect(page.locator(".chart.js-plotly-plot")).to_have_count(
                page.locator("figure").count()
            )
            return page

        yield open_report
    assert errors == []


def get_traces(page, caption):
    """Returns the plotly traces of the first chart with `caption`."""
    element = page.locator("figure").filter(has=page.locator("figcaption", has_text=caption))
    return element.first.locator(".chart").evaluate("chart => chart.data")


def test_each_sweep_type_plots_its_metrics(report_loader, tmp_path):
    def make_loaded_result(mbit_s, usec):
        keys = {"rate": {"amount": mbit_s * 1e6, "unit": "bit/s"}}
        return make_stream_result(
            mbit_s, keys, scenario="load", latency_usec=make_pingpong_result(usec).latency_usec
        )

    rows = [make_stream_result(8000 * size, {"size": size}) for size in (4, 1, 2)]
    rows += [make_pingpong_result(usec, {"size": 64 * usec}) for usec in (2, 4)]
    rows += [make_loaded_result(1000, 2), make_loaded_result(9000, 20)]
    rows += [make_stream_result(100 * qps, {"qps": qps}, scenario="many") for qps in (1, 8)]
    write_record(tmp_path / "run.jsonl", *rows, emulated=True)
    page = report_loader()

    (line,) = get_traces(page, "Bandwidth against size (emulated)")
    assert (line["x"], line["y"]) == ([1, 2, 4], [8000, 16000, 32000])
    assert get_traces(page, "Round trip against size")[0]["y"] == pytest.approx([2, 4])
    assert [line["y"][0] for line in get_traces(page, "Latency distribution")] == [1.8, 3.6]
    assert [line["y"] for line in get_traces(page, "Latency against load")] == [[2, 20], [3, 30]]
    assert get_traces(page, "Bandwidth by qps")[0]["y"] == [100, 800]
    expect(page.locator("#s0 .ytitle").first).to_have_text("Mbit/s")
    expect(page.locator(".banner")).to_contain_text("not a network")
    expect(page.locator("#environment")).to_contain_text("22.39.1002")


def test_regression_is_listed_first_and_its_trend_marks_the_change(report_loader, tmp_path):
    for day_index, mbit_s in enumerate([1000] * 6 + [800]):
        endpoints = make_endpoints(firmware="new" if day_index == 6 else "old")
        rows = (
            make_stream_result(500, {"size": 64}, ends=endpoints),
            make_stream_result(mbit_s, {"size": 128}, ends=endpoints),
        )
        write_record(tmp_path / f"{day_index}.jsonl", *rows, day_index=day_index)
    page = report_loader()

    expect(page.locator("h1")).to_contain_text("failed")
    expect(page.locator("#attention")).to_contain_text("bw: size 128")
    expect(page.locator("#attention")).to_contain_text("firmware old -> new")
    line, slower, changed = get_traces(page, "Trend")
    assert line["y"] == [1000] * 6 + [800]
    assert slower["x"] == changed["x"] == [f"{format_day(6)}T02:00:00Z"]

    page.locator("#r0-0 button").click()
    assert get_traces(page, "Trend")[0]["y"] == [500] * 7
    page.select_option("select", label="size 128")
    assert get_traces(page, "Trend")[0]["y"][-1] == 800


def test_time_series_keeps_a_single_dip_among_many_intervals(report_loader, tmp_path):
    intervals = [make_interval(index, 10 if index == 12_345 else 8000) for index in range(20_000)]
    intervals[99] = make_interval(99, lowest_mbit_s=20)  # merged from several intervals
    write_record(tmp_path / "run.jsonl", make_stream_result(intervals=intervals, partial=True))
    page = report_loader()
    (line,) = get_traces(page, "Bandwidth over time")
    assert len(line["y"]) <= 1000
    assert 20 in line["y"]
    assert line["x"][line["y"].index(10)] == intervals[12_345].time
    expect(page.locator("h1 .bad")).to_have_text("incomplete")


def test_heat_map_rows_are_sources_and_columns_are_targets(report_loader, tmp_path):
    flows = make_all_pairs_results("abc", lambda *pair: 50 if pair == ("a", "c") else 100)
    write_record(tmp_path / "run.jsonl", *flows)
    (heat_map,) = get_traces(report_loader(), "All pairs")
    assert heat_map["z"] == [[None, 100, 50], [100, None, 100], [100, 100, None]]


def test_special_characters_in_names_are_escaped(report_loader, tmp_path):
    names = [*SPECIAL_CHARACTER_NAMES, "</script><b>x</b>", "%{y} &amp;"]
    rows = [
        make_stream_result(keys={"device": name, "size": size}, scenario=names[0])
        for name in names
        for size in (1, 2)
    ]
    write_record(tmp_path / "run.jsonl", *rows, *make_all_pairs_results(names, lambda *_: 100))
    page = report_loader()
    expect(page.locator("#s0 h2")).to_have_text(names[0])
    assert page.locator("#s0 td:first-child").all_text_contents()[::2] == names
    legend = page.locator("#s0 figure").first.locator(".legendtext").all_text_contents()
    assert legend == [f"device {name}" for name in names]
    assert sorted(page.locator(".heat .ytick text").all_text_contents()) == sorted(names)
