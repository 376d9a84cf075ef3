"""libc calls and constants that some builds of Python, such as conda-forge's, omit from `os`."""

import os

from verbs_cffi._native import ffi, lib


def create_memfd(name: str, *, huge_pages: bool = False) -> int:
    """Returns a close-on-exec descriptor of a new anonymous file. Raises OSError."""
    flags = lib.MFD_CLOEXEC | (lib.MFD_HUGETLB if huge_pages else 0)
    descriptor: int = lib.memfd_create(name.encode(), flags)
    if descriptor < 0:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    return descriptor
