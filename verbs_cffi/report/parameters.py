"""Splits a scenario's parameters into constant and swept ones."""

from collections.abc import Sequence
from typing import Any, Final

from verbs_cffi.model.result import Result
from verbs_cffi.model.units import format_key

PRIMARY_KEYS: Final = ("transport", "pattern", "op", "size")
"""Always shown, with their effective values, because every metric depends on them."""
_DEFAULT_HOST_LABELS: Final = {"", "client", "client -> server"}


def split_parameters(results: Sequence[Result]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Returns the value of each constant key, and each swept key's value in each row."""
    requested = dict.fromkeys(name for result in results for name in result.requested)
    if any(end.facts.get("memory") for result in results for end in result.ends):
        requested["memory"] = None  # a host may set it
    constant, swept = {}, {}
    for name in dict.fromkeys((*PRIMARY_KEYS, *requested)):
        values = [_get_parameter(result, name) for result in results]
        # A case that did not run has an unresolved `auto`, which does not indicate a sweep.
        resolved = values if name in requested else [value for value in values if value != "auto"]
        if any(value != resolved[0] for value in resolved):
            swept[name] = [format_key(name, value) for value in values]
        elif resolved and resolved[0] is not None:
            constant[name] = format_key(name, resolved[0])
    if constant.get("transport") == "xrc":
        constant.pop("xrc", None)
    devices = (
        str(endpoint.facts.get("device") or "") for result in results for endpoint in result.ends
    )
    device_names = sorted(set(devices) - {""})
    if device_names and "device" not in swept:
        constant["device"] = " and ".join(device_names)
    host_labels = [_format_host_pair(result) for result in results]
    distinct_labels = set() if set(host_labels) <= _DEFAULT_HOST_LABELS else set(host_labels) - {""}
    if len(distinct_labels) > 1:
        swept["hosts"] = host_labels
    elif distinct_labels:
        constant["hosts"] = distinct_labels.pop()
    order = [name for name in ("hosts", *requested, *PRIMARY_KEYS) if name in swept]
    return constant, {name: swept[name] for name in order}


def _format_host_pair(result: Result) -> str:
    """Returns "" for a flow of a topology, whose `flow` field already names the hosts."""
    names = dict.fromkeys(endpoint.host for endpoint in reversed(result.ends))
    return "" if result.flow else " -> ".join(names)


def _get_parameter(result: Result, name: str) -> Any:
    if name == "memory" and any(end.facts.get(name) for end in result.ends):
        default = result.requested.get(name, "auto")
        memory_types = (str(end.facts.get(name, default)) for end in reversed(result.ends))
        return " -> ".join(dict.fromkeys(memory_types))
    if name in PRIMARY_KEYS and name in result.case:
        return result.case[name]
    return result.requested.get(name, result.case.get(name))
