"""The intervals of one row, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Final
lazy from datetime import UTC, datetime

from verbs_cffi.model.measurement import Interval
from verbs_cffi.model.result import Result

MAX_INTERVALS: Final = 10_000


class IntervalLog:
    """Beyond MAX_INTERVALS, each entry stands for 2, 4, 8 or more neighbouring intervals."""

    def __init__(self) -> None:
        self.intervals: list[Interval] = []
        self._intervals_per_entry = 1
        self._appended_count = 0
        self._counters: Counter[str] = Counter()

    def record_interval(self, row: Result, seconds: float, counters: dict[str, int]) -> Interval:
        """`row` covers only the interval, whereas `counters` are cumulative."""
        latency, previous_counters = row.latency_usec, self._counters
        self._counters = Counter(counters)
        mbit_s = row.offered_mbit_s if row.mbit_s is None else row.mbit_s
        interval = Interval(
            time=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            seconds=seconds,
            mbit_s=row.mbit_s,
            usec_per_iter=row.usec_per_iter if mbit_s else None,
            stall_seconds=row.stall_seconds,
            p50_usec=latency.p50 if latency else None,
            p99_usec=latency.p99 if latency else None,
            p999_usec=latency.p999 if latency else None,
            max_usec=latency.max if latency else None,
            counters=dict(self._counters - previous_counters),
        )
        self.append_interval(interval)
        return interval

    def reset_counters(self) -> None:
        """Call when the case restarts, since the workers then count from zero."""
        self._counters = Counter()

    def append_interval(self, interval: Interval) -> None:
        if self._appended_count == MAX_INTERVALS * self._intervals_per_entry:
            self.intervals = list(map(_merge_intervals, batched(self.intervals, 2, strict=True)))
            self._intervals_per_entry *= 2
        if self._appended_count % self._intervals_per_entry:
            interval = _merge_intervals((self.intervals.pop(), interval))
        self.intervals.append(interval)
        self._appended_count += 1


def _merge_intervals(intervals: Sequence[Interval]) -> Interval:
    """Rates are exact. Stalls and percentiles are the worst of any interval."""
    seconds = sum(part.seconds for part in intervals)
    megabits = [part.mbit_s * part.seconds for part in intervals if part.mbit_s is not None]
    rates = (
        part.mbit_s if part.lowest_mbit_s is None else part.lowest_mbit_s for part in intervals
    )
    iterations = sum(part.seconds / part.usec_per_iter for part in intervals if part.usec_per_iter)
    return Interval(
        time=intervals[-1].time,
        seconds=seconds,
        mbit_s=sum(megabits) / seconds if megabits else None,
        lowest_mbit_s=min((rate for rate in rates if rate is not None), default=None),
        usec_per_iter=seconds / iterations if iterations else None,
        stall_seconds=_find_maximum(part.stall_seconds for part in intervals),
        p50_usec=_find_maximum(part.p50_usec for part in intervals),
        p99_usec=_find_maximum(part.p99_usec for part in intervals),
        p999_usec=_find_maximum(part.p999_usec for part in intervals),
        max_usec=_find_maximum(part.max_usec for part in intervals),
        counters=dict(sum((Counter(part.counters) for part in intervals), Counter[str]())),
    )


def _find_maximum(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
