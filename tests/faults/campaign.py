"""The fault campaign: fault runs generated from a seed.

The tests execute the short form, and benchmarks/faults.py the full form (`is_full`).
"""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.faults import injectors
from tests.faults.fault_run import FaultRun
from tests.faults.injectors import (
    HOSTS,
    INJECTION_POINTS,
    KEYS_BY_VERB,
    LOSS_PERCENTAGES,
    Step,
    make_healthy_step,
)

RUNNER_SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")
CONCURRENT_RUN_COUNT = 8


def _insert_healthy_steps(fault_steps, **settings):
    """Returns a run that starts with a healthy case, and repeats it after each fault."""
    steps = [make_healthy_step()]
    for step in fault_steps:
        steps += [step, make_healthy_step()]
    return FaultRun(steps, **settings)


def _generate_generic_faults(rng, count):
    """Returns `count` faults that are valid under any run condition."""
    factories = [
        partial(injectors.make_worker_signal_step, signal_name="SIGKILL"),
        partial(injectors.make_worker_signal_step, signal_name="SIGTERM"),
        injectors.make_worker_pause_step,
        injectors.make_packet_loss_step,
    ]
    return [rng.choice(factories)(rng) for _ in range(count)]


def generate_worker_signal_runs(rng, is_full, signal_name):
    """Signals both hosts at every injection point; the short form alternates between hosts."""
    host_offset = signal_name == "SIGSTOP"
    steps = [
        injectors.make_worker_signal_step(rng, signal_name, host, point)
        for index, point in enumerate(INJECTION_POINTS)
        for host in (HOSTS if is_full else [HOSTS[(index + host_offset) % 2]])
    ]
    # Sorted by host, one worker outlives all failures of its peer, which exposes leaked state.
    return [_insert_healthy_steps(sorted(steps, key=lambda step: step.injection["host"]))]


def generate_worker_pause_runs(rng, is_full):
    steps = [injectors.make_worker_pause_step(rng) for _ in range(10 if is_full else 4)]
    return [_insert_healthy_steps(steps)]


def generate_corruption_runs(rng, is_full):
    directions = ("request", "response") * (10 if is_full else 6)
    steps = [injectors.make_corruption_step(rng, direction) for direction in directions]
    return [_insert_healthy_steps(steps)]


def generate_runner_signal_runs(rng, is_full):
    signal_names = RUNNER_SIGNALS * (2 if is_full else 1)
    steps = [injectors.make_runner_signal_step(rng, name) for name in signal_names]
    return [FaultRun([make_healthy_step(), make_healthy_step(), step]) for step in steps]


def generate_packet_loss_runs(rng, is_full):
    percentages = LOSS_PERCENTAGES * (1 + is_full)
    steps = [injectors.make_packet_loss_step(rng, percent) for percent in percentages]
    return [_insert_healthy_steps(steps)]


def generate_link_down_runs(rng, is_full):
    steps = [injectors.make_link_down_step(rng) for _ in range(8 if is_full else 3)]
    return [_insert_healthy_steps(steps)]


def generate_verb_failure_runs(rng, is_full):
    """The next case has the same `env`, so it runs on the worker whose verb failed."""
    steps = []
    for verb in KEYS_BY_VERB:
        step = injectors.make_verb_failure_step(rng, verb)
        steps += [step, Step(step.case, env=step.env)]
    return [FaultRun(steps)]


def generate_full_disk_runs(rng, is_full):
    """Writes a second record to a file system with space for only its first rows."""
    run = _insert_healthy_steps(
        _generate_generic_faults(rng, 2),
        condition="full disk",
        shell_command='mkdir disk; mount -t tmpfs -o size=8k disk disk; exec "$@"',
        options=("-o", "disk/run.jsonl"),
        expected_stderr="disk/run.jsonl: No space left",
    )
    return [run]


def generate_closed_stdout_runs(rng, is_full):
    """Closes stdout; closes all three standard streams; makes stdout a pipe with no reader."""
    shell_commands = (
        'exec "$@" >&-',
        'exec "$@" <&- >&- 2>&-',
        'mkfifo pipe; exec 3<>pipe; exec "$@" >pipe 3<&-',
    )
    return [
        _insert_healthy_steps(
            _generate_generic_faults(rng, 1),
            condition="closed stdout",
            shell_command=shell_command,
            is_table_expected=False,
        )
        for shell_command in shell_commands
    ]


def generate_one_cpu_runs(rng, is_full):
    command = """exec taskset -c "$(sed -n 's/^Cpus_allowed_list:\\s*\\([0-9]*\\).*/\\1/p' \\
        /proc/self/status)" "$@" """
    steps = _generate_generic_faults(rng, 3)
    return [_insert_healthy_steps(steps, condition="one CPU", shell_command=command)]


def generate_memlock_limit_runs(rng, is_full):
    """The nvidia-ib profile charges registered memory to RLIMIT_MEMLOCK, like a NIC driver."""
    command = 'exec unshare --map-user=65534 --map-group=65534 prlimit --memlock=65536 "$@"'
    small_step = make_healthy_step(emulator={"profile": "nvidia-ib"}, rx_depth=8, tx_depth=8)
    large_step = Step(
        small_step.case | {"size": rng.choice([1 << 17, 1 << 20])},
        expected_statuses=("failed",),
        reason_pattern="(server|client), in phase prepare: .*locked-memory limit is 64 KiB",
    )
    steps = [small_step, large_step, small_step]
    return [FaultRun(steps, "non-root user with 64 KiB of locked memory", command)]


def generate_small_shm_runs(rng, is_full):
    command = 'mount -t tmpfs -o size=64m shm /dev/shm; exec "$@"'
    large_step = make_healthy_step(op=rng.choice(["send", "write", "read"]), size=80 << 20, iters=1)
    return [FaultRun([large_step, make_healthy_step()], "64 MiB /dev/shm", command)]


def generate_concurrent_runs(rng, is_full):
    steps = [injectors.make_worker_signal_step(rng, "SIGKILL") for _ in range(CONCURRENT_RUN_COUNT)]
    for step in steps:
        step.case["timeout"] = 5  # 16 workers on a few cores have long scheduling delays
    condition = "one of eight concurrent runs"
    return [_insert_healthy_steps([step], condition=condition) for step in steps]


GENERATOR_BY_GROUP = {
    "killed_workers": partial(generate_worker_signal_runs, signal_name="SIGKILL"),
    "stopped_workers": partial(generate_worker_signal_runs, signal_name="SIGSTOP"),
    "paused_workers": generate_worker_pause_runs,
    "corrupt_messages": generate_corruption_runs,
    "signalled_runners": generate_runner_signal_runs,
    "lossy_links": generate_packet_loss_runs,
    "links_down": generate_link_down_runs,
    "failing_verbs": generate_verb_failure_runs,
    "full_disk": generate_full_disk_runs,
    "closed_stdout": generate_closed_stdout_runs,
    "one_cpu": generate_one_cpu_runs,
    "memlock_limit": generate_memlock_limit_runs,
    "small_shm": generate_small_shm_runs,
    "concurrent_runs": generate_concurrent_runs,
}


def run_group(group, seed, directory, is_full=False):
    """Executes the fault runs of one group. Returns the runs and their invariant violations."""
    runs = GENERATOR_BY_GROUP[group](random.Random(f"{group} {seed}"), is_full)
    run_directories = [directory / f"{group}-{seed}-{index}" for index in range(len(runs))]
    with ThreadPoolExecutor(CONCURRENT_RUN_COUNT if group == "concurrent_runs" else 1) as pool:
        violations_by_run = list(pool.map(FaultRun.run, runs, run_directories))
    return runs, [violation for violations in violations_by_run for violation in violations]
