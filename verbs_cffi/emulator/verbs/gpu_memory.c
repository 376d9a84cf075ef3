/* Registration of emulated GPUs' memory through dma-buf, and Data Direct. */
#include <stdio.h>

#include "verbs.h"

enum {
    DMABUF_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
        IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING,
    MLX5_ACCESS_DATA_DIRECT = 1 << 0,
};

static bool has_data_direct(void)
{
    return strstr(getenv("EMU0_GPU_QUIRKS") ?: "", "data-direct");
}

static struct ibv_mr *register_dmabuf(struct ibv_pd *pd, struct gpu_range range, uint64_t iova,
                                      int access)
{
    range.is_dmabuf = true;
    if (access & ~DMABUF_ACCESS || (range.start ^ iova) % getpagesize() ||
        (range.is_data_direct && iova % getpagesize()))
        return fail_with_null(EINVAL);
    return register_gpu_memory(pd, &range, iova, access);
}

EXPORT_AS(ibv_reg_dmabuf_mr,
          struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                       uint64_t iova, int fd, int access))
{
    struct gpu_range range = {.fd = fd, .start = offset, .length = length};
    return register_dmabuf(pd, range, iova, access);
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access, int mlx5_access)
{
    if (mlx5_access & ~(has_data_direct() * MLX5_ACCESS_DATA_DIRECT))
        return fail_with_null(EINVAL);
    struct gpu_range range = {
        .is_data_direct = mlx5_access, .fd = fd, .start = offset, .length = length};
    return register_dmabuf(pd, range, iova, access);
}

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t size)
{
    (void)context;
    snprintf(path, size, "/devices/pcieeee:00/eeee:00:00.0");
    return has_data_direct() ? 0 : ENODEV;
}
