/* The extended CQ: a completion is read field by field, and may carry a timestamp. */
#include "verbs.h"

static struct cq *get_cq(struct ibv_cq_ex *extended)
{
    return CONTAINER_OF(extended, struct cq, extended);
}

static int poll_next(struct ibv_cq_ex *extended)
{
    struct cq *cq = get_cq(extended);
    if (!cq_poll_one(cq, &cq->current))
        return cq->shared->overrun ? EOVERFLOW : ENOENT;
    extended->wr_id = cq->current.wr_id;
    extended->status = cq->current.status;
    return 0;
}

static void end_poll(struct ibv_cq_ex *extended)
{
    release_local_lock(&get_cq(extended)->batch_lock);
}

static int start_poll(struct ibv_cq_ex *extended, struct ibv_poll_cq_attr *attr)
{
    if (attr->comp_mask)
        return EINVAL;
    acquire_local_lock(&get_cq(extended)->batch_lock);
    int error = poll_next(extended);
    if (error)
        end_poll(extended);
    return error;
}

#define READER(type, field)                                                                        \
    static type read_##field(struct ibv_cq_ex *extended)                                           \
    {                                                                                              \
        return get_cq(extended)->current.field;                                                    \
    }

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(unsigned, flags)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint64_t, timestamp)

static uint32_t read_vendor_err(struct ibv_cq_ex *extended)
{
    (void)extended;
    return 0;
}

static uint8_t read_dlid_path_bits(struct ibv_cq_ex *extended)
{
    (void)extended;
    return 0;
}

/* As in the drivers, a field that is not in `fields` has no accessor. */
static void install_readers(struct ibv_cq_ex *cq, uint64_t fields)
{
    cq->read_opcode = read_opcode;
    cq->read_vendor_err = read_vendor_err;
    cq->read_wc_flags = read_flags;
    cq->read_byte_len = fields & IBV_WC_EX_WITH_BYTE_LEN ? read_byte_len : NULL;
    cq->read_imm_data = fields & IBV_WC_EX_WITH_IMM ? read_imm_data : NULL;
    cq->read_qp_num = fields & IBV_WC_EX_WITH_QP_NUM ? read_qp_num : NULL;
    cq->read_src_qp = fields & IBV_WC_EX_WITH_SRC_QP ? read_src_qp : NULL;
    cq->read_slid = fields & IBV_WC_EX_WITH_SLID ? read_slid : NULL;
    cq->read_sl = fields & IBV_WC_EX_WITH_SL ? read_sl : NULL;
    cq->read_dlid_path_bits = fields & IBV_WC_EX_WITH_DLID_PATH_BITS ? read_dlid_path_bits : NULL;
    cq->read_completion_ts = fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP ? read_timestamp : NULL;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    uint64_t supported_flags = IBV_WC_STANDARD_FLAGS;
    if (has_feature(get_context(context), HAS_TIMESTAMPS))
        supported_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    if (attr->wc_flags & ~supported_flags || attr->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS)
        return fail_with_null(EOPNOTSUPP);
    struct cq *cq = cq_create(context, attr);
    if (!cq)
        return NULL;
    cq->extended.start_poll = start_poll;
    cq->extended.next_poll = poll_next;
    cq->extended.end_poll = end_poll;
    install_readers(&cq->extended, attr->wc_flags);
    return &cq->extended;
}

void install_extended_cq_ops(struct verbs_context *verbs)
{
    verbs->create_cq_ex = create_cq_ex;
}
