"""Helpers for the child processes and servers that tests start."""

import contextlib
import os
import subprocess
import time

POLL_INTERVAL = 0.01


def get_output(completed):
    """Asserts that a `CompletedProcess` exited with status 0, and returns its stdout."""
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def wait_until(condition, timeout=60):
    """Polls `condition` until it returns true. Raises TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} is still false after timeout={timeout}s")
        time.sleep(POLL_INTERVAL)


def remove_sanitizer_preload(environment=os.environ):
    """Returns a copy of `environment` without LD_PRELOAD: system programs do not need ASan."""
    return {name: value for name, value in environment.items() if name != "LD_PRELOAD"}


@contextlib.contextmanager
def run_server(command, log_path):
    """Runs a server until the block exits. The kernel kills it if the test process exits first."""
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=remove_sanitizer_preload(),
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_server(is_ready, process, log_path):
    """Waits until `is_ready()`. On a timeout or an early exit, the error includes the log."""
    try:
        wait_until(lambda: process.poll() is not None or is_ready())
    except TimeoutError as error:
        raise RuntimeError(f"server start timed out; log:\n{log_path.read_text()}") from error
    if process.returncode is not None:
        raise RuntimeError(
            f"server exited with status {process.returncode}; log:\n{log_path.read_text()}"
        )
