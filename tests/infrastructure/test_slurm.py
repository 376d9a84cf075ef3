"""Tests of the Slurm fixture."""


def test_allocation_contains_both_nodes(slurm):
    completed = slurm.run_allocated(["sh", "-c", 'scontrol show hostnames "$SLURM_JOB_NODELIST"'])
    assert completed.stdout.split() == ["node1", "node2"], completed.stderr


def test_job_step_forwards_stdin_stdout_and_status(slurm):
    step = ["srun", "--unbuffered", "--nodes=1", "--ntasks=1", "--nodelist=node2"]
    script = 'read line; echo "$line $SLURMD_NODENAME"; exit 3'
    completed = slurm.run_allocated([*step, "sh", "-c", script], input="hello\n")
    assert (completed.returncode, completed.stdout.strip()) == (3, "hello node2"), completed.stderr
