"""Checks that the DC and SRD benchmarks run. It does not assert speed."""

import pytest

from benchmarks import vendor_transports


@pytest.mark.slow
@pytest.mark.parametrize("stream", vendor_transports.STREAMS[1::2], ids=str)
def test_stream_is_compared_with_perftest(stream):
    row = vendor_transports.compare_stream(stream, message_count=2000, round_count=1)
    assert min(row.cost, row.peer_cost) > 0
