"""Packet loss is counted exactly, never hangs a case, and never inflates a metric."""

import pytest

from tests.faults.oracle import find_row_violations

pytestmark = pytest.mark.native

# The loss seed is derived from the host name; sender40 drops message 1000 and 9 earlier ones.
LAST_MESSAGE_LOST_SCENARIO = """
hosts: {receiver: {}, sender40: {}}
scenarios:
  lossy: {transport: ud, pattern: stream, size: 1000, warmup: 0, repeat: 1, emulator: {loss: 1%}}
"""


@pytest.mark.parametrize("keys", ["events=false", "events=true", "post_list=7", "rx_depth=1"])
def test_stream_completes_with_exact_counts_if_its_last_message_is_lost(run, keys):
    (row,) = run(LAST_MESSAGE_LOST_SCENARIO, "--set", "iters=1000", "--set", keys).assert_success()
    assert (row["messages"], row["lost"], row["bytes"]) == (1000, 10, 990_000)
    assert row["loss_percent"] == 1
    assert row["mbit_s"] == pytest.approx(990_000 * 8 / row["seconds"] / 1e6)


def test_seed_drops_nine_messages_before_the_last(run):
    assert run(LAST_MESSAGE_LOST_SCENARIO, "--set", "iters=999").row["lost"] == 9


def test_total_loss_fails_the_case_without_metrics(run):
    outcome = run("""
        defaults: {iters: 10, timeout: 50ms, emulator: {loss: 100%}, pattern: [stream, pingpong]}
        scenarios:
          unreliable: {transport: uc, op: [write, write_imm]}
          datagrams: {transport: ud}
          reliable: {op: [write, send], qp_timeout: [0, 8]}
    """)
    assert outcome.status == 1
    for row in outcome.rows:
        assert (row["status"], list(find_row_violations(row, {}))) == ("failed", []), row["id"]
        assert ", in phase " in row["reason"]


def test_uc_write_stream_reports_only_the_offered_rate(run):
    outcome = run("{transport: uc, op: write, pattern: stream, iters: 500, emulator: {loss: 10%}}")
    (row,) = outcome.assert_success()
    assert (row["mbit_s"], row["bytes"], row["lost"]) == (None, None, None)
    assert row["offered_mbit_s"] > 0
    assert "offered" in outcome.stdout
    assert "write_imm" in outcome.stdout


def test_lost_rounds_are_counted_and_excluded_from_latency(run):
    rows = run("""
        size: [1, 64]
        iters: 2000
        repeat: 1
        warmup: 10
        emulator: {loss: 1%}
        include: [{transport: ud}, {transport: ud, events: true}, {transport: uc, op: write}]
    """).assert_success()
    for row in rows:
        assert 15 < row["lost"] < 70  # 1% loss in each direction: about 2% of 2000 rounds
        assert row["latency_usec"]["count"] == 2000 - row["lost"]
        assert row["bytes"] == 2 * (2000 - row["lost"]) * row["case"]["size"]
        # The timeout for a lost ping is at least 1 ms, and counts in the time.
        answered_seconds = row["latency_usec"]["mean"] * row["latency_usec"]["count"] / 1e6
        assert row["seconds"] >= answered_seconds + row["lost"] * 1e-3 * 0.9


def test_counts_are_exact_with_coprime_depths_and_batch_sizes(run):
    rows = run("""
        pattern: stream
        transport: [rc, ud, xrc]
        size: 65
        iters: [1, 1009]
        qps: 3
        repeat: 2
        warmup: 5
        verify: every
        include:
          - {tx_depth: 17, rx_depth: 19, post_list: 7, cq_mod: 5}
          - {tx_depth: 7, rx_depth: 23, post_list: 7, cq_mod: 6, srq: true, new_send: true}
          - {tx_depth: 13, rx_depth: 13, cq_mod: 13, threads: 2}
    """).assert_success()
    assert len(rows) == 18
    for row in rows:
        messages = 2 * 3 * row["requested"]["iters"]
        assert (row["status"], row["messages"], row["bytes"]) == ("ok", messages, 65 * messages)


def test_one_cq_event_drains_all_completions(run):
    """post_list=500 generates many more completions than one poll returns."""
    rows = run("""
        {pattern: stream, events: true, transport: [rc, ud], size: 8, iters: 1501, repeat: 2,
         post_list: 500, cq_mod: 1, tx_depth: 500, bidirectional: [false, true], warmup: 0}
    """).assert_success()
    assert [(row["messages"], row["lost"]) for row in rows] == [(2 * 1501, 0), (2 * 3002, 0)] * 2


def test_event_pingpong_sleeps_despite_unpolled_send_completions(run):
    (row,) = run("""
        {transport: ud, events: true, cq_mod: 1, iters: 20, repeat: 1, warmup: 1,
         emulator: {profile: nvidia-ib, delay: 5ms}}
    """).assert_success()
    for cpu in (endpoint["cpu"] for endpoint in row["ends"]):
        assert cpu["user_seconds"] + cpu["system_seconds"] < 0.2 * cpu["wall_seconds"]


def test_uc_write_target_reports_link_down(run):
    row = run("""
        hosts: {server: {env: {EMU0_LINK_LIFE_NS: 100000000}}, client: {}}
        scenarios: {s: {transport: uc, pattern: stream, op: write, duration: 600, warmup: 0}}
    """).row
    assert row["reason"].startswith("server, in phase measure: emu0 reports PORT_ERR")


def test_loss_limit_applies_to_every_repeat(run):
    outcome = run("""
        {transport: ud, pattern: stream, iters: 1000, repeat: 9, warmup: 0,
         emulator: {loss: 0.05%}, expect: [{loss: {max: 0}}]}
    """)
    lost = [repeat["lost"] for repeat in outcome.row["repeats"]]
    assert min(lost) == 0 < max(lost)
    assert (outcome.status, outcome.row["loss_percent"]) == (1, pytest.approx(sum(lost) / 90))
