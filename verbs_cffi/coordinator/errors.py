"""The errors that prevent a case or a run from being measured."""


class CaseError(Exception):
    """The case cannot run as requested, which fails the run. The message has cause and remedy."""


class SkipError(CaseError):
    """Verbs forbids the combination of keys, or a device does not support it."""


class SetupError(ValueError):
    """The run's configuration is invalid, so no worker is started."""
