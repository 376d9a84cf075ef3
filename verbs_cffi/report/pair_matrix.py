"""The flows of an all_pairs case as a matrix of sources and targets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
lazy from statistics import median

from verbs_cffi.model.result import Result
from verbs_cffi.results.primary_metric import Metric, get_primary_metric


class PairMatrix(NamedTuple):
    label: str
    """The swept parameters of this case."""
    hosts: list[str]
    cells: dict[tuple[str, str], Result]
    """By (source, target)."""
    median_metric: Metric

    def get_metric(self, source: str, target: str) -> Metric | None:
        flow = self.cells.get((source, target))
        return get_primary_metric(flow) if flow else None

    def get_relative_speed(self, metric: Metric) -> float:
        """Returns the speed of `metric` as a fraction of the median flow's speed."""
        ratio = metric.value / self.median_metric.value
        return 1 / ratio if metric.is_time else ratio

    def find_slowest(self, count: int) -> list[Result]:
        scores = {
            host_pair: metric.log_score
            for host_pair in self.cells
            if (metric := self.get_metric(*host_pair))
        }
        return [
            self.cells[host_pair] for host_pair in sorted(scores, key=scores.__getitem__)[:count]
        ]


def get_host_pair(result: Result) -> tuple[str, str] | None:
    """Returns (source, target) for a flow of an all_pairs case, and otherwise None."""
    if result.case.get("topology") != "all_pairs" or not result.flow:
        return None
    source, separator, target = result.flow.partition(" -> ")
    if separator and len(result.ends) == 2:
        return result.ends[1].host, result.ends[0].host
    return (source, target) if separator else None


def build_matrices(results: Sequence[Result], labels: Sequence[str]) -> list[PairMatrix]:
    cells_by_label: dict[str, dict[tuple[str, str], Result]] = defaultdict(dict)
    for result, label in zip(results, labels, strict=True):
        if host_pair := get_host_pair(result):
            cells_by_label[label][host_pair] = result
    matrices = []
    for label, cells in cells_by_label.items():
        if metrics := list(filter(None, map(get_primary_metric, cells.values()))):
            median_metric = Metric(median(metric.value for metric in metrics), metrics[0].unit)
            names = {host for host_pair in cells for host in host_pair}
            matrices.append(
                PairMatrix(label, sorted(names, key=_get_natural_sort_key), cells, median_metric)
            )
    return matrices


def _get_natural_sort_key(name: str) -> tuple[str, int, str]:
    """Sorts node2 before node10."""
    return name.rstrip("0123456789"), len(name), name
