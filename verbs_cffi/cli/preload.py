"""Imports tabulate for the command line, without the cost of looking up its version."""

import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Final

_METADATA_MODULE: Final = "importlib.metadata"


def preload_tabulate() -> None:
    """tabulate reads its own version on import, which takes a seventh of a short run.

    The stand-in exists only during this call. If tabulate needs more of it, the later import of
    tabulate uses the real module.
    """
    if _METADATA_MODULE in sys.modules:
        return
    stand_in = sys.modules[_METADATA_MODULE] = ModuleType(_METADATA_MODULE)
    vars(stand_in).update(version=lambda _name: "unknown", PackageNotFoundError=LookupError)
    try:
        with suppress(ImportError):
            import_module("tabulate")
    finally:
        del sys.modules[_METADATA_MODULE]
