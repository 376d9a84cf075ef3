"""The line that the terminal shows for each interval of a running case."""

from verbs_cffi.model.result import Header, Result
from verbs_cffi.report.annotations import format_counters
from verbs_cffi.report.columns import MIN_SHOWN_STALL_SECONDS, is_stream
from verbs_cffi.report.formatting import escape_unprintable, format_numbers, get_device_label


def format_interval_line(snapshot: Result, header: Header) -> str:
    interval = snapshot.intervals[-1]
    name = " ".join(filter(None, (snapshot.scenario, snapshot.flow)))
    fields = [
        f"{interval.time[:19]}Z",
        name + get_device_label(header, [snapshot]),
        f"{format_numbers([interval.mbit_s], 1)[0]:>9} Mbit/s",
    ]
    times = {
        "mean": None if is_stream(snapshot) else interval.usec_per_iter,
        "p50": interval.p50_usec,
        "p99": interval.p99_usec,
        "max": interval.max_usec,
    }
    fields += [f"{name} {usec:.2f}us" for name, usec in times.items() if usec is not None]
    if interval.stall_seconds and interval.stall_seconds >= MIN_SHOWN_STALL_SECONDS:
        fields.append(f"stall {1e3 * interval.stall_seconds:.1f}ms")
    fields.append(format_counters(interval.counters))
    fields += [f"MISSED: {text}" for text in snapshot.missed]
    fields += [f"inconclusive: {text}" for text in snapshot.inconclusive]
    return escape_unprintable("  ".join(filter(None, fields)))
