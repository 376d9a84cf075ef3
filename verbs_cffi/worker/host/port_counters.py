"""A port's counters. On a NIC they include the traffic of every process that uses the port."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Final

from verbs_cffi.model.counters import classify_counter
from verbs_cffi.sysfs import read_sysfs
from verbs_cffi.worker.host.interfaces import list_ethernet_interfaces
lazy from verbs_cffi.emulator.counters import find_arena_fd, read_counters
lazy from verbs_cffi.worker.host.ethtool_counters import EthtoolCounters

_EMULATED_DEVICE_DIRECTORY: Final = "/sys/class/infiniband/emu0/"
_MAX_SNAPSHOT_AGE_SECONDS: Final = 0.05
"""A case starts from the last read of ethtool's counters if that is more recent than this."""
_MAX_ETHTOOL_DUTY_CYCLE: Final = 0.05
"""The share of time spent reading during traffic. A read holds the kernel's RTNL lock."""


class PortCounters:
    """The counters in sysfs and, on an Ethernet NIC, ethtool's, which are slower to read."""

    def __init__(self, port_directory: str) -> None:
        self._read_values = _create_reader(port_directory)
        interface_names = list_ethernet_interfaces(port_directory)
        self._ethtool = EthtoolCounters(interface_names) if interface_names else None
        self._has_unread_traffic = False
        self._snapshot: dict[str, int] = {}

    @cached_property
    def has_retransmit_counters(self) -> bool:
        return any(classify_counter(name) == "retransmits" for name in self._read_values())

    def take_snapshot(self) -> None:
        if self._ethtool:
            self._ethtool.update_values(
                0 if self._has_unread_traffic else _MAX_SNAPSHOT_AGE_SECONDS
            )
        self._has_unread_traffic = False
        self._snapshot = self._merge_values()

    def begin_traffic(self) -> None:
        """Makes the next `read_increments` read ethtool's counters again."""
        self._has_unread_traffic = True

    def read_increments(self) -> dict[str, int]:
        """Returns the increment of each counter that has increased since the snapshot."""
        if self._ethtool and self._has_unread_traffic:
            self._ethtool.update_values()
        self._has_unread_traffic = False
        return self._compute_increments()

    def sample_increments(self, *, reads_ethtool: bool) -> dict[str, int]:
        """Like `read_increments`, during traffic. ethtool's counters may be from a past read."""
        if self._ethtool and reads_ethtool:
            self._ethtool.update_values(self._ethtool.read_seconds / _MAX_ETHTOOL_DUTY_CYCLE)
        return self._compute_increments()

    def _merge_values(self) -> dict[str, int]:
        return {**(self._ethtool.values if self._ethtool else {}), **self._read_values()}

    def _compute_increments(self) -> dict[str, int]:
        values = self._merge_values()
        deltas = ((name, values.get(name, 0) - start) for name, start in self._snapshot.items())
        return {name: delta for name, delta in sorted(deltas) if delta > 0}


def _create_reader(port_directory: str) -> Callable[[], dict[str, int]]:
    if port_directory.startswith(_EMULATED_DEVICE_DIRECTORY):
        return partial(read_counters, find_arena_fd())
    paths: dict[str, str] = {}
    for group in ("counters", "hw_counters"):
        with suppress(OSError), os.scandir(f"{port_directory}/{group}") as entries:
            paths |= {entry.name: entry.path for entry in entries}
    paths.pop("lifespan", None)  # a setting, not a counter
    return partial(_read_sysfs_counters, paths)


def _read_sysfs_counters(paths: dict[str, str]) -> dict[str, int]:
    contents = ((name, read_sysfs(path)) for name, path in paths.items())
    return {name: int(content) for name, content in contents if content.isdigit()}
