"""Expands scenarios into jobs: YAML, units, sweeps and hosts. Opens no device or process."""

from verbs_cffi.scenario.errors import ScenarioError
from verbs_cffi.scenario.loader import Source, load_jobs

__all__ = ["ScenarioError", "Source", "load_jobs"]
