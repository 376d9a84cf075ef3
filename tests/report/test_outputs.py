"""`-o`: early validation, incremental writes, and preservation of earlier measurements."""

import os
import re
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests.support.record_factory import (
    make_pingpong_result,
    make_record,
    make_stream_result,
    make_unmeasured_result,
    write_record,
)
from tests.support.runs import RUNNER
from verbs_cffi.cli import console
from verbs_cffi.cli.outputs import OutputError, OutputSet
from verbs_cffi.results.record import UNFINISHED, read

FAILED = make_unmeasured_result("failed", "the port is down")
PRELUDE = """
import os, resource, signal, sys
from msgspec.structs import replace
from tests.support.record_factory import make_record, make_stream_result
from verbs_cffi.cli.outputs import OutputSet
from verbs_cffi.cli.report import publish_record
from verbs_cffi.results.history import History
run = make_record(*(make_stream_result(keys={"size": size}) for size in range(1, 6)))
outputs = OutputSet(sys.argv[1:])
outputs.append_header(replace(run.header, incomplete="killed", case_count=5))
def add_results():
    for row in run.results:
        outputs.append_result(row)
def finish_run():
    sys.exit(not publish_record(run, History(), outputs, print_table=True))
"""


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def write_outputs(specs, *rows):
    outputs, run = OutputSet(specs), make_record(*rows)
    outputs.append_header(replace(run.header, incomplete=UNFINISHED))
    for row in rows:
        outputs.append_result(row)
    outputs.write_record(run)
    return run


def run_script(script, *specs, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    process = subprocess.run([sys.executable, "-B", "-c", PRELUDE + script, *specs], **options)
    assert "Traceback" not in process.stderr
    assert "Exception" not in process.stderr
    return process


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["nowhere/run.jsonl"], "cannot write nowhere/run.jsonl: No such file"),
        (["json:."], "Is a directory"),
        (["/proc/run.csv"], "cannot write /proc/run.csv"),
        (["scenario.yaml"], "extension selects no format"),
        (["excel:run.xlsx"], "unknown format 'excel'"),
        (["csv:"], "file name is missing"),
        (["run.json", "bencher:./run.json"], "more than one -o"),
    ],
)
def test_invalid_output_is_rejected_before_measuring(tmp_path, specs, message):
    with pytest.raises(OutputError, match=message):
        OutputSet(specs)
    assert not any(tmp_path.iterdir())


def test_both_encodings_contain_the_run_and_leave_no_temporary_file(tmp_path):
    run = write_outputs(["run.jsonl", "run.JSON"], FAILED, make_pingpong_result())
    assert read("run.jsonl") == read("run.JSON") == run
    assert len(list(tmp_path.iterdir())) == 2


def test_jsonl_is_replaced_by_the_finalized_record():
    outputs, finalized = OutputSet(["run.jsonl"]), make_record(make_stream_result(2.0), FAILED)
    outputs.append_header(finalized.header)
    outputs.append_result(make_stream_result(1.0))
    outputs.write_record(finalized)
    assert read("run.jsonl") == finalized


def test_finished_rows_survive_sigkill(tmp_path):
    write_record(tmp_path / "run.jsonl", make_pingpong_result())
    process = run_script("add_results(); os.kill(os.getpid(), signal.SIGKILL)", "run.jsonl")
    assert process.returncode == -signal.SIGKILL
    assert [row.case["size"] for row in read("run.jsonl").results] == [1, 2, 3, 4, 5]
    assert read("run.jsonl").header.incomplete
    (backup_path,) = tmp_path.glob("run.*.jsonl")
    assert read(backup_path) == make_record(make_pingpong_result())


def test_a_killed_run_leaves_no_earlier_view_that_passed(tmp_path):
    write_outputs(["run.xml", "run.md"], make_stream_result())
    OutputSet(["run.xml", "run.md"]).invalidate_views(replace(make_record().header, incomplete="x"))
    assert '<failure type="incomplete"' in (tmp_path / "run.xml").read_text()
    assert (tmp_path / "run.md").read_text().startswith("## RDMA benchmarks: incomplete")


@pytest.mark.parametrize("name", ["base/run.jsonl", "base/new.json", "link/run.jsonl"])
def test_a_record_in_an_input_directory_is_refused(tmp_path, name):
    (tmp_path / "base").mkdir()
    (tmp_path / "link").symlink_to("base")
    write_record(tmp_path / "base/run.jsonl", make_stream_result())
    with pytest.raises(OutputError, match="is an input"):
        OutputSet([name], inputs=["base"])
    OutputSet(["base/report.html"], inputs=["base"])


def test_a_fifo_without_a_reader_is_refused(monkeypatch):
    monkeypatch.setattr("verbs_cffi.cli.output_files.FIFO_OPEN_TIMEOUT", 0.01)
    os.mkfifo("run.jsonl")
    with pytest.raises(OutputError, match="has no reader"):
        OutputSet(["run.jsonl"])


def test_sigterm_ends_a_write_to_a_fifo_that_is_not_read():
    os.mkfifo("fifo")
    reader = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)
    script = """
from verbs_cffi.cli import signals
signals.WRITE_TIMEOUT = 0.05
signals.install_handlers()
os.kill(os.getpid(), signal.SIGTERM)
run = make_record(*(make_stream_result(keys={"size": size}) for size in range(1, 600)))
finish_run()
"""
    process = run_script(script, "json:fifo", "run.json")
    os.close(reader)
    assert "cannot write fifo: the reader of the pipe has stopped reading" in process.stderr
    assert len(read("run.json").results) == 599


def test_messages_and_worker_output_cannot_control_the_terminal(capfd):
    console.print_error("a\x1b[2J\x9b\rb")
    console.forward_stderr("µ\x1b[2J\n".encode())
    assert capfd.readouterr().err == "a\\x1b[2J\\x9b\\rb\nµ\\x1b[2J\n"


@pytest.mark.parametrize("name", ["run.jsonl", "run.json"])
@pytest.mark.parametrize("rows", [(), (FAILED,)])
def test_a_run_that_measured_nothing_keeps_the_earlier_record(name, rows, capsys):
    earlier = write_outputs([name], make_stream_result())
    write_outputs([name], *rows)
    assert read(name) == earlier
    assert "is unchanged" in capsys.readouterr().err


def test_view_of_a_failed_run_replaces_the_earlier_view(tmp_path):
    write_outputs(["run.xml"], make_stream_result())
    write_outputs(["run.xml"], FAILED)
    assert "the port is down" in (tmp_path / "run.xml").read_text()


def test_symlink_and_permissions_are_preserved(tmp_path):
    write_record(tmp_path / "real.jsonl", make_pingpong_result()).chmod(0o600)
    (tmp_path / "link.jsonl").symlink_to("real.jsonl")
    assert write_outputs(["link.jsonl"], make_stream_result()) == read("real.jsonl")
    assert (tmp_path / "real.jsonl").stat().st_mode & 0o777 == 0o600


def test_enospc_preserves_other_outputs_and_saves_a_fallback_record(tmp_path):
    process = run_script("add_results(); finish_run()", "jsonl:/dev/full", "run.csv")
    assert process.returncode == 1
    assert "cannot write /dev/full: No space left on device" in process.stderr
    assert len(read(re.search(r"saved as (\S+)", process.stderr)[1]).results) == 5
    assert len((tmp_path / "run.csv").read_text().splitlines()) == 6
    assert process.stdout.count("8000.0") == 5


SET_FILE_SIZE_LIMIT = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))\n"


def test_write_failure_during_the_run_leaves_a_readable_record(tmp_path):
    process = run_script(
        SET_FILE_SIZE_LIMIT.format(8000) + "add_results(); finish_run()", "run.jsonl"
    )
    assert process.returncode == 1
    assert 1 <= len(read("run.jsonl").results) < 5
    assert process.stdout.count("8000.0") == 5
    assert [path.name for path in tmp_path.iterdir()] == ["run.jsonl"]


def test_failed_write_is_retried_after_the_run():
    process = run_script(
        f"{SET_FILE_SIZE_LIMIT.format(8000)}add_results()\n{SET_FILE_SIZE_LIMIT.format(-1)}finish_run()",
        "run.jsonl",
    )
    assert process.returncode == 0
    assert len(read("run.jsonl").results) == 5


def test_broken_stdout_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    process = run_script("add_results(); finish_run()", "run.json", stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, "")
    assert len(read("run.json").results) == 5


def test_a_closed_stdout_loses_no_row():
    process = run_script("add_results(); finish_run()", "run.jsonl", preexec_fn=lambda: os.close(1))
    assert process.returncode == 0
    assert len(read("run.jsonl").results) == 5


def test_enospc_on_stdout_is_reported():
    with open("/dev/full", "w") as full_device:  # noqa: PTH123
        process = run_script("add_results(); finish_run()", "run.json", stdout=full_device)
    assert process.returncode == 1
    assert "No space left" in process.stderr
    assert len(read("run.json").results) == 5


@pytest.mark.parametrize("arguments", [["schema"], ["from-perftest", "ib_write_bw"]])
def test_other_commands_report_enospc_on_stdout(arguments):
    with open("/dev/full", "w") as device:  # noqa: PTH123
        process = subprocess.run([*RUNNER, *arguments], stdout=device, stderr=subprocess.PIPE)
    assert process.returncode == 1
    assert process.stderr.startswith(b"cannot write to stdout: No space left on device\n")


def test_table_is_printed_to_an_ascii_terminal():
    process = run_script(
        "add_results(); finish_run()", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert process.stdout.count("8000.0") == 5


@pytest.mark.parametrize("spec", ["jsonl:-", "json:/dev/stdout"])
def test_record_on_stdout_suppresses_the_table(tmp_path, spec):
    (tmp_path / "piped").write_text(run_script("add_results(); finish_run()", spec).stdout)
    assert len(read("piped").results) == 5
