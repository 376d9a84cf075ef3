"""AMD GPUs, through HIP. HSA's export function is found among HIP's dependencies."""

import gzip
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ClassVar, Final, override

from verbs_cffi._native import ffi, lib
from verbs_cffi.gpu.device import Gpu
from verbs_cffi.gpu.library import GpuError, VendorLibrary
from verbs_cffi.verbs.errors import CData

_LIBRARY_NAMES: Final = tuple(f"libamdhip64.so{suffix}" for suffix in ("", ".7", ".6", ".5"))
_EXPORT_FUNCTION: Final = "hsa_amd_portable_export_dmabuf"


class _HipLibrary(VendorLibrary):
    missing_remedy = "install ROCm's HIP runtime, or set ROCM_PATH"
    no_device_status = lib.VC_hipErrorNoDevice
    remedies: ClassVar = {
        lib.VC_hipErrorNoDevice: (
            "no AMD GPU is visible; check rocminfo, ROCR_VISIBLE_DEVICES, the permissions of"
            " /dev/kfd, and that the job requests GPUs"
        ),
        lib.VC_hipErrorOutOfMemory: "lower size or qps, or select an idle GPU with gpu",
    }

    @override
    def get_status_name(self, status: int) -> CData:
        return self.get_function("hipGetErrorName")(status)


@cache
def _load_library() -> _HipLibrary:
    directory = f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/lib"
    return _HipLibrary([*_LIBRARY_NAMES, *(f"{directory}/{name}" for name in _LIBRARY_NAMES)])


def list_gpus() -> list[Gpu]:
    library = _load_library()
    return [RocmGpu(library, index) for index in range(library.count_devices("hipGetDeviceCount"))]


def check_kernel_options(root: str = "") -> None:
    """Without these options, amdgpu moves a dma-buf to host memory when a NIC attaches it."""
    config = _read_kernel_config(root)
    if config:
        is_missing = {
            "CONFIG_PCI_P2PDMA": b"CONFIG_PCI_P2PDMA=y" not in config,
            # A kernel that has no such option always has the feature.
            "CONFIG_DMABUF_MOVE_NOTIFY": b"CONFIG_DMABUF_MOVE_NOTIFY is not set" in config,
        }
    else:  # as in a container
        symbols = _read_file(f"{root}/proc/kallsyms")
        is_missing = {"CONFIG_PCI_P2PDMA": b" pci_p2pdma" not in symbols}
    if options := [option for option in is_missing if is_missing[option]]:
        raise GpuError(
            f"amdgpu would move a dma-buf to host memory; use a kernel with {' and '.join(options)}"
        )


def _read_kernel_config(root: str) -> bytes:
    if compressed := _read_file(f"{root}/proc/config.gz"):
        return gzip.decompress(compressed)
    return _read_file(f"{root}/boot/config-{os.uname().release}")


def _read_file(path: str) -> bytes:
    with suppress(OSError):
        return Path(path).read_bytes()
    return b""


class RocmGpu(Gpu):
    memory_bar_index = 0
    peer_memory_paths = tuple(
        f"{directory}/memory_peers/amdkfd/version"
        for directory in ("/sys/kernel/mm", "/sys/kernel", "/sys")
    )
    peer_memory_remedy = "install amdgpu-dkms with DOCA-OFED, MLNX_OFED or the NIC's peer driver"

    def __init__(self, library: _HipLibrary, index: int) -> None:
        device = library.query_value("hipDeviceGet", "int", index)
        bus_id = library.query_text("hipDeviceGetPCIBusId", index)
        super().__init__(library, index, bus_id, library.query_text("hipDeviceGetName", device))

    @override
    def initialize(self) -> None:
        self._library.call_function("hipSetDevice", self.index)

    @override
    def allocate_memory(self, length: int) -> int:
        self.initialize()
        return int(ffi.cast("uintptr_t", self._library.query_value("hipMalloc", "void *", length)))

    @override
    def free_memory(self, address: int) -> None:
        self._call_function("hipFree", _to_pointer(address))

    @override
    def copy_from_host(self, address: int, source: CData) -> None:
        direction = lib.VC_hipMemcpyHostToDevice
        self._call_function("hipMemcpy", _to_pointer(address), source, len(source), direction)
        self._call_function("hipDeviceSynchronize")

    @override
    def copy_to_host(self, destination: CData, address: int) -> None:
        pointer, direction = _to_pointer(address), lib.VC_hipMemcpyDeviceToHost
        self._call_function("hipMemcpy", destination, pointer, len(destination), direction)

    @override
    def flush_writes(self) -> None:
        """HIP has no flush for RDMA writes, so this only synchronizes with the device."""
        self._call_function("hipDeviceSynchronize")

    @override
    def export_dmabuf(self, address: int, length: int, pcie_mapping: bool) -> tuple[int, int]:
        if pcie_mapping:
            raise GpuError("Data Direct requires an NVIDIA GPU")
        if not self._library.is_emulated:
            check_kernel_options()
        fd, offset = ffi.new("int *"), ffi.new("uint64_t *")
        export = self._library.get_function(_EXPORT_FUNCTION)
        if status := export(_to_pointer(address), length, fd, offset):
            raise GpuError(
                f"{_EXPORT_FUNCTION} failed: status {status:#x}; amdgpu may be too old for dma-buf"
            )
        return fd[0], offset[0]


def _to_pointer(address: int) -> CData:
    return ffi.cast("void *", address)
