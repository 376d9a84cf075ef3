"""`verbs-runner compare OLD NEW`: verdicts from two records."""

import argparse
from pathlib import Path

from verbs_cffi.cli import console, outputs
from verbs_cffi.cli.outputs import OutputError, OutputSet
from verbs_cffi.cli.report import publish_record
from verbs_cffi.model.verdict import DEFAULT_THRESHOLD_PERCENT
from verbs_cffi.results.outcome import decide_outcome
from verbs_cffi.results.record import RecordError, read
lazy from verbs_cffi.results.history import load_baseline
lazy from verbs_cffi.results.regression import RegressionChecker


def add_threshold_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=parse_percent,
        default=DEFAULT_THRESHOLD_PERCENT,
        metavar="PERCENT",
        help="the minimum change in speed that counts (default: %(default)g%%)",
    )


def parse_percent(text: str) -> float:
    return float(text.removesuffix("%"))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="verbs-runner compare",
        description="Gives each case a verdict: same, faster, slower, inconclusive, new or missing."
        " Exits with 1 if one is slower, missing or failed, or missed a limit, or if none could be"
        " compared; otherwise with 3 if one is inconclusive.",
    )
    parser.add_argument("old", type=Path, metavar="OLD", help="a record or a history directory")
    parser.add_argument("new", type=Path, metavar="NEW", help="the record to compare with OLD")
    add_threshold_option(parser)
    outputs.add_output_option(parser)
    options = parser.parse_args(argv)
    try:
        output_set = OutputSet(options.output, inputs=[options.old, options.new])
        new_record = read(options.new)
        checker = RegressionChecker(
            load_baseline(options.old, excluded_record=new_record),
            emulated=new_record.header.emulated,
            case_count=len(new_record.results),
            threshold_percent=options.threshold,
            is_baseline=True,
        )
        record = checker.finalize_record(new_record)
    except (OutputError, RecordError) as error:
        console.print_error(f"{parser.prog}: {error}")
        return 2
    is_written = publish_record(record, checker.history, output_set, print_table=True)
    return decide_outcome(record).exit_status if is_written else 1
