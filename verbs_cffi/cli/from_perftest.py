"""`verbs-runner from-perftest`: prints the scenario that matches a perftest command line."""

import argparse
import shlex

from verbs_cffi.cli.console import print_error, print_output
from verbs_cffi.compat.perftest.translate import CommandError, translate_command


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="verbs-runner from-perftest",
        usage="%(prog)s [-h] 'COMMAND LINE'",
        description="Print the scenario that measures what a perftest command does,"
        " and name each flag that it cannot convert.",
        epilog="example: %(prog)s 'ib_write_bw -a -q 4 node-a' > write.yaml",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="ib_{send,write,read,atomic}_{bw,lat} with its arguments, quoted or not",
    )
    arguments = parser.parse_args(argv).command
    try:
        translation = translate_command(
            arguments[0] if len(arguments) == 1 else shlex.join(arguments)
        )
    except CommandError as error:
        print_error(f"{parser.prog}: {error}")
        return 2
    is_printed = print_output(translation.to_yaml().removesuffix("\n"))
    for note in translation.notes:
        print_error(note)
    return 0 if is_printed else 1
