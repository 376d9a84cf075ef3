"""The expansion of a scenario file: cases, each with its hosts and the limits it must meet."""

from typing import Any, Literal

from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.keys import FrozenStruct

MetricName = Literal[
    "bandwidth",
    "line_rate",
    "message_rate",
    "latency",
    "p50",
    "p99",
    "p999",
    "loss",
    "stall",
    "retransmits",
    "link_rate",
]


class Limit(FrozenStruct, frozen=True, kw_only=True):
    """Bounds on a metric: bit/s, messages/s, seconds, a count, or percent (line_rate, loss)."""

    metric: MetricName
    min: float | None = None
    max: float | None = None


class Job(FrozenStruct, frozen=True, kw_only=True):
    """One case to run."""

    scenario: str
    requested: dict[str, Any]
    """The keys as given, in the file's order, as JSON values in base units (bytes, seconds)."""
    case: Case
    hosts: tuple[Host, ...]
    """The server (or hub) first, then the client, then any others."""
    limits: tuple[Limit, ...] = ()
    swept_keys: frozenset[str] = frozenset()
    """The keys of `Case` that differ between the scenario's cases, before `--only` selects any."""
    is_compared: bool = False
    """The run has a baseline or a history."""

    @property
    def sweeps_link(self) -> bool:
        return "emulator" in self.swept_keys
