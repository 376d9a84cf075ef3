/* Queue pairs, with the kernel's checks of their capacities and state transitions. */
#include "efa.h"

static int check_qp_attributes(int fd, const struct ib_uverbs_create_qp *in)
{
    if ((in->qp_type != IBV_QPT_UD && in->qp_type != IBV_QPT_DRIVER) || in->is_srq)
        return REFUSE(EOPNOTSUPP, "QP with type %u and is_srq %u", in->qp_type, in->is_srq);
    if (!find_owned(fd, in->pd_handle, PD) || !find_owned(fd, in->send_cq_handle, CQ) ||
        !find_owned(fd, in->recv_cq_handle, CQ))
        return REFUSE(EINVAL, "QP without its PD or CQ");
    if (in->max_send_wr > MAX_SEND_WQES || in->max_recv_wr > MAX_RECEIVE_WQES ||
        in->max_send_sge > SEND_SEGMENTS || in->max_recv_sge > MAX_RECEIVE_SEGMENTS ||
        in->max_inline_data > INLINE_BYTES)
        return REFUSE(EINVAL, "QP with depths %u and %u, SGE counts %u and %u, max_inline_data %u",
                      in->max_send_wr, in->max_recv_wr, in->max_send_sge, in->max_recv_sge,
                      in->max_inline_data);
    return 0;
}

int create_qp(int fd, const struct ib_uverbs_create_qp *in, struct ib_uverbs_create_qp_resp *out)
{
    const struct efa_ibv_create_qp *driver = (const void *)(in + 1);
    struct efa_ibv_create_qp_resp *driver_out = (void *)(out + 1);
    int error = check_qp_attributes(fd, in);
    if (error)
        return error;
    struct object *object = create_object(
        fd, QP, (uint32_t[MAX_PARENTS]){in->pd_handle, in->send_cq_handle, in->recv_cq_handle});
    if (!object)
        return ENOMEM;
    struct qp *qp = get_qp(object);
    *qp = (struct qp){
        .is_srd = in->qp_type == IBV_QPT_DRIVER,
        .rnr_retry = INFINITE_RNR_RETRY,
        .pd = in->pd_handle,
        .send_cq = in->send_cq_handle,
        .receive_cq = in->recv_cq_handle,
        .sq = create_ring(driver->sq_ring_size / sizeof(struct send_wqe), sizeof(struct send_wqe)),
        .rq = create_ring(driver->rq_ring_size / sizeof(struct receive_descriptor),
                          sizeof(struct receive_descriptor)),
        .pending = malloc(driver->sq_ring_size),
    };
    activate_object(object);
    *out = (struct ib_uverbs_create_qp_resp){
        .qp_handle = object->handle,
        .qpn = object->handle,
        .max_send_wr = in->max_send_wr,
        .max_recv_wr = in->max_recv_wr,
        .max_send_sge = in->max_send_sge,
        .max_recv_sge = in->max_recv_sge,
        .max_inline_data = in->max_inline_data,
    };
    driver_out->sq_db_mmap_key = qp->sq.address;
    driver_out->llq_desc_mmap_key = get_entry_address(&qp->sq, 0);
    driver_out->rq_db_mmap_key = qp->rq.address;
    driver_out->rq_mmap_key = get_entry_address(&qp->rq, 0);
    driver_out->rq_mmap_size = driver->rq_ring_size;
    return 0;
}

void finalize_object(struct object *object)
{
    if (object->type == CQ)
        destroy_ring(get_cq(object));
    if (object->type == QP) {
        destroy_ring(&get_qp(object)->sq);
        destroy_ring(&get_qp(object)->rq);
        free(get_qp(object)->pending);
    }
}

static bool is_legal_transition(const struct qp *qp, uint8_t new_state, uint32_t mask)
{
    const uint32_t init_mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    const uint32_t optional_rts_mask = IBV_QP_CUR_STATE | IBV_QP_QKEY;
    mask &= ~IBV_QP_STATE;
    switch (new_state) {
    case IBV_QPS_RESET:
        return !mask;
    case IBV_QPS_ERR:
        return !mask && qp->state != IBV_QPS_RESET;
    case IBV_QPS_INIT:
        return qp->state == IBV_QPS_RESET ? mask == init_mask
                                          : qp->state == IBV_QPS_INIT && !(mask & ~init_mask);
    case IBV_QPS_RTR:
        return qp->state == IBV_QPS_INIT && !(mask & ~(IBV_QP_PKEY_INDEX | IBV_QP_QKEY));
    case IBV_QPS_RTS:
        if (qp->state == IBV_QPS_RTS)
            return !(mask & ~optional_rts_mask);
        return qp->state == IBV_QPS_RTR &&
               (mask & ~(optional_rts_mask | (qp->is_srd ? IBV_QP_RNR_RETRY : 0))) == IBV_QP_SQ_PSN;
    default:
        return false;
    }
}

static void reset_queues(struct qp *qp)
{
    qp->sq.index = qp->rq.index = qp->pending_count = 0;
    *(uint32_t *)qp->sq.address = *(uint32_t *)qp->rq.address = 0;
}

int modify_qp(int fd, const struct ib_uverbs_modify_qp *in)
{
    const uint32_t supported_mask = IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_PKEY_INDEX |
                                    IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY;
    if (!find_owned(fd, in->qp_handle, QP))
        return REFUSE(EINVAL, "no QP %#x to modify", in->qp_handle);
    struct qp *qp = get_qp(get_object(in->qp_handle));
    uint32_t mask = in->attr_mask;
    uint8_t new_state = mask & IBV_QP_STATE ? in->qp_state : qp->state;
    if (mask & ~supported_mask)
        return REFUSE(EOPNOTSUPP, "QP attributes %#x", mask & ~supported_mask);
    if (!is_legal_transition(qp, new_state, mask))
        return REFUSE(EINVAL, "QP from state %u to %u with mask %#x", qp->state, new_state, mask);
    if ((mask & IBV_QP_PORT && in->port_num != 1) || (mask & IBV_QP_PKEY_INDEX && in->pkey_index) ||
        (mask & IBV_QP_QKEY && in->qkey >> 31))
        return REFUSE(EINVAL, "QP with port %u, pkey_index %u, qkey %#x", in->port_num,
                      in->pkey_index, in->qkey);
    if (mask & IBV_QP_QKEY)
        qp->qkey = in->qkey;
    if (mask & IBV_QP_RNR_RETRY)
        qp->rnr_retry = in->rnr_retry;
    if ((qp->state = new_state) == IBV_QPS_RESET)
        reset_queues(qp);
    return 0;
}

int query_qp(int fd, uint32_t handle, struct ib_uverbs_query_qp_resp *out)
{
    if (!find_owned(fd, handle, QP))
        return REFUSE(EINVAL, "no QP %#x to query", handle);
    const struct qp *qp = get_qp(get_object(handle));
    *out = (struct ib_uverbs_query_qp_resp){
        .max_send_wr = qp->sq.entries,
        .qkey = qp->qkey,
        .qp_state = qp->state,
        .cur_qp_state = qp->state,
        .port_num = 1,
        .rnr_retry = qp->rnr_retry,
    };
    return 0;
}
