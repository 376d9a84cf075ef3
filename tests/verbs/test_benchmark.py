"""Checks that the bindings benchmark runs and every loop completes. It does not assert speed."""

import pytest

from benchmarks import bindings
from benchmarks.programs import NULL_DEVICE


@pytest.mark.slow
def test_every_library_is_measured_in_every_shape():
    costs = bindings.measure_libraries(message_count=200, round_count=1)
    assert any(shape.startswith("batches") for shape in costs)
    for row in costs.values():
        assert row.keys() == {*bindings.POLL_METHODS, *bindings.PEER_LIBRARIES}
        assert min(row.values()) > 0


def test_ratio_is_relative_to_the_faster_library(monkeypatch):
    row = {"pyverbs": 900, "ibverbs": 150, "poll_ids": 50, "poll": 100}
    monkeypatch.setattr(bindings, "measure_libraries", lambda **_: {"batches of 8": row})
    assert [
        (comparison.ratio, comparison.is_met)
        for comparison in bindings.compare_bindings(NULL_DEVICE)
    ] == [(3, True), (1.5, False)]
