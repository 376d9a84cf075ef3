"""The evaluated parts of a result row."""

from typing import Final, Literal

from verbs_cffi.model.keys import RecordStruct

DEFAULT_THRESHOLD_PERCENT: Final = 3.0


class Verdict(RecordStruct, frozen=True, kw_only=True):
    """How a case compares with a baseline or a history."""

    kind: Literal["same", "faster", "slower", "inconclusive", "new", "missing"]
    change_percent: float | None = None
    """The change in speed: below zero is slower, for a latency too."""
    noise_percent: float | None = None
    """The loss of speed that noise could explain; a smaller one goes unnoticed."""
    detail: str = ""
    reference: float | None = None
    """The value that the case was compared with, in `unit`."""
    unit: str = ""
    since: str | None = None
    """When the run started in which a slowdown began, if before this one."""
    accepted: bool = False
    """The user accepted this value as the reference level."""
    needs_acceptance: bool = False
    """The case is new, but may continue an earlier series, so it is not a reference yet."""
    median_offset: float = 0.0
    """Against format 1 runs: the primary metric's log score minus that of the median repeat."""

    @property
    def is_flagged(self) -> bool:
        """The measurement is excluded from the reference level."""
        is_suspect = self.kind in ("slower", "inconclusive") or self.needs_acceptance
        return is_suspect and not self.accepted

    @property
    def is_failure(self) -> bool:
        return self.kind in ("slower", "missing") and not self.accepted


class Fault(RecordStruct, frozen=True, kw_only=True):
    """A host or link that explains the slow or failed flows of a topology."""

    kind: Literal["host", "link"]
    name: str
    """A host name, or `source -> target`."""
    detail: str
    """The whole finding as a sentence, including the name."""
