"""The remaining time in the progress bar."""

from math import inf

import pytest

from verbs_cffi.api.plan import load_jobs
from verbs_cffi.cli.progress import TimeEstimator, get_planned_seconds


def test_planned_time_is_the_duration_of_all_repeats():
    sources = [{}, {"duration": "2s"}, {"duration": "2s", "repeat": 3}, {"duration": "forever"}]
    assert list(map(get_planned_seconds, load_jobs(sources))) == [0, 2, 6, inf]


@pytest.mark.parametrize(
    ("planned_seconds", "progress", "expected"),
    [
        ([0, 0], (0, 0, 5), None),
        ([60, 60], (0, 0, 15), 105),
        ([0, 0, 0, 0], (2, 4, 0.5), 3.5),
        ([10, 60], (1, 11, 100), 0),
        ([1, inf], (1, 1, 100), inf),
        ([1], (1, 1, 0), None),
    ],
)
def test_remaining_time_uses_durations_and_finished_cases(planned_seconds, progress, expected):
    assert TimeEstimator(planned_seconds).estimate_remaining(*progress) == expected
