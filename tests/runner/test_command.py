"""The run command: what it prints, what it records, and when it defaults to the emulator."""

import subprocess
import sys
from pathlib import Path

import pytest

import verbs_cffi
from tests.support.runs import RUNNER, read_record
from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.coordinator.planning.placement import is_emulated
from verbs_cffi.scenario import load_jobs

ROOT = Path(__file__).resolve().parents[2]
SHORT_RUN = "iters: 20\nrepeat: 1\nwarmup: 0\n"


@pytest.mark.native
def test_the_main_job_measures_xrc_and_says_emulated(tmp_path):
    argv = [*RUNNER, "scenarios/xrc_bw.yaml", "--device", "emu0", "-o", tmp_path / "run.jsonl"]
    outcome = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    header, rows = read_record(tmp_path / "run.jsonl")
    assert (header["format"], header["emulated"]) == (2, True)
    assert header["hosts"].keys() == {"server", "client"}
    assert {(row["status"], row["case"]["transport"]) for row in rows} == {("ok", "xrc")}
    assert len({row["id"] for row in rows}) == len(rows) > 10
    assert all(word in outcome.stdout for word in ("Mbit/s", "usec/iter", "emulated", "1MiB"))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("scenarios/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_scenario_runs(path, run):
    text = path.read_text()
    assert "?" in text.partition("\n\n")[0], "it opens with the question that it answers"
    options = ["--set=emulator.gpus=1"] if "cuda" in text else []
    outcome = run(text, "--set", "iters=3", "--set", "repeat=1", "--set", "expect=[]", *options)
    assert {"ok"} <= {row["status"] for row in outcome.rows} <= {"ok", "skipped"}
    if path.name != "fabric.yaml":  # it has a faulty host, and three iterations may not show it
        outcome.assert_success()


def test_set_and_only_change_the_run_and_a_dry_run_lists_it(run):
    text, options = SHORT_RUN + "size: [8, 16]", ["--set", "op=[send, read]", "--only", "size=16"]
    listed = run(text, *options, "--dry-run")
    assert (listed.status, listed.header) == (0, {})
    assert [line.split()[4:6] for line in listed.stdout.splitlines()] == [
        ["size=16", "op=send"],
        ["size=16", "op=read"],
    ]
    cases = [row["case"] for row in run(text, *options).assert_success()]
    assert [(case["size"], case["op"]) for case in cases] == [(16, "send"), (16, "read")]


def test_a_dry_run_reports_invalid_combinations(run):
    assert (
        "will be skipped: UD does not support op=read"
        in run("{transport: ud, op: read}", "--dry-run").stdout
    )


def test_bad_input_runs_nothing(run):
    outcome = run("size: 64\nrxdepth: 3\n")
    assert (outcome.status, outcome.stdout, outcome.header) == (2, "", {})
    assert "test.yaml:2:1" in outcome.stderr


def test_a_failed_case_loses_no_other_row(run):
    outcome = run(SHORT_RUN + "gid: [auto, 200, 0]")
    assert outcome.status == 1
    assert [row["status"] for row in outcome.rows] == ["ok", "failed", "ok"]
    assert (outcome.rows[1]["mbit_s"], outcome.rows[1]["usec_per_iter"]) == (None, None)


def test_a_run_in_which_all_is_skipped_does_not_pass(run):
    outcome = run("{transport: ud, op: write}")
    assert (outcome.status, outcome.row["status"]) == (1, "skipped")


def test_a_limit_that_one_size_misses_fails_the_run(run):
    outcome = run(
        SHORT_RUN + "size: [8, 64KiB]\nemulator: {rate: 1Gbit/s}\nexpect: [{latency: {max: 1ms}}]",
        "--set",
        "repeat=9",
    )
    assert (outcome.status, [bool(row["missed"]) for row in outcome.rows]) == (1, [False, True])


def test_an_id_depends_on_the_requested_keys_and_not_on_their_order_or_resolution(run):
    first = run("{size: 4k, pattern: stream, emulator: {rate: 1Gbit/s}, repeat: 1}").row
    second = run("{repeat: 1, pattern: stream, size: 4096, emulator: {rate: 9Gbit/s}}").row
    assert first["id"] == second["id"]
    assert first["case"]["iters"] != second["case"]["iters"]
    assert (
        len({row["id"] for row in run(SHORT_RUN + "emulator: {delay: [0, 1us]}").assert_success()})
        == 2
    )


@pytest.mark.slow
def test_a_slower_link_fails_against_a_baseline_after_its_retests(run, tmp_path, monkeypatch):
    text = "{pattern: stream, op: write, size: 64KiB, iters: 10, emulator: {rate: 1Gbit/s}}"
    run(text, "-o", "old.json").assert_success()
    monkeypatch.setattr("verbs_cffi.coordinator.run.RETEST_DELAYS", (0, 0))
    overrides = ["emulator.rate=100Mbit/s"]
    slow = verbs_cffi.run_scenarios(
        tmp_path / "test.yaml", baseline=tmp_path / "old.json", overrides=overrides, device="emu0"
    )
    assert (slow.outcome.exit_status, slow.results[0].verdict.kind) == (1, "slower")
    assert "  retests" in slow.render_view()


def test_a_run_without_a_device_does_not_affect_the_history(run):
    assert run(SHORT_RUN, "--history", "history", device="absent0").status == 1
    run(SHORT_RUN, "--history", "history").assert_success()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["-o", "csv:test.yaml"], "is an input"),
        (["--baseline", "old.json", "-o", "./old.json"], "is an input"),
        (["--baseline", ".", "-o", "old.jsonl"], "is an input"),
        (["--tag", "commit"], "expected KEY=VALUE"),
        (["--tag", "=abc"], "non-empty key"),
        (["--accept"], "needs --history"),
        (["--dry-run", "--set", "emulator.profile=mellanox"], "no profile 'mellanox'"),
        (["--set", "size=1k,2k"], "a sweep in brackets"),
        (["--set", "hosts={server: node-a}"], "as {ssh: node-a}"),
    ],
)
def test_invalid_input_is_reported_before_anything_runs(run, options, expected_message):
    outcome = run(SHORT_RUN, *options)
    assert (outcome.status, outcome.rows) == (2, [])
    assert expected_message in outcome.stderr


def test_a_mistyped_command_gets_a_suggestion():
    outcome = subprocess.run([*RUNNER, "repotr", "run.jsonl"], capture_output=True, text=True)
    assert outcome.returncode == 2
    assert "did you mean 'report'?" in outcome.stderr


def test_a_host_link_with_default_values_overrides_the_scenario_and_is_recorded(run):
    (row,) = run("""
        hosts: {server: {emulator: {loss: 0%, delay: 2us}}, client: {emulator: {loss: 0%}}}
        scenarios: {s: {transport: ud, iters: 100, repeat: 1, emulator: {loss: 50%}}}
    """).assert_success()
    assert (row["lost"], row["requested"]["emulator"]) == (0, {})
    assert ["delay: 2us" in endpoint["facts"]["emulated_link"] for endpoint in row["ends"]] == [
        True,
        False,
    ]


def load_yaml_jobs(tmp_path, text):
    (tmp_path / "jobs.yaml").write_text(text)
    return load_jobs([tmp_path / "jobs.yaml"])


@pytest.mark.parametrize(
    ("text", "is_gated", "devices", "emulated"),
    [
        ("size: 8", False, [], True),
        ("size: 8", False, ["mlx5_0"], False),
        ("size: 8", True, [], False),
        ("expect: [{bandwidth: {min: 1Gbit/s}}]", False, [], False),
        ("device: mlx5_0", False, [], False),
        ("hosts: {a: {ssh: a}, b: {}}", False, [], False),
        ("device: emu0", True, ["mlx5_0"], True),
        ("hosts: {a: {emulator: {rate: 1Gbit/s}}, b: {}}", True, ["mlx5_0"], True),
        ("size: 8", True, ["emu0"], True),
    ],
)
def test_the_emulator_is_the_default_only_where_that_is_safe(
    tmp_path, text, is_gated, devices, emulated
):
    assert is_emulated(load_yaml_jobs(tmp_path, text), is_gated, lambda: devices) == emulated


@pytest.mark.parametrize(
    "text",
    [
        "device: [emu0, mlx5_0]",
        "{device: mlx5_0, emulator: {loss: 1%}}",
        "scenarios: {a: {device: emu0}, b: {size: 8}}",
    ],
)
def test_emulated_and_real_never_share_a_record(tmp_path, text):
    with pytest.raises(SetupError, match="cannot mix emulated and real"):
        is_emulated(load_yaml_jobs(tmp_path, text), False, lambda: ["mlx5_0"])


def test_a_named_device_that_is_missing_fails(run):
    outcome = run(SHORT_RUN, device="absent0")
    assert (outcome.status, outcome.header["emulated"]) == (1, False)
    assert "no device is named absent0" in outcome.row["reason"]


def test_preloading_tabulate_leaves_the_real_metadata_module_importable():
    program = (
        "import sys; from verbs_cffi.cli.preload import preload_tabulate; preload_tabulate();"
        "print('tabulate' in sys.modules, 'importlib.metadata' in sys.modules);"
        "import importlib.metadata; print(importlib.metadata.version('tabulate')[0].isdigit())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["True", "False", "True"]
