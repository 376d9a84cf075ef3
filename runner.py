#!/usr/bin/env python3
"""Runs verbs-runner from a checkout: `python runner.py scenarios/xrc_bw.yaml`."""

import os
import sys

ROOT = os.path.dirname(os.path.realpath(__file__))
VENV_PYTHON = f"{ROOT}/.venv/bin/python"

if __name__ == "__main__":
    if not os.path.exists(f"{ROOT}/verbs_cffi/_native.abi3.so"):
        # The extension is not built in this checkout, so import an installed copy instead.
        sys.path = [directory for directory in sys.path if os.path.realpath(directory) != ROOT]
    elif sys.executable != VENV_PYTHON and os.path.exists(VENV_PYTHON):
        os.execv(VENV_PYTHON, [VENV_PYTHON, *sys.argv])
    try:
        from verbs_cffi.cli import main
    except ModuleNotFoundError as error:
        print(f"runner.py: {error}; run {ROOT}/scripts/setup first", file=sys.stderr)
        sys.exit(2)
    sys.exit(main())
