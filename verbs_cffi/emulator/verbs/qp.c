/* Creating, sharing and destroying queue pairs. */
#include "verbs.h"

static void adjust_use_counts(struct qp *qp, int delta)
{
    const struct ibv_qp *verbs = &qp->verbs;
    if (verbs->pd)
        OBJECT_OF(verbs->pd, pd)->object.use_count += delta;
    if (verbs->send_cq)
        OBJECT_OF(verbs->send_cq, cq)->object.use_count += delta;
    if (verbs->recv_cq)
        OBJECT_OF(verbs->recv_cq, cq)->object.use_count += delta;
    if (verbs->srq)
        OBJECT_OF(verbs->srq, srq)->object.use_count += delta;
    if (qp->xrcd)
        qp->xrcd->object.use_count += delta;
}

/* An XRC receive QP exists until its last reference is dropped, and cannot be opened afterwards. */
static bool drop_reference(struct endpoint *endpoint)
{
    for (uint32_t count = endpoint->reference_count; count > 1;)
        if (atomic_compare_exchange_weak(&endpoint->reference_count, &count, count - 1))
            return false;
    endpoint_deactivate(endpoint);
    return true;
}

static void release_qp(struct object *object)
{
    struct qp *qp = (struct qp *)object;
    progress_remove_qp(qp);
    if (qp->endpoint && drop_reference(qp->endpoint)) {
        qp_clear_queues(qp);
        receive_queue_destroy(&qp->receives);
        qp->endpoint->reference_count = 0;
    }
    route_update(qp, &qp->route, 0);
    peer_put(qp->owner);
    adjust_use_counts(qp, -1);
    free(qp->wqes);
    peers_collect_garbage();
}

static bool supports_qp_type(const struct context *context, int type)
{
    bool xrc = type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV;
    if (type == IBV_QPT_RC || type == QPT_SRD)
        return has_feature(context, HAS_SRD) == (type == QPT_SRD);
    return ((type == QPT_DCI || type == QPT_DCT) && has_feature(context, HAS_DC)) ||
           (type == IBV_QPT_UC && has_feature(context, HAS_UC)) ||
           (type == IBV_QPT_UD && has_feature(context, HAS_UD)) ||
           (xrc && has_feature(context, HAS_XRC));
}

/* libmlx5 sizes each WQE for the largest opcode that the QP may post, and the queue holds
 * MAX_QUEUE_DEPTH blocks. */
static bool fits_mlx5_send_queue(const struct ibv_qp_init_attr_ex *attr)
{
    enum {
        BLOCK_BYTES = 64,
        SEGMENT_BYTES = 16,
        ADDRESS_BYTES = 48,
        BIND_MW_BYTES = 192,
        INLINE_HEADER_BYTES = 4
    };
    uint64_t atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
             sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM, header_bytes;
    if (attr->qp_type == IBV_QPT_UD)
        header_bytes = BLOCK_BYTES;
    else if (!(attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
        header_bytes = BIND_MW_BYTES;
    else
        header_bytes = SEGMENT_BYTES *
                       (1 + !!(attr->send_ops_flags & ~sends) + !!(attr->send_ops_flags & atomics));
    if (attr->qp_type == IBV_QPT_XRC_SEND)
        header_bytes += SEGMENT_BYTES;
    if ((int)attr->qp_type == QPT_DCI)
        header_bytes += ADDRESS_BYTES;
    uint32_t inline_bytes = attr->cap.max_inline_data;
    uint64_t payload_bytes = MAX(attr->cap.max_send_sge * SEGMENT_BYTES,
                                 inline_bytes ? INLINE_HEADER_BYTES + inline_bytes : 0);
    return attr->cap.max_send_wr * howmany(header_bytes + payload_bytes, BLOCK_BYTES) <=
           MAX_QUEUE_DEPTH;
}

static int check_request(struct ibv_context *verbs, const struct ibv_qp_init_attr_ex *attr)
{
    const struct context *context = get_context(verbs);
    const struct profile *profile = context->settings.profile;
    uint32_t supported_mask =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
        (has_feature(context, HAS_WR_API) ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
    if (!supports_qp_type(context, attr->qp_type) || attr->comp_mask & ~supported_mask ||
        (attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS && attr->create_flags))
        return EOPNOTSUPP;
    if (attr->qp_type == IBV_QPT_XRC_RECV)
        return attr->comp_mask & IBV_QP_INIT_ATTR_XRCD && attr->xrcd ? 0 : EINVAL;
    /* Each IBV_QP_EX_WITH_* flag is the bit of its opcode. */
    if (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS &&
        attr->send_ops_flags & ~(uint64_t)get_allowed_opcodes(context, attr->qp_type))
        return EOPNOTSUPP;
    bool receives = attr->qp_type != IBV_QPT_XRC_SEND;
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd || !attr->send_cq ||
        attr->send_cq->context != verbs ||
        (receives && (!attr->recv_cq || attr->recv_cq->context != verbs)))
        return EINVAL;
    if (receives && attr->srq && (attr->qp_type == IBV_QPT_UC || OBJECT_OF(attr->srq, srq)->xrcd))
        return EINVAL;
    if ((int)attr->qp_type >= QPT_SRD && !attr->srq == ((int)attr->qp_type == QPT_DCT))
        return EINVAL;
    bool fits = attr->cap.max_send_wr <= MAX_QUEUE_DEPTH &&
                attr->cap.max_send_sge <= profile->max_sge &&
                attr->cap.max_inline_data <= profile->max_inline &&
                (!profile->models_libmlx5 || fits_mlx5_send_queue(attr));
    return fits ? 0 : EINVAL;
}

static struct qp *allocate_qp(struct ibv_context *context, const struct ibv_qp_init_attr_ex *attr)
{
    struct qp *qp = object_create(sizeof *qp, context, release_qp);
    if (!qp)
        return NULL;
    qp->object.verbs = &qp->verbs;
    qp->type = attr->qp_type;
    qp->ece_options = qp->requested_ece_options = qp->object.context->settings.profile->ece_options;
    qp->verbs = (struct ibv_qp){.context = context,
                                .qp_context = attr->qp_context,
                                .handle = qp->object.handle,
                                .qp_type = MIN(attr->qp_type, IBV_QPT_DRIVER)};
    if (attr->qp_type == IBV_QPT_XRC_RECV) {
        qp->xrcd = OBJECT_OF(attr->xrcd, xrcd);
    } else {
        qp->verbs.pd = attr->pd;
        qp->verbs.send_cq = qp->type == QPT_DCT ? NULL : attr->send_cq;
        if (attr->qp_type != IBV_QPT_XRC_SEND) {
            qp->verbs.recv_cq = attr->recv_cq;
            qp->verbs.srq = attr->srq;
        }
    }
    adjust_use_counts(qp, 1);
    return qp;
}

static int create_send_queue(struct qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    struct context *context = qp->object.context;
    size_t payload =
        MAX(attr->cap.max_send_sge * sizeof(struct ibv_sge), attr->cap.max_inline_data);
    qp->cap = attr->cap;
    /* Every driver allows inline data in the SGE space, and rdma-core and perftest rely on it. */
    qp->cap.max_inline_data = MIN(payload, context->settings.profile->max_inline);
    qp->send_cq = OBJECT_OF(attr->send_cq, cq);
    qp->signal_all = attr->sq_sig_all;
    qp->discards_data = context->settings.profile->discards_data;
    /* ibv_post_send takes only sends on SRD, and nothing on a DCI. */
    qp->opcodes = qp->type == QPT_DCI
                      ? 0
                      : get_allowed_opcodes(context, qp->type == QPT_SRD ? IBV_QPT_UD : qp->type);
    qp->flow.random_state =
        hash_uint64(hash_uint64(context->settings.seed) + context->created_qp_count++);
    if ((qp->has_wr_api = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) {
        qp->builder_opcodes = attr->send_ops_flags;
        install_wr_ops(&qp->extended);
    }
    qp->free_buffer_bytes = context->settings.profile->socket_buffer_bytes;
    uint32_t buffered_wqe_count = qp->free_buffer_bytes ? MAX_BUFFERED_REQUESTS : 0;
    qp->wqe_mask = round_up_to_power_of_two(qp->cap.max_send_wr + buffered_wqe_count) - 1;
    qp->wqe_stride = roundup(sizeof(struct wqe) + payload, 64);
    qp->wqes = aligned_alloc(64, (qp->wqe_mask + (size_t)1) * qp->wqe_stride);
    return qp->wqes
               ? object_pin_memory(&qp->object, qp->cap.max_send_wr * roundup(payload + 48, 64))
               : ENOMEM;
}

static int create_queues(struct qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    struct endpoint *endpoint = qp->endpoint;
    if (qp->xrcd) {
        endpoint->xrcd = qp->xrcd->id;
        return 0;
    }
    endpoint->pd = attr->pd->handle;
    int error = qp->verbs.send_cq ? create_send_queue(qp, attr) : 0;
    if (qp->verbs.recv_cq)
        endpoint->cq = OBJECT_OF(attr->recv_cq, cq)->shared_offset;
    if (qp->verbs.srq)
        endpoint->srq = OBJECT_OF(attr->srq, srq)->queue.endpoint->number;
    if (error || !qp->verbs.recv_cq || qp->verbs.srq || qp->type == QPT_DCI) {
        qp->cap.max_recv_wr = qp->cap.max_recv_sge = 0;
        return error;
    }
    qp->receives.endpoint = endpoint;
    return receive_queue_create(&qp->receives, &qp->object, qp->cap.max_recv_wr,
                                qp->cap.max_recv_sge);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    int error = inject_fault("ibv_create_qp") ?: check_request(context, attr);
    if (error)
        return fail_with_null(error);
    CONTROL_SECTION;
    struct qp *qp = allocate_qp(context, attr);
    if (!qp)
        return NULL;
    qp->owner = &self;
    struct endpoint *endpoint = qp->endpoint = endpoint_allocate(false, &qp->verbs.qp_num);
    if ((error = endpoint ? create_queues(qp, attr) : ENOMEM))
        return object_fail(&qp->object, error);
    endpoint->type = attr->qp_type;
    endpoint->handle = qp->object.handle;
    endpoint->port = qp->object.context->port_index;
    endpoint->mtu_bytes = get_mtu_bytes(qp->object.context->settings.mtu);
    endpoint->local_qp = qp;
    endpoint->number = qp->verbs.qp_num;
    attr->cap = qp->cap;
    return &qp->verbs;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    memcpy(&extended, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    struct ibv_qp *qp = create_qp_ex(pd->context, &extended);
    attr->cap = extended.cap;
    return qp;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    uint32_t required_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    if ((attr->comp_mask & required_mask) != required_mask || attr->qp_type != IBV_QPT_XRC_RECV ||
        !attr->xrcd)
        return fail_with_null(EINVAL);
    struct ibv_qp_init_attr_ex init = {
        .qp_context = attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL,
        .qp_type = attr->qp_type,
        .xrcd = attr->xrcd,
    };
    CONTROL_SECTION;
    struct qp *qp = allocate_qp(context, &init);
    if (!qp)
        return NULL;
    qp->owner = peer_get(attr->qp_num);
    struct endpoint *endpoint = qp->owner ? find_endpoint(qp->owner->node, attr->qp_num) : NULL;
    if (!endpoint || endpoint->type != IBV_QPT_XRC_RECV || endpoint->xrcd != qp->xrcd->id)
        return object_fail(&qp->object, EINVAL);
    endpoint->reference_count++;
    qp->endpoint = endpoint;
    qp->verbs.qp_num = attr->qp_num;
    qp->verbs.state = IBV_QPS_UNKNOWN;
    return &qp->verbs;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    return object_destroy(&OBJECT_OF(qp, qp)->object);
}

void install_qp_ops(struct verbs_context *verbs)
{
    verbs->create_qp_ex = create_qp_ex;
    verbs->open_qp = open_qp;
}
