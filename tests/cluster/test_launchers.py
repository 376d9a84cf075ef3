"""Command prefixes, start failures and version mismatches."""

import json
import os
import sys

import pytest

from tests.cluster.fake_launchers import EnvironmentProbe, write_script
from verbs_cffi import __version__
from verbs_cffi.coordinator.workers.launchers import LAUNCHERS
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.host import LAUNCHER_KEYS, Host
from verbs_cffi.model.protocol import PROTOCOL

SECRET = "s3cr3t-Value"


def format_scenario(*command):
    server = json.dumps({"command": list(map(str, command))})
    return f"hosts: {{server: {server}, client: {{}}}}\nscenarios: {{small: {{iters: 10}}}}"


def test_prefix_arguments_precede_the_worker_argv(run, tmp_path):
    exec_in = write_script(tmp_path / "exec-in", 'printf "%s\\n" "$@" >argv; shift 2; exec "$@"')
    run(format_scenario(exec_in, "pod of {name}; x", "--")).assert_success()
    argv = (tmp_path / "argv").read_text().splitlines()
    assert argv[:5] == ["pod of server; x", "--", sys.executable, "-m", "verbs_cffi.worker"]


def test_output_before_the_handshake_is_ignored(run):
    run(
        format_scenario("sh", "-c", 'seq 50000; printf "> "; seq 50000 >&2; exec "$@"', "sh")
    ).assert_success()


@pytest.mark.parametrize(("protocol", "version"), [(PROTOCOL + 1, __version__), (PROTOCOL, "0.0")])
def test_version_mismatch_reports_both_versions(run, protocol, version):
    handshake = json.dumps({"verbs_worker": protocol, "version": version, "added_later": 1})
    outcome = run(format_scenario("sh", "-c", f"echo '{handshake}'; cat"))
    assert outcome.status == 1
    assert outcome.row["reason"] == (
        f"server, in phase open: the worker is verbs-cffi {version} with protocol {protocol}, and"
        f" the runner {__version__} with protocol {PROTOCOL}; install one version"
    )


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["no-such-launcher"], "cannot run no-such-launcher: No such file or directory"),
        (
            ["sh", "-c", "echo no such pod >&2; echo command terminated >&2; exit 3"],
            "exited with status 3 as it started (no such pod; command terminated)",
        ),
    ],
)
def test_start_failure_includes_the_launcher_stderr(run, command, reason):
    outcome = run(format_scenario(*command))
    assert outcome.status == 1
    assert reason in outcome.row["reason"]


def test_hosts_start_concurrently(run, tmp_path):
    """Each launcher waits until all three have started."""
    wait_for_all = 'touch "up.$1"; shift; until [ "$(ls up.* | wc -l)" = 3 ]; do sleep 0.02; done'
    barrier = write_script(tmp_path / "barrier", f'{wait_for_all}\nexec "$@"')
    hosts = f'hosts: {{"n[1-3]": {{command: [{barrier}, "{{name}}"]}}}}\n'
    assert len(run(hosts + "scenarios: {all: {topology: ring, iters: 1}}").assert_success()) == 4


def test_every_launcher_key_has_a_launcher():
    assert LAUNCHERS.keys() == {None, *LAUNCHER_KEYS}


@pytest.mark.slow
def test_local_start_may_take_longer_than_the_case_timeout(run, tmp_path):
    python = write_script(tmp_path / "python", f'sleep 4; exec {sys.executable} "$@"')
    hosts = f"hosts: {{server: {{python: {python}}}, client: {{}}}}\n"
    run(hosts + "scenarios: {small: {iters: 10, timeout: 2s}}").assert_success()


@pytest.mark.parametrize("command", [["env"], ["sh", "-c", 'exec sh -c "$*"', "sh"]])
def test_env_is_set_before_the_interpreter_starts_and_is_in_no_argv(run, tmp_path, command):
    """The second prefix joins its arguments without quoting, as ssh does."""
    probe = EnvironmentProbe(tmp_path)
    server = {"command": command, **probe.host_keys}
    run(json.dumps({"hosts": {"server": server, "client": {}}, "iters": 10})).assert_success()
    probe.assert_environment_is_private()


@pytest.mark.parametrize(
    ("command", "python_script"),
    [
        (["sh", "-xc", '"$@"; exit 3', "sh"], 'set -x; test "$TOKEN" = a; echo "bad $TOKEN" >&2'),
        (["sh", "-c", 'echo "bad ${1#*=}" >&2; exit 3', "sh", f"--key={SECRET}2"], ""),
        (["sh", "-xc", f"K={SECRET}3; echo bad $K >&2; exit 3"], ""),
    ],
)
def test_start_failure_omits_env_values_and_launcher_arguments(
    run, tmp_path, command, python_script
):
    python = write_script(tmp_path / "python", python_script)
    server = {"command": command, "python": str(python), "env": {"TOKEN": SECRET + "1"}}
    outcome = run(json.dumps({"hosts": {"server": server, "client": {}}}))
    assert outcome.row["reason"].endswith("exited with status 3 as it started (bad ***)")
    assert SECRET not in repr(outcome)


def test_machine_identity_is_independent_of_the_hostname():
    """`cloned` has this machine's hostname, but another kernel."""
    unshare = ("unshare", "--map-root-user")
    cloned = {"verbs_worker": PROTOCOL, "version": __version__, "boot_id": "another"}
    cloned["metadata"] = {"hostname": os.uname().nodename}
    commands = {
        "local": (),
        "renamed": (*unshare, "--uts", "sh", "-c", 'hostname pod; exec "$@"', "sh"),
        "isolated": (*unshare, "--net"),
        "cloned": ("sh", "-c", f"echo '{json.dumps(cloned)}'; cat"),
    }
    with WorkerPool() as pool:
        workers = pool.launch_workers(Host(name=n, command=c) for n, c in commands.items())
        assert pool.wait_for_handshakes(workers) == []
    local, *others = workers
    assert [worker.hostname == local.hostname for worker in others] == [False, True, True]
    assert [worker.machine_id == local.machine_id for worker in others] == [True, True, False]
    assert [worker.network_id == local.network_id for worker in others] == [True, False, False]
