"""perftest's flags for GPU memory, to and from the keys `memory`, `gpu` and `gpu_registration`."""

from collections.abc import Mapping
from typing import Any, Final

from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO, get_declared_keys
from verbs_cffi.scenario.errors import ParseError
from verbs_cffi.scenario.values import read_value

_MEMORY_BY_FLAG: Final = {"use_cuda": "cuda", "use_cuda_bus_id": "cuda", "use_rocm": "rocm"}
_REGISTRATION_FLAGS: Final = {
    ("cuda", "dmabuf"): ("use_cuda_dmabuf",),
    ("cuda", "data_direct"): ("use_cuda_dmabuf", "use_cuda_pcie_mapping", "use_data_direct"),
    ("rocm", "dmabuf"): ("use_rocm_dmabuf",),
}
"""Without them, perftest registers peer memory."""


def build_gpu_arguments(case: Case) -> list[str]:
    """`case.gpu` must be an index for ROCm. perftest has no `auto`, so that is GPU 0."""
    if not case.memory_traits.is_on_gpu:
        return []
    suffix = "_bus_id" if isinstance(case.gpu, str) else ""
    names = _REGISTRATION_FLAGS.get((case.memory, case.gpu_registration), ())
    gpu = 0 if case.gpu == AUTO else case.gpu
    return [f"--use_{case.memory}{suffix}={gpu}", *(f"--{name}" for name in names)]


def translate_gpu_flags(arguments_by_name: Mapping[str, str]) -> dict[str, Any]:
    """Raises ValueError. Without a dma-buf flag, `gpu_registration` stays `auto`."""
    keys: dict[str, Any] = {}
    for name in filter(arguments_by_name.__contains__, _MEMORY_BY_FLAG):
        if keys.setdefault("memory", _MEMORY_BY_FLAG[name]) != _MEMORY_BY_FLAG[name]:
            raise ValueError(f"--{name} conflicts with --use_{keys['memory']}")
        try:
            keys["gpu"] = read_value(arguments_by_name[name], get_declared_keys(Case)["gpu"])
        except ParseError as error:
            raise ValueError(f"--{name} {arguments_by_name[name]}: {error}") from None
    for (memory, registration), names in _REGISTRATION_FLAGS.items():
        if names[-1] in arguments_by_name:
            if keys.get("memory") != memory:
                raise ValueError(f"--{names[-1]} requires --use_{memory}")
            keys["gpu_registration"] = registration
    return keys
