"""With this directory on PYTHONPATH, each worker traces its verbs calls or injects a fault."""

import os
import sys

if any("verbs_cffi.worker" in argument for argument in sys.orig_argv):
    if "TRACE_DIRECTORY" in os.environ:
        import tracing  # noqa: F401
    if "CORRUPTION" in os.environ:
        import corruption  # noqa: F401
