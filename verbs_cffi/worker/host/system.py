"""Reads the host's metadata and resource limits."""

import os
import resource

from verbs_cffi import __version__
from verbs_cffi.model.protocol import PROTOCOL, Handshake
from verbs_cffi.model.result import Metadata
from verbs_cffi.sysfs import read_sysfs


def build_handshake() -> Handshake:
    return Handshake(
        PROTOCOL,
        __version__,
        read_host_metadata(),
        boot_id=read_sysfs("/proc/sys/kernel/random/boot_id"),
        network_namespace=os.path.realpath("/proc/self/ns/net").rpartition("/")[2],
    )


def read_host_metadata() -> Metadata:
    uname = os.uname()
    allowed_cpus = os.sched_getaffinity(0)
    governor_path = f"/sys/devices/system/cpu/cpu{min(allowed_cpus)}/cpufreq/scaling_governor"
    memlock_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return {
        "hostname": uname.nodename,
        "kernel": uname.release,
        "cpu_model": _read_proc_field("/proc/cpuinfo", "model name") or uname.machine,
        "cores": len(allowed_cpus),
        "governor": read_sysfs(governor_path) or None,
        "memlock_bytes": None if memlock_limit == resource.RLIM_INFINITY else memlock_limit,
    }


def get_available_memory(root: str = "") -> int:
    """Returns the bytes that can be allocated without swapping or exceeding a cgroup limit.

    `root` is the directory that contains /proc and /sys.
    """
    available_bytes = int(_read_proc_field(f"{root}/proc/meminfo", "MemAvailable").split()[0]) << 10
    for line in read_sysfs(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            is_v1 = bool(controllers)
            mount_point = f"{root}/sys/fs/cgroup" + "/memory" * is_v1
            # Every ancestor's limit applies. In a container, only the mount point may exist.
            parts = path.rstrip("/").split("/")
            for depth in range(1, len(parts) + 1):
                free_bytes = _get_cgroup_free_bytes(mount_point + "/".join(parts[:depth]), is_v1)
                if free_bytes is not None:
                    available_bytes = min(available_bytes, free_bytes)
    return available_bytes


def _get_cgroup_free_bytes(directory: str, is_v1: bool) -> int | None:
    """Returns the limit less the usage that cannot be reclaimed, or None without a limit."""
    names = ("limit_in_bytes", "usage_in_bytes") if is_v1 else ("max", "current")
    limit, usage = (read_sysfs(f"{directory}/memory.{name}") for name in names)
    if not limit.isdigit():
        return None
    prefix = "total_" if is_v1 else ""
    # `cache` and `file` also count tmpfs and shared memory, which only swapping can reclaim.
    reclaimable_names = (f"{prefix}active_file", f"{prefix}inactive_file", "slab_reclaimable")
    counters = map(str.split, read_sysfs(f"{directory}/memory.stat").splitlines())
    reclaimable_bytes = sum(int(value) for name, value in counters if name in reclaimable_names)
    return max(0, int(limit) - max(0, int(usage or 0) - reclaimable_bytes))


def raise_descriptor_limit() -> None:
    """Raises the soft RLIMIT_NOFILE to the hard limit; the usual 1,024 is too low for a cluster."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _read_proc_field(path: str, field_name: str) -> str:
    lines = (line.partition(":") for line in read_sysfs(path).splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == field_name), "")
