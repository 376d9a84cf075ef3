"""Reads `hosts`: name ranges, each host's keys, and the server and client roles."""

import re
from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any, Final, NamedTuple

lazy from ClusterShell.NodeSet import (  # type: ignore[import-untyped]
    RESOLVER_NOGROUP,
    NodeSet,
    NodeSetException,
)

from verbs_cffi.model.host import LAUNCHER_KEYS, LOCAL_PAIR, EmulatedLink, Host
from verbs_cffi.model.keys import get_declared_keys
from verbs_cffi.scenario.document import (
    LIST_KEYS,
    SECTIONS,
    MappingNode,
    Node,
    ScalarNode,
    SequenceNode,
    get_fields,
    get_text,
    is_null,
    normalize_name,
    report_unknown_key,
)
from verbs_cffi.scenario.errors import ParseError, SourceLocation, format_suggestion, quote_text
from verbs_cffi.scenario.sweeps import (
    KEYS,
    LINK_KEY,
    LINK_PREFIX,
    SweepReader,
    Sweeps,
    expand_links,
    merge_sweeps,
)
from verbs_cffi.scenario.values import read_text, read_value

MAX_HOSTS: Final = 10_000
HOST_KEYS: Final = get_declared_keys(Host)
ROLES: Final = tuple(host.name for host in LOCAL_PAIR)
_TOO_MANY_HOSTS: Final = f"more hosts than the limit of {MAX_HOSTS:,}"
_MAX_HOST_BYTES: Final = 256 << 20
"""Bounds the memory of all hosts' `command` and `env`, of which each host gets its own copy."""
_STRING_OVERHEAD_BYTES: Final = 64
_PLACEHOLDER: Final = r"(?<![$%{])\{(?!name\})\s*\w+\s*\}"
# A script or an environment variable may contain braces for other reasons.
_MISTYPED_PLACEHOLDER: Final = r"(?<![$%{])\{(?!name\})(?i:(host|node)_?(name)?|name)\}"

type SlurmNodes = Callable[[], Sequence[str]]


class HostOverride(NamedTuple):
    """`--set hosts.NAME.KEY=VALUE`."""

    location: SourceLocation
    target: str
    keys: Sweeps


class _HostEntry(NamedTuple):
    name: str
    keys: Sweeps
    """One value per key, stored as sweeps so that `merge_sweeps` applies to them."""


class HostReader:
    def __init__(self, reader: SweepReader, slurm_nodes: SlurmNodes) -> None:
        self._reader = reader
        self._errors = reader.errors
        self._slurm_nodes = slurm_nodes

    def read_hosts(
        self, node: Node | None, overridden_keys: Collection[str], overrides: Sequence[HostOverride]
    ) -> tuple[Host, ...]:
        """Returns the server, the client, then any others, without `overridden_keys`."""
        errors_before = len(self._errors)
        entries = _sort_by_role(self._read_entries(node) if node else []) or [
            _HostEntry(role, {}) for role in ROLES
        ]
        labels = [entry.name for entry in entries]
        if len(entries) == 1:
            entries, labels = entries * 2, [f"{labels[0]}:{role}" for role in ROLES]
        keys = [
            {name: values for name, values in entry.keys.items() if name not in overridden_keys}
            for entry in entries
        ]
        for override in overrides if len(self._errors) == errors_before else ():
            with self._errors.collect_errors(override.location):
                for index in _find_host_indices(override.target, [entry.name for entry in entries]):
                    keys[index] = _apply_override(keys[index], override.keys)
        return tuple(
            map(_build_host, labels, (entry.name for entry in entries), keys, strict=False)
        )

    def read_keys(self, node: Node) -> Sweeps:
        keys: Sweeps = {}
        if isinstance(node, ScalarNode) and re.fullmatch(r"[\w@][\w@.-]*(?<!null)", node.text):
            self._errors.add_error(node.location, f"a host takes keys, as {{ssh: {node.text}}}")
            return keys
        fields = get_fields(node, self._errors)
        for name, (key, value) in self._reader.flatten_link_keys(fields).items():
            if name in HOST_KEYS or (name in KEYS and name.startswith(LINK_PREFIX)):
                with self._errors.collect_errors(value.location, name):
                    keys[name] = self._read_key(name, value)
            elif name in KEYS:
                self._errors.add_error(
                    key.location, f"{name} is a key of a scenario, not of a host"
                )
            else:
                known_names = (
                    [n for n in KEYS if n.startswith(LINK_PREFIX)] if "." in name else HOST_KEYS
                )
                report_unknown_key(key, known_names, self._errors)
        if len(launchers := [name for name in LAUNCHER_KEYS if any(keys.get(name, ()))]) > 1:
            self._errors.add_error(
                node.location, f"a host has one launcher, not {' and '.join(launchers)}"
            )
        return keys

    def _read_key(self, name: str, node: Node) -> Sequence[Any]:
        if name == "command":
            if not isinstance(node, SequenceNode):
                raise ParseError("expected a list of arguments, as [kubectl, exec, -i, pod, --]")
            return [tuple(map(_read_argument, node.items))]
        if name == "env":
            return [self._read_environment(node)]
        if isinstance(node, ScalarNode):
            _reject_unknown_placeholder(node.text, _PLACEHOLDER)
        if name not in KEYS:
            text = get_text(node)
            return [None if text.lower() == "null" else read_value(text, HOST_KEYS[name])]
        values = self._reader.read_sweep(name, node)
        if len(values) > 1:
            example = "a CPU set is 0-3,8" if name == "cpu" else "sweep it in a scenario"
            raise ParseError(f"a host takes one value; {example}")
        return values

    def _read_environment(self, node: Node) -> dict[str, str]:
        if not (isinstance(node, MappingNode) or is_null(node)):
            raise ParseError("expected `NAME: value` pairs")
        variables = {}
        for name, (key, value) in get_fields(node, self._errors, str).items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                shown_name = quote_text(re.sub(r"(?s)([=:]).+", r"\1...", name))
                raise ParseError(
                    f"{shown_name} is not a valid environment variable name", key.location
                )
            variables[name] = _read_argument(value)
        return variables

    def _read_entries(self, node: Node) -> list[_HostEntry]:
        if isinstance(node, ScalarNode) and normalize_name(node.text) == "slurm":
            with self._errors.collect_errors(node.location, "hosts"):
                return [_HostEntry(name, {"slurm": [name]}) for name in self._get_allocated_nodes()]
            return []
        if not (isinstance(node, MappingNode) and (node.pairs or node.merged)):
            self._errors.add_error(
                node.location,
                'hosts: expected slurm, or names with keys, as node-a: {ssh: "{name}"}',
            )
            return []
        entries: dict[str, _HostEntry] = {}
        total_bytes = 0
        for pattern, (key, body) in get_fields(node, self._errors, str).items():
            with self._errors.collect_errors(key.location, "hosts"):
                if normalize_name(pattern) in SECTIONS + LIST_KEYS:
                    raise ParseError(f"{pattern} is not a host; it belongs at the top level")
                keys = self.read_keys(body)
                names = _expand_node_set(pattern)
                total_bytes += len(names) * _estimate_host_bytes(keys, pattern)
                if total_bytes > _MAX_HOST_BYTES:
                    raise ParseError(
                        f"the keys of all hosts exceed the limit of {_MAX_HOST_BYTES >> 20} MiB"
                    )
                for name in names:
                    if name in entries:
                        raise ParseError(f"{quote_text(name)} is named twice")
                    entries[name] = _HostEntry(name, keys)
            if len(entries) > MAX_HOSTS:
                self._errors.raise_fatal(key.location, _TOO_MANY_HOSTS)
        return list(entries.values())

    def _get_allocated_nodes(self) -> Sequence[str]:
        try:
            nodes = self._slurm_nodes()
        except Exception as error:  # Report any failure of the callback at this location.
            raise ParseError(str(error)) from error
        if not nodes:
            raise ParseError("there is no Slurm allocation; run under salloc or sbatch")
        return nodes


def _read_argument(node: Node) -> str:
    """Reads an item of `command` or `env`. It may be a credential, so no error quotes it."""
    text = get_text(node)
    if "\0" in text:
        raise ParseError("the value contains a NUL character", node.location)
    _reject_unknown_placeholder(text, _MISTYPED_PLACEHOLDER)
    return text


def _reject_unknown_placeholder(text: str, pattern: str) -> None:
    if match := re.search(pattern, text):
        raise ParseError(f"unknown placeholder {quote_text(match[0])}; the host's name is {{name}}")


def _estimate_host_bytes(keys: Sweeps, name: str) -> int:
    """Returns the size of one host's text values, with `{name}` replaced."""
    texts = [value for values in keys.values() for value in values if isinstance(value, str)]
    texts += (item for command in keys.get("command", ()) for item in command)
    texts += (item for env in keys.get("env", ()) for item in env.values())
    return sum(
        _STRING_OVERHEAD_BYTES + len(text) + text.count("{name}") * len(name) for text in texts
    )


def _expand_node_set(pattern: str) -> list[str]:
    """Expands `node[01-64]`. A name without a range is returned unchanged."""
    if not read_text(pattern).strip():
        raise ParseError("a host needs a name")
    if not re.search(r"\[[0-9]", pattern):
        return [pattern]
    if _estimate_max_names(pattern) > MAX_HOSTS:
        raise ParseError(_TOO_MANY_HOSTS)
    try:
        names = list(NodeSet(pattern, resolver=RESOLVER_NOGROUP))
    except (NodeSetException, ValueError) as error:
        raise ParseError(
            f"{quote_text(pattern)} is not a range such as node[01-64]: {error}"
        ) from None
    if not names:
        raise ParseError(f"{quote_text(pattern)} expands to no hosts")
    return names


def _estimate_max_names(pattern: str) -> int:
    """Returns an upper bound on the size of a node set, before ClusterShell expands it."""

    def count_indices(bracket: str) -> int:
        spans = re.findall(r"([0-9]{1,30})(?:\s*-\s*([0-9]{1,30}))?", bracket)
        return sum(abs(int(high or low) - int(low)) + 1 for low, high in spans) or 1

    terms = re.findall(r"(?:[^,!&^\[]|\[[^\]]*\]?)+", pattern)
    return sum(prod(map(count_indices, re.findall(r"\[([^\]]*)", term))) for term in terms)


def _sort_by_role(entries: list[_HostEntry]) -> list[_HostEntry]:
    ordered = [entry for entry in entries if entry.name not in ROLES]
    for index, role in enumerate(ROLES):
        ordered[index:index] = [entry for entry in entries if entry.name == role]
    return ordered


def _find_host_indices(target: str, names: list[str]) -> Sequence[int]:
    """Finds the hosts that `--set` targets: by role, by name or range, or all for `*`."""
    if target == "*":
        return range(len(names))
    if target in ROLES:
        return [ROLES.index(target)]
    requested = dict.fromkeys(_expand_node_set(target))
    known_names = dict.fromkeys([*names, *ROLES])
    for name in requested:
        if name not in known_names:
            raise ParseError(
                f"unknown host {quote_text(name)}{format_suggestion(name, known_names)}"
            )
    return [index for index, name in enumerate(names) if name in requested]


def _apply_override(keys: Sweeps, override: Sweeps) -> Sweeps:
    if any(any(override.get(name, ())) for name in LAUNCHER_KEYS):
        keys = {name: values for name, values in keys.items() if name not in LAUNCHER_KEYS}
    if "env" in keys and "env" in override:
        override = override | {"env": [keys["env"][0] | override["env"][0]]}
    return merge_sweeps(keys, override)


def _build_host(label: str, name: str, keys: Sweeps) -> Host:
    arguments = {
        key: _substitute_name(values[0], name)
        for key, values in keys.items()
        if values and key in HOST_KEYS
    }
    if any(key.startswith(LINK_KEY) for key in keys):
        link = next(expand_links(keys))
        arguments[LINK_KEY] = link if link is None else EmulatedLink(**link)
    explicit_default_keys = tuple(
        key for key, values in keys.items() if key in KEYS and [*values] == [KEYS[key].default]
    )
    return Host(name=label, explicit_default_keys=explicit_default_keys, **arguments)


def _substitute_name(value: Any, name: str) -> Any:
    """Replaces `{name}` with the host's name."""
    if isinstance(value, tuple):
        return tuple(_substitute_name(item, name) for item in value)
    if isinstance(value, dict):
        return {key: _substitute_name(item, name) for key, item in value.items()}
    return value.replace("{name}", name) if isinstance(value, str) else value
