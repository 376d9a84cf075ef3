"""Python mappings as sources of `load_jobs`."""

import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import yaml

from verbs_cffi.model.host import Host
from verbs_cffi.scenario import ScenarioError, load_jobs

SHIPPED_FILES = sorted(Path(__file__).parents[2].glob("scenarios/*.yaml"))


def get_error_message(*sources):
    with pytest.raises(ScenarioError) as caught:
        load_jobs(sources)
    return str(caught.value)


@pytest.mark.parametrize("path", SHIPPED_FILES, ids=lambda path: path.stem)
def test_a_mapping_yields_the_same_jobs_as_its_file(path):
    expected, actual = (
        [(job.case, job.requested, job.hosts, job.limits) for job in load_jobs([source])]
        for source in (path, yaml.safe_load(path.read_text()))
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("mapping", "text"),
    [
        ({}, "{}"),
        ({"op": "write", "size": "64..1MiB"}, "op: write\nsize: 64..1MiB"),
        ({"size": "[64, 4KiB]"}, "size: [64, 4KiB]"),
        ({"size": "'4096'"}, "size: 4096"),
        ({"size": [100, 200]}, "size: [100, 200]"),
        ({"size": (1, "8..32")}, "size: [1, 8..32]"),
        ({"qps": range(1, 8, 3)}, "qps: [1, 4, 7]"),
        ({"iters": 1e6, "events": [False, True]}, "iters: 1000000\nevents: [false, true]"),
        ({"duration": 0.25, "rate": None}, "duration: 250ms\nrate: none"),
        ({"RX-Depth": 9}, "rx_depth: 9"),
        ({"gid": "::ffff:10.0.0.1"}, "gid: 10.0.0.1"),
        ({"emulator": "{rate: 1Gbit/s}"}, "emulator: {rate: 1Gbit/s}"),
        ({"emulator": {"profile": [None, "null"]}}, "emulator: {profile: [none, 'null']}"),
        (MappingProxyType({"emulator": MappingProxyType({"loss": "1%"})}), "emulator: {loss: 1%}"),
        ({"size": 2 ** np.arange(3)}, "size: [1, 2, 4]"),
        ({"size": np.array(8), "op": np.array(["read"])}, "size: 8\nop: read"),
        ({"qps": [np.int32(2)], "srq": np.True_}, "qps: 2\nsrq: true"),
        ({"duration": np.float64(0.5)}, "duration: 500ms"),
    ],
)
def test_values_are_equivalent_to_yaml(tmp_path, mapping, text):
    path = tmp_path / "scenario.yaml"
    path.write_text(text)
    assert load_jobs([mapping]) == load_jobs([path])


def test_host_text_is_verbatim():
    command = ("sh", "-c", '[ -f x ] && exec "$@" # a: b', "'")
    keys = {"command": command, "env": {"A": '{"a": 1}'}, "python": Path("/p"), "device": "{name}0"}
    (job,) = load_jobs({"hosts": {"a": keys, "b": None}})
    assert job.hosts == (
        Host(name="a", command=command, env={"A": '{"a": 1}'}, python="/p", device="a0"),
        Host(name="b"),
    )


def test_only_flat_mappings_are_numbered(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("size: 1")
    sources = [{"scenarios": {64: None}}, {}, str(path), {}, {"size": 2}]
    names = [job.scenario for job in load_jobs(sources)]
    assert names == ["64", "scenario", "file", "scenario2", "scenario3"]


def test_shared_names_get_the_source_as_a_suffix(tmp_path):
    path = tmp_path / "bw.yaml"
    path.write_text("size: 1")
    mapping = {"scenarios": {"bw": {}}}
    names = [job.scenario for job in load_jobs([mapping, path, mapping])]
    assert names == ["bw (sources[0])", "bw (bw.yaml)", "bw (sources[2])"]
    assert len({job.scenario for job in load_jobs([mapping, mapping])}) == 2


def test_overrides_and_filters_apply_to_mappings():
    (job,) = load_jobs({"size": [1, 2]}, overrides=["op=read"], only=["size=2"])
    assert job.requested == {"size": 2, "op": "read"}


def test_errors_name_the_source_and_key_without_line_numbers():
    message = get_error_message(
        {"iters": [5, 0], "rxdepth": 5},
        {"scenarios": {"a": {"rx_depth": 1, "rx-depth": 2}}},
    )
    assert message.splitlines() == [
        "sources[0]['iters'][1]: iters: must be at least 1, not 0",
        "sources[0]['rxdepth']: unknown key 'rxdepth'; did you mean 'rx_depth'?",
        "sources[1]['scenarios']['a']['rx-depth']: duplicate key 'rx-depth'",
    ]


@pytest.mark.parametrize(
    ("mapping", "expected_message"),
    [
        ({"size": {1, 2}}, "unsupported type set"),
        ({"size": b"64"}, "unsupported type bytes"),
        ({("size",): 1}, "unsupported type tuple"),
        ({"size": "[1, 2"}, "not valid YAML"),
        ({"size": "[1,024]"}, "ambiguous"),
        ({"size": float("nan")}, "expected a size"),
        ({"size": 10**5000}, "exceeds 1024 bits"),
        ({"iters": True}, "expected an integer"),
        ({"size": range(0)}, "empty list"),
        ({"size": np.ones((1, 1))}, "found a list"),
        ({"emulator": {"delay": 5e-6}}, "needs a unit"),
        pytest.param({"size": range(1, 10**12)}, "500,000 values", marks=pytest.mark.slow),
    ],
)
def test_invalid_value_is_rejected(mapping, expected_message):
    (message,) = get_error_message(mapping).splitlines()
    assert message.startswith("sources[0]")
    assert expected_message in message
    assert " line " not in message


def test_a_cyclic_mapping_is_rejected():
    mapping = {}
    mapping["defaults"] = mapping
    assert "limit of 32 levels" in get_error_message(mapping)


def test_loading_a_mapping_does_not_import_numpy():
    code = (
        "import sys; from verbs_cffi.scenario import load_jobs;"
        "load_jobs([{'size': range(1, 3)}]); print(*sys.modules)"
    )
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
