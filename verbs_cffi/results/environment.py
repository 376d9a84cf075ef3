"""The hardware and software environment of a run, and its changes between two runs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from verbs_cffi.model.result import Header, Metadata, Record

type Environment = dict[tuple[str, str], set[str]]
"""Values by (host, metadata key). A host may use more than one device in a run."""

TRACKED_KEYS: Final = {
    "hostname": "machine",
    "kernel": "kernel",
    "cpu_model": "CPU",
    "governor": "CPU governor",
    "device": "device",
    "firmware": "firmware",
    "driver": "driver",
    "link_layer": "link layer",
    "link_mbit_s": "link rate (Mbit/s)",
    "active_mtu": "MTU",
    "gid_type": "GID type",
    "numa_node": "NUMA node",
    "gpu": "GPU",
    "gpu_name": "GPU model",
    "gpu_registration": "GPU registration",
    "pcie_link": "PCIe link",
}
"""Display names of the metadata keys whose change can explain a performance change."""
MAX_LISTED_HOSTS: Final = 4
_TAG_SCOPE: Final = ""


def build_environment(
    header: Header, endpoint_metadata: Iterable[tuple[str, Metadata]]
) -> Environment:
    environment: Environment = defaultdict(set)
    for host, metadata in (*header.hosts.items(), *endpoint_metadata):
        for key, value in metadata.items():
            if value is not None:
                environment[host, key].add(str(value))
    return dict(environment)


def get_environment(record: Record) -> Environment:
    endpoints = (endpoint for result in record.results for endpoint in result.ends)
    unique = {(endpoint.host, *endpoint.facts.items()): endpoint for endpoint in endpoints}
    metadata = ((endpoint.host, endpoint.facts) for endpoint in unique.values())
    return build_environment(record.header, metadata)


def add_tags(environment: Environment, header: Header) -> Environment:
    """Adds the tags of `header`, which belong to no host, for `describe_changes`."""
    return environment | {(_TAG_SCOPE, key): {value} for key, value in header.tags.items()}


def describe_changes(old: Environment, new: Environment) -> tuple[str, ...]:
    """Describes each tag and tracked key with a new value, grouping hosts with the same change."""
    tag_changes: list[str] = []
    hosts_by_change: dict[str, list[str]] = defaultdict(list)
    for (host, key), values in new.items():
        old_values = old.get((host, key))
        if not old_values or values <= old_values:
            continue
        change = f"{format_values(old_values)} -> {format_values(values)}"
        if host == _TAG_SCOPE:
            tag_changes.append(f"{key} {change}")
        elif key in TRACKED_KEYS:
            hosts_by_change[f"{TRACKED_KEYS[key]} {change}"].append(host)
    host_changes = (f"{text} on {format_hosts(names)}" for text, names in hosts_by_change.items())
    return (*host_changes, *tag_changes)


def format_values(values: set[str]) -> str:
    return ", ".join(sorted(values))


def format_hosts(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_HOSTS
    return ", ".join(sorted(names)[:MAX_LISTED_HOSTS]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
