"""Reads the structure of a file or mapping, flat or full, into scenarios."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from verbs_cffi.scenario.document import (
    LIST_KEYS,
    MAX_BYTES,
    SECTIONS,
    Fields,
    MappingNode,
    Node,
    get_fields,
    get_items,
    is_null,
    normalize_name,
    parse_file,
    report_unknown_key,
)
from verbs_cffi.scenario.errors import ParseError, SourceLocation, quote_text
from verbs_cffi.scenario.expectations import Expectations, read_expectations
from verbs_cffi.scenario.hosts import HOST_KEYS
from verbs_cffi.scenario.selectors import Matcher, read_selector
from verbs_cffi.scenario.sweeps import KEYS, SweepReader, Sweeps
from verbs_cffi.scenario.values import read_text
lazy from verbs_cffi.scenario.mappings import convert_mapping


class Block(NamedTuple):
    """The keys of one scenario, of `defaults` or of `--set`. An omitted list is None."""

    sweeps: Sweeps
    include: list[Sweeps] | None = None
    exclude: Matcher | None = None
    expect: Expectations | None = None


class Scenario(NamedTuple):
    name: str
    location: SourceLocation
    defaults: Block
    block: Block


class ParsedSource(NamedTuple):
    label: str
    """Identifies the source in error messages: a file's path, or `sources[1]` for a mapping."""
    hosts: Node | None
    scenarios: list[Scenario]
    is_flat: bool = False
    """It has no `scenarios` section, so its one scenario has the default name."""
    is_file: bool = False


def read_file(path: Path, reader: SweepReader) -> ParsedSource:
    label = str(path)
    with reader.errors.collect_errors(SourceLocation(label)):
        root = parse_file(_read_bytes(path), read_text(label))
        return _read_root(root, label, path.stem, reader)._replace(is_file=True)
    return ParsedSource(label, None, [])


def read_mapping(
    mapping: Mapping[str, Any], label: str, default_name: str, reader: SweepReader
) -> ParsedSource:
    with reader.errors.collect_errors(SourceLocation(label)):
        return _read_root(convert_mapping(mapping, label), label, default_name, reader)
    return ParsedSource(label, None, [])


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ParseError(f"cannot read the file: {error.strerror}") from None


def _read_root(root: Node, label: str, default_name: str, reader: SweepReader) -> ParsedSource:
    errors = reader.errors
    if not isinstance(root, MappingNode):
        raise ParseError("expected `key: value` lines, such as `size: 4KiB`", root.location)
    # Keys that begin with x- only define anchors.
    fields = {
        name: pair for name, pair in get_fields(root, errors).items() if not name.startswith("x_")
    }
    hosts, defaults_node, scenarios_node = (
        fields.pop(name)[1] if name in fields else None for name in SECTIONS
    )
    defaults = read_block(get_fields(defaults_node, errors) if defaults_node else {}, reader)
    if scenarios_node is None:
        block = read_block(fields, reader, extra_keys=SECTIONS)
        return ParsedSource(
            label, hosts, [Scenario(default_name, root.location, defaults, block)], is_flat=True
        )
    for name, (key, _) in fields.items():
        if name in KEYS or name in LIST_KEYS:
            errors.add_error(key.location, f"beside `scenarios`, {name} belongs under `defaults`")
        else:
            report_unknown_key(key, SECTIONS, errors)
    return ParsedSource(label, hosts, _read_scenarios(scenarios_node, defaults, reader))


def _read_scenarios(node: Node, defaults: Block, reader: SweepReader) -> list[Scenario]:
    errors = reader.errors
    if not (isinstance(node, MappingNode) and (node.pairs or node.merged)):
        errors.add_error(
            node.location, "scenarios: expected names with keys, as `small: {size: 64}`"
        )
        return []
    scenarios = []
    for name, (key, body) in get_fields(node, errors, str).items():
        with errors.collect_errors(key.location):
            if not read_text(name).strip():
                raise ParseError(f"{quote_text(name)} is not a valid scenario name")
            _reject_misplaced_key(normalize_name(name), body)
            block = read_block(get_fields(body, errors), reader)
            scenarios.append(Scenario(name, key.location, defaults, block))
    return scenarios


def _reject_misplaced_key(name: str, body: Node) -> None:
    """Rejects a key that is indented as a scenario. A scenario may be named `size`, for example."""
    if name in SECTIONS:
        raise ParseError(f"{name} belongs at the top level, not under `scenarios`")
    if isinstance(body, MappingNode):
        inner_names = [f"{name}.{normalize_name(key.text)}" for key, _ in body.pairs]
        is_key = bool(inner_names) and all(inner_name in KEYS for inner_name in inner_names)
    else:
        is_key = name in KEYS and not is_null(body)
    if is_key or name in LIST_KEYS:
        raise ParseError(
            f"{name} belongs inside a scenario or under `defaults`, not directly under `scenarios`"
        )


def read_block(fields: Fields, reader: SweepReader, extra_keys: tuple[str, ...] = ()) -> Block:
    errors = reader.errors
    keys: Fields = {}
    for name, (key, node) in fields.items():
        if name in SECTIONS:
            errors.add_error(key.location, f"{name} belongs at the top level")
        elif name in HOST_KEYS and name not in KEYS:
            errors.add_error(key.location, f"{name} is a key of a host; put it under `hosts`")
        elif name not in LIST_KEYS:
            keys[name] = key, node
    block = Block(reader.read_sweeps(keys, LIST_KEYS + extra_keys))
    if "include" in fields:
        entries = get_items(fields["include"][1])
        block = block._replace(
            include=[reader.read_sweeps(get_fields(entry, errors)) for entry in entries]
        )
    if "exclude" in fields:
        selectors = [read_selector(entry, reader) for entry in get_items(fields["exclude"][1])]
        block = block._replace(exclude=Matcher([selector for selector in selectors if selector]))
    if "expect" in fields:
        block = block._replace(expect=read_expectations(fields["expect"][1], reader))
    return block
