"""Converts a Python mapping into the node tree of the equivalent scenario file.

Each node's location is its subscript expression, such as `sources[0]['size'][2]`.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from verbs_cffi.scenario.document import (
    MAX_NESTING,
    TOO_DEEP,
    Node,
    ScalarNode,
    SequenceNode,
    build_mapping_node,
    normalize_name,
    parse_argument,
)
from verbs_cffi.scenario.errors import ParseError, SourceLocation, quote_text

MAX_VALUES: Final = 500_000

_MAX_INTEGER_BITS: Final = 1024  # str() raises ValueError for very large integers
_YAML_FLOW_START: Final = re.compile(r"""\s*(?!\{name\})[\[{'"]""")

type _KeyPath = tuple[str | int, ...]


def convert_mapping(mapping: Mapping[str, Any], label: str) -> Node:
    return _Converter(label).convert_value(mapping, ())


class _Converter:
    def __init__(self, label: str) -> None:
        self._label = label
        self._value_count = 0

    def convert_value(self, value: Any, path: _KeyPath) -> Node:
        location = self._locate_path(path)
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise ParseError(f"the mapping exceeds the limit of {MAX_VALUES:,} values", location)
        value = _to_builtin(value)
        if isinstance(value, str) and _YAML_FLOW_START.match(value) and not _is_verbatim(path):
            try:
                return parse_argument(value, location.source)
            except ParseError as error:
                raise ParseError(str(error), location) from None
        if not isinstance(value, Mapping | list | tuple | range):
            return _convert_scalar(value, location)
        if len(path) == MAX_NESTING:
            raise ParseError(TOO_DEEP, location)
        if isinstance(value, Mapping):
            return build_mapping_node(location, self._convert_entries(value, path))
        items = [self.convert_value(item, (*path, index)) for index, item in enumerate(value)]
        return SequenceNode(location, items)

    def _convert_entries(self, mapping: Mapping[Any, Any], path: _KeyPath) -> Iterator[Node]:
        """Yields keys and values alternately."""
        for key, value in mapping.items():
            name = _convert_scalar(_to_builtin(key), self._locate_path(path)).text
            yield ScalarNode(self._locate_path((*path, name)), name)
            yield self.convert_value(value, (*path, name))

    def _locate_path(self, path: _KeyPath) -> SourceLocation:
        subscripts = (quote_text(key) if isinstance(key, str) else key for key in path)
        return SourceLocation(self._label + "".join(f"[{key}]" for key in subscripts))


def _to_builtin(value: Any) -> Any:
    """Converts NumPy scalars and arrays by duck typing, so that NumPy is never imported."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_verbatim(path: _KeyPath) -> bool:
    """Whether `path` is an item of a host's `command` or `env`, which may be any text."""
    match [normalize_name(str(key)) for key in path]:
        case ["hosts", _, "command" | "env", _]:
            return True
    return False


def _convert_scalar(value: Any, location: SourceLocation) -> ScalarNode:
    match value:
        case None:
            text = "~"  # not `null`, which is also the name of an emulator profile
        case bool():
            text = "true" if value else "false"
        case int() if value.bit_length() > _MAX_INTEGER_BITS:
            raise ParseError(f"the integer exceeds {_MAX_INTEGER_BITS} bits", location)
        case int():
            text = str(int(value))
        case float():
            text = str(float(value))
        case str() | os.PathLike():
            text = os.fsdecode(value)
        case _:
            raise ParseError(f"unsupported type {type(value).__name__}", location)
    return ScalarNode(location, text)
