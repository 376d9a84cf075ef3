"""Builds callgrind's command line, and parses its profile."""

from collections import Counter
from pathlib import Path


def build_prefix(profile: Path, *options: str) -> list[str]:
    return [
        *("valgrind", "-q", "--tool=callgrind", "--trace-children=yes", "--compress-strings=no"),
        f"--callgrind-out-file={profile}",
        *options,
    ]


def count_instructions_by_object(profile: Path) -> Counter[str]:
    """Returns the instructions executed in each ELF object, by its file name."""
    counts: Counter[str] = Counter()
    object_name, follows_call = "", False
    lines = profile.read_text(errors="replace").splitlines()
    if not lines[-1].startswith("totals:"):
        raise RuntimeError(
            "the callgrind profile is truncated (no totals line); check the CPU load"
        )
    for line in lines:
        if line.startswith("ob="):
            object_name = Path(line).name
        elif not follows_call and line[:1] in tuple("0123456789+-*"):
            counts[object_name] += int(line.split()[1])
        follows_call = line.startswith("calls=")  # the next line is the callee's cost
    return counts
