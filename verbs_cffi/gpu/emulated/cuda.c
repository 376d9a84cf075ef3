/* CUDA's driver API. Each memory call requires the allocation's context in the calling thread. */
#include <unistd.h>

#include "gpu.h"

enum { SLOW_INIT_SECONDS = 3 };

static struct CUctx_st {
    bool is_retained;
} contexts[MAX_GPUS];
static _Thread_local struct CUctx_st *current_context;
static _Atomic bool is_initialized;

#define CURRENT_DEVICE ((int)(current_context - contexts))
#define CHECK_INITIALIZED (is_initialized ? 0 : VC_CUDA_ERROR_NOT_INITIALIZED)
#define CHECK_CONTEXT (CHECK_INITIALIZED ?: current_context ? 0 : VC_CUDA_ERROR_INVALID_CONTEXT)

DECLARE_ENTRY_POINT(cuInit);
unsigned cuInit(unsigned flags)
{
    if (flags || !count_gpus())
        return flags ? VC_CUDA_ERROR_INVALID_VALUE : VC_CUDA_ERROR_NO_DEVICE;
    if (!is_initialized && has_quirk("slow-init"))
        sleep(SLOW_INIT_SECONDS);
    is_initialized = true;
    return 0;
}

#define ERROR_NAME_CASE(error)                                                                     \
    case VC_##error:                                                                               \
        *name = #error;                                                                            \
        return 0

DECLARE_ENTRY_POINT(cuGetErrorName);
unsigned cuGetErrorName(unsigned error, const char **name)
{
    switch (error) {
        ERROR_NAME_CASE(CUDA_ERROR_INVALID_VALUE);
        ERROR_NAME_CASE(CUDA_ERROR_OUT_OF_MEMORY);
        ERROR_NAME_CASE(CUDA_ERROR_NOT_INITIALIZED);
        ERROR_NAME_CASE(CUDA_ERROR_NO_DEVICE);
        ERROR_NAME_CASE(CUDA_ERROR_INVALID_DEVICE);
        ERROR_NAME_CASE(CUDA_ERROR_INVALID_CONTEXT);
        ERROR_NAME_CASE(CUDA_ERROR_NOT_SUPPORTED);
    }
    *name = NULL;
    return VC_CUDA_ERROR_INVALID_VALUE;
}

DECLARE_ENTRY_POINT(cuDeviceGetCount);
unsigned cuDeviceGetCount(int *count)
{
    *count = count_gpus();
    return CHECK_INITIALIZED;
}

DECLARE_ENTRY_POINT(cuDeviceGet);
unsigned cuDeviceGet(int *device, int index)
{
    return CHECK_INITIALIZED ?: get_device(device, index);
}

DECLARE_ENTRY_POINT(cuDeviceGetName);
unsigned cuDeviceGetName(char *name, int length, int device)
{
    return CHECK_INITIALIZED ?: get_device_name(name, length, device);
}

DECLARE_ENTRY_POINT(cuDeviceGetPCIBusId);
unsigned cuDeviceGetPCIBusId(char *bus_id, int length, int device)
{
    return CHECK_INITIALIZED ?: get_bus_id(bus_id, length, device);
}

DECLARE_ENTRY_POINT(cuDeviceGetAttribute);
unsigned cuDeviceGetAttribute(int *value, unsigned attribute, int device)
{
    switch (attribute) {
    case VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
        *value = !has_quirk("no-gpudirect");
        break;
    case VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
        break;
    case VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = 0;
        break;
    case VC_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = !has_quirk("no-dmabuf");
        break;
    default:
        return VC_CUDA_ERROR_INVALID_VALUE;
    }
    return cuDeviceGet(&device, device);
}

DECLARE_ENTRY_POINT(cuDevicePrimaryCtxRetain);
unsigned cuDevicePrimaryCtxRetain(struct CUctx_st **context, int device)
{
    unsigned status = cuDeviceGet(&device, device);
    if (!status)
        (*context = &contexts[device])->is_retained = true;
    return status;
}

DECLARE_ENTRY_POINT(cuCtxSetCurrent);
unsigned cuCtxSetCurrent(struct CUctx_st *context)
{
    if (context && !(context >= contexts && context < contexts + MAX_GPUS && context->is_retained))
        return VC_CUDA_ERROR_INVALID_CONTEXT;
    current_context = context;
    return CHECK_INITIALIZED;
}

DECLARE_ENTRY_POINT(cuCtxSynchronize);
unsigned cuCtxSynchronize(void)
{
    return CHECK_CONTEXT ?: (complete_copies(CURRENT_DEVICE), 0);
}

DECLARE_ENTRY_POINT(cuMemAlloc_v2);
unsigned cuMemAlloc_v2(unsigned long long *address, size_t length)
{
    uint64_t result = 0;
    unsigned status = CHECK_CONTEXT ?: allocate_memory(CURRENT_DEVICE, length, &result);
    *address = result;
    return status;
}

DECLARE_ENTRY_POINT(cuMemFree_v2);
unsigned cuMemFree_v2(unsigned long long address)
{
    return CHECK_CONTEXT ?: free_memory(CURRENT_DEVICE, address);
}

DECLARE_ENTRY_POINT(cuMemcpyHtoD_v2);
unsigned cuMemcpyHtoD_v2(unsigned long long address, const void *source, size_t length)
{
    return CHECK_CONTEXT ?: copy_from_host(CURRENT_DEVICE, address, source, length);
}

DECLARE_ENTRY_POINT(cuMemcpyDtoH_v2);
unsigned cuMemcpyDtoH_v2(void *destination, unsigned long long address, size_t length)
{
    return CHECK_CONTEXT ?: copy_to_host(CURRENT_DEVICE, destination, address, length);
}

DECLARE_ENTRY_POINT(cuPointerSetAttribute);
unsigned cuPointerSetAttribute(const void *value, unsigned attribute, unsigned long long address)
{
    if (!value || attribute != VC_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return VC_CUDA_ERROR_INVALID_VALUE;
    return CHECK_CONTEXT ?: check_address(CURRENT_DEVICE, address);
}

DECLARE_ENTRY_POINT(cuMemGetHandleForAddressRange);
unsigned cuMemGetHandleForAddressRange(void *handle, unsigned long long address, size_t length,
                                       unsigned handle_type, unsigned long long flags)
{
    if (has_quirk("no-dmabuf") || (flags && has_quirk("no-pcie-mapping")))
        return VC_CUDA_ERROR_NOT_SUPPORTED;
    if ((address | length) % getpagesize() ||
        handle_type != VC_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD ||
        flags & ~VC_CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE)
        return VC_CUDA_ERROR_INVALID_VALUE;
    return CHECK_CONTEXT ?: export_dmabuf(CURRENT_DEVICE, address, length, flags, handle, NULL);
}

DECLARE_ENTRY_POINT(cuFlushGPUDirectRDMAWrites);
unsigned cuFlushGPUDirectRDMAWrites(unsigned target, unsigned scope)
{
    if (target != VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX ||
        scope < VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)
        return VC_CUDA_ERROR_INVALID_VALUE;
    return CHECK_CONTEXT ?: (flush_writes(CURRENT_DEVICE), 0);
}
