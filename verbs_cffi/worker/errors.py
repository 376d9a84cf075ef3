"""The exceptions that fail a worker's request."""

lazy from traceback import extract_tb


class StepError(Exception):
    """Fails the case. The message states the cause and, if one is known, the remedy."""


class UnsupportedError(StepError):
    """The host or device does not support the value of `key`, so the case is skipped."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def format_internal_error(error: Exception) -> str:
    """Formats an unexpected exception as one line, for the reason of the case that it fails."""
    frame = extract_tb(error.__traceback__)[-1]
    return f"internal error at {frame.filename.rpartition('/')[2]}:{frame.lineno}: {error!r}"
