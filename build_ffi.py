"""Builds the cffi extension (bindings and timed loops) and the emulator's libraries.

As a script, it does an incremental build in place. setuptools calls the same code through the
BuildLibraries and BuildPackage commands, which pyproject.toml registers.
"""

import argparse
import contextlib
import fcntl
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cffi
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
COMPILER = shlex.split(os.environ.get("CC", "cc"))
COMPILER_FLAGS = (
    "-O2",
    "-g",
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-pthread",
)
SANITIZER_FLAGS = (
    "-O1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-omit-frame-pointer",
    "-fno-lto",
)


def find_sources(*patterns: str) -> list[Path]:
    """Returns the package files that match `patterns`, relative to ROOT (the compiler's cwd)."""
    package = ROOT / "verbs_cffi"
    files = (file for pattern in patterns for file in sorted(package.glob(pattern)))
    return [file.relative_to(ROOT) for file in files]


def get_mtimes(files: Iterable[Path | str]) -> dict[str, int | None]:
    paths = {str(file): ROOT / file for file in files}
    return {
        name: path.stat().st_mtime_ns if path.exists() else None for name, path in paths.items()
    }


@dataclass(frozen=True)
class Library:
    path: str
    sources: Sequence[Path]
    flags: Sequence[str]
    link_flags: Sequence[str]


@dataclass(frozen=True)
class Build:
    """One build variant. Each step writes a stamp file with its command and input mtimes."""

    destination: Path = ROOT
    sanitize: bool = False
    strict: bool = False

    @property
    def object_directory(self) -> Path:
        return Path("build", "objects-sanitize" if self.sanitize else "objects")

    def run(self) -> None:
        (ROOT / self.object_directory).mkdir(parents=True, exist_ok=True)
        with (ROOT / self.object_directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            libraries = [
                library
                for library in (
                    self.define_extension(),
                    self.define_emulator(),
                    self.define_emulated_gpus(),
                )
                if library.sources
            ]
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                futures_by_library = [
                    [
                        pool.submit(self.compile_source, library, source)
                        for source in library.sources
                    ]
                    for library in libraries
                ]
                for library, futures in zip(libraries, futures_by_library, strict=True):
                    self.link_library(library, [future.result() for future in futures])

    def define_extension(self) -> Library:
        python_include = sysconfig.get_path("include")
        return Library(
            "verbs_cffi/_native.abi3.so",
            [self.generate_cffi_source(), *find_sources("verbs/*.c", "shim/*.c")],
            ["-iquote", ".", "-isystem", python_include, "-DPy_LIMITED_API=0x030f0000"],
            ["-libverbs", "-lrdmacm", "-ldl", "-lm"],
        )

    def define_emulator(self) -> Library:
        return Library(
            "verbs_cffi/emulator/libemu0.so",
            find_sources("emulator/**/*.c"),
            ["-flto=auto"],
            ["-Wl,-Bsymbolic", "-ldl"],
        )

    def define_emulated_gpus(self) -> Library:
        return Library(
            "verbs_cffi/emulator/libemu0gpu.so",
            find_sources("gpu/emulated/*.c"),
            ["-fvisibility=hidden"],
            ["-Wl,-Bsymbolic,-soname,libemu0gpu.so"],
        )

    def generate_cffi_source(self) -> Path:
        """Generates the extension module's C source from the cffi declarations."""
        cffi_source = self.object_directory / "_native.c"
        declarations, includes = (
            find_sources("verbs/decl/*.h", "shim/api.h", "gpu/api.h"),
            find_sources("verbs/*.h", "shim/api.h", "gpu/api.h"),
        )
        preamble = "#include <sys/mman.h>\n"
        preamble += "".join(f'#include "{header}"\n' for header in includes)
        build_key = [cffi.__version__, preamble, *map(str, declarations)]
        if not self.is_up_to_date(cffi_source, build_key):
            inputs = get_mtimes(declarations)
            ffi = cffi.FFI()
            for header in declarations:
                ffi.cdef(re.sub(r"(?m)^#(include|pragma).*$", "", (ROOT / header).read_text()))
            ffi.set_source("verbs_cffi._native", preamble)
            with contextlib.redirect_stdout(io.StringIO()):
                ffi.emit_c_code(str(ROOT / cffi_source))
            self.write_stamp(cffi_source, build_key, inputs)
        return cffi_source

    def compile_source(self, library: Library, source: Path) -> Path:
        output = self.object_directory / f"{'.'.join(source.parts)}.o"
        dependency_file = output.with_suffix(".d")
        command = [
            *self.get_compiler_command(library),
            "-MMD",
            "-MF",
            str(dependency_file),
            "-c",
            str(source),
        ]
        if not self.is_up_to_date(output, command):
            initial_mtimes = get_mtimes([source, *find_sources("**/*.h")])
            has_warnings = self.run_compiler(command, output)
            dependencies = (ROOT / dependency_file).read_text().replace("\\\n", "").split()[1:]
            # Use the mtimes from before compilation, so a file modified during it is rebuilt.
            inputs = {
                name: initial_mtimes.get(name, mtime)
                for name, mtime in get_mtimes(dependencies).items()
            }
            self.write_stamp(output, command, inputs, has_warnings)
        return output

    def link_library(self, library: Library, objects: list[Path]) -> None:
        output = self.destination / library.path
        command = [
            *self.get_compiler_command(library),
            "-shared",
            *map(str, objects),
            *library.link_flags,
        ]
        command += shlex.split(os.environ.get("LDFLAGS", ""))
        if not self.is_up_to_date(output, command):
            output.parent.mkdir(parents=True, exist_ok=True)
            self.write_stamp(
                output, command, get_mtimes(objects), self.run_compiler(command, output)
            )

    def get_compiler_command(self, library: Library) -> list[str]:
        flags = [*COMPILER_FLAGS, *library.flags, *(SANITIZER_FLAGS if self.sanitize else ())]
        return [*COMPILER, *flags, *shlex.split(os.environ.get("CFLAGS", ""))]

    def run_compiler(self, command: list[str], output: Path) -> bool:
        """Replaces `output` atomically, as it may be in use. Returns True if there are warnings."""
        temporary_path = ROOT / output.with_name(f".partial.{output.name}")
        command = [*command, *(["-Werror"] if self.strict else []), "-o", str(temporary_path)]
        completed = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
        sys.stderr.write(completed.stderr)
        if completed.returncode:
            raise SystemExit(f"build_ffi.py: could not build {output}")
        temporary_path.replace(ROOT / output)
        return bool(completed.stderr)

    def get_stamp_path(self, output: Path) -> Path:
        return ROOT / self.object_directory / f"{output.name}.json"

    def write_stamp(
        self,
        output: Path,
        build_key: list[str],
        inputs: dict[str, int | None],
        has_warnings: bool = False,
    ) -> None:
        stamp = {
            "build_key": build_key,
            "mtimes": inputs | get_mtimes([output]),
            "has_warnings": has_warnings,
        }
        self.get_stamp_path(output).write_text(json.dumps(stamp))

    def is_up_to_date(self, output: Path, build_key: list[str]) -> bool:
        try:
            stamp = json.loads(self.get_stamp_path(output).read_text())
        except FileNotFoundError, ValueError:
            return False
        if stamp.get("build_key") != build_key or (self.strict and stamp["has_warnings"]):
            return False
        return bool(stamp["mtimes"] == get_mtimes([*stamp["mtimes"], output]))


class BuildLibraries(build_ext):
    """Builds the libraries. No -Werror: a newer compiler must not fail an installation."""

    def run(self) -> None:
        is_inplace = self.inplace or self.editable_mode
        Build(ROOT if is_inplace else Path(self.build_lib).resolve()).run()


class BuildPackage(build_py):
    """Copies the example scenarios into the installed package."""

    def run(self) -> None:
        package = Path(self.build_lib, "verbs_cffi")
        # setuptools would otherwise package stale files from a previous build.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        (package / "scenarios").mkdir(parents=True, exist_ok=True)
        for scenario in ROOT.glob("scenarios/*.yaml"):
            shutil.copy(scenario, package / "scenarios")


def main() -> None:
    parser = argparse.ArgumentParser(description="Builds the C parts of verbs_cffi in place.")
    parser.add_argument("--allow-warnings", action="store_true", help="omit -Werror")
    parser.add_argument(
        "--sanitize", action="store_true", help="build with ASan and UBSan, into build/sanitize"
    )
    options = parser.parse_args()
    destination = ROOT / "build" / "sanitize" if options.sanitize else ROOT
    Build(destination, options.sanitize, strict=not options.allow_warnings).run()


if __name__ == "__main__":
    main()
