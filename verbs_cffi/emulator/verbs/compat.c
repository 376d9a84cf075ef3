/* Functions added after rdma-core 28. They are exported by assembler name, with local type
 * definitions, so this file builds against any headers and supports applications built against
 * newer ones. */
#include <stdio.h>

#include "verbs.h"

struct public_gid_entry {
    union ibv_gid gid;
    uint32_t index, port, type, netdev;
};

struct public_mr_init_attr {
    size_t length;
    int access;
    uint64_t comp_mask, iova;
    void *address;
};

EXPORT_AS(_ibv_query_gid_ex,
          int query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                           struct public_gid_entry *result, uint32_t flags, size_t size))
{
    const struct gid_entry *entry = get_gid_entry(context, port, index);
    if (!entry || flags || size < sizeof *result)
        return EINVAL;
    if (entry->type == GID_NONE)
        return ENODATA;
    *result = (struct public_gid_entry){entry->gid, index, port, entry->type - GID_IB, 0};
    return 0;
}

EXPORT_AS(_ibv_query_gid_table,
          ssize_t query_gid_table(struct ibv_context *context, char *entries, size_t capacity,
                                  uint32_t flags, size_t size))
{
    size_t count = 0;
    for (uint32_t index = 0; index < MAX_GIDS; index++) {
        struct public_gid_entry entry;
        int error = query_gid_ex(context, PORT_NUMBER, index, &entry, flags, size);
        if (error == ENODATA)
            continue;
        if (error || count == capacity)
            return -EINVAL;
        memcpy(entries + size * count++, &entry, sizeof entry);
    }
    return count;
}

/* Private to rdma-core, but ibv_devinfo and older perftest call it. */
EXPORT_AS(ibv_query_gid_type, int query_gid_type(struct ibv_context *context, uint8_t port,
                                                 unsigned index, int *is_roce_v2))
{
    const struct gid_entry *entry = get_gid_entry(context, port, index);
    if (!entry)
        return -1;
    *is_roce_v2 = entry->type == GID_ROCE_V2;
    return 0;
}

EXPORT_AS(ibv_query_qp_data_in_order,
          int query_data_in_order(struct ibv_qp *verbs, enum ibv_wr_opcode opcode, uint32_t flags))
{
    enum { RETURN_CAPS = 1, WHOLE_MESSAGE_AND_BLOCKS = 3 };
    (void)opcode;
    const struct qp *qp = OBJECT_OF(verbs, qp);
    const struct context *context = qp->object.context;
    if (verbs->qp_type == IBV_QPT_XRC_RECV && context->settings.profile->models_libmlx5) {
        fputs("emu0: ibv_query_qp_data_in_order on an XRC receive QP makes Linux's mlx5 driver "
              "read out of bounds\n",
              stderr);
        abort();
    }
    if (!has_feature(context, HAS_DATA_IN_ORDER) || qp->type == QPT_DCT ||
        (context->settings.profile->models_hardware && qp->endpoint->state != IBV_QPS_RTS))
        return 0;
    return flags & RETURN_CAPS ? WHOLE_MESSAGE_AND_BLOCKS : 1;
}

enum { NVIDIA_VENDOR_ID = 0x15b3 };

EXPORT_AS(ibv_query_ece, int query_ece(struct ibv_qp *verbs, struct public_ece *ece))
{
    if (!get_context(verbs->context)->settings.profile->ece_options)
        return fail_with_errno(EOPNOTSUPP);
    *ece = (struct public_ece){NVIDIA_VENDOR_ID, OBJECT_OF(verbs, qp)->ece_options, 0};
    return 0;
}

EXPORT_AS(ibv_set_ece, int set_ece(struct ibv_qp *verbs, struct public_ece *ece))
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    if (!qp->object.context->settings.profile->ece_options)
        return fail_with_errno(EOPNOTSUPP);
    if (ece->comp_mask || ece->vendor_id != NVIDIA_VENDOR_ID)
        return fail_with_errno(EINVAL);
    qp->requested_ece_options = ece->options;
    qp->ece_options = 0;
    return 0;
}

EXPORT_AS(ibv_query_port_speed,
          int query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed))
{
    const uint64_t unit = 100000000, rate = get_context(context)->settings.rate_bps;
    if (port != PORT_NUMBER || !rate || rate % unit)
        return port == PORT_NUMBER ? EOPNOTSUPP : EINVAL;
    *speed = rate / unit;
    return 0;
}

EXPORT_AS(ibv_reg_mr_ex,
          struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct public_mr_init_attr *attr))
{
    enum { WITH_IOVA = 1, WITH_ADDRESS = 2 };
    if ((attr->comp_mask & ~(uint64_t)WITH_IOVA) != WITH_ADDRESS)
        return fail_with_null(EOPNOTSUPP);
    uint64_t iova = attr->comp_mask & WITH_IOVA ? attr->iova : (uintptr_t)attr->address;
    return ibv_reg_mr_iova2(pd, attr->address, attr->length, iova, attr->access);
}

/* No memory is pinned, so fork() needs no preparation. */
EXPORT_AS(ibv_is_fork_initialized, int is_fork_initialized(void))
{
    enum { FORK_UNNEEDED = 2 };
    return FORK_UNNEEDED;
}

int ibv_fork_init(void)
{
    return 0;
}
