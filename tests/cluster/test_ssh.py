"""Workers started through a real sshd."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.fake_launchers import EnvironmentProbe, write_script
from tests.support.processes import run_server, wait_for_server, wait_until
from tests.support.runs import RUNNER
from tests.support.sshd import LOOPBACK, reserve_port
from verbs_cffi.coordinator.workers.launchers import get_launcher
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.host import Host

SMALL_SCENARIO = "scenarios: {small: {iters: 10, repeat: 1}}\n"


def format_scenario(server, client="{}"):
    return f"hosts:\n  server: {server}\n  client: {client}\n{SMALL_SCENARIO}"


def configure_ssh(sshd, directory, settings):
    """Returns an environment whose ssh reads `settings` before the sshd fixture's config."""
    config, wrapper = directory / "config", directory / "ssh"
    config.write_text(f"{settings}\n{sshd.config_path.read_text()}")
    command = shlex.join([shutil.which("ssh"), "-F", str(config)])
    write_script(wrapper, f'exec {command} "$@"')
    return {"PATH": f"{directory}:{os.environ['PATH']}"}


def test_host_range_runs_a_ring_with_one_login_per_host(run, sshd):
    scenario = 'hosts: {"node[01-03]": {ssh: "{name}"}}\n' + SMALL_SCENARIO
    login_count = sshd.read_log().count("Accepted publickey")
    outcome = run(scenario, "--set", "topology=ring", "--set", "size=[64, 128]", env=sshd.env)
    flows = ["node01 -> node02", "node02 -> node03", "node03 -> node01", "total"]
    assert [row["flow"] for row in outcome.assert_success()] == flows * 2
    assert (
        sshd.read_log().count("Accepted publickey") == login_count + 3
    )  # once per run, not per case


def test_jump_host_is_used_and_interactive_settings_are_overridden(run, sshd, tmp_path):
    config = "Host inner\n ProxyJump gateway\n RequestTTY force\n RemoteCommand tmux attach"
    login_count = sshd.read_log().count("Accepted publickey")
    run(format_scenario("{ssh: inner}"), env=configure_ssh(sshd, tmp_path, config)).assert_success()
    assert sshd.read_log().count("Accepted publickey") == login_count + 2


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ("unreachable", "Connection refused"),
        ("denied", "Permission denied"),
        ("unknown-key", "Host key verification failed"),
    ],
)
@pytest.mark.parametrize("is_jump_host", [False, True])
def test_failed_login_is_reported_without_a_prompt(run, sshd, tmp_path, host, cause, is_jump_host):
    askpass = write_script(tmp_path / "askpass", f"touch {tmp_path}/prompted")
    env = configure_ssh(sshd, tmp_path, f"Host inner\n ProxyJump {host}")
    env |= {"DISPLAY": ":0", "SSH_ASKPASS": str(askpass)}
    destination = "inner" if is_jump_host else host
    outcome = run(format_scenario(f"{{ssh: {destination}}}"), env=env)
    assert outcome.status == 1
    assert outcome.row["reason"].startswith("server, in phase open: ssh failed")
    assert cause in outcome.row["reason"]
    assert f"check that `ssh {destination}`" in outcome.row["reason"]
    assert not (tmp_path / "prompted").exists()


def test_login_output_is_ignored(run, sshd, tmp_path):
    login_output = (
        r"printf 'Welcome\n{\"not\": 1}\n\377\033[1mno line break'; echo quota exceeded >&2"
    )
    python = write_script(tmp_path / "python", f'{login_output}\nexec {sys.executable} "$@"')
    outcome = run(format_scenario(f"{{ssh: node, python: {python}}}"), env=sshd.env)
    assert outcome.assert_success()
    assert "Welcome" not in outcome.stdout + outcome.stderr


def test_python_path_is_quoted_and_env_is_in_no_argv(run, sshd, tmp_path):
    probe = EnvironmentProbe(tmp_path)
    shutil.copy(probe.host_keys["python"], sshd.directory / "my python")
    host = probe.host_keys | {"ssh": "node", "python": "~/my python"}
    run(format_scenario(json.dumps(host)), env=sshd.env).assert_success()
    probe.assert_environment_is_private()


def test_missing_package_and_missing_python_are_reported(run, sshd, tmp_path):
    isolated_python = write_script(tmp_path / "bare", f'exec {sys.executable} -I -S "$@"')
    outcome = run(
        format_scenario(
            f"{{ssh: node, python: {isolated_python}}}", "{ssh: node, python: /no/python}"
        )
        + "defaults: {loopback: [false, true]}",
        env=sshd.env,
    )
    missing_package_reason, missing_python_reason = (row["reason"] for row in outcome.rows)
    assert (
        f"server, in phase open: verbs-cffi is not installed for {isolated_python}"
        in missing_package_reason
    )
    assert "client, in phase open: /no/python was not found" in missing_python_reason
    assert "set python:" in missing_package_reason
    assert "set python:" in missing_python_reason


@pytest.mark.parametrize("name", ["-oProxyCommand=touch ran", "a;touch ran", "a$(touch ran)"])
def test_host_name_is_not_interpreted_as_an_option_or_command(run, sshd, tmp_path, name):
    outcome = run(
        f'hosts: {{"{name}": {{ssh: "{{name}}"}}, here: {{}}}}\n{SMALL_SCENARIO}', env=sshd.env
    )
    assert outcome.row["id"].startswith(f"small [here -> {name}]")
    # Newer versions of OpenSSH refuse such a name, and older ones use it as a host name.
    assert outcome.row["status"] == "ok" or "invalid characters" in outcome.row["reason"]
    assert not (tmp_path / "ran").exists()
    assert not (sshd.directory / "ran").exists()


def test_workers_exit_when_the_runner_is_killed(sshd, tmp_path):
    python = write_script(
        tmp_path / "python", f'echo $$ >>{tmp_path}/pids\nexec {sys.executable} "$@"'
    )
    scenario, record = tmp_path / "long.yaml", tmp_path / "long.jsonl"
    host = f"{{ssh: node, python: {python}}}"
    scenario.write_text(
        f"hosts: {{server: {host}, client: {host}}}\n"
        "scenarios: {short: {iters: 1}, long: {duration: 60s}}"
    )
    command = [*RUNNER, scenario, "--device", "emu0", "-o", record]
    with subprocess.Popen(command, env=sshd.env) as runner:
        try:
            wait_until(lambda: record.exists() and '"short' in record.read_text(), timeout=30)
        finally:
            runner.kill()
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 2
    wait_until(lambda: not any(Path("/proc", pid, "exe").exists() for pid in pids), timeout=30)


def test_keep_alive_is_enabled(sshd):
    _, *arguments = get_launcher(Host(name="a", ssh="a")).build_command(emulated=False).argv
    settings = subprocess.check_output(["ssh", "-G", *arguments], env=sshd.env, text=True)
    assert "serveraliveinterval 15\n" in settings


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "Host node*\n ProxyJump gateway"])
def test_login_refused_by_max_startups_is_retried(sshd, tmp_path, monkeypatch, settings):
    """A second sshd admits one login at a time, and an idle connection holds that slot at first."""
    config_path, log_path = tmp_path / "server_config", tmp_path / "log"
    with reserve_port() as port:
        config = (sshd.directory / "server_config").read_text().partition("\n")[2]
        config_path.write_text(f"ListenAddress {LOOPBACK}:{port}\n{config}MaxStartups 1\n")
        first_hop = "gateway" if settings else "*"
        env = configure_ssh(sshd, tmp_path, f"{settings}\nHost {first_hop}\n Port {port}")
        monkeypatch.setenv("PATH", env["PATH"])
        command = ["/usr/sbin/sshd", "-D", "-e", "-f", config_path]
        with run_server(command, log_path) as server:
            wait_for_server(lambda: "Server listening" in log_path.read_text(), server, log_path)
            idle_connection = socket.create_connection((LOOPBACK, port))
            with idle_connection, WorkerPool() as pool:
                assert idle_connection.recv(4) == b"SSH-"
                hosts = [Host(name=name, ssh=name, env={"A": "1"}) for name in ("node1", "node2")]
                workers = pool.launch_workers(hosts)
                wait_until(lambda: "MaxStartups" in log_path.read_text(), timeout=30)
                idle_connection.close()
                assert pool.wait_for_handshakes(workers) == []
    assert any("MaxStartups" in worker.retried_failure for worker in workers)
