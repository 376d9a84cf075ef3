/* HIP and HSA. Each HIP memory call requires the allocation's device in the calling thread. */
#include "gpu.h"

static _Thread_local int current_device;

DECLARE_ENTRY_POINT(hipGetErrorName);
const char *hipGetErrorName(unsigned error)
{
    switch (error) {
    case VC_hipErrorInvalidValue:
        return "hipErrorInvalidValue";
    case VC_hipErrorOutOfMemory:
        return "hipErrorOutOfMemory";
    case VC_hipErrorNoDevice:
        return "hipErrorNoDevice";
    case VC_hipErrorInvalidDevice:
        return "hipErrorInvalidDevice";
    default:
        return "hipErrorUnknown";
    }
}

DECLARE_ENTRY_POINT(hipGetDeviceCount);
unsigned hipGetDeviceCount(int *count)
{
    return (*count = count_gpus()) ? 0 : VC_hipErrorNoDevice;
}

DECLARE_ENTRY_POINT(hipDeviceGet);
unsigned hipDeviceGet(int *device, int index)
{
    return get_device(device, index);
}

DECLARE_ENTRY_POINT(hipDeviceGetName);
unsigned hipDeviceGetName(char *name, int length, int device)
{
    return get_device_name(name, length, device);
}

DECLARE_ENTRY_POINT(hipDeviceGetPCIBusId);
unsigned hipDeviceGetPCIBusId(char *bus_id, int length, int index)
{
    return get_bus_id(bus_id, length, index);
}

DECLARE_ENTRY_POINT(hipSetDevice);
unsigned hipSetDevice(int index)
{
    return get_device(&index, index) ?: (current_device = index, 0);
}

DECLARE_ENTRY_POINT(hipDeviceSynchronize);
unsigned hipDeviceSynchronize(void)
{
    complete_copies(current_device);
    flush_writes(current_device);
    return 0;
}

DECLARE_ENTRY_POINT(hipMalloc);
unsigned hipMalloc(void **pointer, size_t length)
{
    uint64_t address = 0;
    unsigned status =
        count_gpus() ? allocate_memory(current_device, length, &address) : VC_hipErrorNoDevice;
    *pointer = (void *)(uintptr_t)address;
    return status;
}

DECLARE_ENTRY_POINT(hipFree);
unsigned hipFree(void *pointer)
{
    return free_memory(current_device, (uintptr_t)pointer);
}

DECLARE_ENTRY_POINT(hipMemcpy);
unsigned hipMemcpy(void *destination, const void *source, size_t length, unsigned direction)
{
    if (direction == VC_hipMemcpyHostToDevice)
        return copy_from_host(current_device, (uintptr_t)destination, source, length);
    if (direction == VC_hipMemcpyDeviceToHost)
        return copy_to_host(current_device, destination, (uintptr_t)source, length);
    return VC_hipErrorInvalidValue;
}

DECLARE_ENTRY_POINT(hsa_amd_portable_export_dmabuf);
unsigned hsa_amd_portable_export_dmabuf(const void *pointer, size_t length, int *fd,
                                        uint64_t *offset)
{
    if (has_quirk("no-dmabuf"))
        return VC_HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    return export_dmabuf(current_device, (uintptr_t)pointer, length, false, fd, offset)
               ? VC_HSA_STATUS_ERROR_INVALID_ALLOCATION
               : 0;
}
