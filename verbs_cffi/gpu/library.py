"""Loads a vendor's library, and calls the functions that api.h declares."""

import os
from collections.abc import Mapping, Sequence
from typing import ClassVar, Final

from verbs_cffi import emulator
from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.errors import CData

_MAX_TEXT_BYTES: Final = 256
_NO_EMULATED_GPU: Final = "the emulated host has no GPU; set emulator: {gpus: 1}"


class GpuError(OSError):
    """The message states the cause and, if one is known, the remedy."""


class VendorLibrary:
    """On the emulator, this is the library of the emulated GPUs: `emu0` can reach no real one."""

    missing_remedy: ClassVar[str]
    no_device_status: ClassVar[int]
    remedies: ClassVar[Mapping[int, str]]
    """By status."""

    def __init__(self, names: Sequence[str]) -> None:
        if emulator.is_preloaded(os.environ):
            names = [str(emulator.GPU_LIBRARY)]
        errors = []
        for name in names:
            if handle := lib.dlopen(os.fsencode(name), lib.RTLD_NOW):
                self._handle = handle
                self.is_emulated = self.has_function("emu0_gpu_map")
                return
            errors.append(os.fsdecode(ffi.string(lib.dlerror())))
        # A library that exists but lacks a dependency is more informative than a missing one.
        causes = (error for error, name in zip(errors, names, strict=True) if name not in error)
        raise GpuError(f"{next(causes, errors[0])}; {self.missing_remedy}")

    def has_function(self, name: str) -> bool:
        return bool(lib.dlsym(self._handle, name.encode()))

    def get_function(self, name: str) -> CData:
        if not (pointer := lib.dlsym(self._handle, name.encode())):
            raise GpuError(f"the GPU library has no {name}; upgrade the GPU driver")
        return ffi.cast(f"vc_{name} *", pointer)

    def call_function(self, name: str, *arguments: object) -> None:
        if status := self.get_function(name)(*arguments):
            raise self.build_error(name, status)

    def query_value(self, name: str, c_type: str, *arguments: object) -> CData:
        """Calls a function whose first parameter receives a `c_type`, and returns that."""
        output = ffi.new(f"{c_type} *")
        self.call_function(name, output, *arguments)
        return output[0]

    def query_text(self, name: str, device: int) -> str:
        output = ffi.new("char[]", _MAX_TEXT_BYTES)
        self.call_function(name, output, _MAX_TEXT_BYTES - 1, device)
        return os.fsdecode(ffi.string(output))

    def count_devices(self, name: str) -> int:
        if not (count := int(self.query_value(name, "int"))):
            raise self.build_error(name, self.no_device_status)
        return count

    def build_error(self, name: str, status: int) -> GpuError:
        remedy = self.remedies.get(status)
        if self.is_emulated and status == self.no_device_status:
            remedy = _NO_EMULATED_GPU
        pointer = self.get_status_name(status)
        status_name = os.fsdecode(ffi.string(pointer)) if pointer else f"status {status}"
        return GpuError(f"{name} failed: {status_name}{f'; {remedy}' if remedy else ''}")

    def get_status_name(self, status: int) -> CData:
        """Returns a C string, or NULL."""
        raise NotImplementedError
