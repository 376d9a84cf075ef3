/* The kernel's checks of ibv_modify_qp: state transitions, attribute masks and ranges. */
#include "mlx5.h"

enum {
    PORT_MASK = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    ACCESS_MASK = IBV_QP_ACCESS_FLAGS,
    PATH_MASK = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
    RESPONDER_MASK = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    RETRY_MASK = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
    SENDER_MASK = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT,
    OPTIONAL_RTR_MASK = IBV_QP_ALT_PATH | ACCESS_MASK | IBV_QP_PKEY_INDEX,
    OPTIONAL_RTS_MASK = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | ACCESS_MASK | IBV_QP_PATH_MIG_STATE,
};

/* The attributes that are required, and optional, for entering INIT, RTR and RTS. */
static const struct {
    uint32_t required, optional;
} transitions[TRANSPORT_COUNT][3] = {
    [RC] = {{PORT_MASK | ACCESS_MASK},
            {PATH_MASK | RESPONDER_MASK, OPTIONAL_RTR_MASK},
            {SENDER_MASK | RETRY_MASK, OPTIONAL_RTS_MASK | IBV_QP_MIN_RNR_TIMER}},
    [UC] = {{PORT_MASK | ACCESS_MASK},
            {PATH_MASK, OPTIONAL_RTR_MASK},
            {IBV_QP_SQ_PSN, OPTIONAL_RTS_MASK}},
    [UD] = {{PORT_MASK | IBV_QP_QKEY},
            {0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
            {IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY}},
    [XRC_SEND] = {{PORT_MASK | ACCESS_MASK},
                  {PATH_MASK, OPTIONAL_RTR_MASK},
                  {SENDER_MASK | RETRY_MASK, OPTIONAL_RTS_MASK}},
    [XRC_RECV] = {{PORT_MASK | ACCESS_MASK},
                  {PATH_MASK | RESPONDER_MASK, OPTIONAL_RTR_MASK},
                  {SENDER_MASK, OPTIONAL_RTS_MASK | IBV_QP_MIN_RNR_TIMER}},
    [DCI] = {{PORT_MASK},
             {IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
             {SENDER_MASK | RETRY_MASK, IBV_QP_MIN_RNR_TIMER}},
    [DCT] = {{PORT_MASK | ACCESS_MASK},
             {IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER},
             {UINT32_MAX}},
};

static bool is_legal_transition(enum transport transport, uint8_t old_state, uint8_t new_state,
                                uint32_t mask)
{
    mask &= ~IBV_QP_STATE;
    if (new_state == IBV_QPS_RESET || new_state == IBV_QPS_ERR)
        return !mask && (new_state == IBV_QPS_RESET || old_state != IBV_QPS_RESET);
    if (new_state > IBV_QPS_RTS)
        return false;
    uint32_t required = transitions[transport][new_state - 1].required,
             optional = transitions[transport][new_state - 1].optional;
    if (old_state == new_state && new_state != IBV_QPS_RTR)
        return !(mask & ~(new_state == IBV_QPS_INIT ? required : optional));
    return old_state + 1 == new_state && (mask & required) == required &&
           !(mask & ~(required | optional));
}

int modify_qp(int fd, const struct ib_uverbs_modify_qp *in)
{
    struct object *object = find_owned(fd, in->qp_handle, QP);
    if (!object)
        return REFUSE(EINVAL, "no QP %#x to modify", in->qp_handle);
    struct qp *qp = get_qp(object);
    uint32_t ignored = qp->transport == XRC_SEND   ? RESPONDER_MASK
                       : qp->transport == XRC_RECV ? RETRY_MASK
                                                   : 0;
    uint32_t mask = in->attr_mask & ~ignored;
    uint8_t old_state = qp->attr.qp_state,
            new_state = mask & IBV_QP_STATE ? in->qp_state : old_state;
    TRACE("%s QP %#x: state %u to %u, mask %#x", transport_names[qp->transport], object->handle,
          old_state, new_state, in->attr_mask);
    if (!is_legal_transition(qp->transport, old_state, new_state, mask))
        return REFUSE(EINVAL, "%s QP from state %u to %u with mask %#x",
                      transport_names[qp->transport], old_state, new_state, mask);
    if ((mask & IBV_QP_PORT && in->port_num != 1) || (mask & IBV_QP_PKEY_INDEX && in->pkey_index) ||
        (mask & IBV_QP_PATH_MTU && (in->path_mtu < IBV_MTU_256 || in->path_mtu > IBV_MTU_4096)) ||
        (mask & IBV_QP_MAX_QP_RD_ATOMIC && in->max_rd_atomic > MAX_RD_ATOMIC) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC && in->max_dest_rd_atomic > MAX_RD_ATOMIC))
        return REFUSE(EINVAL, "QP port, P_Key index, MTU or read depth out of range");
    if (mask & IBV_QP_AV &&
        check_address(in->dest.port_num, in->dest.is_global, in->dest.sgid_index))
        return EINVAL;
#define COPY(bit, field)                                                                           \
    if (mask & IBV_QP_##bit)                                                                       \
    qp->attr.field = in->field
    COPY(AV, dest);
    COPY(QKEY, qkey);
    COPY(RQ_PSN, rq_psn);
    COPY(SQ_PSN, sq_psn);
    COPY(DEST_QPN, dest_qp_num);
    COPY(ACCESS_FLAGS, qp_access_flags);
    COPY(PATH_MTU, path_mtu);
    COPY(PORT, port_num);
    COPY(TIMEOUT, timeout);
    COPY(MAX_QP_RD_ATOMIC, max_rd_atomic);
    COPY(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    COPY(MIN_RNR_TIMER, min_rnr_timer);
    COPY(RETRY_CNT, retry_cnt);
    COPY(RNR_RETRY, rnr_retry);
    COPY(STATE, qp_state);
#undef COPY
    if (new_state == IBV_QPS_RESET)
        qp->executed = qp->rq.consumed = qp->retry_deadline = 0;
    return 0;
}
