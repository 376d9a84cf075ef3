"""Tests of the sshd fixture and its special host names."""

import subprocess

import pytest


def run_ssh(sshd, host, command, **options):
    argv = ["ssh", "-o", "BatchMode=yes", host, command]
    return subprocess.run(argv, env=sshd.env, capture_output=True, text=True, **options)


def test_session_forwards_stdin_stdout_and_status(sshd):
    completed = run_ssh(sshd, "node-a", 'cat; echo "$HOME"; exit 3', input="hello\n")
    assert (completed.returncode, completed.stdout, completed.stderr) == (
        3,
        f"hello\n{sshd.directory}\n",
        "",
    )


@pytest.mark.parametrize(
    ("host", "expected_error"),
    [
        ("unreachable", "Connection refused"),
        ("denied", "Permission denied"),
        ("unknown-key", "Host key verification failed"),
    ],
)
def test_each_failing_host_reports_its_error(sshd, host, expected_error):
    completed = run_ssh(sshd, host, "true")
    assert completed.returncode == 255
    assert expected_error in completed.stderr
