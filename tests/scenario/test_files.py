import subprocess
import sys
from pathlib import Path

import pytest

import verbs_cffi
from verbs_cffi.model.host import LOCAL_PAIR, EmulatedLink
from verbs_cffi.model.job import Limit
from verbs_cffi.model.keys import AUTO
from verbs_cffi.scenario import ScenarioError, load_jobs

FULL = """\
defaults: {pattern: stream, op: write}
scenarios:
  bandwidth:
    transport: [rc, xrc]
    size: 64..1MiB x128
    exclude: [{transport: xrc, size: 64}]
    expect:
      - {where: {size: {min: 64KiB}}, bandwidth: {min: 90Gbit/s}}
  latency:
    pattern: pingpong
    events: [false, true]
    include:
      - {size: 64, iters: 100_000}
      - {size: 1MiB, iters: 1000}
"""


def get_key_values(jobs, *keys):
    return [tuple(getattr(job.case, key) for key in keys) for job in jobs]


def test_flat_file_is_one_scenario_named_after_it(load_text):
    jobs = load_text("transport: rc\nxrc: true\nsize: [64, 4KiB]\nexpect: {loss: {max: 0}}")
    assert get_key_values(jobs, "transport", "xrc", "size") == [
        ("xrc", True, 64),
        ("xrc", True, 4096),
    ]
    assert [(job.scenario, job.hosts, job.limits) for job in jobs] == 2 * [
        ("s", LOCAL_PAIR, (Limit(metric="loss", max=0),))
    ]


def test_full_file(load_text):
    jobs = load_text(FULL)
    assert get_key_values(jobs[:5], "transport", "size") == [
        ("rc", 64),
        ("rc", 8192),
        ("rc", 1 << 20),
        ("xrc", 8192),
        ("xrc", 1 << 20),
    ]
    assert [bool(job.limits) for job in jobs[:5]] == [False, False, True, False, True]
    assert jobs[2].limits == (Limit(metric="bandwidth", min=9e10),)
    assert get_key_values(jobs[5:], "pattern", "op", "size", "iters", "events") == [
        ("pingpong", "write", size, iters, events)
        for size, iters in [(64, 100_000), (1 << 20, 1000)]
        for events in (False, True)
    ]


def test_xrc_flag_changes_only_rc_and_duplicates_are_removed(load_text):
    jobs = load_text("transport: [rc, xrc, ud]\nxrc: [false, true]")
    expected = [("rc", False), ("xrc", True), ("ud", False), ("ud", True)]
    assert get_key_values(jobs, "transport", "xrc") == expected


def test_scenario_replaces_the_length_and_adds_to_the_link_and_limits_of_defaults(load_text):
    timed, counted = load_text("""
        defaults: {iters: 5, emulator: {profile: a}, expect: {p99: {max: 9us}}}
        scenarios:
          timed: {duration: 1s, emulator: {loss: 1%}, expect: {line_rate: {min: 90}}}
          counted:
    """)
    assert timed.requested == {"emulator": {"profile": "a", "loss": 0.01}, "duration": 1.0}
    assert timed.limits == (Limit(metric="p99", max=9e-6), Limit(metric="line_rate", min=90))
    assert counted.requested == {"iters": 5, "emulator": {"profile": "a"}}


def test_link_keys_and_whole_links_can_be_swept(load_text):
    swept_keys = load_text(
        "emulator: {rate: 1Gbit/s, loss: 0%..2% +1%}\nexclude: {emulator: {loss: 1%}}"
    )
    assert [job.case.emulator for job in swept_keys] == [
        EmulatedLink(rate=1e9, loss=loss) for loss in (0, 0.02)
    ]
    swept_links = load_text("emulator: [none, {profile: [a, b]}]")
    assert [job.requested["emulator"] for job in swept_links] == [
        None,
        {"profile": "a"},
        {"profile": "b"},
    ]


@pytest.mark.parametrize(
    ("expectation", "expected_message"),
    [
        ("{bandwidth: {min: 90}}", "needs a unit"),
        ("{bandwidth: {min: 9GB/s}}", "ambiguous"),
        ("{latency: {max: 2}}", "needs a unit"),
        ("{message_rate: {min: 2}}", "needs a unit"),
        ("{loss: {max: 1}}", "needs a unit"),
        ("{loss: {max: 200%}}", "at most 100%"),
        ("{bandwidth: 90Gbit/s}", "expected {min"),
        ("{p50: {min: 2us, max: 1us}}", "no value lies between"),
        ("{p50: {maximum: 1us}}", "did you mean 'max'"),
        ("{bandwith: {min: 1Gbit/s}}", "did you mean 'bandwidth'"),
        ("{where: {size: 4k}}", "specify a metric"),
        ("{where: {size: {max: auto}}, loss: {max: 0}}", "must be a number"),
        ("{where: {sise: 4k}, loss: {max: 0}}", "did you mean 'size'"),
        ("{where: {op: read}, loss: {max: 0}}", "matches no case"),
    ],
)
def test_bad_expectation(load_error, expectation, expected_message):
    (message,) = load_error(f"expect: [{expectation}]").splitlines()
    assert expected_message in message


def test_where_in_defaults_needs_to_match_in_one_scenario_only(load_text):
    jobs = load_text("""
        defaults:
          expect: {where: {rate: {min: 2M/s}}, loss: {max: 1%}}
        scenarios: {a: {rate: [1M/s, 5Gbit/s]}, b: {rate: 3M/s}}
    """)
    assert [job.limits for job in jobs] == [(), (), (Limit(metric="loss", max=1),)]


def test_all_errors_are_reported_in_line_order(load_error):
    message = load_error("""
        size: 64
        size: 128
        rxdepth: 5
        srq: 7
        iters: 0
        expect:
          - {where: {size: 1MiB}, loss: {max: 0}}
          - {where: {iters: 9}, loss: {max: 0}}
    """)
    assert message.splitlines() == [
        "s.yaml:2:1: duplicate key 'size'; first on line 1",
        "s.yaml:3:1: unknown key 'rxdepth'; did you mean 'rx_depth'?",
        "s.yaml:4:6: srq: unknown value '7'; expected one of true, false",
        "s.yaml:5:8: iters: must be at least 1, not 0",
        "s.yaml:7:6: this `where` matches no case",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_endings(load_text, encoding, newline):
    assert load_text(FULL.replace("\n", newline).encode(encoding)) == load_text(FULL)


def test_text_pasted_with_no_break_spaces(load_text):
    assert load_text(FULL.replace(" ", "\N{NO-BREAK SPACE}")) == load_text(FULL)


def test_anchors_and_merge_keys(load_text):
    merged = load_text("""
        x-base: &base {rx-depth: 4, op: read, size: &sizes [8, 16]}
        scenarios:
          a: {<<: [{op: write}, *base], rx_depth: 5}
          b: {size: *sizes}
    """)
    assert merged == load_text(
        "scenarios: {a: {op: write, rx_depth: 5, size: 8..16}, b: {size: 8..16}}"
    )


EXPONENTIAL_ALIASES = "x-0: &a0 [1, 1]\n" + "".join(
    f"x-{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)
)
BAD_FILES = [
    ("scenarios:\n\ta: {}", "s.yaml:2:1: a tab in the indentation"),
    ("scenarios:\n  a:\n    size: 1\n\top: read", "a tab in the indentation"),
    ("hosts: {node[01-64]: {}}", 'needs quotes: "node[01-64]"'),
    ("hosts:\n  a: {ssh: node[01-64]}", 'needs quotes: "node[01-64]"'),
    ("hosts:\n  a: {ssh: me@{name}}", 'needs quotes: "me@{name}"'),
    ("```yaml\nsize: 1\n```", "Markdown fence"),
    ("exclude: {rate: {min: 1M/s, max: 9Gbit/s}}", "no value lies between"),
    ("exclude: [" + "{sl: 1}, " * 10_001 + "]", "limit of 10,000 entries"),
    ("size: [1, 2", "not valid YAML"),
    ("{size:64}", "space after the colon"),
    ("rx_depth: 1\nrx-depth: 2", "duplicate key 'rx-depth'"),
    ("iters: 5\nduration: 1s", "keep one"),
    ("size: 1\nscenarios: {a: }", "belongs under `defaults`"),
    ("scenarios: {a: {hosts: slurm}}", "top level"),
    ("scenarios: [a]", "expected names"),
    ("scenarios: {a: 5}", "expected `key: value`"),
    ("ssh: a", "under `hosts`"),
    ("exclude: {op: send}", "removes every case of 's'"),
    ("size: 1\n---\nsize: 2", "second YAML document"),
    ("size: !!python/name:os.system x", "tag"),
    ("size: &a [*a]", "no anchor"),
    ("# nothing", "s.yaml: the document is empty"),
    ("- size: 1", "expected `key: value`"),
    (b"size: 1\n# caf\xe9\n", "s.yaml:2:6: not UTF-8"),
    (b"#" * (2**20 + 1), "limit of 1 MiB"),
    ("size: " + "[" * 500_000, "limit of 32 levels"),
    (EXPONENTIAL_ALIASES, "aliases exceed the limit"),
    ("iters: 1..1e12 +1", "100,000 cases"),
    ("iters: 1..1000 +1\nsize: 1..1000 +1\nqps: 1..1000 +1", "100,000 cases"),
    ("defaults: {iters: 1..60000 +1}\nscenarios: {a: , b: }", "100,000 cases"),
    ("".join(f"k{i}: 1\n" for i in range(200)), "stopped after 100 errors"),
]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    BAD_FILES,
    ids=[expected_message for _, expected_message in BAD_FILES],
)
def test_bad_file(load_error, content, expected_message):
    assert expected_message in load_error(content)


@pytest.mark.slow
def test_exactly_max_cases_is_allowed(load_text):
    assert len(load_text("iters: 1..1000 +1\nsize: 1..100 +1")) == 100_000


def test_every_unreadable_file_is_named(tmp_path):
    with pytest.raises(ScenarioError, match=r"(?s)Is a directory.*gone.yaml: .*No such file"):
        load_jobs([tmp_path, tmp_path / "gone.yaml"])


def test_files_that_share_a_name_stay_distinct_and_one_file_counts_once(tmp_path):
    paths = [tmp_path / directory / "bw.yaml" for directory in ("a", "b")]
    for path in paths:
        path.parent.mkdir()
        path.write_text("size: 64")
    names = ["bw (a/bw.yaml)", "bw (b/bw.yaml)"]
    assert [job.scenario for job in load_jobs([*paths, paths[0]])] == names
    assert len(load_jobs(paths, only=["scenario=bw"])) == 2
    assert len(load_jobs(paths, only=[f"scenario={names[1]}"])) == 1


@pytest.mark.parametrize("name", ["<script>", "=1+1", "a|b", "[red]x", "010", "No", "a: b"])
def test_scenario_names_stay_text(load_text, name):
    (job,) = load_text(f"scenarios: {{'{name}': , other: }}", only=[f"scenario={name}"])
    assert job.scenario == name


def test_set_overrides_sweeps_and_include(load_text):
    jobs = load_text(FULL, overrides=["size=[1k, 2k]", "transport=uc", "events=no", "duration=1s"])
    assert (
        get_key_values(jobs, "size", "iters", "duration") == [(1024, AUTO, 1), (2048, AUTO, 1)] * 2
    )


def test_set_iters_replaces_a_duration_and_dotted_keys_set_link_keys(load_text):
    text = "duration: 1s\nemulator: {rate: 1Gbit/s}\nexpect: {loss: {max: 0}}"
    (job,) = load_text(text, overrides=["iters=1", "iters=7", "emulator.delay=1us", "expect=[]"])
    assert job.requested == {"emulator": {"rate": 1e9, "delay": 1e-6}, "iters": 7}
    assert job.limits == ()


@pytest.mark.parametrize(
    ("only", "count"),
    [
        (["scenario=latency"], 4),
        (["scenario=latency", "scenario=bandwidth"], 9),
        (["size=1024k"], 4),
        (["size=64", "size=8k"], 5),
        (["size={min: 8k}", "transport=XRC"], 2),
        (["verify=final", "rx-depth=auto", "qps=1"], 9),
    ],
)
def test_only(load_text, only, count):
    assert len(load_text(FULL, only=only)) == count


def test_only_matches_the_default_size(load_text):
    assert get_key_values(load_text("transport: [rc, ud]", only=["size=1k"]), "transport") == [
        ("ud",)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": ["size"]}, "--set size: expected KEY=VALUE"),
        ({"overrides": ["sise=1"]}, "--set sise=1: unknown key 'sise'; did you mean 'size'?"),
        ({"overrides": ["size=[1,024]"]}, "--set size=[1,024]: size: '1,024' is ambiguous"),
        ({"overrides": ["size=[1"]}, "--set size=[1: not valid YAML"),
        ({"overrides": ["iters=1", "duration=1s"]}, "--set duration=1s: iters and duration"),
        ({"overrides": ["defaults.size=1"]}, "--set defaults.size=1: --set applies to every"),
        ({"overrides": ["size=64", "transport=xrc", "exclude={size: 64}"]}, "--set: `exclude`"),
        ({"only": ["size=64", "size=3"]}, "--only size=3: matches no case"),
        ({"only": ["scenario=latncy"]}, "--only scenario=latncy: no scenario has this name; did"),
        ({"only": ["size=8k", "events=true"]}, "--only size=8k --only events=true: no case"),
    ],
)
def test_bad_argument_is_named(load_error, options, message):
    assert load_error(FULL, **options).startswith(message)


def test_a_plain_file_needs_no_heavy_import(load_text):
    load_text(FULL)
    root = Path(verbs_cffi.__file__).parent.parent
    code = (
        f"import sys; sys.path.insert(0, {str(root)!r});"
        "from verbs_cffi.scenario import load_jobs; load_jobs(['s.yaml']); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "yaml" in imported
    assert not {"ClusterShell", "difflib", "cffi", "verbs_cffi.verbs"} & set(imported)
