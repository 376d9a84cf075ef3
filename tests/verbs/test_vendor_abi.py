"""libefa and libmlx5 are called through local declarations, and are not linked."""

import subprocess
from pathlib import Path

import build_ffi
from verbs_cffi import _native, emulator


def test_declarations_match_the_vendor_headers():
    source = Path(__file__).with_name("vendor_abi.c")
    flags = ["-fsyntax-only", "-iquote", build_ffi.ROOT]
    subprocess.run([*build_ffi.COMPILER, *flags, source], check=True)


def test_no_vendor_library_is_linked():
    command = ["readelf", "--dynamic", _native.__file__, emulator.LIBRARY]
    output = subprocess.check_output(command, text=True)
    assert [name for name in ("libibverbs", "libefa", "libmlx5") if name in output] == [
        "libibverbs"
    ]
