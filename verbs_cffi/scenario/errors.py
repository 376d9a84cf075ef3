"""Collects input errors, so that one run reports all of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Final, NamedTuple, NoReturn
lazy import difflib

MAX_ERRORS: Final = 100


class ScenarioError(Exception):
    """Invalid input. The message has one line per error: `location: message`."""


class SourceLocation(NamedTuple):
    """A position in a file. If `line` is 0: a whole file, an argument or an item of a mapping."""

    source: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        source = self.source if self.source.isprintable() else repr(self.source)
        return f"{source}:{self.line}:{self.column}" if self.line else source


class ParseError(Exception):
    """One input error. If `location` is None, that of the value being parsed is reported."""

    def __init__(self, message: str, location: SourceLocation | None = None) -> None:
        super().__init__(message)
        self.location = location


class ErrorCollector:
    def __init__(self) -> None:
        self._errors: dict[tuple[SourceLocation, str], None] = {}

    def __len__(self) -> int:
        return len(self._errors)

    def add_error(self, location: SourceLocation, message: str) -> None:
        self._errors[location, message] = None
        if len(self._errors) == MAX_ERRORS:
            raise ScenarioError(f"{self._format_errors()}\nstopped after {MAX_ERRORS} errors")

    @contextmanager
    def collect_errors(self, location: SourceLocation, subject: str = "") -> Iterator[None]:
        """Records a ParseError raised in the block, and continues after the block."""
        try:
            yield
        except ParseError as error:
            self.add_error(
                error.location or location, f"{subject}: {error}" if subject else str(error)
            )

    def raise_fatal(self, location: SourceLocation, message: str) -> NoReturn:
        """Adds an error and raises ScenarioError immediately. For input that exceeds a limit."""
        self.add_error(location, message)
        raise ScenarioError(self._format_errors())

    def raise_if_any(self) -> None:
        if self._errors:
            raise ScenarioError(self._format_errors())

    def _format_errors(self) -> str:
        return "\n".join(f"{location}: {message}" for location, message in sorted(self._errors))


def quote_text(text: str) -> str:
    """Quotes user input on one line, truncated to 60 characters."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Returns a message suffix with the closest of `known_names`, or all of them if few."""
    choices = list(known_names)
    if close_matches := difflib.get_close_matches(name, choices, n=1):
        return f"; did you mean {quote_text(close_matches[0])}?"
    return f"; expected one of {', '.join(choices)}" if 0 < len(choices) <= 12 else ""
