"""The measured parts of a result row."""

from verbs_cffi.model.keys import RecordStruct


class Repeat(RecordStruct, frozen=True, kw_only=True):
    """The totals of one repeat or, with automatic length, of one batch of consecutive samples."""

    iters: int
    messages: int
    bytes: int | None
    seconds: float
    lost: int | None
    mbit_s: float | None
    usec_per_iter: float
    offered_mbit_s: float | None = None
    p50_usec: float | None = None
    """Under an offered load: the mean of the median latencies of its samples."""


class Distribution(RecordStruct, frozen=True, kw_only=True):
    """A distribution, in the unit that its field names."""

    min: float
    p50: float
    p99: float
    p999: float
    max: float
    mean: float
    stdev: float
    count: int = 0
    quantiles: tuple[tuple[float, float], ...] = ()
    """(share of samples, value) pairs, enough to draw the distribution."""


class FlowResult(RecordStruct, frozen=True, kw_only=True):
    """One of a case's concurrent flows (a direction or a thread)."""

    source: str
    target: str
    thread: int = 0
    messages: int
    seconds: float
    mbit_s: float | None


class CpuTime(RecordStruct, frozen=True, kw_only=True):
    """What a worker used during the measured runs."""

    wall_seconds: float
    user_seconds: float
    system_seconds: float

    def __add__(self, other: CpuTime) -> CpuTime:
        return CpuTime(
            wall_seconds=self.wall_seconds + other.wall_seconds,
            user_seconds=self.user_seconds + other.user_seconds,
            system_seconds=self.system_seconds + other.system_seconds,
        )

    @property
    def sleeping_seconds(self) -> float:
        return max(0.0, self.wall_seconds - self.user_seconds - self.system_seconds)

    @property
    def percent_of_core(self) -> float:
        return 100 * (self.user_seconds + self.system_seconds) / self.wall_seconds


class Interval(RecordStruct, frozen=True, kw_only=True, omit_defaults=True):
    """One reporting interval of a case with `interval`."""

    time: str
    """Its end, in ISO 8601 and UTC."""
    seconds: float
    mbit_s: float | None
    lowest_mbit_s: float | None = None
    """Only where neighbouring intervals were merged: the lowest of them."""
    usec_per_iter: float | None = None
    stall_seconds: float | None = None
    p50_usec: float | None = None
    p99_usec: float | None = None
    p999_usec: float | None = None
    max_usec: float | None = None
    counters: dict[str, int] = {}
    """The deltas of the port counters that changed, summed over the endpoints."""
