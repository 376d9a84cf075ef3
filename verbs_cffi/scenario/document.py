"""Parses YAML into a tree of text nodes with source locations.

Scalars stay text until their key is known, because YAML 1.1 reads `010` as eight and
`1:2:3:4:5:6:7:8` as a number in base 60. The tree is built from the parser's events, so that the
limits apply before libyaml's recursive composer could overflow the stack.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import msgspec
import yaml

from verbs_cffi.scenario.errors import (
    ErrorCollector,
    ParseError,
    SourceLocation,
    format_suggestion,
    quote_text,
)

SECTIONS: Final = ("hosts", "defaults", "scenarios")
LIST_KEYS: Final = ("include", "exclude", "expect")

MAX_BYTES: Final = 1 << 20
MAX_NESTING: Final = 32
MAX_ALIASED_VALUES: Final = 500_000
_CHARACTERS_PER_VALUE: Final = 32
"""A long scalar counts as several values, so that the limit bounds the size of the text too."""

TOO_DEEP: Final = f"nested deeper than the limit of {MAX_NESTING} levels"
_LOADER: Final = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAG: Final = r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)"
_SYNTAX_HINTS: Final = {
    r"^[ -]*\t": "a tab in the indentation; YAML indents with spaces",
    r"[{\[,]\s*(?:[\w-]+:\s+)?(?P<word>[\w.@/-]+(?:\[\d[\d,-]*\]|\{name\})[\w.@/-]*)": (
        'inside braces or brackets, {word} needs quotes: "{word}"'
    ),
    r"^```": "a Markdown fence; remove this line and the closing one",
    r":\s+(?P<word>\{name\}[\w.@/-]+)": '{word} needs quotes: "{word}"',
}


class ScalarNode(msgspec.Struct):
    location: SourceLocation
    text: str


class SequenceNode(msgspec.Struct):
    location: SourceLocation
    items: list[Node]


class MappingNode(msgspec.Struct):
    location: SourceLocation
    pairs: list[tuple[ScalarNode, Node]]
    merged: list[tuple[ScalarNode, Node]] = []
    """The entries merged with `<<`. The first of each name is used, and `pairs` overrides it."""


Node = ScalarNode | SequenceNode | MappingNode
type Fields = dict[str, tuple[ScalarNode, Node]]


def parse_file(data: bytes, source: str) -> Node:
    if len(data) > MAX_BYTES:
        raise ParseError("the file is larger than the limit of 1 MiB")
    try:
        text = yaml.reader.Reader(data).buffer[:-1].removeprefix("\ufeff")
    except yaml.reader.ReaderError as error:
        lines = data[: error.position].split(b"\n")
        location = SourceLocation(source, len(lines), len(lines[-1]) + 1)
        raise ParseError(
            f"not UTF-8 or UTF-16 text ({error.reason}); save it as UTF-8", location
        ) from None
    # Text pasted from a web page has no-break spaces, which YAML would parse as part of a key.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    return _parse_yaml(text, lambda mark: SourceLocation(source, mark.line + 1, mark.column + 1))


def parse_argument(text: str, source: str) -> Node:
    """Parses a one-line value, such as a command-line argument. Its locations have no line."""
    if not text.isprintable():
        raise ParseError("the value contains a non-printable character")
    return _parse_yaml(text, lambda mark: SourceLocation(source, 0, mark.column + 1))


def _parse_yaml(text: str, locate_mark: Callable[[Any], SourceLocation]) -> Node:
    try:
        return _Composer(yaml.parse(text, _LOADER), locate_mark).compose_document()
    except yaml.MarkedYAMLError as error:
        location = locate_mark(error.problem_mark)
        raise ParseError(
            _describe_syntax_error(error, text, has_lines=bool(location.line)), location
        ) from None


def _describe_syntax_error(error: Any, text: str, *, has_lines: bool) -> str:
    if "nesting depth" in error.problem:  # libyaml reads ahead, and can reach its own limit first.
        return TOO_DEEP
    line = "".join(text.splitlines()[error.problem_mark.line :][:1])[:1000]
    for pattern, hint in _SYNTAX_HINTS.items():
        if match := re.search(pattern, line):
            return hint.format(**match.groupdict())
    context = f" {error.context}" if error.context else ""
    if context and has_lines:
        context += f" from line {error.context_mark.line + 1}"
    return f"not valid YAML: {error.problem}{context}"


class _Composer:
    def __init__(self, events: Iterator[Any], locate_mark: Callable[[Any], SourceLocation]) -> None:
        self._events = events
        self._locate_mark = locate_mark
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._node_count = 0
        self._aliased_count = 0

    def compose_document(self) -> Node:
        roots = (
            self._compose_node(event, 0)
            for event in self._events
            if isinstance(event, yaml.NodeEvent)
        )
        non_empty_roots = (
            root for root in roots if not (isinstance(root, ScalarNode) and not root.text)
        )
        first = next(non_empty_roots, None)
        if first is None:
            raise ParseError("the document is empty")
        if second := next(non_empty_roots, None):
            raise ParseError(
                "a second YAML document; put several under `scenarios:`", second.location
            )
        return first

    def _compose_node(self, event: Any, depth: int) -> Node:
        location = self._locate_mark(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(str(event.anchor), location)
        if event.tag and not re.fullmatch(_PLAIN_TAG, event.tag):
            raise ParseError(f"the tag {quote_text(event.tag)} is not supported", location)
        count_before = self._node_count + self._aliased_count
        self._node_count += 1
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = ScalarNode(location, event.value)
            self._node_count += len(event.value) // _CHARACTERS_PER_VALUE
        elif depth == MAX_NESTING:
            raise ParseError(TOO_DEEP, location)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = SequenceNode(location, list(self._compose_children(depth)))
        else:
            node = build_mapping_node(location, self._compose_children(depth))
        if event.anchor:
            self._anchors[event.anchor] = (
                node,
                self._node_count + self._aliased_count - count_before,
            )
        return node

    def _compose_children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._compose_node(event, depth + 1)

    def _resolve_alias(self, name: str, location: SourceLocation) -> Node:
        if name not in self._anchors:
            raise ParseError(f"*{name} refers to no anchor that ends before it", location)
        node, node_count = self._anchors[name]
        self._aliased_count += node_count
        if self._aliased_count > MAX_ALIASED_VALUES:
            raise ParseError(
                f"aliases exceed the limit of {MAX_ALIASED_VALUES:,} values"
                f" of up to {_CHARACTERS_PER_VALUE} characters",
                location,
            )
        return node


def build_mapping_node(location: SourceLocation, children: Iterator[Node]) -> MappingNode:
    mapping = MappingNode(location, [])
    for key, value in zip(children, children, strict=True):
        if not isinstance(key, ScalarNode):
            raise ParseError("a key must be text; put it in quotes", key.location)
        if key.text != "<<":
            mapping.pairs.append((key, value))
            continue
        for base in get_items(value):
            if not isinstance(base, MappingNode):
                raise ParseError("<< takes a mapping or a list of mappings", key.location)
            mapping.merged += base.pairs + base.merged
    return mapping


def normalize_name(name: str) -> str:
    """Maps `RX-Depth` to `rx_depth`."""
    return name.strip().lower().replace("-", "_")


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.text.lower() in ("", "~", "null")


def get_items(node: Node) -> list[Node]:
    """Returns the items of a sequence, or any other node as a list of one item."""
    return node.items if isinstance(node, SequenceNode) else [node]


def get_text(node: Node) -> str:
    """Returns the text of a node that must be a single value."""
    if isinstance(node, ScalarNode):
        return node.text
    if isinstance(node, MappingNode) and [(k.text, is_null(v)) for k, v in node.pairs] == [
        ("name", True)
    ]:
        return "{name}"  # YAML parses the unquoted placeholder as a mapping.
    actual = "list" if isinstance(node, SequenceNode) else "mapping"
    raise ParseError(f"expected a single value, found a {actual}", node.location)


def get_fields(
    node: Node, errors: ErrorCollector, normalize: Callable[[str], str] = normalize_name
) -> Fields:
    """Returns a mapping's entries by name, and reports duplicates. Null is an empty mapping."""
    if not isinstance(node, MappingNode):
        if not is_null(node):
            actual = quote_text(node.text) if isinstance(node, ScalarNode) else "a list"
            errors.add_error(node.location, f"expected `key: value` pairs, found {actual}")
        return {}
    inherited: Fields = {}
    for key, value in node.merged:
        inherited.setdefault(normalize(key.text), (key, value))
    explicit: Fields = {}
    for key, value in node.pairs:
        first, _ = explicit.setdefault(normalize(key.text), (key, value))
        if first is not key:
            first_line = f"; first on line {first.location.line}" if first.location.line else ""
            errors.add_error(key.location, f"duplicate key {quote_text(key.text)}{first_line}")
    return inherited | explicit


def report_unknown_key(key: ScalarNode, known_names: Iterable[str], errors: ErrorCollector) -> None:
    if re.fullmatch(r"[\w-]+:\S+", key.text):
        hint = "; put a space after the colon"
    else:
        hint = format_suggestion(normalize_name(key.text), known_names)
    errors.add_error(key.location, f"unknown key {quote_text(key.text)}{hint}")
