"""Verdicts against a baseline and against a history, on synthetic runs with known changes."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from msgspec.structs import replace

from benchmarks import regression_simulation
from tests.results.nightly_runs import add_nightly_run, get_exit_status, get_verdict_kinds
from tests.support.record_factory import (
    format_day,
    make_endpoints,
    make_pingpong_result,
    make_record,
    make_stream_result,
    make_unmeasured_result,
    write_record,
)
from verbs_cffi.api.history_writer import HistoryWriter
from verbs_cffi.results.history import load_history
from verbs_cffi.results.outcome import get_row_effect
from verbs_cffi.results.record import RecordError, read, to_jsonl
from verbs_cffi.results.regression import MISSING_CASE_RUN_COUNT, RegressionChecker
from verbs_cffi.results.retest_policy import ISOLATED_NOTE, append_retest
from verbs_cffi.results.statistics import compute_critical_value


@pytest.fixture
def baseline_checker(tmp_path):
    def open_checker(*rows, case_count=1, **options):
        baseline = write_record(tmp_path / "old.jsonl", *rows)
        return RegressionChecker.open(
            baseline=baseline, emulated=False, case_count=case_count, **options
        )

    return open_checker


@pytest.fixture
def nightly_run(tmp_path):
    return partial(add_nightly_run, tmp_path)


def compare_row(checker, row):
    return checker.finalize_record(make_record(row)).results[0].verdict


@pytest.mark.parametrize(
    ("mbit_s", "kind"), [(1000, "same"), (975, "same"), (965, "slower"), (1040, "faster")]
)
def test_change_must_exceed_the_threshold(baseline_checker, mbit_s, kind):
    verdict = compare_row(baseline_checker(make_stream_result(1000)), make_stream_result(mbit_s))
    assert (verdict.kind, verdict.is_failure) == (kind, kind == "slower")
    assert verdict.change_percent == pytest.approx(mbit_s / 10 - 100)
    assert (verdict.reference, verdict.unit) == (pytest.approx(1000), "Mbit/s")


def test_threshold_is_configurable(baseline_checker):
    assert (
        compare_row(
            baseline_checker(make_stream_result(1000), threshold_percent=1), make_stream_result(980)
        ).kind
        == "slower"
    )
    assert (
        compare_row(
            baseline_checker(make_stream_result(1000), threshold_percent=10),
            make_stream_result(950),
        ).kind
        == "same"
    )
    with pytest.raises(RecordError, match="threshold"):
        baseline_checker(make_stream_result(), threshold_percent=float("nan"))


def test_a_longer_round_trip_is_slower(baseline_checker):
    verdict = compare_row(baseline_checker(make_pingpong_result(2.0)), make_pingpong_result(2.5))
    assert (verdict.kind, verdict.unit) == ("slower", "usec/iter")
    assert verdict.change_percent == pytest.approx(-20)


def test_latency_is_compared_under_an_offered_load(baseline_checker):
    def make_loaded_result(usec):
        rate = {"rate": {"amount": 1e9, "unit": "bit/s"}}
        return make_stream_result(1000, rate, latency_usec=make_pingpong_result(usec).latency_usec)

    assert (
        compare_row(baseline_checker(make_loaded_result(2)), make_loaded_result(4)).kind == "slower"
    )


def test_a_case_that_was_ok_fails_when_skipped_or_absent(baseline_checker):
    skipped_keys, absent_keys, new_keys, unmeasured_keys = ({"size": size} for size in (1, 2, 3, 4))
    never_measured = make_unmeasured_result("skipped", "no XRC", unmeasured_keys)
    checker = baseline_checker(
        make_stream_result(1, skipped_keys), make_stream_result(1, absent_keys), never_measured
    )
    run = make_record(
        make_unmeasured_result("skipped", "no XRC", skipped_keys),
        make_stream_result(1, new_keys),
        never_measured,
    )
    compared = checker.finalize_record(run)
    assert get_verdict_kinds(compared) == ["missing", "new", None, "missing"]
    assert list(map(get_row_effect, compared.results)) == ["failed", None, None, "failed"]
    assert compared.results[-1].requested == absent_keys
    assert checker.finalize_record(run, is_partial=True).results == compared.results[:-1]


def test_environment_changes_are_reported(baseline_checker):
    current = make_stream_result(
        ends=make_endpoints(firmware="22.41", active_mtu=1024, gid_type="RoCE v1", driver="x")
    )
    header = (
        baseline_checker(make_stream_result())
        .finalize_record(make_record(current, kernel="6.9.1", governor="powersave"))
        .header
    )
    assert header.compared_with == f"the run of {format_day(0)}"
    assert {change.removesuffix(" on client, server") for change in header.changes} == {
        "kernel 6.8.0 -> 6.9.1",
        "CPU governor performance -> powersave",
        "firmware 22.39.1002 -> 22.41",
        "driver mlx5_core -> x",
        "MTU 4096 -> 1024",
        "GID type RoCE v2 -> RoCE v1",
    }


@pytest.mark.parametrize("emulated", [True, False])
def test_emulated_and_real_are_never_compared(tmp_path, emulated):
    old = write_record(tmp_path / "old.jsonl", make_stream_result(), emulated=emulated)
    for source in ({"baseline": old}, {"history_directory": tmp_path}):
        with pytest.raises(RecordError, match="never compared"):
            RegressionChecker.open(**source, emulated=not emulated, case_count=1)


def test_baseline_without_measurements_is_rejected(baseline_checker):
    with pytest.raises(RecordError, match="no case was measured"):
        baseline_checker(make_unmeasured_result("failed", "timeout"))


def test_noise_is_estimated_from_run_to_run_differences(nightly_run):
    """Both cases have a small repeat stdev, but one has a large run-to-run stdev."""
    rng = random.Random(1)
    for _ in range(12):
        nightly_run(
            make_stream_result(rng.gauss(1000, 40), {"qps": 1}),
            make_stream_result(rng.gauss(1000, 2), {"qps": 2}),
        )
    assert get_verdict_kinds(
        nightly_run(make_stream_result(950, {"qps": 1}), make_stream_result(950, {"qps": 2}))
    ) == ["same", "slower"]


def test_a_step_is_traced_to_its_date_and_fails_until_accepted(nightly_run):
    for _ in range(8):
        nightly_run(make_stream_result(1000))
    for _ in range(12):
        (row,) = nightly_run(make_stream_result(900), kernel="6.9.1").results
        assert row.verdict.is_failure
    assert f"a step on {format_day(8)}, with kernel 6.8.0 -> 6.9.1" in row.verdict.detail
    assert row.verdict.since.startswith(format_day(8))
    assert not nightly_run(make_stream_result(900), accept=True).results[0].verdict.is_failure
    assert get_verdict_kinds(nightly_run(make_stream_result(900))) == ["same"]
    assert get_verdict_kinds(nightly_run(make_stream_result(850))) == ["slower"]


def test_drift_below_the_threshold_per_run_is_detected_and_dated(nightly_run):
    rng = random.Random(3)
    speeds = [1000] * 15 + [1000 - 2 * day_index for day_index in range(1, 21)]
    verdicts = [
        nightly_run(make_stream_result(rng.gauss(speed, 1))).results[0].verdict for speed in speeds
    ]
    assert not any(verdict.is_failure for verdict in verdicts[:25])
    assert verdicts[-1].is_failure
    assert "a drift since" in verdicts[-1].detail
    assert format_day(13) <= verdicts[-1].since[:10] <= format_day(17)


def test_outlier_run_neither_raises_the_reference_level_nor_hides_a_regression(nightly_run):
    for speed in (1000, 1001, 999, 1150, 1000, 1002, 998):
        nightly_run(make_stream_result(speed))
    assert get_verdict_kinds(nightly_run(make_stream_result(1000))) == ["same"]
    assert get_verdict_kinds(nightly_run(make_stream_result(940))) == ["slower"]


def test_removed_case_is_missing_for_a_fixed_run_count_or_until_accepted(nightly_run):
    kept, removed = make_stream_result(keys={"qps": 1}), make_stream_result(keys={"qps": 2})
    nightly_run(kept, removed)
    verdict_kinds = [
        get_verdict_kinds(nightly_run(kept)) for _ in range(MISSING_CASE_RUN_COUNT + 1)
    ]
    assert verdict_kinds == [["same", "missing"]] * MISSING_CASE_RUN_COUNT + [["same"]]
    nightly_run(kept, removed)
    nightly_run(kept, accept=True)
    assert get_verdict_kinds(nightly_run(kept)) == ["same"]


def test_concurrent_writers_lose_no_record(tmp_path):
    def write_and_read(index):
        checker = RegressionChecker.open(
            history_directory=tmp_path / "new" / "history", emulated=False, case_count=1
        )
        writer = HistoryWriter(checker.history_directory, print, is_live=False)
        writer.finish_record(make_record(make_stream_result(1000.0 + index)))
        return checker.history.warnings

    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(write_and_read, range(16)))
    paths = (tmp_path / "new" / "history").iterdir()
    assert sorted(read(path).results[0].mbit_s for path in paths) == list(range(1000, 1016))


def test_history_directory_may_contain_truncated_records_and_other_files(tmp_path):
    truncated = write_record(tmp_path / "cut.jsonl", make_stream_result(), make_pingpong_result())
    truncated.write_bytes(truncated.read_bytes()[:-100])
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "README").write_text("notes")
    history = load_history([tmp_path])
    assert [series.case_id for series in history.series] == ["bw"]
    assert history.warnings == [f"skipped {tmp_path}/empty.jsonl: the file is empty"]


def test_history_directory_that_cannot_be_created_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RecordError, match="cannot write to the history directory"):
        RegressionChecker.open(
            history_directory=tmp_path / "file" / "history", emulated=False, case_count=1
        )


@pytest.mark.parametrize(
    ("alpha", "degrees_of_freedom", "expected"),
    [(0.01, None, 2.326), (0.01, 4, 3.747), (0.0005, 3, 12.92), (0.0005, 9, 4.781)],
)
def test_critical_values_agree_with_the_tables_of_students_t(alpha, degrees_of_freedom, expected):
    assert compute_critical_value(alpha, degrees_of_freedom) == pytest.approx(expected, rel=0.02)


def append_retests(first, *retests):
    for retest in retests:
        first = append_retest(first, retest)
    return first


@pytest.mark.parametrize(
    ("speeds", "is_cpu_limited", "kind"),
    [
        ((22, 22, 95), False, "inconclusive"),
        ((22, 22, 43), False, "slower"),
        ((22, 95), False, "inconclusive"),
        ((22, 95), True, "same"),
        ((22, 22, 95), True, "inconclusive"),
    ],
)
def test_retest_never_replaces_the_first_measurement(nightly_run, speeds, is_cpu_limited, kind):
    nightly_run(make_stream_result(95))
    first = make_stream_result(speeds[0], is_cpu_limited=is_cpu_limited)
    (row,) = nightly_run(append_retests(first, *map(make_stream_result, speeds[1:]))).results
    assert row.verdict.kind == kind
    assert (row.mbit_s, *(retest.mbit_s for retest in row.retests)) == speeds
    (row,) = nightly_run(make_stream_result(95)).results
    assert (row.verdict.kind, row.verdict.reference) == ("same", pytest.approx(95))


def test_failed_retest_fails_the_row_although_the_next_is_fine(nightly_run):
    nightly_run(make_stream_result(95))
    failure = make_unmeasured_result("failed", "wrong data")
    run = nightly_run(append_retests(make_stream_result(22), failure, make_stream_result(95)))
    assert (get_exit_status(run), run.results[0].reason) == (1, "retest 1 failed: wrong data")


@pytest.mark.parametrize(
    ("old", "new", "kind"), [(0, 50, "slower"), (0, 1, "slower"), (1, 1.1, "same"), (1, 0, "same")]
)
def test_loss_is_compared(baseline_checker, old, new, kind):
    checker = baseline_checker(make_pingpong_result(loss_percent=old))
    verdict = compare_row(checker, make_pingpong_result(loss_percent=new))
    assert verdict.kind == kind
    assert (f"loss of {new}% against {old}%" in verdict.detail) == (kind == "slower")


@pytest.mark.parametrize("name", ["p50", "p99"])
def test_percentile_is_compared_although_the_mean_is_noisy(baseline_checker, name):
    old = make_pingpong_result(41, stdev=0.3)
    latency = replace(old.latency_usec, **{name: getattr(old.latency_usec, name) * 61 / 41})
    verdict = compare_row(baseline_checker(old), replace(old, latency_usec=latency))
    assert (verdict.kind, verdict.unit) == ("slower", f"usec {name}")


@pytest.mark.parametrize(("mbit_s", "status"), [(920, 0), (850, 3), (600, 1)])
def test_noise_excuses_at_most_10_percent(nightly_run, mbit_s, status):
    nightly_run(make_stream_result(1000, stdev=0.1))
    for _ in range(1 if status == 0 else 4):
        run = nightly_run(make_stream_result(mbit_s, stdev=0.1))
        assert get_exit_status(run) == status
        assert run.results[0].verdict.noise_percent == pytest.approx(10)


def test_steps_are_not_noise(nightly_run):
    statuses = [get_exit_status(nightly_run(make_stream_result(s))) for s in (2, 4, *[1] * 12)]
    assert statuses == [0, 0, *[1] * 12]


@pytest.mark.parametrize(
    ("speeds", "kind"),
    [
        ((1000, 1150, 1000), "same"),
        ((1000, 1250, 1000), "inconclusive"),
        ((*[1000] * 9, 1250, *[1000] * 12), "inconclusive"),
        ((1000, 1500, 800), "slower"),
        ((1000, 1500, 1200, 1200), "inconclusive"),
        ((*[1000] * 9, 1250, 1250, 1000), "slower"),
    ],
)
def test_second_run_confirms_an_improvement(nightly_run, speeds, kind):
    runs = [nightly_run(make_stream_result(speed)) for speed in speeds]
    assert get_verdict_kinds(runs[-1]) == [kind]


def test_uniform_slowdown_is_not_mistaken_for_noise_across_cases(baseline_checker):
    rng = random.Random(4)

    def make_rows(mean):
        return [make_stream_result(mean * rng.gauss(1, 0.01), {"qps": n}) for n in range(2, 32)]

    checker = baseline_checker(*make_rows(1000), case_count=30)
    assert set(get_verdict_kinds(checker.finalize_record(make_record(*make_rows(1000))))) == {
        "same"
    }
    run = checker.finalize_record(make_record(*make_rows(900)))
    assert set(get_verdict_kinds(run)) == {"slower"}


@pytest.mark.slow
def test_small_step_in_a_short_noisy_history_is_flagged_and_stays_flagged():
    outcomes = [regression_simulation.simulate_small_step(random.Random(n), 5) for n in range(8)]
    assert outcomes == [(True, True)] * 8


def test_slowdown_is_dated_after_a_dip_that_was_fixed(nightly_run):
    for speed in (*[1000] * 6, 500, 1000):
        nightly_run(make_stream_result(speed), tags={"switch": "1.0"})
    for _ in range(3):
        row = make_stream_result(940, ends=make_endpoints(firmware="22.41"))
        verdict = nightly_run(row, tags={"switch": "1.1"}).results[0].verdict
    assert verdict.detail.endswith(
        f"a step on {format_day(8)}, with firmware 22.39.1002 -> 22.41 on client, server;"
        " switch 1.0 -> 1.1"
    )


def test_format_1_history_is_compared_by_medians_and_then_carried_over(nightly_run):
    def make_row(median):
        return replace(make_stream_result(median), mbit_s=0.8 * median)

    for _ in range(3):
        nightly_run(make_stream_result(1000), record_format=1)
    kinds = [get_verdict_kinds(nightly_run(make_row(m)))[0] for m in (900, 1000, 1000, 900, 1000)]
    assert kinds == ["slower", "same", "same", "slower", "same"]
    stalled = replace(make_stream_result(1000), mbit_s=600)
    verdict = nightly_run(stalled).results[0].verdict
    assert (verdict.kind, verdict.reference) == ("slower", pytest.approx(800))


def test_cpu_limited_loss_with_retransmits_is_not_dismissed(nightly_run):
    nightly_run(make_stream_result(95))
    first = make_stream_result(22, is_cpu_limited=True, retransmits=40)
    assert get_exit_status(nightly_run(append_retests(first, make_stream_result(95)))) == 3


@pytest.mark.parametrize("topology", ["incast", "ring"])
def test_retest_in_isolation_neither_excuses_a_flow_nor_becomes_its_level(nightly_run, topology):
    def run_flow(mbit_s):
        first = make_stream_result(mbit_s, {"topology": topology}, is_cpu_limited=True)
        isolated = make_stream_result(100, notes=(ISOLATED_NOTE,))
        return get_verdict_kinds(nightly_run(append_retests(first, isolated)))[0]

    assert list(map(run_flow, (25, 25, 25, 12))) == ["new", "same", "same", "slower"]


@pytest.mark.parametrize("record_format", [1, 2])
def test_loss_in_a_record_that_was_never_compared_is_not_the_reference(tmp_path, record_format):
    for day_index, mbit_s in enumerate((1000, 800, 800)):
        record = make_record(make_stream_result(mbit_s), day_index=day_index)
        record = replace(record, header=replace(record.header, format=record_format))
        (tmp_path / f"{day_index}.jsonl").write_bytes(to_jsonl(record))
    assert get_exit_status(add_nightly_run(tmp_path, make_stream_result(800))) == 1


def test_drift_is_detected_although_hostnames_change_with_each_run(tmp_path):
    write_record(tmp_path / "first.jsonl", make_stream_result(1000), hostname="container0")

    def run_in_container(day_index, mbit_s, accept=False):
        checker = RegressionChecker.open(
            baseline=tmp_path,
            history_directory=tmp_path,
            emulated=False,
            case_count=1,
            accept=accept,
        )
        row, hostname = make_stream_result(mbit_s), f"container{day_index}"
        record = checker.finalize_record(make_record(row, day_index=day_index, hostname=hostname))
        HistoryWriter(tmp_path, print, is_live=False).finish_record(record)
        return get_exit_status(record)

    statuses = [run_in_container(day_index, 1000 * 0.98**day_index) for day_index in range(1, 12)]
    assert (statuses[0], bool(statuses[-1])) == (0, True)
    assert run_in_container(12, 800, accept=True) == run_in_container(13, 800) == 0


@pytest.mark.parametrize(
    ("stdev", "factor", "status"),
    [(0.001, 1.05, 0), (0.001, 1.15, 1), (0.04, 1.15, 3), (0.04, 1.6, 1)],
)
def test_noise_excuses_at_most_10_percent_of_p99(nightly_run, stdev, factor, status):
    def run_with_p99(factor):
        row = make_pingpong_result()
        latency = replace(row.latency_usec, p99=row.latency_usec.p99 * factor)
        return get_exit_status(nightly_run(replace(row, latency_usec=latency)))

    assert not any(run_with_p99(1 + step * stdev) for step in (0, -1, 1, 0, -1, 1, -1, 0, 1, 0))
    assert run_with_p99(factor) == status


def test_unpaced_emulator_has_a_dated_inconclusive_slowdown_but_a_definite_loss(nightly_run):
    def run_row(usec, loss_percent=0):
        row = make_pingpong_result(usec, {"device": "emu0"}, loss_percent=loss_percent)
        return nightly_run(row).results[0].verdict

    *_, verdict = map(run_row, (2, 2, 2, 2.4, 2.4))
    assert (verdict.kind, verdict.since[:10]) == ("inconclusive", format_day(3))
    assert run_row(2, loss_percent=20).kind == "slower"


def test_format_1_history_passes_after_a_fast_run_and_names_stalls_that_it_lacks(nightly_run):
    for speed in (1000, 1000, 1000, 1500):
        nightly_run(make_stream_result(speed), record_format=1)
    verdict = nightly_run(replace(make_stream_result(1000), mbit_s=600)).results[0].verdict
    assert verdict.kind == "same"
    assert "stalls put the total 40% below the median repeat" in verdict.detail


@pytest.mark.parametrize(
    ("usec", "p99_values", "kind"),
    [
        (2, (3.6, 3), "inconclusive"),
        (2, (3.6, 3.6), "slower"),
        (2, (6, 3), "inconclusive"),
        (2.4, (3.6, 3), "inconclusive"),
    ],
)
def test_retest_does_not_excuse_a_higher_p99(baseline_checker, usec, p99_values, kind):
    rows = (
        replace(row, latency_usec=replace(row.latency_usec, p99=p99))
        for row, p99 in zip(map(make_pingpong_result, (usec, 2)), p99_values, strict=True)
    )
    assert (
        compare_row(baseline_checker(make_pingpong_result(2)), append_retests(*rows)).kind == kind
    )
