"""Workers started as steps of a real two-node Slurm job."""

import json
import os
import sys

import pytest

from tests.cluster.fake_launchers import EnvironmentProbe, write_script
from verbs_cffi.coordinator.workers.slurm_gpus import parse_gpu_counts

SMALL_SCENARIO = "scenarios: {small: {iters: 10, repeat: 1}}\n"


def build_salloc_prefix(slurm, *options):
    return [*slurm.prefix, "salloc", "--quiet", "--nodes=2", *options]


def test_hosts_are_the_nodes_of_the_allocation(run, slurm):
    # With qps=400, one protocol line spans several Slurm I/O messages.
    outcome = run(
        "hosts: slurm\n" + SMALL_SCENARIO, "--set", "qps=400", prefix=build_salloc_prefix(slurm)
    )
    (row,) = outcome.assert_success()
    assert [endpoint["host"] for endpoint in row["ends"]] == ["node1", "node2"]
    assert outcome.stderr == ""


def test_each_step_has_all_cpus_of_its_node_even_with_two_rails(run, slurm, tmp_path):
    log_step = "echo $SLURMD_NODENAME $SLURM_CPUS_ON_NODE >>steps"
    python = write_script(tmp_path / "python", f'{log_step}\nexec {sys.executable} "$@"')
    hosts = f"""
hosts:
  "a[1-2]": {{slurm: node1, python: {python}}}
  b: {{slurm: node2, python: {python}}}
"""
    prefix = build_salloc_prefix(slurm, "--ntasks-per-node=2", "--cpus-per-task=1")
    mpi_variables = {"SRUN_CPUS_PER_TASK": "1", "SLURM_EXACT": "1", "SLURM_LABELIO": "1"}
    run(
        hosts + SMALL_SCENARIO, "--set", "topology=ring", prefix=prefix, env=mpi_variables
    ).assert_success()
    steps = (tmp_path / "steps").read_text().splitlines()
    assert sorted(steps) == ["node1 2", "node1 2", "node2 2"]


def test_login_node_memlock_limit_is_not_propagated(run, slurm):
    memlock_prefix = [*build_salloc_prefix(slurm), "prlimit", "--memlock=65536:"]
    outcome = run("hosts: slurm\n" + SMALL_SCENARIO, prefix=memlock_prefix)
    assert outcome.assert_success()
    assert outcome.header["hosts"]["node1"]["memlock_bytes"] != 65536


def test_start_failure_is_reported_for_each_node(run, slurm, tmp_path):
    isolated_python = write_script(tmp_path / "bare", f'exec {sys.executable} -I -S "$@"')
    hosts = f"""
hosts:
  hub: {{slurm: node1}}
  outside: {{slurm: node9}}
  bare: {{slurm: node2, python: {isolated_python}}}
  empty: {{slurm: node2, python: /no/python}}
"""
    outcome = run(
        hosts + SMALL_SCENARIO, "--set", "topology=incast", prefix=build_salloc_prefix(slurm)
    )
    reasons = {row["flow"]: row["reason"] for row in outcome.rows}
    assert "check that node9 is up, and in the current allocation" in reasons["outside -> hub"]
    assert "verbs-cffi is not installed" in reasons["bare -> hub"]
    assert "/no/python was not found" in reasons["empty -> hub"]


def test_run_outside_an_allocation_exits_2(run):
    outcome = run("hosts: slurm\n" + SMALL_SCENARIO, env={"SLURM_JOB_NODELIST": ""})
    assert outcome.status == 2
    assert "run under salloc or sbatch" in outcome.stderr


def test_env_is_in_no_argv(run, slurm, tmp_path):
    probe = EnvironmentProbe(tmp_path)
    hosts = {"server": {"slurm": "node1", **probe.host_keys}, "client": {"slurm": "node2"}}
    scenario = json.dumps({"hosts": hosts, "iters": 10})
    run(scenario, prefix=build_salloc_prefix(slurm)).assert_success()
    probe.assert_environment_is_private()


@pytest.mark.parametrize(
    ("job_options", "expected_gpus"),
    [(["--gpus=3"], ["0", "0,1"]), (["--ntasks=4", "--gpus-per-task=1"], ["0,1", "0,1"])],
)
def test_step_sees_the_gpus_of_its_node_and_no_memory_binding(
    run, slurm, tmp_path, job_options, expected_gpus
):
    log_step = "echo $CUDA_VISIBLE_DEVICES$SLURM_MEM_BIND >>steps"
    python = write_script(tmp_path / "python", f'{log_step}\nexec {sys.executable} "$@"')
    prefix = build_salloc_prefix(slurm, *job_options, "--mem-bind=map_mem:0")
    options = ("--set", f"hosts.*.python={python}")
    run("hosts: slurm\n" + SMALL_SCENARIO, *options, prefix=prefix).assert_success()
    steps = sorted((tmp_path / "steps").read_text().splitlines())
    assert steps == expected_gpus


def test_exhausted_srun_port_range_is_reported(run, tmp_path):
    """The message is that of Slurm 22.05, which takes too long to reach that state here."""
    message = "sock_bind_listen_range: all ports in range (20000, 20005) exhausted"
    write_script(tmp_path / "srun", f"echo 'srun: error: {message}' >&2; exit 1")
    outcome = run("hosts: {a: {slurm: node1}}", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "SrunPortRange must hold 4 ports for each host" in outcome.row["reason"]


def test_gpu_counts_are_read_from_scontrol():
    details = (
        "   JOB_GRES=gpu:8\n"
        "     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:h100:3(IDX:0-1,4)\n"
        "     Nodes=n3 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a:1(IDX:0),gpu:b:1(IDX:2)\n"
        "     Nodes=n4 CPU_IDs=0 Mem=0 GRES=\n"
    )
    assert parse_gpu_counts(details) == {"n1": 3, "n2": 3, "n3": 2, "n4": 0}
