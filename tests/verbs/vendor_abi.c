/* Compiles only if vendor.h matches the vendors' headers. */
#include "verbs_cffi/verbs/vendor.h"

#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>

#define CHECK_EQUAL(a, b) _Static_assert((size_t)(a) == (size_t)(b), #a " differs from " #b)
#define CHECK_MEMBER(local, vendor, name)                                                          \
    CHECK_EQUAL(offsetof(struct local, name), offsetof(struct vendor, name));                      \
    CHECK_EQUAL(sizeof((struct local *)0)->name, sizeof((struct vendor *)0)->name)

CHECK_MEMBER(vc_efa_device_attr, efadv_device_attr, inline_buf_size);
CHECK_MEMBER(vc_efa_device_attr, efadv_device_attr, device_caps);
CHECK_MEMBER(vc_efa_device_attr, efadv_device_attr, max_rdma_size);
CHECK_MEMBER(vc_efa_qp_init_attr, efadv_qp_init_attr, driver_qp_type);
CHECK_EQUAL(EFADV_QP_DRIVER_TYPE_SRD, 0);
CHECK_EQUAL(VC_EFA_CAPS_RDMA_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_READ);

CHECK_MEMBER(vc_mlx5_qp_init_attr, mlx5dv_qp_init_attr, create_flags);
CHECK_MEMBER(vc_mlx5_qp_init_attr, mlx5dv_qp_init_attr, dc_init_attr.dc_type);
CHECK_MEMBER(vc_mlx5_qp_init_attr, mlx5dv_qp_init_attr, dc_init_attr.dct_access_key);
CHECK_MEMBER(vc_mlx5_qp_init_attr, mlx5dv_qp_init_attr, send_ops_flags);
CHECK_MEMBER(vc_mlx5_qp_ex, mlx5dv_qp_ex, wr_set_dc_addr);
CHECK_EQUAL(VC_MLX5_MASK_CREATE_FLAGS, MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS);
CHECK_EQUAL(VC_MLX5_MASK_DC, MLX5DV_QP_INIT_ATTR_MASK_DC);
CHECK_EQUAL(VC_MLX5_DISABLE_SCATTER_TO_CQE, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
CHECK_EQUAL(VC_MLX5_DCTYPE_DCT, MLX5DV_DCTYPE_DCT);
CHECK_EQUAL(VC_MLX5_DCTYPE_DCI, MLX5DV_DCTYPE_DCI);
