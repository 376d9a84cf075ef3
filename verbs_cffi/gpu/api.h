/*
 * The parts of CUDA's driver API, HIP and HSA that this package uses. Each name is the vendor's
 * with the prefix VC_ or vc_, and `unsigned` stands for a vendor's enum type.
 * tests/gpu/test_vendor_headers.py compares every declaration with the vendor's header.
 */
#pragma once

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum {
    VC_CUDA_ERROR_INVALID_VALUE = 1,
    VC_CUDA_ERROR_OUT_OF_MEMORY = 2,
    VC_CUDA_ERROR_NOT_INITIALIZED = 3,
    VC_CUDA_ERROR_STUB_LIBRARY = 34,
    VC_CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
    VC_CUDA_ERROR_NO_DEVICE = 100,
    VC_CUDA_ERROR_INVALID_DEVICE = 101,
    VC_CUDA_ERROR_INVALID_CONTEXT = 201,
    VC_CUDA_ERROR_NOT_SUPPORTED = 801,
    VC_CUDA_ERROR_SYSTEM_NOT_READY = 802,
    VC_CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
    VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
    VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
    VC_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
    VC_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
    VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
    VC_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
    VC_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
    VC_CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE = 1,
    VC_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
};

struct CUctx_st;
typedef unsigned vc_cuInit(unsigned flags);
typedef unsigned vc_cuGetErrorName(unsigned error, const char **name);
typedef unsigned vc_cuDeviceGetCount(int *count);
typedef unsigned vc_cuDeviceGet(int *device, int index);
typedef unsigned vc_cuDeviceGetName(char *name, int length, int device);
typedef unsigned vc_cuDeviceGetPCIBusId(char *bus_id, int length, int device);
typedef unsigned vc_cuDeviceGetAttribute(int *value, unsigned attribute, int device);
typedef unsigned vc_cuDevicePrimaryCtxRetain(struct CUctx_st **context, int device);
typedef unsigned vc_cuCtxSetCurrent(struct CUctx_st *context);
typedef unsigned vc_cuCtxSynchronize(void);
typedef unsigned vc_cuMemAlloc_v2(unsigned long long *address, size_t length);
typedef unsigned vc_cuMemFree_v2(unsigned long long address);
typedef unsigned vc_cuMemcpyHtoD_v2(unsigned long long address, const void *source, size_t length);
typedef unsigned vc_cuMemcpyDtoH_v2(void *destination, unsigned long long address, size_t length);
typedef unsigned vc_cuPointerSetAttribute(const void *value, unsigned attribute,
                                          unsigned long long address);
typedef unsigned vc_cuMemGetHandleForAddressRange(void *handle, unsigned long long address,
                                                  size_t length, unsigned handle_type,
                                                  unsigned long long flags);
typedef unsigned vc_cuFlushGPUDirectRDMAWrites(unsigned target, unsigned scope);

enum {
    VC_hipErrorInvalidValue = 1,
    VC_hipErrorOutOfMemory = 2,
    VC_hipErrorNoDevice = 100,
    VC_hipErrorInvalidDevice = 101,
    VC_hipMemcpyHostToDevice = 1,
    VC_hipMemcpyDeviceToHost = 2,
    VC_HSA_STATUS_ERROR_INVALID_ALLOCATION = 0x1003,
    VC_HSA_STATUS_ERROR_OUT_OF_RESOURCES = 0x1008,
};

typedef const char *vc_hipGetErrorName(unsigned error);
typedef unsigned vc_hipGetDeviceCount(int *count);
typedef unsigned vc_hipDeviceGet(int *device, int index);
typedef unsigned vc_hipDeviceGetName(char *name, int length, int device);
typedef unsigned vc_hipDeviceGetPCIBusId(char *bus_id, int length, int index);
typedef unsigned vc_hipSetDevice(int index);
typedef unsigned vc_hipDeviceSynchronize(void);
typedef unsigned vc_hipMalloc(void **pointer, size_t length);
typedef unsigned vc_hipFree(void *pointer);
typedef unsigned vc_hipMemcpy(void *destination, const void *source, size_t length,
                              unsigned direction);
typedef unsigned vc_hsa_amd_portable_export_dmabuf(const void *pointer, size_t length, int *fd,
                                                   uint64_t *offset);
