"""A real sshd on loopback, with private keys and configuration. It does not use ~/.ssh.

With `env=sshd.env`, `ssh` connects to it under any host name, except these:
- `unreachable` is a closed port;
- `denied` uses a client key that is not in the authorized keys file;
- `unknown-key` has a host key that is not in known_hosts.
"""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import run_server, wait_for_server

LOOPBACK = "127.0.0.1"

SERVER_CONFIG = """\
ListenAddress {address}:{port}
HostKey "{directory}/host_key"
AuthorizedKeysFile "{directory}/user_key.pub"
AuthenticationMethods publickey
PidFile none
StrictModes no
PermitUserRC no
MaxStartups 200
SetEnv {variables}
"""

# The default key exchange is post-quantum, and takes seconds in a guest.
CLIENT_CONFIG = """\
Host denied
    IdentityFile "{directory}/host_key"
Host * !denied
    IdentityFile "{directory}/user_key"
Host unknown-key
    HostKeyAlias unknown-key
Host *
    HostName {address}
    Port {port}
    HostKeyAlias test-server
    UserKnownHostsFile "{directory}/known_hosts"
    GlobalKnownHostsFile /dev/null
    IdentitiesOnly yes
    IdentityAgent none
    UpdateHostKeys no
    KexAlgorithms curve25519-sha256
"""


def write_ssh_files(directory, address, port, variables):
    """Writes keys, `server_config` and `client_config`. Sets `variables` in SSH sessions."""
    for key in ("host_key", "user_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", key, "-f", directory / key]
        subprocess.run(keygen, check=True)
    (directory / "known_hosts").write_text(
        f"test-server {(directory / 'host_key.pub').read_text()}"
    )
    settings = {"directory": directory, "address": address, "port": port}
    assignments = " ".join(shlex.quote(f"{name}={value}") for name, value in variables.items())
    (directory / "server_config").write_text(
        SERVER_CONFIG.format(variables=assignments, **settings)
    )
    (directory / "client_config").write_text(CLIENT_CONFIG.format(**settings))


@dataclass(frozen=True)
class SshServer:
    directory: Path

    @property
    def config_path(self):
        return self.directory / "client_config"

    @property
    def env(self):
        """Environment in which `ssh` runs the system client with `config_path`."""
        return os.environ | {"PATH": f"{self.directory / 'bin'}:{os.environ['PATH']}"}

    def read_log(self):
        return (self.directory / "log").read_text()


def write_ssh_wrapper(server):
    wrapper = server.directory / "bin" / "ssh"
    wrapper.parent.mkdir()
    command = shlex.join([shutil.which("ssh"), "-F", str(server.config_path)])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o755)


def build_session_variables(home):
    """Selects this interpreter and source tree; HOME=`home` excludes the user's rc files."""
    inherited = ("PYTHONPATH", "PYTHONMALLOC", "LD_PRELOAD", "ASAN_OPTIONS", "UBSAN_OPTIONS")
    variables = {name: os.environ[name] for name in inherited if name in os.environ}
    return variables | {"HOME": home, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}


@contextlib.contextmanager
def reserve_port():
    """Binds a port that refuses connections until a server with SO_REUSEADDR listens on it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, 0))
        yield reservation.getsockname()[1]


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    server = SshServer(tmp_path_factory.mktemp("sshd"))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # sshd requires it when run as root
    with reserve_port() as port, reserve_port() as closed_port:
        write_ssh_files(server.directory, LOOPBACK, port, build_session_variables(server.directory))
        config = server.config_path.read_text()
        server.config_path.write_text(f"Host unreachable\n    Port {closed_port}\n{config}")
        write_ssh_wrapper(server)
        command = ["/usr/sbin/sshd", "-D", "-e", "-f", server.directory / "server_config"]
        log_path = server.directory / "log"
        with run_server(command, log_path) as process:
            wait_for_server(lambda: "Server listening" in server.read_log(), process, log_path)
            yield server
