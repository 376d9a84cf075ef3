"""GPU memory through CUDA's driver API or HIP. A vendor's library is loaded on first use.

gpu = list_gpus("cuda")[0]
with GpuBuffer(gpu, 1 << 20) as buffer, buffer.export_dmabuf() as dmabuf:
    region = MemoryRegion(pd, dmabuf)
"""

from collections.abc import Callable
from typing import Final

from verbs_cffi.gpu import cuda, rocm
from verbs_cffi.gpu.buffer import GpuBuffer
from verbs_cffi.gpu.device import Gpu
from verbs_cffi.gpu.library import GpuError

__all__ = ["PLATFORMS", "Gpu", "GpuBuffer", "GpuError", "list_gpus"]

PLATFORMS: Final[dict[str, Callable[[], list[Gpu]]]] = {
    "cuda": cuda.list_gpus,
    "rocm": rocm.list_gpus,
}


def list_gpus(platform: str) -> list[Gpu]:
    """Returns the GPUs that this process may use, by index. Raises GpuError if there is none."""
    if platform not in PLATFORMS:
        raise ValueError(f"platform must be {' or '.join(PLATFORMS)}, not {platform!r}")
    return PLATFORMS[platform]()
