"""The outcome of a run. The exit status, every view and the Python API take it from here."""

from collections import Counter
from typing import Final, Literal, NamedTuple

from verbs_cffi.model.result import Record, Result
from verbs_cffi.results.record import has_measurements

type OutcomeKind = Literal["passed", "failed", "inconclusive", "incomplete"]

EXIT_STATUSES: Final[dict[OutcomeKind, int]] = {
    "passed": 0,
    "failed": 1,
    "inconclusive": 3,
    "incomplete": 1,  # the interrupted command itself exits with 128 + the signal number
}
ROW_CATEGORIES: Final[dict[str, OutcomeKind | None]] = {
    "failed": "failed",
    "missed a limit": "failed",
    "slower": "failed",
    "missing": "failed",
    "with a fault": "failed",
    "partial": "incomplete",
    "inconclusive": "inconclusive",
    "skipped": None,
    "ok": None,
}
"""Each row is in one category, the first that applies. The value is its effect on the run."""


class Reason(NamedTuple):
    """Why a run did not pass."""

    kind: OutcomeKind
    text: str
    is_row_count: bool = False
    """`text` counts the rows of one category, and those rows have the details."""


class Outcome(NamedTuple):
    kind: OutcomeKind
    reasons: tuple[Reason, ...]
    """Faulty hosts and links first. Empty only if the run passed."""

    @property
    def exit_status(self) -> int:
        return EXIT_STATUSES[self.kind]

    @property
    def has_failure(self) -> bool:
        """Also true of an incomplete run in which something has failed so far."""
        return any(reason.kind == "failed" for reason in self.reasons)

    @property
    def title(self) -> str:
        is_both = self.kind == "incomplete" and self.has_failure
        return "incomplete and failed" if is_both else self.kind


def decide_outcome(record: Record) -> Outcome:
    """A run passes only if it finished, and every check was made and held."""
    header, counts = record.header, count_rows(record)
    faults = (fault for result in record.results for fault in result.faults)
    reasons = [Reason("failed", text) for text in dict.fromkeys(f.detail for f in faults)]
    if header.incomplete:
        # `incomplete` outranks `failed`, and an endless soak test has no other outcome.
        reasons += [
            Reason("failed", f"{row.id} missed a limit: {'; '.join(row.missed)}")
            for row in record.results
            if row.missed
        ]
        reasons.append(Reason("incomplete", header.incomplete))
    if header.not_compared:
        reasons.append(Reason("failed", header.not_compared))
    reasons += [
        Reason(kind, f"{count} of {len(record.results)} rows: {category}", is_row_count=True)
        for category, count in counts.items()
        if (kind := ROW_CATEGORIES[category])
    ]
    if not (has_measurements(record) or header.incomplete):
        reasons.append(Reason("failed", "nothing was measured"))
    kinds = {reason.kind for reason in reasons}
    precedence: tuple[OutcomeKind, ...] = ("incomplete", "failed", "inconclusive")
    return Outcome(next((kind for kind in precedence if kind in kinds), "passed"), tuple(reasons))


def classify_row(result: Result) -> str:
    """Returns the key of ROW_CATEGORIES for `result`."""
    measurements = (result, *result.retests)
    verdict = result.verdict
    if any(measurement.status == "failed" for measurement in measurements):
        return "failed"
    if any(measurement.missed for measurement in measurements):
        return "missed a limit"
    if verdict and verdict.is_failure:
        return "missing" if verdict.kind == "missing" else "slower"
    if result.faults:
        return "with a fault"
    if result.partial:
        return "partial"
    if result.inconclusive or (verdict and verdict.kind == "inconclusive" and not verdict.accepted):
        return "inconclusive"
    return result.status


def get_row_effect(result: Result) -> OutcomeKind | None:
    """Returns the outcome that `result` forces, or None if it lets the run pass."""
    return ROW_CATEGORIES[classify_row(result)]


def count_rows(record: Record) -> dict[str, int]:
    """Counts the rows by category. The counts add up to the number of rows."""
    counts = Counter(map(classify_row, record.results))
    return {category: counts[category] for category in ROW_CATEGORIES if counts[category]}
