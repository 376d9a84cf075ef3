/* The helpers of librdmacm: QPs, SRQs and CQs that an id owns, and rdma_create_ep. */
#include "cm.h"

static void destroy_cq(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
    if (*cq && ibv_destroy_cq(*cq))
        return; /* an XRC SRQ and its QP share a CQ; the last user destroys it */
    if (*channel)
        ibv_destroy_comp_channel(*channel);
    *cq = NULL;
    *channel = NULL;
}

static int destroy_cqs(struct rdma_cm_id *id, int error)
{
    destroy_cq(&id->send_cq, &id->send_cq_channel);
    destroy_cq(&id->recv_cq, &id->recv_cq_channel);
    return fail_with_minus_one(error);
}

/* Sets `*requested_cq`, if it is NULL, to a CQ that `id` owns. */
static int ensure_cq(struct rdma_cm_id *id, struct ibv_cq **requested_cq, uint32_t depth,
                     struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
    if (!*requested_cq && !*cq && depth &&
        (!(*channel = ibv_create_comp_channel(id->verbs)) ||
         !(*cq = ibv_create_cq(id->verbs, depth, id, *channel, 0))))
        return errno;
    *requested_cq = *requested_cq ?: *cq;
    return 0;
}

static int ensure_xrcd(struct rdma_cm_id *id, bool is_specified, struct ibv_xrcd **xrcd)
{
    return (is_specified && *xrcd) || (*xrcd = cm_get_default_xrcd(OBJECT_OF(id, cm_id))) ? 0
                                                                                          : errno;
}

static int fill_qp_defaults(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd)
        attr->pd = id->pd;
    if (attr->pd->context != id->verbs)
        return EINVAL;
    attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
    attr->srq = attr->srq ?: id->srq;
    int error = 0;
    if (id->qp_type == IBV_QPT_XRC_RECV) {
        error = ensure_xrcd(id, attr->comp_mask & IBV_QP_INIT_ATTR_XRCD, &attr->xrcd);
        attr->comp_mask |= IBV_QP_INIT_ATTR_XRCD;
    }
    return error
        ?: ensure_cq(id, &attr->send_cq, attr->cap.max_send_wr, &id->send_cq, &id->send_cq_channel)
        ?: ensure_cq(id, &attr->recv_cq, attr->cap.max_recv_wr, &id->recv_cq, &id->recv_cq_channel);
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
    if (id->qp || !id->verbs)
        return fail_with_minus_one(EINVAL);
    int error = fill_qp_defaults(id, attr);
    struct ibv_qp *qp = error ? NULL : ibv_create_qp_ex(id->verbs, attr);
    if (!qp)
        return destroy_cqs(id, error ?: errno);
    if ((error = cm_prepare_qp(OBJECT_OF(id, cm_id), qp))) {
        ibv_destroy_qp(qp);
        return destroy_cqs(id, error);
    }
    id->pd = attr->pd;
    id->qp = qp;
    return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    const size_t common_bytes = offsetof(struct ibv_qp_init_attr_ex, comp_mask);
    struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    memcpy(&extended, attr, common_bytes);
    int result = rdma_create_qp_ex(id, &extended);
    memcpy(attr, &extended, common_bytes);
    return result;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
    struct ibv_qp *qp = id->qp;
    id->qp = NULL;
    if (qp)
        ibv_destroy_qp(qp);
    destroy_cqs(id, 0);
}

static int fill_xrc_srq_defaults(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
    bool has_xrcd = attr->comp_mask & IBV_SRQ_INIT_ATTR_XRCD;
    if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_CQ))
        attr->cq = NULL;
    attr->comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    return ensure_xrcd(id, has_xrcd, &attr->xrcd)
               ?: ensure_cq(id, &attr->cq, attr->attr.max_wr, &id->recv_cq, &id->recv_cq_channel);
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
    if (!id->verbs || !(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE))
        return fail_with_minus_one(EINVAL);
    if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
        attr->pd = id->pd;
    attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
    int error = attr->srq_type == IBV_SRQT_XRC ? fill_xrc_srq_defaults(id, attr) : 0;
    if (error || !(id->srq = ibv_create_srq_ex(id->verbs, attr)))
        return destroy_cqs(id, error ?: errno);
    return 0;
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    struct ibv_srq_init_attr_ex extended = {
        .srq_context = attr->srq_context,
        .attr = attr->attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
        .srq_type = id->qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC,
        .pd = pd,
    };
    return rdma_create_srq_ex(id, &extended);
}

void rdma_destroy_srq(struct rdma_cm_id *id)
{
    if (id->srq)
        ibv_destroy_srq(id->srq);
    id->srq = NULL;
    destroy_cqs(id, 0);
}

static int init_passive_endpoint(struct rdma_cm_id *verbs, struct rdma_addrinfo *info,
                                 struct ibv_pd *pd, const struct ibv_qp_init_attr *attr)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    if (rdma_bind_addr(verbs, info->ai_src_addr))
        return -1;
    verbs->pd = pd ?: verbs->pd;
    if ((id->has_qp_template = attr))
        id->qp_template = *attr;
    return 0;
}

static int init_active_endpoint(struct rdma_cm_id *id, struct rdma_addrinfo *info,
                                struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    if (rdma_resolve_addr(id, info->ai_src_addr, info->ai_dst_addr, 0) || rdma_resolve_route(id, 0))
        return -1;
    return attr ? rdma_create_qp(id, pd, attr) : 0;
}

int rdma_create_ep(struct rdma_cm_id **result, struct rdma_addrinfo *info, struct ibv_pd *pd,
                   struct ibv_qp_init_attr *attr)
{
    struct rdma_cm_id *id;
    if (rdma_create_id(NULL, &id, NULL, info->ai_port_space))
        return -1;
    id->qp_type = OBJECT_OF(id, cm_id)->local.qp_type = info->ai_qp_type;
    if (attr)
        attr->qp_type = id->qp_type;
    if (info->ai_flags & RAI_PASSIVE ? init_passive_endpoint(id, info, pd, attr)
                                     : init_active_endpoint(id, info, pd, attr)) {
        int error = errno;
        rdma_destroy_ep(id);
        return fail_with_minus_one(error);
    }
    *result = id;
    return 0;
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_id(id);
}

int rdma_get_request(struct rdma_cm_id *verbs, struct rdma_cm_id **result)
{
    const struct cm_id *listener = OBJECT_OF(verbs, cm_id);
    struct rdma_cm_event *request;
    if (!listener->is_synchronous || listener->state != STATE_LISTENING)
        return fail_with_minus_one(EINVAL);
    if (rdma_get_cm_event(verbs->channel, &request))
        return -1;
    struct rdma_cm_id *id = request->id;
    struct ibv_qp_init_attr attr = listener->qp_template;
    id->event = request;
    if (listener->has_qp_template && rdma_create_qp(id, verbs->pd, &attr)) {
        int error = errno;
        rdma_destroy_id(id);
        return fail_with_minus_one(error);
    }
    *result = id;
    return 0;
}
