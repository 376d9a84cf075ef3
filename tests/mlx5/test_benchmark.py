"""Checks that the libmlx5 benchmarks run and choose their peers. It does not assert speed."""

import pytest

from benchmarks import mlx5
from benchmarks.loops import Stream


@pytest.mark.slow
def test_every_data_path_is_compared_with_perftest():
    rows = list(mlx5.compare_stream(Stream("read", "xrc"), message_count=2000, round_count=1))
    assert sum("its best" in row.peer for row in rows) >= len(mlx5.DATA_PATHS)
    assert all(row.cost > 0 and row.peer_cost > 0 for row in rows)


@pytest.mark.parametrize(
    ("name", "ratios"), [("ibv_post_send", [4, 3]), ("ibv_wr_*", [3]), ("another path", [3])]
)
def test_cheaper_perftest_api_is_always_a_peer(name, ratios):
    path = mlx5.DataPath(name, {}, 1, 1)
    rows = mlx5.compare_with_perftest("stream", "ns", path, 10, [40, 30], 1)
    assert [row.ratio for row in rows] == ratios
