/* The attributes of each QP state transition, derived from both sides' CM messages as in the
 * kernel. */
#include "cm.h"

enum { HOP_LIMIT = 64 };

void cm_fill_ah_attr(const struct cm_id *id, struct ibv_ah_attr *path)
{
    *path = (struct ibv_ah_attr){.port_num = PORT_NUMBER};
    if (cm_get_link_type(id) == LINK_INFINIBAND) {
        path->dlid = id->remote.lid;
        return;
    }
    path->is_global = 1;
    path->grh = (struct ibv_global_route){.dgid = id->remote.gid.gid,
                                          .sgid_index = id->gid_index,
                                          .hop_limit = HOP_LIMIT,
                                          .traffic_class = id->local.tos};
}

/* A QP created before the request has no remote access flags until its next transition to INIT. */
static int fill_init_attr(const struct cm_id *id, struct ibv_qp_attr *attr)
{
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (cm_is_datagram(id)) {
        attr->qkey = RDMA_UDP_QKEY;
        return mask | IBV_QP_QKEY;
    }
    if (id->state >= STATE_REQUEST_SENT)
        attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (id->state >= STATE_REQUEST_SENT && id->local.responder_resources)
        attr->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    return mask | IBV_QP_ACCESS_FLAGS;
}

/* The RNR timer stays 0, which means 655 ms. */
static int fill_rtr_attr(const struct cm_id *id, struct ibv_qp_attr *attr)
{
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    cm_fill_ah_attr(id, &attr->ah_attr);
    attr->path_mtu = id->local.mtu;
    attr->dest_qp_num = id->remote.qp_num;
    attr->rq_psn = id->local.psn;
    attr->max_dest_rd_atomic = id->local.responder_resources;
    bool is_responder = id->verbs.qp_type != IBV_QPT_XRC_SEND;
    return mask | (is_responder ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
}

static int fill_rts_attr(const struct cm_id *id, struct ibv_qp_attr *attr)
{
    attr->sq_psn = id->remote.psn;
    attr->timeout = id->ack_timeout;
    attr->retry_cnt = id->local.retry_count;
    attr->rnr_retry = id->remote.rnr_retry_count;
    attr->max_rd_atomic = id->local.initiator_depth;
    bool is_requester = id->verbs.qp_type != IBV_QPT_XRC_RECV;
    return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT |
           (is_requester ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
}

static int fill_iwarp_attr(struct ibv_qp_attr *attr)
{
    if (attr->qp_state == IBV_QPS_RTS)
        return IBV_QP_PORT;
    attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT;
}

int rdma_init_qp_attr(struct rdma_cm_id *verbs, struct ibv_qp_attr *attr, int *mask)
{
    const struct cm_id *id = OBJECT_OF(verbs, cm_id);
    enum ibv_qp_state state = attr->qp_state;
    if (!id->device || state < IBV_QPS_INIT || state > IBV_QPS_RTS)
        return fail_with_minus_one(EINVAL);
    *attr = (struct ibv_qp_attr){.qp_state = state, .port_num = PORT_NUMBER};
    if (cm_get_link_type(id) == LINK_IWARP)
        *mask = fill_iwarp_attr(attr);
    else if (state == IBV_QPS_INIT || cm_is_datagram(id) || id->state < STATE_REQUEST_SENT)
        *mask = fill_init_attr(id, attr);
    else if (id->state == STATE_REQUEST_SENT || id->state == STATE_CLOSED)
        return fail_with_minus_one(EINVAL);
    else
        *mask = state == IBV_QPS_RTR ? fill_rtr_attr(id, attr) : fill_rts_attr(id, attr);
    return 0;
}

static int transition_qp(struct cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = {.qp_state = state};
    int mask;
    return rdma_init_qp_attr(&id->verbs, &attr, &mask) ? errno : ibv_modify_qp(qp, &attr, mask);
}

/* Transitions a new QP to INIT, or to RTS for UD, which needs no peer. */
int cm_prepare_qp(struct cm_id *id, struct ibv_qp *qp)
{
    int error = transition_qp(id, qp, IBV_QPS_INIT);
    if (error || !cm_is_datagram(id))
        return error;
    struct ibv_qp_attr rtr = {.qp_state = IBV_QPS_RTR}, rts = {.qp_state = IBV_QPS_RTS};
    return ibv_modify_qp(qp, &rtr, IBV_QP_STATE)
               ?: ibv_modify_qp(qp, &rts, IBV_QP_STATE | IBV_QP_SQ_PSN);
}

/* On iWARP the kernel looks up the QP by number, even if the application created it. */
static struct qp *find_iwarp_qp(const struct cm_id *id)
{
    struct endpoint *endpoint = find_endpoint(self.node, id->local.qp_num);
    return endpoint && endpoint->type == IBV_QPT_RC ? endpoint->local_qp : NULL;
}

static int connect_iwarp(struct cm_id *id)
{
    struct qp *qp = find_iwarp_qp(id);
    if (!qp || qp->was_connected || qp->endpoint->state > IBV_QPS_RTR)
        return EINVAL;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS};
    int mask = fill_rtr_attr(id, &attr) | fill_rts_attr(id, &attr);
    attr.retry_cnt = 7; /* TCP retransmits */
    qp->was_connected = true;
    qp->must_receive_first = id->state == STATE_REQUEST_RECEIVED;
    qp_apply_attributes(qp, &attr, mask);
    return 0;
}

/* Transitions the QP to RTS, unless the application manages the QP. */
int cm_connect_qp(struct cm_id *id)
{
    struct ibv_qp *qp = id->verbs.qp;
    if (cm_get_link_type(id) == LINK_IWARP)
        return connect_iwarp(id);
    if (!qp || cm_is_datagram(id))
        return 0;
    return transition_qp(id, qp, IBV_QPS_INIT) ?: transition_qp(id, qp, IBV_QPS_RTR) ?: transition_qp(id, qp, IBV_QPS_RTS);
}

void cm_fail_qp(struct cm_id *id)
{
    CONTROL_SECTION; /* another thread may be destroying it */
    struct qp *qp = id->verbs.qp ? OBJECT_OF(id->verbs.qp, qp) : NULL;
    if (cm_get_link_type(id) == LINK_IWARP)
        qp = find_iwarp_qp(id);
    if (qp && !cm_is_datagram(id))
        qp_apply_attributes(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}
