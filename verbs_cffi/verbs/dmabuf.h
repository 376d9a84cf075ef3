/* dma-buf registration (rdma-core 34) and mlx5's Data Direct (54), resolved at run time. */
#pragma once

#include <infiniband/verbs.h>

struct ibv_mr *vc_ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access);

/* Registers for Data Direct. */
struct ibv_mr *vc_mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                       uint64_t iova, int fd, int access);

/* Returns an errno unless the device has Data Direct. The path is relative to /sys. */
int vc_get_data_direct_path(struct ibv_context *context, char *path, size_t size);
