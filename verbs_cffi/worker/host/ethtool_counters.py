"""The pause, ECN and FEC counters of an Ethernet port, which only `ethtool -S` statistics have."""

import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Final

_RECORDED_NAME: Final = re.compile(
    r"pause|pfc|xoff"
    r"|prio\d_marked"  # ECN; `ecn_mark` counts only the kernel's own traffic
    r"|(?<![a-z])fec|corrected_bits|pcs_symbol_err"
    r"|prio\d_\w*discard|discards_phy|crc_errors_phy|link_down_events"
    r"|pci_stalled_\w+_events"  # without the suffix, it is a percentage
)


@cache
def _import_ioctl_module() -> ModuleType:
    """Imports pyroute2.ethtool.ioctl without executing the `__init__` of its parent packages.

    Those import all of pyroute2 and asyncio, which takes longer than the rest of a worker's start.
    """
    placeholder_names = []
    try:
        for name in ("pyroute2", "pyroute2.ethtool"):
            if name not in sys.modules and (spec := find_spec(name)):
                sys.modules[name] = module_from_spec(spec)
                placeholder_names.append(name)
        return import_module("pyroute2.ethtool.ioctl")
    finally:
        for name in placeholder_names:
            del sys.modules[name]


class InterfaceStatistics:
    """The driver statistics of one interface whose names match `name_pattern`."""

    def __init__(self, interface_name: str, name_pattern: re.Pattern[str]) -> None:
        self._interface_name, self._name_pattern = interface_name, name_pattern
        self._names: list[str] = []
        self._selected_indices: list[int] = []

    def read_values(self) -> dict[str, int]:
        """Returns no values if the interface has been removed, or its driver has no statistics."""
        ioctl = _import_ioctl_module()
        with suppress(OSError, ioctl.EthtoolError):
            ethtool = ioctl.IoctlEthtool(self._interface_name)
            with ethtool.sock:
                # The kernel writes every statistic, whatever the buffer's size, and their number
                # changes with the queue count and the PFC priorities.
                if ethtool.get_stringset_length(ioctl.ETH_SS_STATS) != len(self._names):
                    self._set_names(ethtool.get_stringset(ioctl.ETH_SS_STATS))
                if self._selected_indices:
                    ethtool.stat_names = self._names
                    statistics = ethtool.get_statistics()
                    return dict(statistics[index] for index in self._selected_indices)
        return {}

    def _set_names(self, names: list[str]) -> None:
        self._names = names
        self._selected_indices = [
            index for index, name in enumerate(names) if self._name_pattern.search(name)
        ]


class EthtoolCounters:
    """Caches the sums over a port's interfaces, since one read is dozens of firmware commands."""

    def __init__(self, interface_names: Sequence[str]) -> None:
        self._interfaces = [InterfaceStatistics(name, _RECORDED_NAME) for name in interface_names]
        self._lock = threading.Lock()
        self._read_end_time = 0.0
        self.values: dict[str, int] = {}
        self.read_seconds = 0.0
        """The duration of the last read."""

    def update_values(self, max_age_seconds: float = 0.0) -> None:
        """Reads the counters, unless the last read ended less than `max_age_seconds` ago."""
        with self._lock:
            start_time = time.monotonic()
            if start_time - self._read_end_time < max_age_seconds:
                return
            totals: Counter[str] = Counter()
            for interface in self._interfaces:
                totals.update(interface.read_values())
            self.values, self._read_end_time = totals, time.monotonic()
            self.read_seconds = self._read_end_time - start_time
