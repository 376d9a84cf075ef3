"""Input that has a valid reading which its author did not intend, or that is unsafe to display."""

import pytest

from verbs_cffi.scenario import ScenarioError, load_jobs

LONG_TEXT = "x" * 500_000
REJECTED_FILES = [
    ("scenarios: {a: , defaults: {size: 64}}", "defaults belongs at the top level"),
    ("scenarios: {a: , Hosts: {}}", "hosts belongs at the top level"),
    ("scenarios: {a: , exclude: {size: 64}}", "exclude belongs inside a scenario or under"),
    ("scenarios: {a: , exclude: [{size: 64}]}", "exclude belongs inside a scenario or under"),
    ("scenarios: {a: , include: {size: 64}}", "include belongs inside"),
    ("scenarios: {a: , emulator: {rate: 1Gbit/s}}", "emulator belongs inside"),
    ("scenarios: {a: , size: 64}", "size belongs inside"),
    ("hosts: {a: , defaults: {cpu: 1}}", "defaults is not a host"),
    ("size: [1,5MiB]", "'1,5MiB' is ambiguous: write 1.5MiB"),
    ("rate: [1Gbit/s, 2,5Gbit/s]", "write 2.5Gbit/s"),
    ("emulator: {loss: [0,1%]}", "write 0.1%"),
    ("rate: 100G/s", "write 100Gbit/s for bits, or 100Gmsg/s for messages"),
    ('hosts: {a: {ssh: "{host}"}}', "unknown placeholder '{host}'; the host's name is {name}"),
    ('hosts: {a: {device: "mlx5_{i}"}}', "unknown placeholder '{i}'"),
    ('hosts: {a: {command: [rsh, "{Hostname}"]}}', "unknown placeholder '{Hostname}'"),
    (r'hosts: {"a\e[2J": }', r"control character '\x1b'"),
    (r'hosts: {a: {ssh: "b\r"}}', r"control character '\r'"),
    (r'scenarios: {"a\nb": }', r"control character '\n'"),
    (r'scenarios: {"a\u202e": }', r"control character '\u202e'"),
    (r'device: "\x9b2J"', r"control character '\x9b'"),
    (f"device: {LONG_TEXT}", "limit of 4,096 characters"),
    (f"x-a: &a {LONG_TEXT}\nhosts: {{a: {{command: [{'*a, ' * 9999}]}}}}", "aliases exceed"),
    (f'hosts: {{"n[1-9999]": {{env: {{A: "{{name}}{LONG_TEXT}"}}}}}}', "limit of 256 MiB"),
]


@pytest.mark.parametrize(("text", "message"), REJECTED_FILES, ids=range(len(REJECTED_FILES)))
def test_error_names_the_cause(load_error, text, message):
    error = load_error(text)
    assert message in error
    assert error.isprintable()


@pytest.mark.parametrize(
    ("text", "case_count"),
    [
        ("scenarios: {size: {size: 64}, rate: , emulator: {size: 64}}", 3),
        ("size: [64,4KiB,1MiB]", 3),
        ("size: [1, 5MiB]", 2),
        ("rate: [1Gmsg/s, 100M/s]", 2),
        ("hosts: {a: {command: [sh, -c, 'echo ${host} | awk {print}']}}", 1),
        ('scenarios: {"Größe 👨\u200d💻": }', 1),
    ],
)
def test_similar_input_is_accepted(load_text, text, case_count):
    assert len(load_text(text)) == case_count


def test_file_name_with_a_control_character_is_escaped(tmp_path):
    path = tmp_path / "a\x1b.yaml"
    path.write_text("size: 64")
    with pytest.raises(ScenarioError, match="control character") as caught:
        load_jobs(path)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("hosts: {a: {env: TOKEN=s3cr3t}}", []),
        ("hosts: {a: {env: {TOKEN=s3cr3t}}}", []),
        (r'hosts: {a: {env: {TOKEN: "s3cr3t\0"}}}', []),
        ("size: 64", ["hosts.absent.env.TOKEN=s3cr3t"]),
        ("size: 64", ["hosts={a: {command: [login, s3cr3t], shh: a}}"]),
    ],
)
def test_error_omits_env_values_and_launcher_arguments(load_error, text, overrides):
    assert "s3cr3t" not in load_error(text, overrides=overrides)
