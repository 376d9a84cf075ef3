/* The functions of libefa and libmlx5 that SRD and DC need, with those libraries' ABI. */
#include "verbs.h"

struct efadv_device_attr {
    uint64_t comp_mask;
    uint32_t max_sq_wr, max_rq_wr;
    uint16_t max_sq_sge, max_rq_sge, inline_buf_size, reserved;
    uint32_t device_caps, max_rdma_size;
};

struct efadv_qp_init_attr {
    uint64_t comp_mask;
    uint32_t driver_qp_type, flags;
};

struct mlx5dv_qp_init_attr {
    uint64_t comp_mask;
    uint32_t create_flags;
    struct {
        uint32_t dc_type;
        uint64_t dct_access_key;
    } dc;
};

static struct ibv_qp *create_driver_qp(struct ibv_context *context,
                                       struct ibv_qp_init_attr_ex *attr, int type)
{
    if (attr->qp_type != IBV_QPT_DRIVER)
        return fail_with_null(EINVAL);
    struct ibv_qp_init_attr_ex typed_attr = *attr;
    typed_attr.qp_type = type;
    struct ibv_qp *qp = ibv_create_qp_ex(context, &typed_attr);
    attr->cap = typed_attr.cap;
    return qp;
}

int efadv_query_device(struct ibv_context *verbs, struct efadv_device_attr *result, uint32_t size)
{
    enum { CAPS_READ = 1, CAPS_RNR_RETRY = 2, CAPS_WRITE = 8 };
    const struct profile *profile = get_context(verbs)->settings.profile;
    if (!(profile->features & HAS_SRD))
        return EOPNOTSUPP;
    struct efadv_device_attr attr = {
        .max_sq_wr = MAX_QUEUE_DEPTH,
        .max_rq_wr = MAX_QUEUE_DEPTH,
        .max_sq_sge = profile->max_sge,
        .max_rq_sge = profile->max_sge,
        .inline_buf_size = profile->max_inline,
        .device_caps = CAPS_READ | CAPS_RNR_RETRY | CAPS_WRITE,
        .max_rdma_size = MAX_SRD_RDMA_BYTES,
    };
    copy_attributes(result, size, &attr, sizeof attr);
    return 0;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                  struct efadv_qp_init_attr *efa_attr, uint32_t size)
{
    if (size < sizeof *efa_attr || efa_attr->comp_mask || efa_attr->driver_qp_type ||
        efa_attr->flags)
        return fail_with_null(EOPNOTSUPP);
    struct ibv_qp *verbs = create_driver_qp(context, attr, QPT_SRD);
    if (verbs) { /* the device chooses these values */
        struct qp *qp = OBJECT_OF(verbs, qp);
        qp->attr.timeout = 14;
        qp->attr.retry_cnt = qp->attr.rnr_retry = 7;
        qp->attr.max_rd_atomic = qp->endpoint->max_dest_rd_atomic = MAX_RD_ATOMIC;
        qp->endpoint->access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    }
    return verbs;
}

bool mlx5dv_is_supported(struct ibv_device *device)
{
    return has_feature(CONTAINER_OF(device, struct context, device), HAS_DC);
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                struct mlx5dv_qp_init_attr *mlx5_attr)
{
    enum { MASK_CREATE_FLAGS = 1, MASK_DC = 2, DCTYPE_DCT = 1, DCTYPE_DCI };
    if (!mlx5_attr || (mlx5_attr->comp_mask & ~MASK_CREATE_FLAGS) != MASK_DC)
        return fail_with_null(EOPNOTSUPP);
    if (mlx5_attr->dc.dc_type == DCTYPE_DCI)
        return create_driver_qp(context, attr, QPT_DCI);
    if (mlx5_attr->dc.dc_type != DCTYPE_DCT)
        return fail_with_null(EINVAL);
    struct ibv_qp *verbs = create_driver_qp(context, attr, QPT_DCT);
    if (verbs) {
        struct endpoint *endpoint = OBJECT_OF(verbs, qp)->endpoint;
        endpoint->qkey = mlx5_attr->dc.dct_access_key;
        endpoint->max_dest_rd_atomic = MAX_RD_ATOMIC;
        verbs->qp_num = 0; /* until RTR */
    }
    return verbs;
}

struct dc_builder *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *qp)
{
    return &CONTAINER_OF(qp, struct qp, extended)->dc_builder;
}
