"""Mock kernel drivers and NICs, on which the real libibverbs and providers run."""

import contextlib
import fcntl
import functools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

lazy import build_ffi

COMMON_SOURCE_DIRECTORY = Path("tests/support/mock_uverbs")
COMPILER_FLAGS = (
    *("-iquote", ".", "-iquote", str(COMMON_SOURCE_DIRECTORY)),
    *("-flto=auto", "-fvisibility=hidden", "-fno-strict-aliasing"),
)


@dataclass(frozen=True)
class MockDevice:
    name: str
    directory: Path
    environment: dict[str, str]
    """The variables to add to a process's environment. Such processes share the device."""

    def build_environment(self) -> dict[str, str]:
        return os.environ | self.environment

    def read_log(self, name: str) -> list[str]:
        """Returns the lines of a log, such as `errors` or `trace`."""
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def pop_errors(self) -> list[str]:
        """Returns and clears the refused commands and failed WQEs, for tests that expect some."""
        errors = self.read_log("errors")
        (self.directory / "errors").unlink(missing_ok=True)
        return errors


@functools.cache
def build_mock(vendor: str, extension: Path | None) -> Path:
    """Builds tests/VENDOR/mock incrementally, and returns the path of the library."""
    root, build = build_ffi.ROOT, build_ffi.Build(strict=True)
    sources = [
        source.relative_to(root)
        for directory in (COMMON_SOURCE_DIRECTORY, f"tests/{vendor}/mock")
        for source in sorted((root / directory).glob("*.c"))
    ]
    name = vendor
    if extension:
        sources.append(extension)
        name += f"_{extension.stem}"
    library = build_ffi.Library(f"build/libmock_{name}.so", sources, COMPILER_FLAGS, ["-ldl"])
    (root / build.object_directory).mkdir(parents=True, exist_ok=True)
    with (root / build.object_directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        build.link_library(library, [build.compile_source(library, path) for path in sources])
    return root / library.path


@contextlib.contextmanager
def open_mock(
    vendor: str, device_name: str, extension: Path | None = None, **flags: bool
) -> Iterator[MockDevice]:
    """Yields a new device. `flags` are the mock's boolean environment variables.

    `extension` is a C file, relative to the repository, that overrides the mock's weak functions.
    Raises RuntimeError on exit if the mock refused a command or failed a WQE.
    """
    # A sanitizer runtime that is already preloaded must remain first.
    preload = f"{os.environ.get('LD_PRELOAD', '')} {build_mock(vendor, extension)}".strip()
    with tempfile.TemporaryDirectory(prefix=f"mock-{vendor}-") as directory:
        environment = {name: str(int(is_set)) for name, is_set in flags.items()}
        environment |= {"LD_PRELOAD": preload, "MOCK_UVERBS_DIRECTORY": directory}
        device = MockDevice(device_name, Path(directory), environment)
        yield device
        if errors := device.pop_errors():
            raise RuntimeError("\n".join([f"mock {device_name} logged errors:", *errors]))
