"""Python interface to the timed loops, which are written in C."""

from verbs_cffi.shim.endpoint import (
    CONTROL_BYTES,
    CONTROL_DEPTH,
    ControlSpec,
    Endpoint,
    Link,
    Ring,
    Role,
    Spec,
)
from verbs_cffi.shim.errors import LoopError
from verbs_cffi.shim.loop import Loop, get_current_cpu, write_output

__all__ = [
    "CONTROL_BYTES",
    "CONTROL_DEPTH",
    "ControlSpec",
    "Endpoint",
    "Link",
    "Loop",
    "LoopError",
    "Ring",
    "Role",
    "Spec",
    "get_current_cpu",
    "write_output",
]
