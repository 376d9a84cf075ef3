"""NVIDIA GPUs, through the driver API. It is part of the driver, so no toolkit is required."""

from functools import cache
from typing import ClassVar, Final, override

from verbs_cffi._native import ffi, lib
from verbs_cffi.gpu.device import Gpu
from verbs_cffi.gpu.library import GpuError, VendorLibrary
from verbs_cffi.sysfs import read_sysfs
from verbs_cffi.verbs.errors import CData

_DRIVER_VERSION_PATH: Final = "/proc/driver/nvidia/version"


class _CudaLibrary(VendorLibrary):
    missing_remedy = "install the NVIDIA driver, or pass it to the container (--gpus all)"
    no_device_status = lib.VC_CUDA_ERROR_NO_DEVICE
    remedies: ClassVar = {
        lib.VC_CUDA_ERROR_NO_DEVICE: (
            "no NVIDIA GPU is visible; check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the job"
            " requests GPUs"
        ),
        lib.VC_CUDA_ERROR_OUT_OF_MEMORY: "lower size or qps, or select an idle GPU with gpu",
        lib.VC_CUDA_ERROR_STUB_LIBRARY: "remove the toolkit's stubs directory from LD_LIBRARY_PATH",
        lib.VC_CUDA_ERROR_DEVICE_UNAVAILABLE: (
            "the GPU is in an exclusive compute mode and in use; select another with gpu"
        ),
        lib.VC_CUDA_ERROR_SYSTEM_NOT_READY: "start nvidia-fabricmanager",
        lib.VC_CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: (
            "libcuda and the kernel module have different versions; reload the module"
        ),
    }

    @override
    def get_status_name(self, status: int) -> CData:
        name = ffi.new("const char **")
        self.get_function("cuGetErrorName")(status, name)
        return name[0]


@cache
def _load_library() -> _CudaLibrary:
    return _CudaLibrary(["libcuda.so.1"])


@cache
def _retain_context(device: int) -> CData:
    """It is retained until exit, because creating it again takes longer than most cases."""
    return _load_library().query_value("cuDevicePrimaryCtxRetain", "struct CUctx_st *", device)


def list_gpus() -> list[Gpu]:
    library = _load_library()
    library.call_function("cuInit", 0)
    return [CudaGpu(library, index) for index in range(library.count_devices("cuDeviceGetCount"))]


def describe_missing_dmabuf(driver_version: str) -> str:
    """`driver_version` is the content of /proc/driver/nvidia/version."""
    if driver_version and "Open Kernel Module" not in driver_version:
        return "NVIDIA's closed kernel modules export no dma-buf; install the open kernel modules"
    return (
        "the driver exports no dma-buf for this GPU; that requires the open kernel modules, version"
        " 515 or later, and Linux 5.12"
    )


class CudaGpu(Gpu):
    memory_bar_index = 1
    peer_memory_paths = (
        "/sys/module/nvidia_peermem/version",
        "/sys/kernel/mm/memory_peers/nv_mem/version",
    )
    peer_memory_remedy = "run `modprobe nvidia-peermem`, which requires DOCA-OFED or MLNX_OFED"

    def __init__(self, library: _CudaLibrary, index: int) -> None:
        self._device: int = library.query_value("cuDeviceGet", "int", index)
        bus_id = library.query_text("cuDeviceGetPCIBusId", self._device)
        super().__init__(
            library, index, bus_id, library.query_text("cuDeviceGetName", self._device)
        )

    @property
    @override
    def supports_rdma(self) -> bool:
        return bool(self.get_attribute(lib.VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 1))

    def get_attribute(self, attribute: int, default: int = 0) -> int:
        """Returns `default` if the driver is older than `attribute`."""
        value = ffi.new("int *")
        status = self._library.get_function("cuDeviceGetAttribute")(value, attribute, self._device)
        if status not in (0, lib.VC_CUDA_ERROR_INVALID_VALUE):
            raise self._library.build_error("cuDeviceGetAttribute", status)
        return default if status else int(value[0])

    @override
    def initialize(self) -> None:
        self._library.call_function("cuCtxSetCurrent", _retain_context(self._device))

    @override
    def allocate_memory(self, length: int) -> int:
        self.initialize()
        address: int = self._library.query_value("cuMemAlloc_v2", "unsigned long long", length)
        try:
            attribute = lib.VC_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
            self._call_function("cuPointerSetAttribute", ffi.new("int *", 1), attribute, address)
        except GpuError:
            self.free_memory(address)
            raise
        return address

    @override
    def free_memory(self, address: int) -> None:
        self._call_function("cuMemFree_v2", address)

    @override
    def copy_from_host(self, address: int, source: CData) -> None:
        self._call_function("cuMemcpyHtoD_v2", address, source, len(source))
        self._call_function("cuCtxSynchronize")

    @override
    def copy_to_host(self, destination: CData, address: int) -> None:
        self._call_function("cuMemcpyDtoH_v2", destination, address, len(destination))

    @override
    def flush_writes(self) -> None:
        """The driver omits the flush on a GPU that orders the writes itself."""
        options = self.get_attribute(
            lib.VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS
        )
        if options & lib.VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST:
            self._call_function(
                "cuFlushGPUDirectRDMAWrites",
                lib.VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                lib.VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
            )

    @override
    def export_dmabuf(self, address: int, length: int, pcie_mapping: bool) -> tuple[int, int]:
        if not self.get_attribute(lib.VC_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED):
            raise GpuError(describe_missing_dmabuf(read_sysfs(_DRIVER_VERSION_PATH)))
        self.initialize()
        handle_type = lib.VC_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        flags = lib.VC_CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE if pcie_mapping else 0
        arguments = address, length, handle_type, flags
        return self._library.query_value("cuMemGetHandleForAddressRange", "int", *arguments), 0
