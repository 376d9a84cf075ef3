/* Functions of libefa and libmlx5. They are resolved at run time, so the build needs neither. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#define LIBEFA "libefa.so.1"
#define LIBMLX5 "libmlx5.so.1"

/* The types of IBV_QPT_DRIVER, which has a different meaning for each provider. */
enum { VC_QPT_SRD = 0x100, VC_QPT_DCI, VC_QPT_DCT };

/* Returns NULL unless `library` is preloaded, or libibverbs has loaded it as a provider. */
void *vc_find_vendor_symbol(const char *library, const char *name);

/* `attr->qp_type` is a VC_QPT_* value. Only a DCT uses `dc_key`. */
struct ibv_qp *vc_create_vendor_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                   uint64_t dc_key);

/* struct efadv_device_attr */
enum { VC_EFA_CAPS_RDMA_READ = 1 << 0, VC_EFA_CAPS_RDMA_WRITE = 1 << 3 };
struct vc_efa_device_attr {
    uint64_t comp_mask;
    uint32_t max_sq_wr, max_rq_wr;
    uint16_t max_sq_sge, max_rq_sge, inline_buf_size, reserved;
    uint32_t device_caps, max_rdma_size;
};

/* Returns EOPNOTSUPP unless the device is an EFA. */
int vc_efadv_query_device(struct ibv_context *context, struct vc_efa_device_attr *attr);

/* struct efadv_qp_init_attr. Zero selects SRD without optional features. */
struct vc_efa_qp_init_attr {
    uint64_t comp_mask;
    uint32_t driver_qp_type, reserved;
};

/* struct mlx5dv_qp_init_attr */
enum { VC_MLX5_MASK_CREATE_FLAGS = 1 << 0, VC_MLX5_MASK_DC = 1 << 1 };
enum { VC_MLX5_DISABLE_SCATTER_TO_CQE = 1 << 3 };
enum { VC_MLX5_DCTYPE_DCT = 1, VC_MLX5_DCTYPE_DCI };
struct vc_mlx5_qp_init_attr {
    uint64_t comp_mask;
    uint32_t create_flags;
    struct {
        uint32_t dc_type;
        uint64_t dct_access_key;
    } dc_init_attr;
    uint64_t send_ops_flags;
};

/* The first members of struct mlx5dv_qp_ex. */
struct vc_mlx5_qp_ex {
    uint64_t comp_mask;
    void (*wr_set_dc_addr)(struct vc_mlx5_qp_ex *qp, struct ibv_ah *ah, uint32_t dct_number,
                           uint64_t dc_key);
};

bool vc_is_mlx5_device(struct ibv_context *context);
/* `qp` must be a DCI. Returns NULL if libmlx5 lacks the function. */
struct vc_mlx5_qp_ex *vc_get_mlx5_qp_ex(struct ibv_qp_ex *qp);
