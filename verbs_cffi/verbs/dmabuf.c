#include "dmabuf.h"

#include <dlfcn.h>

#include "vendor.h"

enum { MLX5_DMABUF_ACCESS_DATA_DIRECT = 1 << 0 };

struct ibv_mr *vc_ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access)
{
    __typeof__(vc_ibv_reg_dmabuf_mr) *call = dlsym(RTLD_DEFAULT, "ibv_reg_dmabuf_mr");
    errno = call ? 0 : EOPNOTSUPP;
    return call ? call(pd, offset, length, iova, fd, access) : NULL;
}

struct ibv_mr *vc_mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                       uint64_t iova, int fd, int access)
{
    struct ibv_mr *(*call)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int, int) =
        vc_find_vendor_symbol(LIBMLX5, "mlx5dv_reg_dmabuf_mr");
    errno = call ? 0 : EOPNOTSUPP;
    return call ? call(pd, offset, length, iova, fd, access, MLX5_DMABUF_ACCESS_DATA_DIRECT) : NULL;
}

int vc_get_data_direct_path(struct ibv_context *context, char *path, size_t size)
{
    __typeof__(vc_get_data_direct_path) *call =
        vc_find_vendor_symbol(LIBMLX5, "mlx5dv_get_data_direct_sysfs_path");
    return call ? call(context, path, size) : EOPNOTSUPP;
}
