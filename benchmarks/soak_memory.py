"""`python -m benchmarks.soak_memory`: the outputs' memory over a week of synthetic intervals."""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from tests.support.record_factory import (
    make_interval,
    make_record,
    make_snapshot,
    make_stream_result,
)
from verbs_cffi.cli.outputs import OutputSet
from verbs_cffi.results.record import UNFINISHED, read

SECONDS_PER_DAY: Final = 86_400


def print_usage(label: str, path: Path) -> None:
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{label}: peak RSS {peak_mib:.1f} MiB, file {path.stat().st_size / 2**20:.1f} MiB,"
        f" CPU time {time.process_time():.1f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=7)
    interval_count = parser.parse_args().days * SECONDS_PER_DAY
    row = make_stream_result()
    record = make_record(row)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "soak.jsonl")
        output_set = OutputSet([str(path), f"{directory}/soak.prom"])
        output_set.append_header(replace(record.header, incomplete=UNFINISHED))
        for index in range(interval_count):
            interval = make_interval(index, 8000 + index / 7e6, stall_seconds=index / 3e11)
            output_set.append_interval(make_snapshot(row, interval, index + 1))
            output_set.refresh_live_views()
            if (index + 1) % SECONDS_PER_DAY == 0:
                print_usage(f"day {(index + 1) // SECONDS_PER_DAY}", path)
        output_set.write_record(record)
        print_usage("finished", path)
        is_complete = len(read(path).results[0].intervals) == interval_count
        print_usage("read back", path)
    return 0 if is_complete else 1


if __name__ == "__main__":
    raise SystemExit(main())
