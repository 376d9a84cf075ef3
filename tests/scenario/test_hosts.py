import pytest

from verbs_cffi.model.host import EmulatedLink, Host

CLUSTER = """
    hosts:
      "node[08-10]": {ssh: "me@{name}", cpu: 0-3, env: {A: 1, b: "{name}"}}
      pod: {command: [kubectl, exec, -i, 010, --]}
      here.lab: {emulator: {rate: 50Gbit/s}}
"""


@pytest.fixture
def load_hosts(load_text):
    return lambda text, *overrides, **options: (
        load_text(text, overrides=overrides, **options)[0].hosts
    )


def test_cluster(load_hosts):
    assert load_hosts(CLUSTER) == (
        *(
            Host(name=name, ssh=f"me@{name}", cpu="0-3", env={"A": "1", "b": name})
            for name in ("node08", "node09", "node10")
        ),
        Host(name="pod", command=("kubectl", "exec", "-i", "010", "--")),
        Host(name="here.lab", emulator=EmulatedLink(rate=5e10)),
    )


@pytest.mark.parametrize(
    ("entries", "order"),
    [
        ("b: , a: ", ["b", "a"]),
        ("x: , client: , server: ", ["server", "client", "x"]),
        ("client: , a: , b: ", ["a", "client", "b"]),
        ("a: , server: ", ["server", "a"]),
        ("'n[1-4]!n2': ", ["n1", "n3", "n4"]),
    ],
)
def test_server_comes_first_then_client(load_hosts, entries, order):
    assert [host.name for host in load_hosts(f"hosts: {{{entries}}}")] == order


def test_one_host_runs_both_endpoints(load_hosts):
    assert load_hosts("hosts: {a: {ssh: {name}}}", "hosts.client.cpu=1") == (
        Host(name="a:server", ssh="a"),
        Host(name="a:client", ssh="a", cpu="1"),
    )


def test_slurm_allocation(load_hosts, load_error):
    actual = load_hosts("hosts: slurm", "hosts.*.python=/p", slurm_nodes=lambda: ["n1", "n2"])
    assert actual == tuple(Host(name=name, slurm=name, python="/p") for name in ("n1", "n2"))
    assert "s.yaml:1:8: hosts: there is no Slurm allocation" in load_error("hosts: slurm")


def test_set_applies_to_the_local_pair(load_hosts):
    assert load_hosts("size: 1", "hosts.client.gid=3") == (
        Host(name="server"),
        Host(name="client", gid=3),
    )


def test_set_changes_one_host_and_keeps_its_other_keys(load_hosts):
    overrides = ["hosts.node09.env.C=2", "hosts.here.lab.emulator.loss=1%", "hosts.pod.ssh=p"]
    first, second, _, pod, local = load_hosts(CLUSTER, *overrides)
    assert (first.env, second.env) == (
        {"A": "1", "b": "node08"},
        {"A": "1", "b": "node09", "C": "2"},
    )
    assert pod == Host(name="pod", ssh="p")
    assert local.emulator == EmulatedLink(rate=5e10, loss=0.01)


def test_set_overrides_a_key_of_the_host(load_text):
    (job,) = load_text("hosts: {a: {gid: 1}, b: {gid: 1}}", overrides=["gid=2", "hosts.b.gid=3"])
    assert (job.case.gid, job.hosts) == (2, (Host(name="a"), Host(name="b", gid=3)))


@pytest.mark.parametrize("name", ["-oProxyCommand=x", "a;b", "$(x)", "[red]x", "a,b", "{0}", "010"])
def test_names_stay_text(load_hosts, name):
    assert load_hosts(f"hosts: {{'{name}': {{ssh: '{{name}}'}}, b: }}")[0] == Host(
        name=name, ssh=name
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[a, b]", "expected slurm, or names"),
        ("{a: {ssh: a, slurm: a}}", "one launcher"),
        ("{a: {command: ssh a}}", "list of arguments"),
        ("{a: {cpu: [0, 1]}}", "one value"),
        ("{a: {size: 1}}", "key of a scenario"),
        ("{a: {shh: a}}", "did you mean 'ssh'"),
        ("{a: {ssh: }}", "missing"),
        ('{a: {ssh: "a\\0"}}', "control character"),
        ("{a: {env: {A=B: 1}}}", "not a valid environment variable name"),
        ("{'n[1-3]': , n2: }", "'n2' is named twice"),
        ("{'n[3-1]': }", "not a range"),
        ("{'n[1-3': }", "not a range"),
        ("{'n[1-99999999999]': }", "limit of 10,000"),
        ("{'r[1-999]n[1-999]': }", "limit of 10,000"),
    ],
)
def test_bad_hosts(load_error, text, expected_message):
    (message,) = load_error(f"hosts: {text}").splitlines()
    assert expected_message in message


def test_set_on_an_unknown_host(load_error):
    message = load_error("size: 1", overrides=["hosts.clinet.gid=3"])
    assert message == "--set hosts.clinet.gid=3: unknown host 'clinet'; did you mean 'client'?"


@pytest.mark.parametrize(
    ("host_keys", "sweep", "name"),
    [
        ("gid: 0", "gid: [5, 7]", "gid"),
        ("device: auto", "device: [mlx5_0, mlx5_1]", "device"),
        ("emulator: {delay: 0}", "emulator: {delay: [1us, 2us]}", "emulator.delay"),
    ],
)
def test_a_sweep_that_every_host_overrides_is_rejected(
    load_error, load_text, host_keys, sweep, name
):
    text = f"hosts: {{a: {{{host_keys}}}, b: {{{host_keys}}}}}\n{sweep}"
    assert f"{name} is swept, but every host overrides it" in load_error(text)
    assert len(load_text(f"hosts: {{a: {{{host_keys}}}, b: {{}}}}\n{sweep}")) == 2


def test_a_key_that_every_host_overrides_is_removed_from_requested(load_text):
    (job,) = load_text("hosts: {a: {gid: 0}, b: {gid: 1}}\ngid: 5\nsize: 8")
    assert job.requested == {"size": 8}


def test_launcher_key_is_the_key_that_the_host_sets(load_hosts):
    hosts = load_hosts("hosts: {a: {ssh: a}, b: {slurm: b}, c: {command: [env]}, d: }")
    assert [host.launcher_key for host in hosts] == ["ssh", "slurm", "command", None]
