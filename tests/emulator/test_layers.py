"""Checks that no symbol reference or #include in the emulator's C points to a higher layer."""

import graphlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[2] / "verbs_cffi" / "emulator"
LAYERS = ("ipc", "core", "queues", "engine", "verbs", "cm")  # lowest first
# The build's -flto objects hold compiler IR, which nm reads only through a matching plugin, so
# the sources are compiled again without LTO. At -O0 the optimizer removes no reference.
COMPILER_FLAGS = ("-c", "-O0", "-fno-lto", "-std=gnu11", "-D_GNU_SOURCE", "-pthread")


def find_sources(source_directory, pattern):
    return sorted(path.relative_to(source_directory) for path in source_directory.rglob(pattern))


def list_symbols(object_path, nm_option):
    output = subprocess.check_output(["nm", "-gP", nm_option, object_path], text=True)
    return [line.split()[0] for line in output.splitlines()]


def find_references(source_directory, output_directory):
    """Returns (referencing source, defining source, symbol) for each reference between files."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    object_path = output_directory / "source.o"
    definitions, undefined_symbols = {}, []
    for source in find_sources(source_directory, "*.c"):
        command = [*compiler, *COMPILER_FLAGS, source_directory / source, "-o", object_path]
        subprocess.run(command, check=True)
        definitions |= dict.fromkeys(list_symbols(object_path, "--defined-only"), source)
        undefined_symbols += [(source, name) for name in list_symbols(object_path, "-u")]
    return [
        (source, definitions[name], name)
        for source, name in undefined_symbols
        if name in definitions
    ]


def find_includes(source_directory):
    """Returns (including file, included file, path as written) for each quoted #include."""
    root = source_directory.resolve()
    return [
        (source, (root / source.parent / header).resolve().relative_to(root), header)
        for source in find_sources(root, "*.[ch]")
        for header in re.findall(r'(?m)^\s*#\s*include\s*"([^"]+)"', (root / source).read_text())
    ]


def find_upward_dependencies(dependencies):
    return [
        f"{source} -> {target}: {name}"
        for source, target, name in dependencies
        if LAYERS.index(target.parts[0]) > LAYERS.index(source.parts[0])
    ]


def find_cycle(dependencies):
    """Returns the files of one dependency cycle, or an empty set."""
    sorter = graphlib.TopologicalSorter()
    for source, target, _ in dependencies:
        sorter.add(str(source), str(target))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def write_sources(source_directory, sources):
    for name, text in sources.items():
        (source_directory / name).parent.mkdir(exist_ok=True)
        (source_directory / name).write_text(text)


def test_every_source_is_in_a_layer():
    assert {source.parts[0] for source in find_sources(SOURCE_DIRECTORY, "*.[ch]")} == set(LAYERS)


def test_no_include_points_upward():
    includes = find_includes(SOURCE_DIRECTORY)
    assert {source.parts[0] for source, _, _ in includes} == set(LAYERS)
    assert find_upward_dependencies(includes) == []


def test_no_symbol_reference_points_upward_or_forms_a_cycle(tmp_path):
    references = find_references(SOURCE_DIRECTORY, tmp_path)
    assert {source.parts[0] for source, _, _ in references} == set(LAYERS)
    assert find_upward_dependencies(references) == []
    assert find_cycle(references) == set()


@pytest.mark.parametrize(
    ("definition", "usage"),
    [
        ("int upper(void) { return 0; }", "int upper(void); int lower(void) { return upper(); }"),
        ("int upper(void) { return 0; }", "int upper(void); int (*lower)(void) = upper;"),
        ("__thread int upper;", "extern __thread int upper; int lower(void) { return upper; }"),
    ],
    ids=["call", "function_pointer", "variable"],
)
def test_upward_reference_is_detected(tmp_path, definition, usage):
    write_sources(tmp_path, {"cm/upper.c": definition, "ipc/lower.c": usage})
    violations = find_upward_dependencies(find_references(tmp_path, tmp_path))
    assert violations == ["ipc/lower.c -> cm/upper.c: upper"]


def test_upward_include_is_detected(tmp_path):
    write_sources(
        tmp_path, {"core/core.h": '#include "../cm/cm.h"', "cm/cm.h": '#include "../core/core.h"'}
    )
    violations = find_upward_dependencies(find_includes(tmp_path))
    assert violations == ["core/core.h -> cm/cm.h: ../cm/cm.h"]


def test_cycle_within_a_layer_is_detected(tmp_path):
    sources = {
        "ipc/first.c": "extern int second; void *first = &second;",
        "ipc/second.c": "extern int first; void *second = &first;",
    }
    write_sources(tmp_path, sources)
    assert find_cycle(find_references(tmp_path, tmp_path)) == set(sources)
