import pytest

from tests.faults import soak


@pytest.mark.slow
def test_many_cases_leak_no_memory_or_descriptors(tmp_path):
    early_usage, final_usage = soak.measure_usage(tmp_path, 500)
    assert not list(soak.find_leaks(early_usage, final_usage, 500))
