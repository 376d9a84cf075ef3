/* Shared receive queues, basic and XRC. */
#include "verbs.h"

static void adjust_use_counts(struct srq *srq, int delta)
{
    OBJECT_OF(srq->verbs.pd, pd)->object.use_count += delta;
    if (srq->xrcd) {
        srq->xrcd->object.use_count += delta;
        srq->cq->object.use_count += delta;
    }
}

static void release_srq(struct object *object)
{
    struct srq *srq = (struct srq *)object;
    struct endpoint *endpoint = srq->queue.endpoint;
    if (endpoint) {
        endpoint_deactivate(endpoint);
        if (srq->cq)
            cq_remove_completions(srq->cq, 0, &srq->queue.freed_count);
        receive_queue_destroy(&srq->queue);
        endpoint->reference_count = 0;
    }
    adjust_use_counts(srq, -1);
}

static int check_request(const struct context *context, const struct ibv_srq_init_attr_ex *attr,
                         enum ibv_srq_type type)
{
    bool xrc = type == IBV_SRQT_XRC;
    uint32_t required_mask =
        IBV_SRQ_INIT_ATTR_PD | (xrc ? IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ : 0);
    if (!has_feature(context, xrc ? HAS_XRC : HAS_SRQ) || (!xrc && type != IBV_SRQT_BASIC))
        return EOPNOTSUPP;
    bool has_required_fields = (attr->comp_mask & required_mask) == required_mask && attr->pd &&
                               (!xrc || (attr->xrcd && attr->cq));
    return has_required_fields && attr->attr.max_wr ? 0 : EINVAL;
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    enum ibv_srq_type type =
        attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC;
    int error = inject_fault("ibv_create_srq") ?: check_request(get_context(context), attr, type);
    if (error)
        return fail_with_null(error);
    CONTROL_SECTION;
    struct srq *srq = object_create(sizeof *srq, context, release_srq);
    if (!srq)
        return NULL;
    srq->object.verbs = &srq->verbs;
    srq->verbs = (struct ibv_srq){.context = context,
                                  .srq_context = attr->srq_context,
                                  .pd = attr->pd,
                                  .handle = srq->object.handle};
    if (type == IBV_SRQT_XRC) {
        srq->xrcd = OBJECT_OF(attr->xrcd, xrcd);
        srq->cq = OBJECT_OF(attr->cq, cq);
    }
    adjust_use_counts(srq, 1);
    uint32_t number;
    struct endpoint *endpoint = srq->queue.endpoint = endpoint_allocate(true, &number);
    if (!endpoint)
        return object_fail(&srq->object, ENOMEM);
    if ((error = receive_queue_create(&srq->queue, &srq->object, attr->attr.max_wr,
                                      attr->attr.max_sge)))
        return object_fail(&srq->object, error);
    endpoint->type = ENDPOINT_SRQ;
    endpoint->handle = srq->object.handle;
    endpoint->port = srq->object.context->port_index;
    endpoint->pd = attr->pd->handle;
    endpoint->xrcd = srq->xrcd ? srq->xrcd->id : 0;
    endpoint->cq = srq->cq ? srq->cq->shared_offset : 0;
    endpoint->number = number;
    return &srq->verbs;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    struct ibv_srq_init_attr_ex extended = {.srq_context = attr->srq_context,
                                            .attr = attr->attr,
                                            .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                                            .pd = pd};
    return create_srq_ex(pd->context, &extended);
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    return object_destroy(&OBJECT_OF(srq, srq)->object);
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
    struct receive_queue *queue = &OBJECT_OF(srq, srq)->queue;
    if (mask & ~IBV_SRQ_LIMIT || (mask && attr->srq_limit > queue->depth))
        return fail_with_errno(EINVAL);
    if (mask)
        queue->endpoint->srq_limit = attr->srq_limit;
    return 0;
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    const struct receive_queue *queue = &OBJECT_OF(srq, srq)->queue;
    *attr = (struct ibv_srq_attr){queue->depth, queue->max_sge, queue->endpoint->srq_limit};
    return 0;
}

static int get_srq_num(struct ibv_srq *verbs, uint32_t *number)
{
    const struct srq *srq = OBJECT_OF(verbs, srq);
    if (!srq->xrcd)
        return EOPNOTSUPP;
    *number = srq->queue.endpoint->number;
    return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    return receive_queue_post(&OBJECT_OF(srq, srq)->queue, wr, bad_wr);
}

void install_srq_ops(struct verbs_context *verbs)
{
    verbs->create_srq_ex = create_srq_ex;
    verbs->get_srq_num = get_srq_num;
    verbs->context.ops.post_srq_recv = post_srq_recv;
}
