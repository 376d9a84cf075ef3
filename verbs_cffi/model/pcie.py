"""The PCIe topology of a host, as `doctor` shows it."""

from typing import Final, Literal, get_args
lazy import re

from verbs_cffi.model.keys import FrozenStruct

Distance = Literal["PIX", "PXB", "PHB", "SYS"]
"""Through one PCIe switch, through several, through one CPU, or across NUMA nodes."""
DISTANCES: Final[tuple[Distance, ...]] = get_args(Distance)
"""Nearest first."""
PEER_TO_PEER_DISTANCES: Final = DISTANCES[:2]

PAYLOAD_EFFICIENCY: Final = 0.9
"""The approximate share of a link's bit rate that remains after the packet headers."""


BUS_ID_PATTERN: Final = r"(?:([0-9a-fA-F]{1,8}):)?([0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7])"


def normalize_bus_id(text: str) -> str | None:
    """Converts nvidia-smi's `00000000:3B:00.0` or lspci's `3b:00.0` to sysfs's `0000:3b:00.0`."""
    match = re.fullmatch(BUS_ID_PATTERN, text)
    return f"{int(match[1] or '0', 16):04x}:{match[2].lower()}" if match else None


class NicAffinity(FrozenStruct, frozen=True, kw_only=True):
    device: str
    distances: tuple[Distance, ...]
    """To each of `PcieReport.gpus`."""


class PcieReport(FrozenStruct, frozen=True, kw_only=True):
    gpus: tuple[str, ...] = ()
    """The bus id and vendor of each."""
    nics: tuple[NicAffinity, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """The checks that could not be made or do not apply."""
