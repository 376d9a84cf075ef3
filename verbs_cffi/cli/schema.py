"""`verbs-runner schema`: prints the JSON Schema of scenario files."""

import argparse
import json

from verbs_cffi.cli.console import print_output
from verbs_cffi.scenario.schema import build_json_schema


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="verbs-runner schema",
        description="Print the JSON Schema of scenario files, for completion in an editor.",
        epilog="Save it, and begin a scenario with: # yaml-language-server: $schema=FILE",
    ).parse_args(argv)
    return 0 if print_output(json.dumps(build_json_schema(), indent=2)) else 1
