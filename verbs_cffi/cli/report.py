"""`verbs-runner report RECORD... -o FILE`: rebuilds views from records or a history directory."""

import argparse
from pathlib import Path

from msgspec.structs import replace

from verbs_cffi.cli import console, outputs
from verbs_cffi.cli.outputs import OutputError, OutputSet
from verbs_cffi.model.result import Record
from verbs_cffi.report import table
from verbs_cffi.results.record import RecordError, read
lazy from verbs_cffi.report.csv import render_csv
lazy from verbs_cffi.results.history import History, load_before_newest, load_history
lazy from verbs_cffi.results.regression import RegressionChecker


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="verbs-runner report",
        description="Shows the newest result of each case; the HTML report also plots the"
        " earlier ones as trends. Without -o, prints the table.",
    )
    parser.add_argument(
        "records", nargs="+", type=Path, metavar="RECORD", help="a record or a history directory"
    )
    outputs.add_output_option(parser)
    parser.add_argument(
        "--all-runs",
        metavar="FILE",
        help="write the rows of every run to this CSV file (- is stdout), oldest first",
    )
    options = parser.parse_args(argv)
    try:
        output_set = OutputSet(options.output, inputs=options.records)
        record, history = _load_newest_record(options.records)
        if options.all_runs:
            OutputSet([*options.output, f"csv:{options.all_runs}"], inputs=options.records)
    except (OutputError, RecordError) as error:
        console.print_error(f"{parser.prog}: {error}")
        return 2
    print_table = not (options.output or options.all_runs)
    is_written = publish_record(record, history, output_set, print_table=print_table)
    if options.all_runs:
        is_written &= _export_all_runs(options.records, options.all_runs)
    return 0 if is_written else 1


def _export_all_runs(paths: list[Path], name: str) -> bool:
    """Returns False on an error."""
    try:
        text = render_csv(*(read(run.path) for run in load_history(paths).runs))
        if name == "-":
            return console.print_output(text)
        Path(name).write_text(text, encoding="utf-8")
    except (OSError, RecordError) as error:
        console.print_error(f"cannot export the runs to {name}: {error}")
        return False
    return True


def publish_record(
    record: Record, history: History | None, output_set: OutputSet, *, print_table: bool
) -> bool:
    """Writes the outputs, and prints the table if requested. Returns False on a write error."""
    for warning in history.warnings if history else ():
        console.print_error(warning)
    is_written = True
    try:
        output_set.write_record(record, history)
    except OutputError as error:
        console.print_error(str(error))
        is_written = False
    if print_table and not output_set.uses_stdout:
        is_written &= console.print_output(table.render_table(record))
    return is_written


def _load_newest_record(paths: list[Path]) -> tuple[Record, History]:
    """Returns the record to display and the earlier runs."""
    if len(paths) == 1 and not paths[0].is_dir():
        return read(paths[0]), History()
    history, newest = load_before_newest(paths)
    record = read(newest.path)
    if newest.has_measurements:
        history.check_comparable(record.header.emulated, str(newest.path))
    has_verdicts = any(result.verdict for result in record.results)
    if newest.has_measurements and not has_verdicts and any(path.is_dir() for path in paths):
        checker = RegressionChecker(
            history, emulated=record.header.emulated, case_count=len(record.results)
        )
        record = checker.finalize_record(record)
    for run in reversed(history.runs):
        if run.path in paths:
            record = _merge_records(read(run.path), record)
    return record, history


def _merge_records(older: Record, newer: Record) -> Record:
    newer_ids = {result.id for result in newer.results}
    older_rows = (row for row in older.results if row.id not in newer_ids)
    header = replace(
        newer.header,
        hosts=older.header.hosts | newer.header.hosts,
        incomplete=newer.header.incomplete or older.header.incomplete,
        not_compared=newer.header.not_compared or older.header.not_compared,
    )
    return Record(header=header, results=(*older_rows, *newer.results))
