"""The real Linux RDMA stack (rxe and siw) in temporary QEMU guests, without KVM or root.

A guest caches each host file on first read. Its writes go to an overlay, except those under
`guest.shared_directory`. It has no external network. Use it for functional tests, not for timings.

`guest` has rxe0 (veth0, 192.0.2.1) and rxe1 (veth1, 192.0.2.2), connected by a veth pair.
`linked_guests` are node-a (192.0.2.1) and node-b (192.0.2.2), each with rxe0 on eth0; `ssh node-b`
works in node-a. GID 0 is link-local and GID 1 is IPv4.
`odp_guest` is `guest` with a recent kernel, whose Soft-RoCE has on-demand paging.
`iwarp_guest` has siw0 and siw1 instead of rxe0 and rxe1.

Interactive use: python -m tests.support.guest {rxe,odp,siw} 'ibv_devinfo'
"""

import compileall
import contextlib
import itertools
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from tests.support import guest_image, sshd

ROOT = Path(__file__).resolve().parents[2]
BOOT_TIMEOUT = 120
CPU_MODEL = "Nehalem"  # the oldest model that current NumPy wheels support
KERNEL_OPTIONS = (
    "console=ttyS0 loglevel=4 panic=-1 oops=panic mitigations=off cryptomgr.notests "
    "no_timer_check tsc=reliable init_on_alloc=0 "
    # Without ASLR, QEMU reuses its translated code across processes.
    "norandmaps"
)
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/run/home",
    "LANG": "C.UTF-8",
    "PYTHONPATH": str(ROOT),
}
# Keeps only CAP_DAC_OVERRIDE: any checkout path stays readable, but Yama and `ulimit -l` apply.
DROP_PRIVILEGES = ["setpriv", "--bounding-set=-all,+dac_override"]


class GuestError(Exception):
    pass


def escape_qemu_option(path):
    return str(path).replace(",", ",,")


class Guest:
    """A guest that boots in the background. Commands run under bash in `shared_directory`."""

    def __init__(
        self, shared_directory, image_name="rxe", name="guest", network_options=(), pass_fds=()
    ):
        self.shared_directory = Path(shared_directory).resolve()
        self._directory = Path(tempfile.mkdtemp(prefix="guest-"))
        self._request_ids = itertools.count()
        self._pending_requests = {}
        self._agent_socket, qemu_socket = socket.socketpair()
        with qemu_socket:
            self._qemu = subprocess.Popen(
                [
                    *self._build_machine_options(image_name, name),
                    *self._build_device_options(qemu_socket.fileno()),
                    *network_options,
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[qemu_socket.fileno(), *pass_fds],
            )
        self._reader_thread = threading.Thread(target=self._read_responses, daemon=True)
        self._reader_thread.start()

    def run(self, command, timeout=60, *, check=False, privileged=True):
        """Runs a shell command or an argv list, like `subprocess.run` with captured text."""
        future = self.start(command, timeout, privileged=privileged)
        completed = future.result(timeout + BOOT_TIMEOUT)
        if check and completed.returncode:
            raise GuestError(
                f"{command} exited {completed.returncode}:\n{completed.stdout}{completed.stderr}"
            )
        return completed

    def start(self, command, timeout=60, *, privileged=True):
        """Starts a command asynchronously, and returns a Future of its `CompletedProcess`."""
        line = command if isinstance(command, str) else f"exec {shlex.join(map(str, command))}"
        argv = [*([] if privileged else DROP_PRIVILEGES), "bash", "-c", line]
        return self._send_request(argv, timeout)

    def reset_state(self):
        """Kills leftover processes and reverts netem, nftables, link, MTU and Yama changes."""
        request = self._send_request(["sh", "/run/network", "reset"], 30, kill_others=True)
        request.result(BOOT_TIMEOUT).check_returncode()

    def read_console(self):
        return (self._directory / "console").read_text(errors="replace")

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        self._reader_thread.join()
        self._agent_socket.close()
        shutil.rmtree(self._directory)

    def _build_machine_options(self, image_name, name):
        image, files_directory = guest_image.get_cached_image(image_name), self._directory / "files"
        shutil.copytree(guest_image.GUEST_FILES_DIRECTORY, files_directory)
        settings = {"name": name, "shared": str(self.shared_directory), "python": sys.executable}
        settings["driver"] = guest_image.IMAGES[image_name].driver
        (files_directory / "settings").write_text(
            "".join(f"{key}={shlex.quote(value)}\n" for key, value in settings.items())
        )
        initramfs = self._directory / "initramfs"
        initramfs.write_bytes(
            (image / "initramfs").read_bytes() + guest_image.create_initramfs(files_directory)
        )
        return [
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", CPU_MODEL),
            *("-smp", "2", "-m", "2048", "-nodefaults", "-display", "none", "-no-reboot"),
            *("-kernel", image / "vmlinuz", "-initrd", initramfs, "-append", KERNEL_OPTIONS),
        ]

    def _build_device_options(self, agent_fd):
        virtfs_options = "local,security_model=none,multidevs=remap"
        shared_path = escape_qemu_option(self.shared_directory)
        return [
            *("-serial", f"file:{self._directory / 'console'}"),
            *("-virtfs", f"{virtfs_options},mount_tag=host,readonly=on,path=/"),
            *("-virtfs", f"{virtfs_options},mount_tag=shared,path={shared_path}"),
            *("-device", "virtio-serial-pci", "-chardev", f"socket,id=agent,fd={agent_fd}"),
            *("-device", "virtserialport,chardev=agent,nr=1"),
        ]

    def _send_request(self, argv, timeout, kill_others=False):
        request_id, future = next(self._request_ids), Future()
        self._pending_requests[request_id] = future, argv, timeout
        request = {"id": request_id, "argv": argv, "timeout": timeout, "kill_others": kill_others}
        request |= {"cwd": str(self.shared_directory), "env": ENVIRONMENT}
        try:
            self._agent_socket.sendall(json.dumps(request).encode() + b"\n")
        except OSError as error:
            raise self._build_exit_error() from error
        return future

    def _read_responses(self):
        with contextlib.suppress(ConnectionError), self._agent_socket.makefile("rb") as lines:
            for line in lines:
                self._complete_request(**json.loads(line))
        while self._pending_requests:
            future, *_ = self._pending_requests.popitem()[1]
            future.set_exception(self._build_exit_error())

    def _complete_request(self, id, status, timed_out, stdout, stderr):
        future, argv, timeout = self._pending_requests.pop(id)
        if timed_out:
            print(stdout, stderr, sep="", file=sys.stderr)
            future.set_exception(subprocess.TimeoutExpired(argv[-1], timeout, stdout, stderr))
        else:
            future.set_result(subprocess.CompletedProcess(argv[-1], status, stdout, stderr))

    def _build_exit_error(self):
        return GuestError(
            f"the guest has exited; last console output:\n{self.read_console()[-6000:]}"
        )


@contextlib.contextmanager
def boot_guest(shared_directory, **options):
    # Byte-compile on the host: it takes seconds in a guest.
    compileall.compile_dir(ROOT / "verbs_cffi", quiet=2)
    with contextlib.closing(Guest(shared_directory, **options)) as instance:
        yield instance


def build_link_options(host_number, link_socket):
    """Returns Guest arguments for a NIC on `link_socket`, with address 192.0.2.`host_number`."""
    nic = f"virtio-net-pci,netdev=link,romfile=,mac=02:00:00:00:00:0{host_number}"
    network_options = ["-netdev", f"socket,id=link,fd={link_socket.fileno()}", "-device", nic]
    return {"network_options": network_options, "pass_fds": [link_socket.fileno()]}


def set_up_ssh(client, server):
    directory = client.shared_directory / "ssh"
    directory.mkdir()
    sshd.write_ssh_files(directory, "192.0.2.2", 22, ENVIRONMENT)
    client_setup = client.start("cp ssh/client_config ~/.ssh/config")
    server.run(["/usr/sbin/sshd", "-f", directory / "server_config"], check=True)
    client_setup.result(BOOT_TIMEOUT).check_returncode()


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    with boot_guest(tmp_path_factory.mktemp("guest")) as instance:
        yield instance


@pytest.fixture(scope="module")
def odp_guest(tmp_path_factory):
    with boot_guest(tmp_path_factory.mktemp("odp"), image_name="odp") as instance:
        yield instance


@pytest.fixture(scope="module")
def iwarp_guest(tmp_path_factory):
    with boot_guest(tmp_path_factory.mktemp("siw"), image_name="siw") as instance:
        yield instance


@pytest.fixture(scope="session")
def linked_guests(tmp_path_factory):
    """Two guests with one shared directory: (node-a, node-b)."""
    shared_directory = tmp_path_factory.mktemp("linked")
    client_socket, server_socket = socket.socketpair()
    with (
        client_socket,
        server_socket,
        boot_guest(
            shared_directory, name="node-a", **build_link_options(1, client_socket)
        ) as client,
        boot_guest(
            shared_directory, name="node-b", **build_link_options(2, server_socket)
        ) as server,
    ):
        set_up_ssh(client, server)
        yield client, server


@pytest.fixture(autouse=True)
def _guest_cleanup(request):
    names = {"guest", "odp_guest", "iwarp_guest"}.intersection(request.fixturenames)
    instances = [request.getfixturevalue(name) for name in names]
    if "linked_guests" in request.fixturenames:
        instances.extend(request.getfixturevalue("linked_guests"))
    yield
    for instance in instances:
        instance.reset_state()


if __name__ == "__main__":
    with boot_guest(os.curdir, image_name=sys.argv[1]) as instance:
        result = instance.run(" ".join(sys.argv[2:]), timeout=600)
    print(result.stdout, end="")
    print(result.stderr, end="", file=sys.stderr)
    sys.exit(result.returncode)
