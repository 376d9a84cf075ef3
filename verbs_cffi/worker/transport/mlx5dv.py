"""What `data_path: mlx5dv` requires of a worker's device and environment."""

import os
from typing import Final

from verbs_cffi.shim.endpoint import supports_mlx5dv
from verbs_cffi.verbs import Device
from verbs_cffi.worker.errors import UnsupportedError
from verbs_cffi.worker.transport.thread_domains import QueueDomains

_SIGNATURE_VARIABLES: Final = ("MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE")
"""With any value, libmlx5 creates queues whose WQEs need a checksum."""


def check_mlx5dv_support(device: Device, domains: QueueDomains) -> None:
    """Raises UnsupportedError."""
    if requirement := _find_missing_requirement(device, domains):
        reason = f"data_path=mlx5dv cannot use {device.name}: it requires {requirement}"
        raise UnsupportedError("data_path", reason)


def _find_missing_requirement(device: Device, domains: QueueDomains) -> str | None:
    if not supports_mlx5dv(device):
        return "an mlx5 device, on x86-64 or aarch64"
    if domains.fallback_reason:  # the doorbell register is written without a lock
        return f"a thread domain for each thread, and those are {domains.fallback_reason}"
    return next(
        (f"{name} to be unset" for name in _SIGNATURE_VARIABLES if name in os.environ), None
    )
