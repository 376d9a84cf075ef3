"""`interval`, `duration: forever`, and the keys that a scenario sweeps."""

import math

import msgspec
import pytest

from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Limit


def test_forever_has_a_default_interval_and_round_trips_through_json(load_text):
    (job,) = load_text("duration: forever")
    assert (job.case.duration_seconds, job.case.interval_seconds) == (math.inf, 5)
    assert msgspec.json.decode(msgspec.json.encode(job.case), type=Case) == job.case
    assert job.requested == {"duration": "forever"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("interval: 1s", "interval requires duration"),
        ("duration: forever\niters: 5", "keep one"),
        ("duration: forever\nrepeat: 2", "remove repeat: 2"),
        ("duration: forever\ntopology: all_pairs", "first round of all_pairs"),
        ("duration: forever\nsize: [1, 2]", "the cases after it cannot run"),
        ("scenarios: {a: {duration: forever}, b: }", "the cases after it cannot run"),
    ],
)
def test_conflict_is_rejected(load_error, text, message):
    assert message in load_error(text)


def test_forever_is_accepted_as_the_last_selected_case(load_text):
    assert len(load_text("duration: [1s, forever]")) == 2
    assert len(load_text("duration: forever\nsize: [1, 2]", only=["size=1"])) == 1


def test_override_drops_the_keys_that_it_supersedes(load_text):
    (job,) = load_text("duration: forever\ninterval: 2", overrides=["iters=5"])
    assert job.requested == {"iters": 5}
    (job,) = load_text("iters: 5\nrepeat: 3", overrides=["duration=forever"])
    assert job.requested == {"duration": "forever"}


def test_swept_keys_are_independent_of_the_filter(load_text):
    text = "size: [1, 2]\nrepeat: [3]\nqps: [1, 2]\ninclude: [{iters: 5}, {}]"
    jobs = load_text(text, only=["size=1"], overrides=["qps=4"])
    assert {job.swept_keys for job in jobs} == {frozenset({"size", "iters"})}


def test_soak_limits_are_in_base_units(load_text):
    text = "expect: {stall: {max: 50ms}, retransmits: {max: 0}, link_rate: {min: 400Gbit/s}}"
    assert load_text(text)[0].limits == (
        Limit(metric="stall", max=0.05),
        Limit(metric="retransmits", max=0),
        Limit(metric="link_rate", min=4e11),
    )
