"""The terminal view. The Markdown and HTML views share its sections."""

import re
import subprocess
import sys

import pytest
import tabulate
from msgspec.structs import replace

from tests.support.record_factory import (
    make_all_pairs_results,
    make_endpoints,
    make_pingpong_result,
    make_record,
    make_stream_result,
    make_unmeasured_result,
)
from verbs_cffi.model.measurement import FlowResult
from verbs_cffi.report import table
from verbs_cffi.report.columns import Column


def render_rows(*rows, **header):
    return table.render_table(make_record(*rows, **header))


def parse_columns(text):
    """Returns the cells of the first table, by column title."""
    _, titles, rule, *rows = text.split("\n\n")[1].splitlines()
    return {
        titles[span.start() : span.end()].strip(): [
            row[span.start() : span.end()].strip() for row in rows if not row.startswith("[")
        ]
        for span in re.finditer("-+", rule)
    }


def test_constant_parameters_are_in_the_heading_and_swept_keys_are_columns():
    text = render_rows(
        make_stream_result(2000.0, {"size": 64, "tx_depth": 32}),
        make_stream_result(8000.0, {"size": 65536, "tx_depth": 32}),
    )
    heading = "bw: transport rc, pattern stream, op write, tx_depth 32, device mlx5_0"
    assert text.splitlines()[:3] == ["PASSED. Cases: 2 ok.", "", heading]
    assert parse_columns(text) == {
        "size": ["64", "64KiB"],
        "Mbit/s": ["2000.0", "8000.0"],
        "usec/iter": ["0.256", "65.536"],
        "spread": ["±0.1%", "±0.1%"],
        "msg/s": ["3906250", "15259"],
        "bandwidth": ["██▌", "██████████"],
    }


@pytest.mark.parametrize(
    ("table_format", "expected"),
    [
        ("simple", "size  notes\n----  -------\n  64  skipped"),
        ("pipe", "| size | notes   |\n|-----:|:--------|\n|   64 | skipped |"),
    ],
)
def test_column_is_as_wide_as_its_widest_cell_or_title(table_format, expected):
    columns = [Column("size", ["64"]), Column("notes", ["skipped"], is_numeric=False)]
    assert table.format_grid(columns, table_format) == expected
    assert tabulate.MIN_PADDING == 2  # the default; other users of tabulate depend on it


def test_legend_defines_the_metrics():
    assert "usec/iter: a whole round trip." in render_rows(make_pingpong_result())
    assert "usec/iter: the time for each message." in render_rows(make_stream_result())


def test_hosts_are_named_where_they_are_not_the_local_pair():
    assert "hosts b -> a" in render_rows(make_stream_result(ends=make_endpoints("a", "b")))
    text = render_rows(
        make_stream_result(ends=make_endpoints("a", "b")),
        make_stream_result(ends=make_endpoints("a", "c")),
    )
    assert parse_columns(text)["hosts"] == ["b -> a", "c -> a"]


def test_unmeasured_row_shows_its_reason_and_no_zero():
    text = render_rows(
        make_stream_result(keys={"qps": 1}),
        make_unmeasured_result("skipped", "no XRC", {"qps": 2}),
        make_unmeasured_result("failed", "node-b: timed out", {"qps": 3}),
    )
    assert parse_columns(text)["Mbit/s"] == ["8000.0", "-", "-"]
    assert parse_columns(text)["notes"] == ["", "skipped [1]", "failed [2]"]
    assert "[1] skipped: no XRC\n[2] failed: node-b: timed out" in text
    assert "Cases: 1 ok, 1 failed, 1 skipped." in text


def test_a_tiny_rate_is_not_rounded_to_zero():
    assert parse_columns(render_rows(make_stream_result(0.0123)))["Mbit/s"] == ["0.0123"]


@pytest.mark.parametrize(
    ("fields", "governor", "suggestion"),
    [
        ({"keys": {"iters": 10}, "seconds": 1e-5}, "performance", "raise iters"),
        ({"keys": {"events": True}}, "performance", "try events: false"),
        ({}, "performance", "pin server and client to a core with cpu:"),
        ({"ends": make_endpoints(cpus="2")}, "powersave", "governor of server to performance"),
        ({"ends": make_endpoints(cpus="2")}, "performance", "duration: 1s"),
        ({"keys": {"duration": 1.0, "cpu": "2"}}, "performance", "raise duration"),
    ],
)
def test_suggestion_for_a_noisy_row_depends_on_its_parameters(fields, governor, suggestion):
    assert suggestion in render_rows(make_stream_result(stdev=0.1, **fields), governor=governor)
    assert "noisy" not in render_rows(make_stream_result(**fields), governor=governor)


def test_comparison_with_memcpy_shows_cpu_times():
    cells = parse_columns(
        render_rows(
            make_stream_result(keys={"op": "write"}), make_stream_result(keys={"op": "memcpy"})
        )
    )
    times = [cells[f"{category} ms"][0] for category in ("wall", "user", "system", "sleeping")]
    assert times == ["1000.00", "100.00", "600.00", "300.00"]
    assert "wall ms" not in render_rows(make_stream_result())


def test_uc_write_without_immediate_shows_its_offered_rate():
    text = render_rows(
        replace(make_stream_result(keys={"transport": "uc"}), mbit_s=None, offered_mbit_s=7000.0)
    )
    assert (parse_columns(text)["Mbit/s"][0], parse_columns(text)["offered Mbit/s"][0]) == (
        "-",
        "7000.0",
    )
    assert "use op: write_imm" in text


def test_each_direction_has_a_bandwidth_column():
    flows = tuple(
        FlowResult(source=source, target=target, messages=1, seconds=1, mbit_s=rate)
        for source, target, rate in (("server", "client", 3e4), ("client", "server", 7e4))
    )
    cells = parse_columns(
        render_rows(make_stream_result(1e5, {"bidirectional": True}, flows=flows))
    )
    assert (cells["to client Mbit/s"], cells["to server Mbit/s"]) == (["30000.0"], ["70000.0"])


def test_error_counters_with_a_nonzero_delta_are_shown():
    counters = {"completer_retry_err": 12, "np_cnp_sent": 3, "out_of_buffer": 2}
    counters |= {"port_xmit_discards": 1, "sent_pkts": 9999, "packet_seq_err": 0}
    assert (
        "counters: client: retransmits (completer_retry_err +12), congestion (np_cnp_sent +3),"
        " RNR (out_of_buffer +2), drops (port_xmit_discards +1)\n"
    ) in render_rows(make_stream_result(ends=make_endpoints(counters=counters)))


def test_a_sweep_of_rates_draws_latency_against_load():
    rows = [
        make_stream_result(
            gbit * 1e3,
            {"rate": {"amount": gbit * 1e9, "unit": "bit/s"}},
            latency_usec=make_pingpong_result(usec).latency_usec,
        )
        for gbit, usec in ((10, 2.0), (90, 20.0))
    ]
    cells = parse_columns(render_rows(*rows))
    assert (cells["rate"], cells["p99 usec"]) == (["10Gbit/s", "90Gbit/s"], ["3.00", "30.00"])
    assert cells["p99"] == ["█", "██████████"]


def test_the_heat_map_shows_the_slow_and_the_failed_flow():
    flows = make_all_pairs_results(
        ["n10", "n2", "n1"], lambda *pair: 50 if pair == ("n2", "n10") else 100
    )
    flows[0] = replace(flows[0], status="failed", reason="timed out", mbit_s=None)
    assert "\n      1 2 3\n1 n1    ····\n2 n2  ··  ██\n3 n10 ··xx\n" in render_rows(*flows)


def test_a_large_fabric_lists_only_its_slowest_flows():
    hosts = [f"n{number}" for number in range(32)]
    text = render_rows(
        *make_all_pairs_results(hosts, lambda *pair: 50 if pair == ("n7", "n9") else 100)
    )
    assert "n7 -> n9" in text
    assert len(text.splitlines()) < 60


def test_report_commands_do_not_import_heavy_libraries():
    script = (
        "import sys, verbs_cffi.cli.report, verbs_cffi.cli.compare;"
        "print(*{'jinja2', 'plotly', 'prometheus_client', 'rich', 'tabulate',"
        " 'verbs_cffi._native'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
