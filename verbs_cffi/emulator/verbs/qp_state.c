/* The QP state machine: the required and optional attributes and the effects of each transition. */
#include "verbs.h"

enum {
    INIT_MASK = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    PATH_MASK = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
    RESPONDER_MASK = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    REQUESTER_MASK = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

struct transition_rule {
    int required, optional;
};

static bool find_dc_transition_rule(bool is_target, enum ibv_qp_state from, enum ibv_qp_state to,
                                    struct transition_rule *rule)
{
    static const struct transition_rule initiator_rules[] = {
        {INIT_MASK, 0},
        {IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
        {IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | REQUESTER_MASK, IBV_QP_MIN_RNR_TIMER},
    };
    static const struct transition_rule target_rules[] = {
        {INIT_MASK | IBV_QP_ACCESS_FLAGS, 0},
        {IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_MIN_RNR_TIMER, 0},
    };
    if (to != from + 1 || to > (is_target ? IBV_QPS_RTR : IBV_QPS_RTS))
        return false;
    *rule = (is_target ? target_rules : initiator_rules)[from];
    return true;
}

static bool find_transition_rule(int type, enum ibv_qp_state from, enum ibv_qp_state to,
                                 struct transition_rule *rule)
{
    bool is_ud = type == IBV_QPT_UD || type == QPT_SRD;
    bool is_responder = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    bool is_requester = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    int key_mask = is_ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    int rts_optional_mask = IBV_QP_CUR_STATE | key_mask | (type == QPT_SRD ? IBV_QP_RNR_RETRY : 0) |
                            (is_responder ? IBV_QP_MIN_RNR_TIMER : 0) |
                            (is_ud ? 0 : IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        *rule = (struct transition_rule){0, 0};
    else if (type == QPT_DCI || type == QPT_DCT)
        return find_dc_transition_rule(type == QPT_DCT, from, to, rule);
    else if (from == IBV_QPS_RESET && to == IBV_QPS_INIT)
        *rule = (struct transition_rule){INIT_MASK | key_mask, 0};
    else if (from == IBV_QPS_INIT && to == IBV_QPS_INIT)
        *rule = (struct transition_rule){0, INIT_MASK | key_mask};
    else if (from == IBV_QPS_INIT && to == IBV_QPS_RTR)
        *rule =
            (struct transition_rule){(is_ud ? 0 : PATH_MASK) | (is_responder ? RESPONDER_MASK : 0),
                                     IBV_QP_PKEY_INDEX | key_mask | (is_ud ? 0 : IBV_QP_ALT_PATH)};
    else if (from == IBV_QPS_RTR && to == IBV_QPS_RTS)
        *rule = (struct transition_rule){IBV_QP_SQ_PSN | (is_requester ? REQUESTER_MASK : 0) |
                                             (is_requester || is_responder ? IBV_QP_TIMEOUT : 0),
                                         rts_optional_mask};
    else if (from == IBV_QPS_RTS && to == IBV_QPS_RTS)
        *rule = (struct transition_rule){0, rts_optional_mask};
    else
        return false;
    return true;
}

static bool are_values_in_range(const struct context *context, const struct ibv_qp_attr *attr,
                                int mask)
{
    const struct {
        int bit;
        unsigned value, min, max;
    } limits[] = {
        {IBV_QP_PORT, attr->port_num, PORT_NUMBER, PORT_NUMBER},
        {IBV_QP_PKEY_INDEX, attr->pkey_index, 0, get_pkey_count(context) - 1},
        {IBV_QP_PATH_MTU, attr->path_mtu, IBV_MTU_256, context->settings.mtu},
        {IBV_QP_DEST_QPN, attr->dest_qp_num, 0, 0xffffff},
        {IBV_QP_MAX_QP_RD_ATOMIC, attr->max_rd_atomic, 0, MAX_RD_ATOMIC},
        {IBV_QP_MAX_DEST_RD_ATOMIC, attr->max_dest_rd_atomic, 0, MAX_RD_ATOMIC},
        {IBV_QP_MIN_RNR_TIMER, attr->min_rnr_timer, 0, 31},
        {IBV_QP_TIMEOUT, attr->timeout, 0, 31},
        {IBV_QP_RETRY_CNT, attr->retry_cnt, 0, 7},
        {IBV_QP_RNR_RETRY, attr->rnr_retry, 0, 7},
    };
    for (size_t i = 0; i < ARRAY_SIZE(limits); i++)
        if (mask & limits[i].bit &&
            (limits[i].value < limits[i].min || limits[i].value > limits[i].max))
            return false;
    return true;
}

static int check_transition(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    struct context *context = qp->object.context;
    enum ibv_qp_state from = qp->endpoint->state;
    struct transition_rule rule;
    if (!find_transition_rule(qp->type, from, mask & IBV_QP_STATE ? attr->qp_state : from, &rule) ||
        (mask & rule.required) != rule.required ||
        mask & ~(rule.required | rule.optional | IBV_QP_STATE) ||
        (mask & IBV_QP_CUR_STATE && attr->cur_qp_state != from) ||
        !are_values_in_range(context, attr, mask))
        return EINVAL;
    if (mask & IBV_QP_QKEY && attr->qkey >> 31 && geteuid())
        return EPERM;
    struct address address;
    return mask & IBV_QP_AV ? make_address(context, &attr->ah_attr, &address) : 0;
}

static void store_attributes(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
#define STORE_LOCAL(bit, field)                                                                    \
    if (mask & (bit))                                                                              \
    qp->attr.field = attr->field
#define STORE_SHARED(bit, field, shared_field, value)                                              \
    if (mask & (bit))                                                                              \
    qp->attr.field = attr->field, qp->endpoint->shared_field = (value)
    STORE_LOCAL(IBV_QP_PORT, port_num);
    STORE_LOCAL(IBV_QP_AV, ah_attr);
    STORE_LOCAL(IBV_QP_SQ_PSN, sq_psn);
    STORE_LOCAL(IBV_QP_TIMEOUT, timeout);
    STORE_LOCAL(IBV_QP_RETRY_CNT, retry_cnt);
    STORE_LOCAL(IBV_QP_RNR_RETRY, rnr_retry);
    STORE_LOCAL(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    STORE_SHARED(IBV_QP_ACCESS_FLAGS, qp_access_flags, access, attr->qp_access_flags);
    STORE_SHARED(IBV_QP_PKEY_INDEX, pkey_index, pkey_index, attr->pkey_index);
    STORE_SHARED(IBV_QP_QKEY, qkey, qkey, attr->qkey);
    STORE_SHARED(IBV_QP_PATH_MTU, path_mtu, mtu_bytes, get_mtu_bytes(attr->path_mtu));
    STORE_SHARED(IBV_QP_DEST_QPN, dest_qp_num, dest_qpn, attr->dest_qp_num);
    STORE_SHARED(IBV_QP_RQ_PSN, rq_psn, rq_psn, attr->rq_psn & 0xffffff);
    STORE_SHARED(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, min_rnr_timer, attr->min_rnr_timer);
    STORE_SHARED(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, max_dest_rd_atomic,
                 attr->max_dest_rd_atomic);
    qp->attr.sq_psn &= 0xffffff;
    if (mask & IBV_QP_AV)
        make_address(qp->object.context, &attr->ah_attr, &qp->address);
}

/* The caller ensures that no sender can access the QP. */
void qp_clear_queues(struct qp *qp)
{
    if (qp->verbs.send_cq)
        cq_remove_completions(qp->send_cq, qp->verbs.qp_num, NULL);
    if (qp->verbs.recv_cq)
        cq_remove_completions(OBJECT_OF(qp->verbs.recv_cq, cq), qp->verbs.qp_num, NULL);
    send_queue_reset(qp);
    struct endpoint *endpoint = qp->endpoint;
    endpoint->head = endpoint->cached_tail = endpoint->tail = 0;
    endpoint->has_received_request = endpoint->is_flushed = false;
    qp->receives.posted = qp->receives.freed_count = 0;
}

/* Applies `attr` without validation. */
void qp_apply_attributes(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    struct endpoint *endpoint = qp->endpoint;
    acquire_local_lock(&qp->lock);
    store_attributes(qp, attr, mask);
    qp->ece_options = qp->requested_ece_options & qp->object.context->settings.profile->ece_options;
    if (mask & IBV_QP_DEST_QPN && qp->verbs.send_cq)
        route_update(qp, &qp->route, attr->dest_qp_num);
    if (mask & IBV_QP_SQ_PSN)
        qp->flow.is_timed = link_is_timed(qp, qp->attr.dest_qp_num);
    if (mask & IBV_QP_STATE)
        endpoint->state = qp->verbs.state = attr->qp_state;
    if (qp->type == QPT_DCT && endpoint->state == IBV_QPS_RTR)
        qp->verbs.qp_num = endpoint->number;
    qp->completes_immediately =
        qp->discards_data && !qp->flow.is_timed && endpoint->state == IBV_QPS_RTS;
    if (mask & IBV_QP_STATE && (attr->qp_state == IBV_QPS_ERR || attr->qp_state == IBV_QPS_RESET)) {
        acquire_shared_lock(&endpoint->lock);
        if (attr->qp_state == IBV_QPS_ERR)
            endpoint_fail(qp->owner, endpoint);
        else
            qp_clear_queues(qp);
        release_shared_lock(&endpoint->lock);
        send_queue_advance(qp);
    }
    release_local_lock(&qp->lock);
}

/* Only the CM connects an iWARP QP. A transition to INIT or RTR sets INIT, unless the QP is in
 * RTS. */
static int modify_iwarp(struct qp *qp, struct ibv_qp_attr attr, int mask)
{
    if (mask & ~(IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | INIT_MASK) ||
        (mask & IBV_QP_PORT && attr.port_num != PORT_NUMBER))
        return EINVAL;
    if (mask & IBV_QP_STATE && attr.qp_state != IBV_QPS_ERR && attr.qp_state != IBV_QPS_RESET) {
        if (qp->endpoint->state == IBV_QPS_RTS)
            mask &= ~IBV_QP_STATE;
        else if (attr.qp_state > IBV_QPS_RTR)
            return EINVAL;
        attr.qp_state = IBV_QPS_INIT;
    }
    qp_apply_attributes(qp, &attr, mask);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    if (fail_with_errno(inject_fault("ibv_modify_qp")))
        return errno;
    if (get_link_type(qp->object.context) == LINK_IWARP)
        return fail_with_errno(modify_iwarp(qp, *attr, mask));
    /* The kernel ignores the RC attributes that do not apply to this side of an XRC connection. */
    if (verbs->qp_type == IBV_QPT_XRC_SEND)
        mask &= ~RESPONDER_MASK;
    if (verbs->qp_type == IBV_QPT_XRC_RECV)
        mask &= ~REQUESTER_MASK;
    int error = check_transition(qp, attr, mask);
    if (!error)
        qp_apply_attributes(qp, attr, mask);
    return fail_with_errno(error);
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    (void)mask;
    const struct qp *qp = OBJECT_OF(verbs, qp);
    *attr = qp->attr;
    attr->cap = qp->cap;
    attr->qp_state = attr->cur_qp_state = verbs->state = qp->endpoint->state;
    *init = (struct ibv_qp_init_attr){.qp_context = verbs->qp_context,
                                      .send_cq = verbs->send_cq,
                                      .recv_cq = verbs->recv_cq,
                                      .srq = verbs->srq,
                                      .cap = qp->cap,
                                      .qp_type = verbs->qp_type,
                                      .sq_sig_all = qp->signal_all};
    return 0;
}
