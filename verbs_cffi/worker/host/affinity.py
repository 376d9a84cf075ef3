"""Selects the CPUs of a worker and pins its threads."""

import os
from collections.abc import Iterable
from itertools import groupby
from typing import Final, NamedTuple

from verbs_cffi.model.host import parse_cpu_list
from verbs_cffi.worker.errors import StepError

ALLOWED_CPUS: Final = frozenset(os.sched_getaffinity(0))
"""The affinity mask inherited from the launcher, Slurm or the cgroup."""


class CpuAffinity(NamedTuple):
    cpus: tuple[int, ...]
    """The affinity mask of the process."""
    assigned_cpus: tuple[int, ...]
    """This worker's subset of `cpus`, if several workers of a case run on one machine."""
    is_bound: bool
    is_ordered: bool
    """The `cpu` key lists the CPUs, and the threads take them in that order."""
    warnings: tuple[str, ...]

    def apply_to_thread(self) -> None:
        """Sets the calling thread's affinity mask to `cpus`."""
        os.sched_setaffinity(0, self.cpus)

    def pin_thread(self, thread_index: int, thread_count: int, current_cpu: int) -> None:
        """Pins the calling thread to one CPU for a run, because a migration would pause it."""
        cpu = self.assigned_cpus[thread_index % len(self.assigned_cpus)]
        # The scheduler has placed a single thread away from other programs, such as other runs.
        if thread_count == 1 and not self.is_ordered and current_cpu in self.assigned_cpus:
            cpu = current_cpu
        os.sched_setaffinity(0, [cpu])


def select_cpus(
    cpu_list: str,
    thread_count: int,
    local_rank: int,
    local_worker_count: int,
    nic_local_cpus: frozenset[int],
    allowed_cpus: frozenset[int] = ALLOWED_CPUS,
) -> CpuAffinity:
    """`cpu_list` is the `cpu` key. `nic_local_cpus` is empty if the NIC's NUMA node is unknown."""
    is_auto = cpu_list == "auto"
    listed_cpus = [] if is_auto else list(dict.fromkeys(parse_cpu_list(cpu_list)))
    requested = frozenset(listed_cpus) or nic_local_cpus & allowed_cpus
    if unavailable := requested - allowed_cpus:
        raise StepError(
            f"cpu {format_cpu_list(unavailable)} is not available;"
            f" the allowed CPUs are {format_cpu_list(allowed_cpus)}"
        )
    cpus = listed_cpus or sorted(requested or allowed_cpus)
    if is_auto:  # a CPU on another NUMA node is faster than one shared by two threads
        cpus += sorted(allowed_cpus.difference(cpus))[: max(0, thread_count - len(cpus))]
    warnings = []
    if nic_local_cpus and (remote_cpus := set(cpus) - nic_local_cpus):
        warnings.append(
            f"cpu {format_cpu_list(remote_cpus)} is not on the NIC's NUMA node"
            f" (cpu {format_cpu_list(nic_local_cpus)})"
        )
    assigned_cpus = cpus[local_rank % len(cpus) :: local_worker_count]
    if len(assigned_cpus) < thread_count:
        assigned_cpus = cpus
    if len(cpus) < thread_count:
        warnings.append(f"{thread_count} threads share {len(cpus)} core{'s' * (len(cpus) > 1)}")
    is_bound = bool(requested) or thread_count > 1
    return CpuAffinity(tuple(cpus), tuple(assigned_cpus), is_bound, not is_auto, tuple(warnings))


def format_cpu_list(cpus: Iterable[int]) -> str:
    """Formats CPU numbers in the kernel's notation, such as `0-3,8`."""
    groups = groupby(enumerate(sorted(cpus)), key=lambda pair: pair[1] - pair[0])
    ranges = ([cpu for _, cpu in group] for _, group in groups)
    return ",".join(f"{first}-{rest[-1]}" if rest else str(first) for first, *rest in ranges)
