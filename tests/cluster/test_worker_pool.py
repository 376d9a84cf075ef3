"""A WorkerPool that serves several runs, from several threads."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster.fake_launchers import write_script
from tests.support.processes import wait_until
from verbs_cffi.coordinator.run import Run
from verbs_cffi.coordinator.workers.launchers import CommandPrefix
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job

CLIENT = Host(name="client")
SHORT_CASE = Case(iters=10, repeat=1)


class Cancelled(BaseException):
    pass


@pytest.fixture
def pool():
    with WorkerPool() as pool:
        yield pool


@pytest.fixture
def server(tmp_path):
    """A host that appends the PID of each of its workers to the file `pids`."""
    script = write_script(tmp_path / "launch", f'echo $$ >>{tmp_path}/pids; exec "$@"')
    return Host(name="server", command=(str(script),))


def read_pids(directory):
    return list(map(int, (directory / "pids").read_text().split()))


def run_case(pool, hosts, case=SHORT_CASE, check_interrupt=lambda: None):
    job = Job(scenario="pool", requested={}, case=case, hosts=hosts)
    with pool.reserve_for_run(emulated=True, check_interrupt=check_interrupt):
        run = Run(pool, [job], checker=None)
        run.measure_job(job, lambda result: None)
    assert run.header.emulated
    (result,) = run.results
    return result


def assert_case_succeeds(pool, hosts):
    result = run_case(pool, hosts)
    assert result.status == "ok", result.reason


def test_worker_outlives_its_thread_and_serves_runs_with_other_hosts(pool, server, tmp_path):
    for client_name in ("a", "b"):
        with ThreadPoolExecutor() as executor:
            executor.submit(assert_case_succeeds, pool, (server, Host(name=client_name))).result()
    assert_case_succeeds(pool, (server, CLIENT))
    (pid,) = read_pids(tmp_path)
    pool.close()
    assert not Path(f"/proc/{pid}").exists()


def test_concurrent_runs_are_serialized(pool, server):
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(assert_case_succeeds, pool, (server, CLIENT)) for _ in range(3)]
    for future in futures:
        future.result()


def test_worker_killed_between_runs_is_restarted(pool, server, tmp_path):
    assert_case_succeeds(pool, (server, CLIENT))
    (pid,) = read_pids(tmp_path)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    assert_case_succeeds(pool, (server, CLIENT))
    assert len(read_pids(tmp_path)) == 2


def test_host_that_failed_to_start_is_retried_in_the_next_run(pool, tmp_path):
    script = write_script(tmp_path / "launch", "exit 1")
    hosts = Host(name="server", command=(str(script),)), CLIENT
    for _ in range(3):
        assert run_case(pool, hosts).status == "failed"
    write_script(script, 'exec "$@"')
    assert_case_succeeds(pool, hosts)


def test_cancelled_run_stops_its_traffic_and_leaves_the_pool_usable(pool, server, tmp_path):
    assert_case_succeeds(pool, (server, CLIENT))
    cancel_time = time.monotonic() + 0.5

    def check_interrupt():
        if time.monotonic() > cancel_time:
            raise Cancelled

    with pytest.raises(Cancelled):
        run_case(pool, (server, CLIENT), Case(duration=60.0), check_interrupt)
    # A worker that still echoed would spin for a minute, and never block.
    status_path = Path(f"/proc/{read_pids(tmp_path)[0]}/status")
    wait_until(lambda: not status_path.exists() or "State:\tS" in status_path.read_text(), 10)
    assert_case_succeeds(pool, (server, CLIENT))


def test_worker_stderr_reaches_only_the_callback(tmp_path, capfd):
    script = write_script(tmp_path / "launch", f'{sys.executable} "$@"; echo exiting >&2')
    hosts = Host(name="server", python=str(script)), CLIENT
    chunks = []
    for on_stderr in (None, chunks.append):
        with WorkerPool(on_stderr=on_stderr) as pool:
            assert_case_succeeds(pool, hosts)
    assert b"".join(chunks) == b"exiting\n"
    assert capfd.readouterr() == ("", "")


def test_start_timeout_is_independent_of_the_case_timeout(pool, monkeypatch):
    monkeypatch.setattr(CommandPrefix, "start_timeout", 0.1)
    unresponsive = Host(name="server", command=("sh", "-c", "exec sleep 600"))
    result = run_case(pool, (unresponsive, CLIENT), Case(timeout=1000.0))
    assert result.reason.startswith("server, in phase open: no handshake from the worker within")
