"""A real Slurm cluster with nodes node1 and node2, in private namespaces.

Slurm commands work only inside those namespaces, so run them, and any program that calls them,
through `slurm.run(argv)` or, within an allocation of both nodes, `slurm.run_allocated(argv)`.
"""

import os
import pwd
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import remove_sanitizer_preload, run_server, wait_for_server

NODES = ("node1", "node2")
IS_ROOT = os.geteuid() == 0

CONFIG_TEMPLATE = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge
StateSaveLocation={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmdSpoolDir={directory}/%n
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeHostname=localhost Port=7001 CPUs=2 Gres=gpu:2
NodeName=node2 NodeHostname=localhost Port=7002 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
"""

# Runs as PID 1 of its PID namespace, so its children are killed when it exits. The veth is
# required because Slurm cannot resolve localhost on a host that has only a loopback address.
START_SCRIPT = """
hostname localhost
ip link set lo up
ip link add veth0 up type veth peer veth1
ip addr add 192.0.2.1/24 dev veth0
cd "$1"
mungekey --create --keyfile=key
munged --force --socket="$1/munge" --key-file="$1/key" --pid-file="$1/munge.pid" \
    --log-file="$1/munge.log" --seed-file="$1/seed"
shift
slurmctld -D &
for node; do slurmd -D -N "$node" & done
touch started
wait
"""


@dataclass(frozen=True)
class Slurm:
    directory: Path
    pid: int

    @property
    def prefix(self):
        """The argv prefix that runs a program on the cluster's login node."""
        user_options = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        nsenter = ["nsenter", f"--target={self.pid}", *user_options, "--net", "--uts"]
        return [*nsenter, "env", f"SLURM_CONF={self.directory}/slurm.conf"]

    def run(self, argv, timeout=60, **options):
        command = [*self.prefix, *argv]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def run_allocated(self, argv, timeout=60, **options):
        return self.run(["salloc", "--quiet", f"--nodes={len(NODES)}", *argv], timeout, **options)

    def is_ready(self):
        if not (self.directory / "started").exists():
            return False
        states = self.run(
            ["sinfo", "--noheader", "--Node", "--format=%t"], env=remove_sanitizer_preload()
        )
        return states.stdout.split() == ["idle"] * len(NODES)


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slurm")
    (directory / "slurm.conf").write_text(
        CONFIG_TEMPLATE.format(directory=directory, user=pwd.getpwuid(os.geteuid()).pw_name)
    )
    (directory / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    user_options = [] if IS_ROOT else ["--map-current-user", "--keep-caps"]
    command = [
        *("env", f"SLURM_CONF={directory}/slurm.conf", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"),
        *("unshare", *user_options, "--net", "--uts", "--pid", "--mount-proc", "--kill-child"),
        *("sh", "-ec", START_SCRIPT, "sh", directory, *NODES),
    ]
    with run_server(command, directory / "log") as process:
        cluster = Slurm(directory, process.pid)
        wait_for_server(cluster.is_ready, process, directory / "log")
        yield cluster
