"""The srun options with which a step sees all of the job's GPUs on its nodes."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Final
lazy import subprocess

lazy from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet  # type: ignore[import-untyped]

from verbs_cffi.model.host import parse_cpu_list

# A step inherits the job's request, which with these options is not a count for each node.
_JOB_GPU_VARIABLES: Final = (
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
)
_SCONTROL_TIMEOUT_SECONDS: Final = 20


def build_gpu_options(nodes: Sequence[str]) -> list[str]:
    """If scontrol gives no count for a node, one GPU is requested, so that the worker starts."""
    is_per_task = "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    if not (is_per_task or any(name in os.environ for name in _JOB_GPU_VARIABLES)):
        return []
    gpu_counts = _query_gpu_counts(os.environ.get("SLURM_JOB_ID", ""))
    total = sum(gpu_counts.get(node, 1) for node in nodes)
    return [f"--gpus={total}" if total else "--gres=none"]


def parse_gpu_counts(job_details: str) -> dict[str, int]:
    """Reads lines such as `Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:h100:3(IDX:0-1,4)`."""
    gpu_counts: dict[str, int] = {}
    for nodes, gres in re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)$", job_details):
        entries = re.findall(r"(?:^|,)gpu(?::[^(,]*)?\((IDX|CNT):([\d,-]+)\)", gres)
        count = sum(
            len(parse_cpu_list(value)) if form == "IDX" else int(value) for form, value in entries
        )
        gpu_counts |= dict.fromkeys(NodeSet(nodes, resolver=RESOLVER_NOGROUP), count)
    return gpu_counts


@cache
def _query_gpu_counts(job_id: str) -> dict[str, int]:
    with suppress(OSError, subprocess.SubprocessError):
        argv = ["scontrol", "--details", "show", "job", job_id]
        output = subprocess.check_output(
            argv, stderr=subprocess.DEVNULL, timeout=_SCONTROL_TIMEOUT_SECONDS
        )
        return parse_gpu_counts(output.decode(errors="replace"))
    return {}
