"""Launchers build the command that starts a host's worker, and diagnose a failed start.

To add one, implement `Launcher` and add its key to `LAUNCHERS` and `model.host.LAUNCHER_KEYS`.
"""

import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Final, NamedTuple, Protocol

lazy from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet  # type: ignore[import-untyped]

import verbs_cffi
from verbs_cffi import emulator
from verbs_cffi.model.host import Host
lazy from verbs_cffi.coordinator.workers.multiplexer import build_relay_argv
lazy from verbs_cffi.coordinator.workers.slurm_gpus import build_gpu_options

# With -m, sys.path[0] is the current directory, which may contain another copy of the package.
_LOCAL_BOOTSTRAP: Final = "import sys; sys.path[0] = sys.argv[1]; import verbs_cffi.worker.__main__"
_MAX_QUOTED_LINES: Final = 3
"""Each launcher and jump host appends its own line to stderr after the line with the cause."""

_SSH_ERROR_STATUS: Final = 255
# The user's ssh configuration applies, except for the settings intended for interactive logins.
_SSH_OPTIONS: Final = (
    "BatchMode=yes",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ConnectTimeout=10",
    # A host that waits for its turn sends nothing, and firewalls drop idle connections.
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
)
# sshd closes a connection past MaxStartups before authentication. The peer is UNKNOWN behind a jump
# host, where ssh prints this line after any failure, so only the jump host's own line counts.
_SSH_DROPPED_CONNECTION: Final = r"Connection (closed|reset) by (?!UNKNOWN)\S+ port "
_SRUN_OPTIONS: Final = (
    *("--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
    "--propagate=NONE",  # the login node's locked-memory limit is often far below a node's
    "--unbuffered",
)
# A task or node that fails must not end the other tasks, whatever KillOnBadExit and WaitTime are.
_SRUN_GROUP_OPTIONS: Final = ("--label", "--no-kill", "--kill-on-bad-exit=0", "--wait=0")
# srun reads these as options. They describe the whole job or its MPI tasks, so they would request
# more than one node has, limit or bind the step's CPUs, GPUs and memory, or redirect its stdio.
_SRUN_OPTION_VARIABLES: Final = re.compile(
    r"(SLURM|SRUN)_(CPUS_PER_\w+|TRES_PER_TASK|NTASKS_PER_\w+|EXACT|EXCLUSIVE|HINT"
    r"|THREADS_PER_CORE|GPUS|GPUS_PER_\w+|GRES|GRES_FLAGS|MEM_PER_\w+|(CPU|GPU|MEM|TRES)_BIND\w*"
    r"|DISTRIBUTION|DIST_PLANESIZE|ARBITRARY_NODELIST|BCAST|SRUN_MULTI"
    r"|LABELIO|STD(IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR)"
)
_PORTS_PER_SRUN: Final = 4
"""For a step of up to 48 nodes."""
_MAX_UNGROUPED_HOSTS: Final = 16
_MAX_HOSTS_PER_STEP: Final = 32
"""srun sends its stdin to every node of the step, so this bounds the amplification."""


class Command(NamedTuple):
    argv: list[str]
    env: dict[str, str] | None = None
    """None inherits the coordinator's environment."""
    stdin: bytes = b""
    """Written at the launch. Nothing else may be written before the handshake."""


class GroupWorker(NamedTuple):
    node: str
    argv: list[str]


class GroupCommand(NamedTuple):
    """Starts the workers of several hosts. `multiplexer.py` specifies the command's stdio."""

    command: Command
    workers: dict[int, GroupWorker]
    """Keyed by host index."""


class Launcher(Protocol):
    """Starts the worker of one host."""

    start_timeout: float
    """Seconds from the launch until the handshake. Independent of the case's `timeout`."""

    def __init__(self, host: Host) -> None: ...

    def build_command(self, emulated: bool) -> Command:
        """Returns a command whose stdin and stdout are those of the worker."""

    def describe_start_failure(self, status: int, stderr_lines: Sequence[str]) -> str:
        """Returns the cause and the remedy, for a command that exited before the handshake."""

    def is_transient_failure(self, stderr_lines: Sequence[str]) -> bool:
        """Whether a command that exited before the handshake should be retried after a delay."""
        return False

    @staticmethod
    def build_group_commands(hosts: Mapping[int, Host], emulated: bool) -> Iterator[GroupCommand]:
        """`hosts` start together, and are keyed by index. Those in no group use `build_command`."""
        return iter(())


class Local(Launcher):
    start_timeout = 40.0
    """Allows for a Python on a cold network file system, or a heavily loaded machine."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def build_command(self, emulated: bool) -> Command:
        env = os.environ | self._host.env
        if self._host.python:
            return Command([_expand_python(self._host), *_build_python_arguments(emulated)], env)
        argv = [sys.executable, "-c", _LOCAL_BOOTSTRAP, str(Path(verbs_cffi.__file__).parents[1])]
        return Command(argv, emulator.build_preload_environment(env) if emulated else env)

    def describe_start_failure(self, status: int, stderr_lines: Sequence[str]) -> str:
        return _describe_worker_failure(self._host, status, stderr_lines)


class Ssh(Launcher):
    start_timeout = 40.0
    """Allows for ConnectTimeout, a slow login, and a Python on a network file system."""

    def __init__(self, host: Host) -> None:
        assert host.ssh
        self._host, self._destination = host, host.ssh

    def build_command(self, emulated: bool) -> Command:
        remote_argv = [
            *_build_env_prefix(self._host),
            _quote_remote_path(_get_python(self._host)),
            *_build_python_arguments(emulated),
        ]
        options = [f"-o{option}" for option in _SSH_OPTIONS]
        # The ssh for a jump host inherits no options, and without a terminal it runs SSH_ASKPASS.
        env = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}
        argv = ["ssh", "-T", "-x", *options, "--", self._destination, " ".join(remote_argv)]
        return Command(argv, env, _build_env_script(self._host))

    def is_transient_failure(self, stderr_lines: Sequence[str]) -> bool:
        return bool(_find_last_match(_SSH_DROPPED_CONNECTION, stderr_lines))

    def describe_start_failure(self, status: int, stderr_lines: Sequence[str]) -> str:
        if status != _SSH_ERROR_STATUS:
            return _describe_worker_failure(self._host, status, stderr_lines)
        if self.is_transient_failure(stderr_lines):
            return (
                f"sshd closed the connection ({_summarize_stderr(stderr_lines)}); check its"
                " MaxStartups and its log"
            )
        return _describe_python_failure(self._host, stderr_lines) or (
            f"ssh failed ({_summarize_stderr(stderr_lines)}); check that"
            f" `ssh {shlex.quote(self._destination)}` needs no prompt"
        )


class Slurm(Launcher):
    start_timeout = 60.0
    """A busy slurmctld delays the creation of a job step."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def build_command(self, emulated: bool) -> Command:
        node, argv = _build_slurm_worker(self._host, emulated)
        return _build_srun_command([node], argv)._replace(stdin=_build_env_script(self._host))

    @staticmethod
    def build_group_commands(hosts: Mapping[int, Host], emulated: bool) -> Iterator[GroupCommand]:
        """Shares steps, because each srun occupies ports of SrunPortRange."""
        if len(hosts) <= _MAX_UNGROUPED_HOSTS:
            return
        indices_by_node = sorted(hosts, key=lambda index: str(hosts[index].slurm))
        for indices in batched(indices_by_node, _MAX_HOSTS_PER_STEP, strict=False):
            workers = {index: _build_slurm_worker(hosts[index], emulated) for index in indices}
            nodes = sorted({worker.node for worker in workers.values()})
            interpreters = [sys.executable, *(_expand_python(hosts[index]) for index in indices)]
            argv = build_relay_argv("SLURMD_NODENAME", list(dict.fromkeys(interpreters)))
            yield GroupCommand(_build_srun_command(nodes, argv, _SRUN_GROUP_OPTIONS), workers)

    def describe_start_failure(self, status: int, stderr_lines: Sequence[str]) -> str:
        if cause := _find_last_match("all ports in range .* exhausted", stderr_lines):
            return (
                f"srun has no free port ({cause}); SrunPortRange must hold {_PORTS_PER_SRUN} ports"
                f" for each host, or for each {_MAX_HOSTS_PER_STEP} if more than"
                f" {_MAX_UNGROUPED_HOSTS} start together, so widen it or start the hosts with ssh:"
            )
        if not _find_last_match("srun: error: Unable to", stderr_lines):
            return _describe_worker_failure(self._host, status, stderr_lines)
        return _describe_python_failure(self._host, stderr_lines) or (
            f"srun failed ({_summarize_stderr(stderr_lines)}); check that {self._host.slurm} is up,"
            " and in the current allocation"
        )


class CommandPrefix(Launcher):
    start_timeout = 40.0
    """The prefix may log in to another machine or start a container."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def build_command(self, emulated: bool) -> Command:
        worker_argv = _build_worker_argv(self._host, _get_python(self._host), emulated)
        return Command([*self._host.command, *worker_argv], stdin=_build_env_script(self._host))

    def describe_start_failure(self, status: int, stderr_lines: Sequence[str]) -> str:
        return _describe_worker_failure(self._host, status, stderr_lines)


LAUNCHERS: Final[dict[str | None, type[Launcher]]] = {
    None: Local,
    "ssh": Ssh,
    "slurm": Slurm,
    "command": CommandPrefix,
}
"""Keyed by `Host.launcher_key`."""


def get_launcher(host: Host) -> Launcher:
    return LAUNCHERS[host.launcher_key](host)


def build_group_commands(hosts: Sequence[Host], emulated: bool) -> Iterator[GroupCommand]:
    for key, launcher in LAUNCHERS.items():
        selected = {index: host for index, host in enumerate(hosts) if host.launcher_key == key}
        yield from launcher.build_group_commands(selected, emulated)


def get_slurm_nodes() -> list[str]:
    """Returns the nodes of the current allocation, or an empty list outside one."""
    return list(NodeSet(os.environ.get("SLURM_JOB_NODELIST", ""), resolver=RESOLVER_NOGROUP))


def describe_exit(status: int) -> str:
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    return f"exited with status {status}"


def _build_slurm_worker(host: Host, emulated: bool) -> GroupWorker:
    assert host.slurm
    return GroupWorker(host.slurm, _build_worker_argv(host, _expand_python(host), emulated))


def _build_srun_command(nodes: list[str], argv: list[str], options: Sequence[str] = ()) -> Command:
    """Runs `argv` once on each node."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not _SRUN_OPTION_VARIABLES.fullmatch(name)
    }
    gpu_options = build_gpu_options(nodes)
    layout = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    return Command(["srun", *_SRUN_OPTIONS, *options, *gpu_options, *layout, "--", *argv], env)


def _build_worker_argv(host: Host, python: str, emulated: bool) -> list[str]:
    return [*_build_env_prefix(host), python, *_build_python_arguments(emulated)]


def _build_env_prefix(host: Host) -> list[str]:
    """Returns a shell that reads `_build_env_script` from stdin; any user can read an argv."""
    return ["sh", "-s", "--"] if host.env else []


def _build_env_script(host: Host) -> bytes:
    """Sets `env` before the interpreter starts, so that LD_LIBRARY_PATH and PYTHONPATH apply."""
    if not host.env:
        return b""
    assignments = shlex.join(map("=".join, host.env.items()))
    return os.fsencode(f'set +xv\nexport {assignments}; exec "$@"\n')


def _build_python_arguments(emulated: bool) -> list[str]:
    return ["-m", "verbs_cffi.worker", *["--emulate"] * emulated]


def _get_python(host: Host) -> str:
    """Defaults to the coordinator's interpreter, which assumes a shared file system."""
    return host.python or sys.executable


def _expand_python(host: Host) -> str:
    return os.path.expanduser(_get_python(host))  # noqa: PTH111 - Path would drop a leading ./


def _quote_remote_path(path: str) -> str:
    """Quotes all but a leading `~/`, which the remote shell expands."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _describe_worker_failure(host: Host, status: int, stderr_lines: Sequence[str]) -> str:
    """Describes a start failure that is not specific to a launcher."""
    if description := _describe_python_failure(host, stderr_lines):
        return description
    summary = _summarize_stderr(stderr_lines)
    return f"the worker {describe_exit(status)} as it started" + (
        f" ({summary})" if summary else ""
    )


def _describe_python_failure(host: Host, stderr_lines: Sequence[str]) -> str | None:
    """Recognizes a missing interpreter and a missing package."""
    python = _get_python(host)
    if cause := _find_last_match(r"No module named|ImportError", stderr_lines):
        return (
            f"verbs-cffi is not installed for {python} ({cause}); install it there, or set python:"
            " to an interpreter that has it"
        )
    not_found_pattern = rf"{re.escape(python.lstrip('~'))}.*(No such file|not found)"
    if cause := _find_last_match(not_found_pattern, stderr_lines):
        return f"{python} was not found ({cause}); set python: to an interpreter with verbs-cffi"
    return None


def _summarize_stderr(lines: Sequence[str]) -> str:
    unique_lines = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    return "; ".join(unique_lines[-_MAX_QUOTED_LINES:])


def _find_last_match(pattern: str, lines: Sequence[str]) -> str | None:
    return next((line.strip() for line in reversed(lines) if re.search(pattern, line)), None)
