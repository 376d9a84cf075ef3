"""`verbs-runner FILE...`: runs scenarios, and prints their tables."""

import argparse
import signal
from pathlib import Path
from typing import Final

from verbs_cffi import __version__
from verbs_cffi.api.errors import HistorySaveError
from verbs_cffi.api.execution import RunObserver
from verbs_cffi.api.plan import RunPlan, plan_run
from verbs_cffi.api.session import Session, check_tags
from verbs_cffi.cli import COMMANDS, PINGPONGS, console, job_options, outputs, signals
from verbs_cffi.cli.compare import add_threshold_option
from verbs_cffi.cli.outputs import OutputError, OutputSet
from verbs_cffi.cli.preload import preload_tabulate
from verbs_cffi.cli.progress import ProgressBar
from verbs_cffi.cli.report import publish_record
from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.model.result import Header, Result
from verbs_cffi.results.record import UNFINISHED, RecordError
from verbs_cffi.scenario import ScenarioError
from verbs_cffi.scenario.errors import format_suggestion
lazy from verbs_cffi.cli.dry_run import list_cases
lazy from verbs_cffi.report.interval_line import format_interval_line

_EPILOG: Final = """\
other commands, each with its own --help:
  report RECORD... -o FILE   rebuild any view from records or a history directory
  compare OLD NEW            verdicts from two records
  accept DIR -m REASON       accept changed results as the reference level, offline
  doctor [FILE]              devices, ports and limits; checks that a file can run
  emulate -- COMMAND         run any verbs program on the emulator
  rc_pingpong [HOST]         replaces rdma-core's; also uc_, ud_, srq_ and xsrq_pingpong
  from-perftest 'COMMAND'    the scenario for a perftest command line
  schema                     JSON Schema of scenario files, for editors

exit status: 0 passed; 1 a case failed, is slower or missing, a limit was missed, a host or link
is faulty, or nothing was measured or compared; 2 bad input; 3 inconclusive;
130 or 143 interrupted"""


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    try:
        jobs = job_options.load_selected_jobs(options)
        if options.dry_run:
            return list_cases(jobs)
        inputs = filter(None, [*options.files, options.baseline])
        output_set = OutputSet(options.output, inputs=inputs)
        plan = plan_run(
            jobs,
            baseline=options.baseline,
            history_directory=options.history,
            threshold_percent=options.threshold,
            accept=options.accept,
            is_filtered=bool(options.only),
            tags=check_tags(dict(options.tag)),
        )
    except (ScenarioError, SetupError, OutputError, RecordError) as error:
        console.print_error(str(error))
        return 2
    signals.install_handlers()
    exit_status = _run_and_publish(plan, output_set, cross_check=options.cross_check)
    if signal_number := signals.get_received_signal():
        name = signal.Signals(signal_number).name
        console.print_error(f"interrupted by {name}; what had been measured is kept")
        return 128 + signal_number
    return exit_status


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = _build_parser()
    options = parser.parse_intermixed_args(argv)
    if options.accept and not options.history:
        parser.error("--accept needs --history, which stores the reference level")
    first = options.files[0]
    if first.replace("-", "_").isidentifier() and not Path(first).exists():
        parser.error(
            f"no file or command is named {first}{format_suggestion(first, COMMANDS + PINGPONGS)}"
        )
    return options


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="verbs-runner",
        description="Measures RDMA: starts both ends, runs every case of the scenario files, and\n"
        "prints Mbit/s and usec/iter. Try: verbs-runner scenarios/xrc_bw.yaml",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="a scenario file, in YAML")
    outputs.add_output_option(parser)
    job_options.add_job_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the cases, and run nothing")
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="fail if slower than this record"
    )
    parser.add_argument(
        "--history",
        type=Path,
        metavar="DIR",
        help="fail if slower than the earlier runs in this directory, and add this run to it",
    )
    add_threshold_option(parser)
    parser.add_argument(
        "--tag",
        action="append",
        default=[],
        type=_parse_tag,
        metavar="KEY=VALUE",
        help="record a commit, a switch firmware or the like; a comparison names a changed tag",
    )
    parser.add_argument(
        "--cross-check", action="store_true", help="run each case with perftest too, and compare"
    )
    parser.add_argument(
        "--accept",
        action="store_true",
        help="accept slower and missing cases as the reference level",
    )
    parser.add_argument("--version", action="version", version=f"verbs-cffi {__version__}")
    return parser


def _parse_tag(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, value


def _run_and_publish(plan: RunPlan, output_set: OutputSet, *, cross_check: bool) -> int:
    """Returns the outcome's exit status, or 1 if the history or an output was not written."""
    is_saved = True
    with Session(on_stderr=console.forward_stderr) as session:
        try:
            with ProgressBar(plan.jobs) as progress_bar:
                observer = _ConsoleObserver(output_set, progress_bar, plan.emulated)
                record = session.run_plan(plan, observer, cross_check=cross_check)
        except HistorySaveError as error:
            console.print_error(str(error))
            record, is_saved = error.record, False
        session.request_shutdown()
        history = plan.checker.history if plan.checker else None
        is_published = publish_record(record, history, output_set, print_table=True)
    is_written = is_saved and is_published and not observer.has_write_error
    return record.outcome.exit_status if is_written else 1


class _ConsoleObserver(RunObserver):
    def __init__(self, output_set: OutputSet, progress_bar: ProgressBar, emulated: bool) -> None:
        self._output_set, self._progress_bar = output_set, progress_bar
        self._header = Header(emulated=emulated, incomplete=UNFINISHED)
        self.has_write_error = False

    def on_launch(self) -> None:
        self._output_set.invalidate_views(self._header)
        preload_tabulate()

    def on_start(self, header: Header) -> None:
        self._output_set.append_header(header)

    def on_progress(self, finished_count: int, description: str) -> None:
        self._progress_bar.start_case(finished_count, description)

    def on_result(self, result: Result) -> None:
        self._output_set.append_result(result)

    def on_interval(self, snapshot: Result) -> None:
        self._output_set.append_interval(snapshot)
        line = format_interval_line(snapshot, self._header)
        with self._progress_bar.hide_bar():
            if self._output_set.uses_stdout:
                console.print_error(line)
            elif not console.print_output(line):
                self.has_write_error = True

    def on_wait(self) -> None:
        self._output_set.refresh_live_views()
        self._progress_bar.refresh_if_due()

    def is_cancelled(self) -> bool:
        return signals.get_received_signal() is not None
