"""Every key takes effect on the emulator, according to a trace of the libibverbs calls."""

import re
from pathlib import Path

import pytest

from tests.runner import expected_calls
from tests.support.runs import run_scenario

EXPECTATIONS = expected_calls.COMMON_EXPECTATIONS | expected_calls.EMULATOR_EXPECTATIONS
SINGLE_REPEAT = "repeat: 1\nwarmup: 0\n"


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    trace_directory = tmp_path_factory.mktemp("keys")
    text = expected_calls.build_scenario_text(EXPECTATIONS, emulator={"profile": "nvidia-roce"})
    env = {
        "PYTHONPATH": expected_calls.INSTRUMENTATION_PATH,
        "TRACE_DIRECTORY": str(trace_directory),
    }
    return expected_calls.load_traces(
        run_scenario(trace_directory, text, env=env).rows, trace_directory
    )


@pytest.mark.parametrize("name", EXPECTATIONS)
def test_key_causes_the_expected_calls(traces, name):
    expected_calls.assert_expectation(EXPECTATIONS[name], traces[name])


def test_hop_limit_on_roce_adds_a_note(traces):
    assert "hop limit from the IP route" in traces["direct_path"].row["notes"][0]
    assert traces["hop_limit_requires_gid"].row["notes"] == []


def test_both_endpoints_report_cpu_time(traces):
    for name in ("write", "rc", "loopback"):
        assert [endpoint["cpu"]["wall_seconds"] > 0 for endpoint in traces[name].row["ends"]] == [
            True
        ] * 2


def test_timestamps_are_in_nanoseconds(run):
    """The gap between replies on the device clock equals the round trip on the host clock."""
    (row,) = run(
        f"{SINGLE_REPEAT}emulator: {{delay: 200us}}\niters: 50\ntimestamps: true"
    ).assert_success()
    assert row["completion_gap_ns"]["mean"] == pytest.approx(1e3 * row["usec_per_iter"], rel=0.4)


def test_ud_stream_without_credits_overruns_the_receive_queue(run):
    stream = "transport: ud\npattern: stream\nloopback: true\nrx_depth: 2\niters: 500\n"
    with_credits, without_credits = run(
        f"{SINGLE_REPEAT}{stream}credits: [true, false]"
    ).assert_success()
    assert with_credits["lost"] == 0 < without_credits["lost"]


def test_qp_timeout_and_retry_determine_the_error_at_total_loss(run):
    dead_link = "op: write\npattern: stream\nemulator: {loss: 100%}\ntimeout: 300ms\n"
    short_ack_timeout, long_ack_timeout = run(f"{dead_link}retry: 1\nqp_timeout: [8, 20]").rows
    assert "RETRY_EXC" in short_ack_timeout["reason"]
    assert "no progress within timeout=300" in long_ack_timeout["reason"].replace("0.3", "300")


def test_hugepages_case_passes_or_is_skipped_with_a_remedy(run):
    """Huge pages cannot be reserved on the host; test_soft_roce.py reserves them in the guest."""
    row = run(f"{SINGLE_REPEAT}iters: 5\nmemory: hugepages").row
    if not re.search(r"HugePages_Free: +[1-9]", Path("/proc/meminfo").read_text()):
        assert (row["status"], "vm.nr_hugepages" in row["reason"]) == ("skipped", True)
    else:
        assert (row["status"], row["case"]["memory"]) == ("ok", "hugepages")


@pytest.mark.slow
def test_every_op_passes_on_every_memory_type(run):
    rows = run(
        f"{SINGLE_REPEAT}iters: 70\nmemory: [host, odp, implicit_odp, nic]\n"
        "pattern: [pingpong, stream]\ntransport: [rc, xrc]\n"
        "op: [send, send_imm, write, write_imm, read, fetch_add, cmp_swap]"
    ).assert_success()
    assert [row["status"] for row in rows] == ["ok"] * 112


def test_unsupported_feature_is_skipped_with_a_reason(run):
    reasons_by_keys = {
        "memory: odp": "no on-demand paging",
        "memory: nic": "no on-card memory",
        "timestamps: true": "no completion timestamps",
        "srq: true": "no SRQ",
        "inline: 102": "does not support 102 bytes of inline data",
        "rd_atomic: 255": "rd_atomic=255 exceeds",
        "mtu: 2048": "mtu=2048 exceeds emu0's limit of 1024",
        "memory: nic, relaxed_ordering: true": "relaxed_ordering applies to PCIe",
        "sl: 1, emulator: {profile: iwarp}": "sl has no effect",
        "pattern: stream, credits: false, emulator: {profile: iwarp}": "iWARP needs credits",
    }
    scenarios = "".join(f"  s{index}: {{{keys}}}\n" for index, keys in enumerate(reasons_by_keys))
    rows = run(f"defaults: {{emulator: {{profile: intel}}}}\nscenarios:\n{scenarios}").rows
    for row, reason in zip(rows, reasons_by_keys.values(), strict=True):
        assert (row["status"], reason in row["reason"]) == ("skipped", True), row["reason"]


def test_auto_inline_respects_the_device_limit(run):
    rows = run(
        f"{SINGLE_REPEAT}iters: 5\nsize: [96, 97]\nemulator: {{profile: broadcom}}"
    ).assert_success()
    assert [row["case"]["inline"] for row in rows] == [96, 0]


def test_transient_qp_creation_error_fails_instead_of_skipping(run):
    row = run("new_send: true\nsize: 8", env={"EMU0_FAIL": "ibv_create_qp:1"}).row
    assert (row["status"], "EIO" in row["reason"]) == ("failed", True)
