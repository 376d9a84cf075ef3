import json
from itertools import product

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from verbs_cffi.model.units import format_message_rate, format_rate, format_size, format_time
from verbs_cffi.scenario import ScenarioError
from verbs_cffi.scenario.quantities import read_quantity
from verbs_cffi.scenario.sweeps import KEYS

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)


@seeded
@given(st.integers(0, 1 << 20), st.integers(0, 40))
def test_sizes_round_trip(number, shift):
    assert read_quantity(format_size(number << shift), "bytes") == number << shift


@seeded
@given(st.integers(0, 10**12), st.integers(-15, 6))
def test_times_and_rates_round_trip(digits, exponent):
    value = float(f"{digits}e{exponent}")
    formatters = {"seconds": format_time, "bit/s": format_rate, "message/s": format_message_rate}
    for unit, format_value in formatters.items():
        assert float(read_quantity(format_value(value), unit)) == value


small_lists = st.lists(st.integers(1, 6), min_size=1, max_size=4)


@seeded
@given(small_lists, small_lists, small_lists, st.integers(1, 6), st.integers(1, 5))
def test_sweeps_are_the_product_minus_exclusions(
    load_text, sizes, depths, excluded_sizes, min_depth, step
):
    jobs = load_text(f"""
        size: {sizes}
        tx_depth: {depths}
        iters: 1..7 +{step}
        exclude: [{{size: {excluded_sizes}, tx_depth: {{min: {min_depth}}}, iters: {{min: 2}}}}]
    """)
    expected = [
        (size, depth, iters)
        for size, depth, iters in dict.fromkeys(product(sizes, depths, range(1, 8, step)))
        if not (size in excluded_sizes and depth >= min_depth and iters >= 2)
    ]
    assert [(job.case.size, job.case.tx_depth, job.case.iters) for job in jobs] == expected


@seeded
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=5))
def test_each_case_gets_the_limits_whose_bounds_contain_it(load_text, intervals):
    expect = [
        {"where": {"warmup": {"min": low, "max": low + width}}, "p50": {"max": f"{index}s"}}
        for index, (low, width) in enumerate(intervals)
    ]
    for job in load_text(json.dumps({"warmup": ["auto", "0..14 +1"], "expect": expect})):
        matching_indices = [
            i for i, (low, width) in enumerate(intervals) if 0 <= job.case.warmup - low <= width
        ]
        assert [limit.max for limit in job.limits] == matching_indices


FRAGMENTS = [
    *"0179.,_-+xek%:[]{}*&'! ",
    "..",
    "0x",
    "GiB",
    "bit/s",
    "/s",
    "us",
    "auto",
    "none",
    "²",
]
random_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
STRUCTURE = ["hosts", "defaults", "scenarios", "include", "exclude", "expect", "where", "min", "<<"]
names = st.sampled_from([*KEYS, "loss", "ssh", "env", "command", "n[1-2]"] + STRUCTURE * 4)
trees = st.recursive(
    random_texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


def assert_jobs_or_located_error(load_text, content, **options):
    try:
        jobs = load_text(content, **options)
    except ScenarioError as error:
        lines = str(error).splitlines()
    else:
        assert json.dumps([job.requested for job in jobs], allow_nan=False) != "[]"
        return
    assert all(line.startswith(("s.yaml:", "--set", "--only")) for line in lines)


@seeded
@given(names, random_texts)
def test_any_value_yields_jobs_or_an_error(load_text, name, text):
    assert_jobs_or_located_error(load_text, f"{name}: {text}")
    assert_jobs_or_located_error(load_text, "size: 1", only=[f"{name}={text}"])
    for path in (name, f"hosts.client.{name}", f"hosts.n[1{text}.{name}"):
        assert_jobs_or_located_error(load_text, "size: 1", overrides=[f"{path}={text}"])


@seeded
@given(st.dictionaries(names, trees, max_size=3))
def test_any_structure_yields_jobs_or_an_error(load_text, tree):
    assert_jobs_or_located_error(load_text, json.dumps(tree))
