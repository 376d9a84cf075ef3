"""libmlx5 limits a send queue in 64-byte blocks, so max_qp_wr holds only for the smallest WQE."""

import pytest

pytestmark = pytest.mark.parametrize("link_layer", ["infiniband"])


def test_deep_queues_run_or_are_skipped_with_the_true_limit(run_on_mlx5):
    keys = "pattern: stream\nop: write\nsize: 64\niters: 10\nrepeat: 1\n"
    sweep = "new_send: [false, true]\ntx_depth: [16384, 32768]\ninline: [0, 64]\n"
    rows = run_on_mlx5(keys + sweep).assert_success()
    reason = "tx_depth=32768 exceeds mlx5_0's limit of 16384 for this case"
    for row in rows:
        if (row["case"]["tx_depth"], row["case"]["inline"]) == (32768, 64):
            assert row["status"] == "skipped"
            assert reason in row["reason"]
        else:
            assert row["status"] == "ok", row
    assert len(rows) == 8


def test_excessive_inline_size_is_the_reason_at_any_depth(run_on_mlx5):
    outcome = run_on_mlx5("pattern: stream\nsize: 1000\ninline: 1000\ntx_depth: [1, 16384]")
    assert len(outcome.rows) == 2
    for row in outcome.rows:
        assert "does not support 1000 bytes of inline data" in row["reason"]
