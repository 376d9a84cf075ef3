"""The raw counts and times that the timed loops produce. Times are on the worker's clock."""

from verbs_cffi.model.keys import FrozenStruct


class Meter(FrozenStruct, frozen=True, kw_only=True, array_like=True):
    """The messages, or rounds, of a whole run."""

    count: int = 0
    first_ns: int = 0
    last_ns: int = 0
    first_count: int = 0
    """Of an echo role without a control channel: the pings that precede `first_ns`."""


class Sample(FrozenStruct, frozen=True, kw_only=True, array_like=True):
    """The totals of one run, at one thread of one endpoint."""

    sent: Meter = Meter()
    received: Meter = Meter()
    posted: tuple[int, ...] = ()
    """By QP."""


class Histogram(FrozenStruct, frozen=True, kw_only=True, array_like=True):
    """A distribution of integers. Every field except `buckets` is exact."""

    count: int
    sum: int
    min: int
    max: int
    sum_squares: float
    buckets: tuple[int, ...]
    """The midpoint and the count of each non-empty bucket, interleaved."""


class TrafficSample(FrozenStruct, frozen=True, kw_only=True, array_like=True):
    """A span of a run at one thread of one endpoint. shim/report.c writes the fields in order."""

    start_ns: int
    end_ns: int
    count: int
    """Completed messages, or rounds including the lost ones."""
    lost: int = 0
    """Lost rounds; negative if late replies outnumber the new losses."""
    stall_ns: int = 0
    """The longest time in which polls found no completion, including any part before `start_ns`."""
    off_cpu_ns: int = 0
    """The thread was involuntarily off its CPU for this long while work was waiting."""
    yielded_ns: int = 0
    """The same after its own sched_yield, which is no evidence against the sample."""
    latency_ns: Histogram | None = None
    gap_ticks: Histogram | None = None
