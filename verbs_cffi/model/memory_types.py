"""The properties of each memory type. Other modules test these traits, never a type's name."""

from typing import Final, Literal, NamedTuple

MemoryType = Literal[
    "auto", "host", "shared", "hugepages", "odp", "implicit_odp", "nic", "cuda", "rocm"
]
GpuRegistration = Literal["auto", "dmabuf", "peermem", "data_direct"]


class MemoryTraits(NamedTuple):
    """The defaults describe pinned host memory."""

    is_cpu_accessible: bool = True
    """Required by inline data, scatter-to-CQE, last-byte polling and `verify: every`."""
    is_on_demand: bool = False
    """The device faults pages in, so the memory can be prefetched and is never reused."""
    is_on_nic: bool = False
    """It is allocated from `Port.device_memory_bytes`, and accesses do not cross PCIe."""
    is_on_gpu: bool = False
    """The `gpu` keys apply, and a write may reach the memory after its completion."""
    driver_start_seconds: float = 0.0
    """Added to the timeout of the allocation."""
    is_reusable: bool = True
    """A later case may reuse the allocation and its registration."""
    supports_memcpy: bool = True
    is_relaxed_by_default: bool = True
    """`relaxed_ordering: auto` may enable relaxed ordering."""
    control_memory: MemoryType = "host"
    """The type of the control QP's buffers."""
    required_capabilities: tuple[str, ...] = ()
    """Entries that `Port.capabilities` must contain."""


_ON_DEMAND: Final = MemoryTraits(
    is_on_demand=True,
    is_reusable=False,
    supports_memcpy=False,
    required_capabilities=("on-demand paging",),
)

_GPU: Final = MemoryTraits(
    is_cpu_accessible=False, is_on_gpu=True, driver_start_seconds=60.0, supports_memcpy=False
)

MEMORY_TYPES: Final[dict[MemoryType, MemoryTraits]] = {
    "auto": MemoryTraits(),  # resolves to host or shared
    "host": MemoryTraits(),
    "shared": MemoryTraits(control_memory="shared"),
    "hugepages": MemoryTraits(),
    "odp": _ON_DEMAND,
    "implicit_odp": _ON_DEMAND._replace(
        is_relaxed_by_default=False,
        required_capabilities=("on-demand paging", "implicit on-demand paging"),
    ),
    "nic": MemoryTraits(
        is_cpu_accessible=False,
        is_on_nic=True,
        is_reusable=False,
        supports_memcpy=False,
        is_relaxed_by_default=False,
        required_capabilities=("on-card memory",),
    ),
    "cuda": _GPU,
    "rocm": _GPU,
}
