"""A topology reports the faulty host or link, and no healthy one."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import record_factory
from verbs_cffi.coordinator.fabric.diagnosis import FabricDiagnosis
from verbs_cffi.coordinator.planning.topology import iter_rounds
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import EmulatedLink, Host
from verbs_cffi.model.job import Job, Limit
from verbs_cffi.results.limits import apply_limits

TOPOLOGIES = ["all_pairs", "ring", "incast", "fan_out"]


def format_scenario(host_count, keys):
    common_keys = "topology: all_pairs, pattern: stream, op: write, size: 64KiB"
    hosts = f'hosts: {{"n[01-{host_count:02}]": {{}}}}\n'
    return hosts + f"scenarios: {{fabric: {{{common_keys}, {keys}}}}}"


def get_fault_names(total):
    return [fault["name"] for fault in total["faults"]]


@pytest.mark.slow
def test_example_scenario_fails_and_names_its_slow_host(run):
    outcome = run((Path(__file__).parents[2] / "scenarios" / "fabric.yaml").read_text())
    *flows, total = outcome.rows
    assert outcome.status == 1
    assert len({row["id"] for row in flows}) == len(flows) == 8 * 7
    assert get_fault_names(total) == ["node5"]
    assert total["faults"][0]["detail"] in outcome.stdout
    assert "from row to column" in outcome.stdout


@pytest.mark.slow
@pytest.mark.alone
def test_host_at_85_percent_with_a_normal_link_rate_is_reported(run):
    variables = {"PERIOD_NS": 1000, "LENGTH_NS": 500, "RATE_PERCENT": 70}
    environment = ", ".join(
        f'EMU0_DISTURBANCE_{name}: "{value}"' for name, value in variables.items()
    )
    scenario = format_scenario(3, "emulator: {rate: 1Gbit/s}")
    outcome = run(scenario.replace("{}}", f"{{}}, slow: {{env: {{{environment}}}}}}}", 1))
    *flows, total = outcome.rows
    assert len(flows) == 4 * 3
    slow_flows = [row for row in flows if "slow" in row["flow"]]
    assert all(row["retests"] for row in slow_flows)
    if any(retest["is_cpu_limited"] for row in slow_flows for retest in row["retests"]):
        assert outcome.status in (1, 3)
    else:
        assert (outcome.status, get_fault_names(total)) == (1, ["slow"])


@pytest.mark.slow
@pytest.mark.parametrize("link", ["{rate: 10Gbit/s}", "{}"])
def test_healthy_emulated_fabric_has_no_fault(run, link):
    outcome = run(format_scenario(5, f"iters: 30, emulator: {link}"))
    assert outcome.status in (0, 3)
    assert get_fault_names(outcome.rows[-1]) == []


class FakeFabric:
    """Diagnoses fake flows. `get_value(source, target, is_isolated)` returns Mbit/s or usec.

    It may return a value and a mapping with further fields of the row instead.
    """

    def __init__(self, host_count, get_value, topology="all_pairs", pattern="stream", **options):
        hosts = tuple(Host(name=f"n{index}") for index in range(host_count))
        is_emulated = options.pop("is_emulated", False)
        case = Case(topology=topology, pattern=pattern, op="write", **options)
        job = Job(scenario="fabric", requested={}, case=case, hosts=hosts)
        self.get_value, self.retest_cases, self.rows = get_value, [], {}
        diagnosis = FabricDiagnosis(job, case, is_emulated, self.retest_pairs)
        for pairs in iter_rounds(job):
            self.store_rows((results := self.measure_pairs(case, pairs)).values())
            diagnosis.add_round(pairs, results)
        self.store_rows(diagnosis.retest_flows())
        faults, self.inconclusive = diagnosis.locate_faults()
        self.details = [fault.detail for fault in faults]
        self.names = [fault.name for fault in faults]

    def store_rows(self, rows):
        self.rows |= {row.flow: row for row in rows}

    def retest_pairs(self, case, pairs):
        self.retest_cases.append(case)
        return self.measure_pairs(case, pairs)

    def measure_pairs(self, case, pairs):
        routes = [(client.name, server.name) for client, server in pairs]
        routes += [route[::-1] for route in routes if case.bidirectional]
        return {route: self.build_result(case, route, len(pairs) == 1) for route in routes}

    def build_result(self, case, route, is_isolated):
        value = self.get_value(*route, is_isolated)
        value, fields = value if isinstance(value, tuple) else (value, {})
        if case.is_stream:
            return record_factory.make_stream_result(value, flow=" -> ".join(route), **fields)
        return record_factory.make_pingpong_result(value, flow=" -> ".join(route), **fields)


def replay_values(route, *values):
    """The flow `route` has `values` in turn, and then the last one. Other flows have 100."""
    remaining = list(values)

    def get_value(source, target, _):
        if (source, target) != route:
            return 100
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    return get_value


@given(st.integers(4, 9), st.integers(0, 8), st.sampled_from(TOPOLOGIES), st.booleans())
def test_host_at_85_percent_is_reported(host_count, index, topology, bidirectional):
    faulty_host = f"n{1 + index % (host_count - 1)}"
    fabric = FakeFabric(
        host_count,
        lambda *flow: 85 if faulty_host in flow else 100,
        topology,
        bidirectional=bidirectional,
    )
    (detail,) = fabric.details
    assert detail.startswith(f"{faulty_host} is at fault: ")
    assert detail.endswith("stayed slow in isolation, at 85% of the typical speed")
    assert not fabric.inconclusive


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_host_within_the_tolerance_passes(topology):
    fabric = FakeFabric(8, lambda *flow: 94 if "n3" in flow else 100, topology)
    assert (fabric.names, fabric.inconclusive) == ([], ())
    assert len(fabric.retest_cases) == (5 if topology == "all_pairs" else 0)


@pytest.mark.parametrize(("host_count", "slow_count"), [(3, 1), (4, 2), (8, 3), (16, 8)])
def test_slow_hosts_are_reported_even_if_most_flows_are_slow(host_count, slow_count):
    slow_hosts = {f"n{index}" for index in range(slow_count)}
    fabric = FakeFabric(host_count, lambda *flow: 50 if slow_hosts & set(flow) else 100)
    assert set(fabric.names) == slow_hosts


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_host_with_a_lower_link_rate_is_reported_at_any_speed(topology):
    fabric = FakeFabric(
        6, lambda *flow: (9, {"link_mbit_s": 50 if "n2" in flow else 100}), topology
    )
    (detail,) = fabric.details
    assert detail.startswith("n2 is at fault")
    assert detail.endswith("had a low link rate, 50Mbit/s instead of 100Mbit/s")


@pytest.mark.parametrize(("usec", "expected"), [(2.9, []), (3.1, ["n1"])])
def test_latency_threshold_allows_for_more_hops(usec, expected):
    fabric = FakeFabric(6, lambda *flow: usec if "n1" in flow else 2, pattern="pingpong")
    assert fabric.names == expected


def test_two_faulty_hosts_and_a_faulty_link_are_distinguished():
    def get_speed(source, target, is_isolated):
        is_faulty = "n1" in (source, target) or target == "n4" or (source, target) == ("n6", "n2")
        return 25 if is_faulty else 100

    fabric = FakeFabric(10, get_speed)
    assert [detail.split(":")[0] for detail in fabric.details] == [
        "n1 is at fault",
        "n4 is at fault as a target",
        "the link n6 -> n2 is at fault",
    ]
    assert [len(fabric.rows[flow].retests) for flow in ("n1 -> n2", "n6 -> n2")] == [1, 3]


@pytest.mark.parametrize("topology", ["all_pairs", "ring", "incast"])
def test_flow_that_is_slow_only_under_load_fails_and_keeps_its_figure(topology):
    def get_speed(source, target, is_isolated):
        return 22 if (source, target) == ("n7", "n0") and not is_isolated else 95

    fabric = FakeFabric(8, get_speed, topology)
    (detail,) = fabric.details
    assert "only under load" in detail
    row = fabric.rows["n7 -> n0"]
    assert (row.mbit_s, [retest.mbit_s for retest in row.retests]) == (22, [95, 22, 22])
    assert apply_limits(row, [Limit(metric="bandwidth", min=40e6)]).missed


@pytest.mark.parametrize(
    ("topology", "has_fault"), [("all_pairs", True), ("ring", False), ("incast", False)]
)
def test_only_disjoint_pairs_must_reach_their_isolated_speed(topology, has_fault):
    def get_speed(source, _, is_isolated):
        return 100 if is_isolated else 30 if (topology, source) == ("incast", "n1") else 40

    fabric = FakeFabric(8, get_speed, topology)
    assert (bool(fabric.names), fabric.inconclusive) == (has_fault, ())


CPU_LIMITED = (50, {"is_cpu_limited": True})


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([50, 100], "slow in some measurements only"),
        ([50, 50, 50, 100], "slow in some measurements only"),
        ([CPU_LIMITED], "CPU-limited"),
        ([CPU_LIMITED, 100, CPU_LIMITED], "CPU-limited"),
        ([(90, {"spread_percent": 8})], "a wide interval"),
        ([(70, {"spread_percent": None})], "a wide interval"),
    ],
)
def test_unconfirmed_slow_flow_is_inconclusive(values, expected):
    fabric = FakeFabric(6, replay_values(("n0", "n1"), *values))
    (message,) = fabric.inconclusive
    assert message.endswith(": n0 -> n1")
    assert expected in message
    assert not fabric.names


def test_host_that_is_slow_and_cpu_limited_is_named_as_inconclusive():
    fabric = FakeFabric(6, lambda *flow: CPU_LIMITED if "n2" in flow else 100)
    (message,) = fabric.inconclusive
    assert message.startswith("n2 may be at fault: 10 of its 10 flows were slow")
    assert not fabric.names


def test_cpu_limited_flow_passes_if_its_retests_are_not_slow():
    fabric = FakeFabric(6, replay_values(("n0", "n1"), CPU_LIMITED, 100))
    assert (fabric.names, fabric.inconclusive) == ([], ())
    assert fabric.rows["n0 -> n1"].mbit_s == 50


def test_retransmits_confirm_a_cpu_limited_flow():
    value = (50, {"is_cpu_limited": True, "retransmits": 9})
    assert FakeFabric(6, replay_values(("n0", "n1"), value)).names == ["n0 -> n1"]


def test_fabric_that_is_cpu_limited_throughout_is_inconclusive():
    fabric = FakeFabric(4, lambda *_: (50, {"is_cpu_limited": True, "line_rate_percent": 50}))
    assert "the typical flow was CPU-limited" in fabric.inconclusive[0]


@pytest.mark.parametrize(("line_rate_percent", "expected"), [(99, ["n1"]), (40, [])])
def test_emulated_flows_are_compared_closely_only_at_line_rate(line_rate_percent, expected):
    def get_speed(*flow):
        return 85 if "n1" in flow else (100, {"line_rate_percent": line_rate_percent})

    fabric = FakeFabric(4, get_speed, is_emulated=True, emulator=EmulatedLink(rate=1e8))
    assert fabric.names == expected


def test_flows_within_one_nic_are_not_the_reference():
    fabric = FakeFabric(3, lambda *flow: 100 if "n2" in flow else (180, {"same_nic": True}))
    assert (fabric.names, fabric.inconclusive) == ([], ())


def test_failed_retest_fails_the_row():
    failure = (100, {"status": "failed", "reason": "wrong data"})
    row = FakeFabric(6, replay_values(("n0", "n1"), 50, failure, 100)).rows["n0 -> n1"]
    assert row.status == "failed"
    assert "wrong data" in row.reason


def test_retests_of_a_soak_test_are_short():
    fabric = FakeFabric(4, replay_values(("n0", "n1"), 50), "ring", duration=3600.0, interval=1.0)
    assert {(case.duration, case.interval) for case in fabric.retest_cases} == {(1, None)}


def test_slow_host_is_found_under_congestion_of_most_flows():
    def get_speed(source, target, is_isolated):
        is_local = int(source[1:]) // 4 == int(target[1:]) // 4
        return 50 if "n5" in (source, target) or not (is_isolated or is_local) else 100

    first, *others = FakeFabric(16, get_speed).details
    assert first.startswith("n5 is at fault: 30 of its 30 flows stayed slow in isolation")
    assert all(detail.startswith("the link") and "under load" in detail for detail in others)


@pytest.mark.slow
def test_retests_are_limited_and_start_with_the_host_with_most_slow_flows():
    def get_speed(source, target, is_isolated):
        is_congested = (int(source[1:]) + int(target[1:])) % 3 == 0 and not is_isolated
        return 50 if "n63" in (source, target) or is_congested else 100

    fabric = FakeFabric(64, get_speed)
    assert len(fabric.retest_cases) <= 1000 + 5 + 2 * 16
    assert fabric.names[0] == "n63"
    assert "beyond the limit on retests" in fabric.inconclusive[0]
