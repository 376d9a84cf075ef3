/* How a software NIC reaches an emulated GPU's memory. It replaces the kernel's interfaces. */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `start` is an offset in the dma-buf `fd`, or otherwise a device pointer. */
struct gpu_range {
    bool is_dmabuf, is_data_direct;
    int fd;
    uint64_t start;
    size_t length;
};

/* The caller unmaps `size` bytes at `base`. The range starts at `data`. */
struct gpu_mapping {
    void *base;
    size_t size;
    char *data;
};

/* Returns the errno of the kernel's registration. Never loads the GPUs' library. */
static inline int map_gpu_range(const struct gpu_range *range, struct gpu_mapping *mapping)
{
    if (range->is_dmabuf && fcntl(range->fd, F_GETFD) < 0)
        return EBADF;
    void *library = dlopen("libemu0gpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        return range->is_dmabuf ? EINVAL : EFAULT;
    int (*map)(const struct gpu_range *, struct gpu_mapping *) = dlsym(library, "emu0_gpu_map");
    int error = map(range, mapping);
    dlclose(library);
    return error;
}
