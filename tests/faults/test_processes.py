"""Process-level faults: startup failures, signals and terminal hangups."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.faults.fault_run import kill_leaked_processes
from tests.support.processes import wait_until
from tests.support.runs import RUNNER, read_record

SHORT_THEN_LONG_SCENARIO = (
    "scenarios: {short_case: {iters: 5}, '[red]long_case': {duration: 600, timeout: 1}}"
)
SHORTEN_START_TIMEOUT = (
    "from verbs_cffi.coordinator.workers.launchers import Local; Local.start_timeout = 0.5"
)


@pytest.fixture
def start_runner(tmp_path):
    """Yields a function that starts a runner. Teardown asserts that no process leaked."""

    def start_runner(text, *prefix, runner=RUNNER, **options):
        (tmp_path / "s.yaml").write_text(text)
        command = [*prefix, *runner, "s.yaml", "--device", "emu0", "-o", "run.jsonl"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, **options)

    yield start_runner
    assert not kill_leaked_processes(tmp_path)


def read_statuses(directory):
    return [row["status"] for row in read_record(directory / "run.jsonl")[1]]


def read_line_count(directory):
    return (directory / "run.jsonl").read_text().count("\n")


def format_scenario(server, keys="iters: 5"):
    return f"hosts: {{server: {server}, client: {{}}}}\nscenarios: {{s: {{{keys}}}}}"


def read_terminal(master_fd, stop_marker):
    output = b""
    with suppress(OSError):  # EIO: the slave side is closed
        while (
            not (stop_marker and stop_marker in output)
            and select.select([master_fd], [], [], 60)[0]
        ):
            output += os.read(master_fd, 4096)
    return output.decode()


def test_progress_bar_shows_the_current_case_and_stdout_has_only_the_table(start_runner):
    master_fd, slave_fd = pty.openpty()
    runner = start_runner(SHORT_THEN_LONG_SCENARIO, stderr=slave_fd)
    os.close(slave_fd)
    terminal_output = read_terminal(master_fd, b"[red]long_case")
    runner.terminate()
    terminal_output += read_terminal(master_fd, None)
    table = runner.communicate()[0]
    os.close(master_fd)
    assert "0/2" in terminal_output
    assert "1/2" in terminal_output
    assert "Mbit/s" not in terminal_output
    assert terminal_output.rindex("\x1b[2K") > terminal_output.rindex(
        "[red]long_case"
    )  # the bar is erased
    assert "Mbit/s" in table
    assert not any(fragment in table for fragment in ("\x1b", "\r", "1/2", "interrupted by"))


def test_killed_passive_target_is_detected_without_a_sender_error(start_runner, tmp_path):
    runner = start_runner("{transport: uc, pattern: stream, op: write, duration: 600, warmup: 0}")
    wait_until((tmp_path / "run.jsonl").exists)
    time.sleep(0.3)
    server, _ = Path(f"/proc/{runner.pid}/task/{runner.pid}/children").read_text().split()
    os.kill(int(server), signal.SIGKILL)
    assert "killed by SIGKILL" in runner.communicate(timeout=10)[0]


def test_stderr_is_empty_without_a_terminal(run):
    assert run("iters: 5").stderr == ""


@pytest.mark.parametrize(("is_under_nohup", "status"), [(False, 129), (True, 143)])
def test_terminal_hangup_preserves_results(start_runner, is_under_nohup, status):
    master_fd, slave_fd = pty.openpty()
    prefix = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh"] if is_under_nohup else []
    runner = start_runner(SHORT_THEN_LONG_SCENARIO, *prefix, stderr=slave_fd)
    os.close(slave_fd)
    read_terminal(master_fd, b"long_case")
    os.close(master_fd)
    runner.send_signal(signal.SIGHUP)
    if is_under_nohup:
        runner.terminate()
    assert "short_case" in runner.communicate()[0]
    assert runner.returncode == status


@pytest.mark.slow
@pytest.mark.native
def test_suspending_the_runner_causes_no_worker_timeout(start_runner, tmp_path):
    """The samples of the pingpong exceed the capacity of the worker's stdout pipe."""
    runner = start_runner(
        "scenarios: {a: {iters: 5}, b: {duration: 1, interval: 10ms, timeout: 1}}"
    )
    wait_until(lambda: (tmp_path / "run.jsonl").exists() and read_line_count(tmp_path) > 3)
    runner.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    runner.send_signal(signal.SIGCONT)
    runner.communicate()
    assert (runner.returncode, read_statuses(tmp_path)) == (0, ["ok", "ok"])


def test_sigint_during_worker_launch_preserves_the_previous_record(start_runner, tmp_path):
    start_runner("iters: 5").communicate()
    previous_record = (tmp_path / "run.jsonl").read_text()
    runner = start_runner(format_scenario("{command: [sh, -c, 'touch started; sleep 600']}"))
    wait_until((tmp_path / "started").exists)
    runner.send_signal(signal.SIGINT)
    assert "Traceback" not in runner.communicate(timeout=20)[1]
    assert runner.returncode == 130
    assert (tmp_path / "run.jsonl").read_text() == previous_record


@pytest.mark.slow
def test_worker_stopped_at_startup_is_reported_by_host(start_runner, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\ntrap '' TERM; kill -STOP $$; sleep 600\n")
    python.chmod(0o755)
    runner = start_runner(
        format_scenario(f"{{python: {python}}}", "timeout: 0.1, op: read, size: [1, 2, 3]"),
        runner=[*RUNNER[:-1], f"{SHORTEN_START_TIMEOUT}; {RUNNER[-1]}"],
    )
    runner.communicate()
    rows = read_record(tmp_path / "run.jsonl")[1]
    assert (runner.returncode, len(rows)) == (1, 3)
    for row in rows:
        assert "server, in phase open: no handshake from the worker" in row["reason"]


def test_children_of_a_killed_launcher_are_terminated(start_runner):
    runner = start_runner(
        format_scenario("{command: [sh, -c, 'sleep 600 >&- 2>&- & kill -35 $$']}")
    )
    assert "killed by signal 35" in runner.communicate()[0]


def test_worker_that_exceeds_the_line_limit_is_terminated(start_runner):
    runner = start_runner(format_scenario("{command: [sh, -c, 'cat /dev/zero']}"))
    assert "a line longer than" in runner.communicate()[0]


@pytest.mark.parametrize(
    "line",
    [
        b"hello\n",
        b'{"serial":1,"request":{"type":"\xff"}}\n',
        b"[" * 99_999 + b"\n",
        b"x" * 40_000_000,
    ],
    ids=["text", "not UTF-8", "deeply nested", "too long"],
)
def test_worker_rejects_malformed_requests(line):
    command = [sys.executable, "-m", "verbs_cffi.worker"]
    completed = subprocess.run(command, input=line, capture_output=True)
    assert completed.returncode == 1
    assert completed.stderr.startswith(b"the worker cannot decode the coordinator's request")
