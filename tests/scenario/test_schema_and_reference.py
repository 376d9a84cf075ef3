import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from verbs_cffi.cli import from_perftest, schema
from verbs_cffi.scenario.reference import update_tables
from verbs_cffi.scenario.schema import build_json_schema

ROOT = Path(__file__).parents[2]
REFERENCE_MARKDOWN = (ROOT / "docs/scenarios.md").read_text(encoding="utf-8")
VALIDATOR = Draft7Validator(build_json_schema())

VALID_FILES = [
    *re.findall(r"(?s)```yaml\n(.*?)```", REFERENCE_MARKDOWN),
    *(path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("scenarios/*.yaml"))),
    "transport: RC\nrx-depth: auto\nxrc: yes\niters: 1e6\nsize: [0x1000, 4 KiB, 1k..4k +1k]",
    "gid: [3, 10.0.0.1, 'fe80::1']\ncpu: [2, 0-3]\nmtu: 4096\nduration: 10\nrate: [none, 2M/s]",
    "emulator: {loss: [0, 1%], delay: 5µs, profile: null}\nexclude: {emulator: {loss: {min: 1%}}}",
    "hosts: slurm\nx-a: &a {op: write-imm}\nscenarios: {a: *a, b: }",
]
INVALID_FILES = [
    "rxdepth: 5",
    "iters: 0",
    "iters: 1k",
    "size: big",
    "size: []",
    "mtu: 1500",
    "transport: [rc, rd]",
    "xrc: maybe",
    "cpu: all",
    "emulator: {loss: 0.5}",
    "emulator: {speed: 1}",
    "expect: [{bandwidth: {min: 90}}]",
    "expect: [{where: {sise: 1}, loss: {max: 0}}]",
    "hosts: {a: {command: ssh a}}",
    "hosts: {a: {gid: [1, 2]}}",
    "scenarios: {a: {include: [{sl: 16}]}}",
    "size: 1\nscenarios: {a: }",
]


def test_command_prints_a_valid_schema(capsys):
    assert schema.main([]) == 0
    printed = json.loads(capsys.readouterr().out)
    Draft7Validator.check_schema(printed)
    assert printed == build_json_schema()


@pytest.mark.parametrize("text", VALID_FILES, ids=range(len(VALID_FILES)))
def test_schema_and_parser_accept(load_text, text):
    VALIDATOR.validate(yaml.safe_load(text))
    assert load_text(text, slurm_nodes=lambda: ["n1", "n2"])


@pytest.mark.parametrize("text", INVALID_FILES)
def test_schema_and_parser_reject(load_error, text):
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
    assert load_error(text).startswith("s.yaml:")


def test_key_tables_are_current():
    hint = "run: python -m verbs_cffi.scenario.reference docs/scenarios.md"
    assert update_tables(REFERENCE_MARKDOWN) == REFERENCE_MARKDOWN, hint
    assert (
        update_tables(REFERENCE_MARKDOWN.replace("| `rx_depth` |", "| `stale` |"))
        == REFERENCE_MARKDOWN
    )


def test_the_perftest_example_is_what_the_command_prints(capsys):
    markdown = (ROOT / "docs/perftest.md").read_text()
    command, output = re.search(
        r"(?s)\$ verbs-runner from-perftest (.*?)\n(.*?)```", markdown
    ).groups()
    from_perftest.main(shlex.split(command)[:1])
    assert capsys.readouterr().out == output
