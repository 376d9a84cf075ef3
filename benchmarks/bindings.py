"""Times a Python loop through the bindings, pyverbs and `ibverbs`.

It needs cc, `ibverbs` from PyPI and the system's python3-pyverbs. The device transfers no data, so
the results are the cost of the libraries alone. The loops are in bindings_loops.py.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.programs import Device
from verbs_cffi import emulator

LOOPS_SCRIPT = Path(__file__).with_name("bindings_loops.py")
REDIRECT_SOURCE = Path(__file__).with_name("dlopen_redirect.c")
POLL_METHODS = ("poll_ids", "poll")
PEER_LIBRARIES = ("pyverbs", "ibverbs")
INTERPRETERS = {"pyverbs": "/usr/bin/python3"}  # pyverbs is built for the system Python

type CostTable = dict[str, dict[str, float]]
"""CPU ns per message, by loop shape and then by library."""


def measure_libraries(
    message_count: int = 30_000,
    round_count: int = 5,
    preload: Path = emulator.LIBRARY,
    device: str = emulator.DEVICE,
) -> CostTable:
    """Returns the minimum costs. Interleaving exposes all libraries to the same speed drift."""
    costs: CostTable = {}
    with tempfile.TemporaryDirectory() as directory:
        device_file, redirect = Path(directory, "device.so"), Path(directory, "redirect.so")
        device_file.symlink_to(preload.resolve())  # LD_PRELOAD does not support spaces in paths
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", redirect, REDIRECT_SOURCE, "-ldl"], check=True
        )
        for library in (*POLL_METHODS, *PEER_LIBRARIES) * round_count:
            env = _build_environment(device_file, *([redirect] if library == "ibverbs" else []))
            command = [
                INTERPRETERS.get(library, sys.executable),
                str(LOOPS_SCRIPT),
                library,
                device,
            ]
            output = subprocess.check_output([*command, str(message_count)], env=env)
            for shape, ns in json.loads(output).items():
                row = costs.setdefault(shape, {})
                row[library] = min(ns, row.get(library, ns))
    return costs


def compare_bindings(null_device: Device) -> Iterator[Comparison]:
    for shape, row in measure_libraries(
        preload=null_device.library, device=null_device.name
    ).items():
        peer = min(PEER_LIBRARIES, key=row.__getitem__)
        for method in POLL_METHODS:
            target = 2 if shape.startswith("batches") else 1
            yield Comparison(
                f"Python, {shape}, `{method}`", "ns", row[method], peer, row[peer], target
            )


def _build_environment(*preloads: Path) -> dict[str, str]:
    entries = ":".join([*os.environ.get("LD_PRELOAD", "").split(), *map(str, preloads)])
    return (
        os.environ | emulator.build_link_environment(None, 0, 0, "null") | {"LD_PRELOAD": entries}
    )
