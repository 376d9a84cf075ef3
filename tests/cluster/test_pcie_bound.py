"""A row says when a PCIe link, and not the network, limits its bandwidth."""

import csv
import io
from types import SimpleNamespace

import pytest

from tests.support.pci_tree import PciTree, write_attributes
from tests.support.record_factory import make_record, make_stream_result
from verbs_cffi.api.records import RunRecord
from verbs_cffi.coordinator.execution.flows import Flow
from verbs_cffi.coordinator.execution.pcie_bound import describe_pcie_bottlenecks
from verbs_cffi.model.case import Case, OfferedLoad

GEN4_X8 = {"pcie_link": "16 GT/s x8", "pcie_mbit_s": 126_031}
GEN4_X16 = {"pcie_link": "16 GT/s x16", "pcie_mbit_s": 252_062}
NOTE = (
    "a: bound by PCIe: the slowest link on the path of mlx5_0, 16 GT/s x8, carries about"
    " 113Gbit/s of payload in each direction"
)


def make_endpoint(name, link=GEN4_X16, line_gbit_s=200, gpu_link=None, **keys):
    return SimpleNamespace(
        host=SimpleNamespace(name=name),
        worker=SimpleNamespace(machine_id=name),
        port=SimpleNamespace(device="mlx5_0", line_rate=line_gbit_s * 1e9, metadata=link),
        metadata=gpu_link or {},
        case=Case(**{"pattern": "stream", "op": "write", "size": 1 << 20} | keys),
    )


def describe_flows(*flows):
    """Each flow is its source, its target and its Gbit/s."""
    return describe_pcie_bottlenecks(
        (Flow(SimpleNamespace(case=source.case), source, target, 0, 1), gbit_s * 1e9)
        for source, target, gbit_s in flows
    )


@pytest.mark.parametrize(
    ("gbit_s", "keys", "is_bound"),
    [
        (105, {}, True),
        (60, {}, False),
        (190, {}, False),
        (97, {"line_gbit_s": 100}, False),
        (105, {"memory": "nic"}, False),
        (105, {"pattern": "pingpong"}, False),
        (210, {"pattern": "pingpong"}, True),
        (100, {"rate": OfferedLoad(amount=100e9, unit="bit/s")}, False),
        (105, {"rate": OfferedLoad(amount=150e9, unit="bit/s")}, True),
    ],
)
def test_flow_through_a_narrow_link(gbit_s, keys, is_bound):
    narrow, peer = make_endpoint("a", GEN4_X8, **keys), make_endpoint("b", {})
    assert describe_flows((narrow, peer, gbit_s)) == (NOTE,) * is_bound


def test_flow_at_the_line_rate_of_either_port_is_not_bound():
    assert describe_flows((make_endpoint("a"), make_endpoint("b"), 196)) == ()
    slow_peer = make_endpoint("b", line_gbit_s=100)
    assert describe_flows((make_endpoint("a", GEN4_X8), slow_peer, 97)) == ()


def test_flows_add_up_in_each_direction():
    hub = make_endpoint("a", GEN4_X8)
    first, second = (make_endpoint(name, line_gbit_s=100) for name in "bc")
    assert describe_flows((first, hub, 52), (second, hub, 52)) == (NOTE,)
    assert describe_flows((first, hub, 52), (hub, second, 52)) == ()


def test_loopback_is_not_limited_by_the_line_rate():
    source, target = (make_endpoint("a", GEN4_X8, line_gbit_s=100) for _ in range(2))
    assert describe_flows((source, target, 105)) == (NOTE,)


def test_path_to_gpu_memory_replaces_that_to_host_memory():
    peer = make_endpoint("b")
    assert describe_flows((peer, make_endpoint("a", gpu_link=GEN4_X8), 105)) == (NOTE,)
    assert describe_flows((peer, make_endpoint("a", GEN4_X8, gpu_link=GEN4_X16), 105)) == ()


def test_every_view_shows_a_bound_row():
    row = make_stream_result(is_pcie_bound=True, notes=(NOTE,))
    record = RunRecord(header=make_record().header, results=(row,))
    for name in "table", "markdown", "html", "junit":
        assert "a: bound by PCIe" in record.render_view(name), name
    (cells,) = csv.DictReader(io.StringIO(record.render_view("csv")))
    assert (cells["is_pcie_bound"], cells["notes"]) == ("true", NOTE)
    lines = record.render_view("prometheus").splitlines()
    (sample,) = (line for line in lines if line.startswith("verbs_runner_pcie_bound"))
    assert sample.endswith(" 1.0")


@pytest.mark.slow
def test_run_on_a_link_that_is_paced_at_the_pcie_rate(run, tmp_path):
    tree = PciTree(tmp_path / "host")
    nic = tree.add_nic(tree.add_root_port(), "emu0")
    write_attributes(nic, current_link_speed="0.125 GT/s", current_link_width=1)  # 100 Mbit/s
    keys = "pattern: stream, op: write, size: 64KiB, duration: 300ms, repeat: 1"
    outcome = run(f"{{{keys}, emulator: {{rate: 95Mbit/s}}}}", prefix=tree.build_mount_prefix())
    (row,) = outcome.assert_success()
    assert [endpoint["facts"]["pcie_mbit_s"] for endpoint in row["ends"]] == [100, 100]
    assert row["is_pcie_bound"] == (72 <= row["mbit_s"] <= 100)
    assert row["is_pcie_bound"] == any("bound by PCIe" in note for note in row["notes"])
