"""Atomic file replacement: readers, crashes and ENOSPC never expose a partial file."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Atomically writes `content` to `path`, preserving an existing file's permissions."""
    temporary_path = _make_temporary_path(path)
    try:
        with temporary_path.open("xb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_replaceable(path: Path) -> None:
    """Raises the OSError that `replace_file` would raise, without modifying `path`."""
    if path.exists():
        os.close(os.open(path, os.O_WRONLY))
    temporary_path = _make_temporary_path(path)
    try:
        temporary_path.write_bytes(b"\n")
    finally:
        temporary_path.unlink(missing_ok=True)


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".verbs-runner-{os.urandom(8).hex()}.tmp")
