"""The interface that each GPU platform implements."""

from abc import ABC, abstractmethod
from typing import ClassVar

from verbs_cffi.gpu.library import VendorLibrary
from verbs_cffi.model.pcie import normalize_bus_id
from verbs_cffi.verbs.errors import CData


class Gpu(ABC):
    """Any thread may call a method. Each makes this GPU current in the calling thread."""

    memory_bar_index: ClassVar[int]
    """The PCI BAR through which a NIC accesses the memory."""
    peer_memory_paths: ClassVar[tuple[str, ...]]
    """One of these files exists if the peer-memory client is loaded."""
    peer_memory_remedy: ClassVar[str]

    def __init__(self, library: VendorLibrary, index: int, bus_id: str, name: str) -> None:
        self._library = library
        self.index = index
        """Among the visible GPUs, so it depends on CUDA_VISIBLE_DEVICES and the like."""
        self.bus_id = normalize_bus_id(bus_id) or bus_id
        self.name = name

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.bus_id})"

    @property
    def supports_rdma(self) -> bool:
        """False if the driver reports that no NIC can access this GPU's memory."""
        return True

    @abstractmethod
    def initialize(self) -> None:
        """Starts the driver's context and threads now, instead of at the first allocation."""

    @abstractmethod
    def allocate_memory(self, length: int) -> int:
        """Returns a device address, which need not be aligned to a page."""

    @abstractmethod
    def free_memory(self, address: int) -> None: ...

    @abstractmethod
    def copy_from_host(self, address: int, source: CData) -> None:
        """Returns when a NIC can read the data."""

    @abstractmethod
    def copy_to_host(self, destination: CData, address: int) -> None: ...

    @abstractmethod
    def flush_writes(self) -> None:
        """Makes the NIC's writes that have reached the GPU visible to `copy_to_host`."""

    @abstractmethod
    def export_dmabuf(self, address: int, length: int, pcie_mapping: bool) -> tuple[int, int]:
        """Returns a descriptor that the caller must close, and the offset of `address` in it."""

    def _call_function(self, name: str, *arguments: object) -> None:
        self.initialize()
        self._library.call_function(name, *arguments)
