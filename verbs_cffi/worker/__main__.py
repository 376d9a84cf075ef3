"""`python -m verbs_cffi.worker [--emulate]`: serves a coordinator on stdin and stdout."""

import gc
import os
import signal
import sys

lazy from verbs_cffi.emulator import build_preload_environment
lazy from verbs_cffi.worker import service


def main() -> None:
    if "--emulate" in sys.argv[1:]:
        argv = [sys.executable, "-m", "verbs_cffi.worker"]
        os.execve(sys.executable, argv, build_preload_environment(os.environ))
    # The coordinator handles SIGINT, and terminates the worker by closing its stdin.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    # Modules live until exit, so resolve the lazy import without GC and exclude them from it.
    gc.disable()
    serve_requests = service.serve_requests
    gc.freeze()
    gc.enable()
    serve_requests()


main()
