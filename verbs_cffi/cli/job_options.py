"""The options that select cases, shared by a run and `doctor`."""

import argparse

from verbs_cffi.api.plan import load_jobs
from verbs_cffi.model.job import Job


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key in every scenario; dots select nested keys, as in hosts.client.gid=3",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="keep the cases that match; scenario=NAME keeps a scenario",
    )
    parser.add_argument(
        "--device", metavar="NAME", help="use this device on every host; emu0 is the emulator"
    )


def load_selected_jobs(options: argparse.Namespace) -> list[Job]:
    """Raises ScenarioError or SetupError."""
    return load_jobs(options.files, overrides=options.set, only=options.only, device=options.device)
