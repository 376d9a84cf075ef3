"""Which rows form a series, and how `verbs-runner accept` changes one."""

import re
import shlex
from functools import partial

import pytest
from msgspec.structs import replace

from tests.results.nightly_runs import add_nightly_run, get_exit_status, get_verdict_kinds
from tests.support.record_factory import make_endpoints, make_stream_result, make_unmeasured_result
from verbs_cffi.cli import accept, report
from verbs_cffi.results.regression import MISSING_CASE_RUN_COUNT


@pytest.fixture
def nightly_run(tmp_path):
    return partial(add_nightly_run, tmp_path)


def make_sized_rows(*speeds):
    return [make_stream_result(speed, {"size": 1024 << n}) for n, speed in enumerate(speeds)]


def run_suggested_command(text):
    command = shlex.split(re.search("run `(.*?)`", text)[1])
    assert command[:2] == ["verbs-runner", "accept"]
    assert accept.main(command[2:]) == 0


@pytest.mark.parametrize(
    "keys", [{"device": "mlx5_0"}, {"duration": 0.05}, {"repeat": 3}, {"transport": "rc"}]
)
def test_key_that_does_not_change_what_is_measured_keeps_the_series(nightly_run, keys):
    nightly_run(make_stream_result(1000))
    assert get_verdict_kinds(nightly_run(make_stream_result(500, keys))) == ["slower"]
    assert get_verdict_kinds(nightly_run(make_stream_result(1000))) == ["same"]


def test_swept_length_key_separates_series_also_in_a_filtered_run(nightly_run):
    short, long = make_stream_result(500, {"iters": 10}), make_stream_result(1000, {"iters": 1000})
    nightly_run(short)
    assert get_verdict_kinds(nightly_run(short, long)) == ["same", "new"]
    assert get_verdict_kinds(nightly_run(short, is_filtered=True)) == ["same"]
    assert get_verdict_kinds(nightly_run(short, replace(long, mbit_s=500))) == ["same", "slower"]


@pytest.mark.parametrize(("hostname", "device"), [("b", "mlx5_0"), ("a", "mlx5_1")])
def test_jobs_on_other_hosts_or_devices_have_their_own_series(nightly_run, hostname, device):
    def run_job(mbit_s, hostname="a", device="mlx5_0"):
        row = make_stream_result(mbit_s, {"device": device}, ends=make_endpoints(device=device))
        return get_verdict_kinds(nightly_run(row, hostname=hostname))

    assert run_job(1000) == run_job(50, hostname, device) == ["new"]
    assert run_job(1000) == run_job(50, hostname, device) == ["same"]
    assert run_job(900) == ["slower"]


@pytest.mark.parametrize("other_port", [{"device": "mlx5_1"}, {"ib_port": 2}])
def test_port_that_the_automatic_choice_left_is_missing(nightly_run, other_port):
    nightly_run(make_stream_result())
    for kind in ("new", "same"):
        run = nightly_run(make_stream_result(ends=make_endpoints(**other_port)))
        assert get_verdict_kinds(run) == [kind, "missing"]


def test_renamed_scenario_fails_until_it_inherits_the_series(nightly_run):
    nightly_run(make_stream_result(1000))
    for _ in range(2):
        run = nightly_run(make_stream_result(500, scenario="new name"))
        assert get_exit_status(run) == 1
    run_suggested_command(run.header.not_compared)
    assert get_verdict_kinds(nightly_run(make_stream_result(500, scenario="new name"))) == [
        "slower"
    ]
    assert get_exit_status(nightly_run(make_stream_result(1000, scenario="new name"))) == 0


def test_replaced_host_inherits_its_flows(nightly_run):
    def run_flows(*targets, mbit_s=1000):
        rows = (
            make_stream_result(mbit_s, flow=f"a -> {host}", ends=make_endpoints(host, "a"))
            for host in targets
        )
        return nightly_run(*rows)

    run_flows("b", "c")
    run = run_flows("b", "d")
    assert get_verdict_kinds(run) == ["same", "new", "missing"]
    assert "--inherit=c=d" in run.results[-1].verdict.detail
    run_suggested_command(run.results[-1].verdict.detail)
    assert get_verdict_kinds(run_flows("b", "d")) == ["same", "same"]


def test_unreadable_history_fails_until_accepted(nightly_run, tmp_path):
    (tmp_path / "old.jsonl").write_text("corrupt")
    for _ in range(2):
        assert "old.jsonl: not a record" in nightly_run(make_stream_result()).header.not_compared
    assert get_exit_status(nightly_run(make_stream_result(), accept=True)) == 0
    assert get_verdict_kinds(nightly_run(make_stream_result())) == ["same"]


@pytest.mark.parametrize("status", ["failed", "skipped"])
def test_accepting_an_unmeasured_case_keeps_its_reference(nightly_run, status):
    nightly_run(make_stream_result(1000))
    nightly_run(make_unmeasured_result(status, "the link is down"), accept=True)
    assert get_verdict_kinds(nightly_run(make_stream_result(500))) == ["slower"]


def test_partial_row_never_becomes_the_reference(nightly_run):
    nightly_run(make_stream_result(1000))
    nightly_run(make_stream_result(500, partial=True), accept=True)
    assert get_verdict_kinds(nightly_run(make_stream_result(500))) == ["slower"]


def test_removed_case_is_missing_after_filtered_runs_with_its_last_settings(nightly_run):
    kept, removed = make_sized_rows(1000, 1000)
    nightly_run(kept, removed)
    nightly_run(kept, replace(removed, case=removed.case | {"mtu": 1024}))
    for _ in range(MISSING_CASE_RUN_COUNT):
        nightly_run(kept, is_filtered=True)
    row = nightly_run(kept).results[-1]
    assert (row.verdict.kind, row.case["mtu"]) == ("missing", 1024)


def test_accept_works_offline_for_some_cases_or_all(nightly_run, tmp_path, capsys):
    for _ in range(2):
        nightly_run(*make_sized_rows(1000, 1000, 1000))
    slow_rows = make_sized_rows(500, 500)
    nightly_run(*slow_rows)
    assert accept.main([str(tmp_path), "-m", "new cable", "--only", "size=2KiB"]) == 0
    assert report.main([str(tmp_path), "-o", "html:" + str(tmp_path / "trend")]) == 0
    assert "accepted: new cable" in (tmp_path / "trend").read_text()
    assert get_verdict_kinds(nightly_run(*slow_rows)) == ["slower", "same", "missing"]
    assert accept.main([str(tmp_path), "-m", "new switch"]) == 0
    assert get_verdict_kinds(nightly_run(*slow_rows)) == ["same", "same"]
    assert get_verdict_kinds(nightly_run(*make_sized_rows(400, 500))) == ["slower", "same"]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--only", "size=3"], "matches no case"), (["--inherit", "a=b"], "matches no pair")],
)
def test_accept_rejects_a_selection_that_matches_nothing(
    nightly_run, tmp_path, capsys, options, message
):
    nightly_run(make_stream_result())
    assert accept.main([str(tmp_path), "-m", "reason", *options]) == 2
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    "change", [{"gpu": "0000:5e:00.0"}, {"gpu_registration": "peermem"}, {"memory": "rocm"}]
)
def test_other_gpu_or_registration_is_another_series_and_fails_the_run(nightly_run, change):
    def make_gpu_row(mbit_s, **changed_facts):
        facts = {"memory": "cuda", "gpu": "0000:3b:00.0", "gpu_registration": "dmabuf"}
        server, client = make_endpoints()
        server = replace(server, facts=server.facts | facts | changed_facts)
        return replace(make_stream_result(mbit_s), ends=(server, client))

    nightly_run(make_gpu_row(1000))
    assert get_verdict_kinds(nightly_run(make_gpu_row(1000))) == ["same"]
    record = nightly_run(make_gpu_row(500, **change))
    assert (get_verdict_kinds(record), get_exit_status(record)) == (["new", "missing"], 1)
    assert "cuda/0000:3b:00.0/dmabuf" in str(record.results[1])
