"""Python bindings for RDMA verbs, and a benchmark runner driven by YAML.

The names here run scenarios and read their results. The bindings are in `verbs_cffi.verbs`.
"""

# Every worker imports this package, and needs none of these.
lazy from verbs_cffi.api.errors import HistorySaveError, RunInterrupted
lazy from verbs_cffi.api.records import RunCollection, RunRecord, load_results
lazy from verbs_cffi.api.session import Session, run_scenarios
lazy from verbs_cffi.coordinator.errors import SetupError
lazy from verbs_cffi.model.result import Result
lazy from verbs_cffi.results.record import RecordError
lazy from verbs_cffi.scenario import ScenarioError

__version__ = "0.2.0"
__all__ = [
    "HistorySaveError",
    "RecordError",
    "Result",
    "RunCollection",
    "RunInterrupted",
    "RunRecord",
    "ScenarioError",
    "Session",
    "SetupError",
    "load_results",
    "run_scenarios",
]
