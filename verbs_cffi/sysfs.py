"""Reads /sys and /proc. Any file may be missing, as in a container."""


def read_sysfs(path: str) -> str:
    """Returns the stripped content of a file in /sys or /proc, or "" if it cannot be read."""
    try:
        with open(path, errors="replace") as file:  # noqa: PTH123 - pathlib is slow to import
            return file.read(1 << 14).strip()
    except OSError:
        return ""
