"""Everything that is loaded and validated before a worker starts."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Final, NamedTuple

from msgspec.structs import replace

from verbs_cffi import scenario
from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.coordinator.planning.memory_check import check_memory
from verbs_cffi.coordinator.planning.placement import check_profiles, is_emulated
from verbs_cffi.coordinator.planning.topology import count_rows
from verbs_cffi.coordinator.workers.launchers import get_slurm_nodes
from verbs_cffi.model.job import Job
from verbs_cffi.model.verdict import DEFAULT_THRESHOLD_PERCENT
from verbs_cffi.scenario import Source
lazy from verbs_cffi.results.regression import RegressionChecker
lazy from verbs_cffi.verbs import device_names

type _OptionalChecker = RegressionChecker | None
"""An alias, because NamedTuple evaluates its annotations, which would import the checker."""

_PACKAGE_DIRECTORY: Final = Path(__file__).parents[1]


class RunPlan(NamedTuple):
    jobs: Sequence[Job]
    emulated: bool
    checker: _OptionalChecker
    is_filtered: bool
    """The jobs are a subset of their files, so other cases of the history are not missing."""
    tags: dict[str, str]


def load_jobs(
    sources: Source | Iterable[Source],
    *,
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    device: str | None = None,
) -> list[Job]:
    """Expands the sources to cases. Raises ScenarioError or SetupError."""
    source_list = [sources] if isinstance(sources, str | PathLike | Mapping) else list(sources)
    if not source_list:
        raise SetupError("sources is empty; pass a scenario file or a mapping")
    jobs = scenario.load_jobs(
        list(map(_resolve_example_path, source_list)),
        overrides=[*_to_list(overrides), *([] if device is None else [f"device={device}"])],
        only=_to_list(only),
        slurm_nodes=get_slurm_nodes,
    )
    check_profiles(jobs)
    return jobs


def plan_run(
    jobs: Sequence[Job],
    *,
    baseline: Path | None = None,
    history_directory: Path | None = None,
    threshold_percent: float | None = None,
    accept: bool = False,
    is_filtered: bool = False,
    tags: Mapping[str, str] | None = None,
) -> RunPlan:
    """Selects the emulator or real devices, and reads the earlier runs.

    Raises SetupError or RecordError.
    """
    if accept and not history_directory:
        raise SetupError("accept requires a history directory, which stores the reference level")
    check_memory(jobs)
    is_compared = bool(baseline or history_directory)
    # The lambda defers the import of the bindings to the runs that need the device list.
    emulated = is_emulated(jobs, is_compared, lambda: device_names())
    if not is_compared:
        return RunPlan(jobs, emulated, None, is_filtered, dict(tags or {}))
    jobs = [replace(job, is_compared=True) for job in jobs]
    checker = RegressionChecker.open(
        baseline=baseline,
        history_directory=history_directory,
        emulated=emulated,
        case_count=sum(map(count_rows, jobs)),
        threshold_percent=(
            DEFAULT_THRESHOLD_PERCENT if threshold_percent is None else threshold_percent
        ),
        accept=accept,
    )
    return RunPlan(jobs, emulated, checker, is_filtered, dict(tags or {}))


def _to_list(assignments: Sequence[str]) -> list[str]:
    return [assignments] if isinstance(assignments, str) else list(assignments)


def _resolve_example_path(source: Source) -> Source:
    """Where no `scenarios` directory exists, such a path names an installed example."""
    if not isinstance(source, str | PathLike):
        return source
    path = Path(source)
    if path.parts[:1] != ("scenarios",) or Path("scenarios").exists():
        return path
    examples = (root / path for root in (_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent))
    return next(filter(Path.is_file, examples), path)
