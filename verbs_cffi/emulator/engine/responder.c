/* Responder-side processing of a request. The requester runs it on the responder's shared tables,
 * so a passive target needs no thread and makes no call. */
#include <arpa/inet.h>

#include "engine.h"

struct delivery {
    struct qp *qp;
    struct wqe *wqe;
    struct message *message;
    const struct address *address;
    struct peer *peer, *owner;          /* own `responder` and `queue`; can differ on XRC */
    struct endpoint *responder, *queue; /* `queue` is an SRQ or `responder` */
    uint32_t pd;                        /* the PD that the rkey must belong to */
};

static bool is_xrc(const struct delivery *delivery)
{
    return delivery->qp->verbs.qp_type == IBV_QPT_XRC_SEND;
}

static bool is_datagram(const struct delivery *delivery)
{
    return delivery->qp->verbs.qp_type == IBV_QPT_UD;
}

static uint32_t get_responder_type(const struct qp *qp)
{
    return qp->type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV
           : qp->type == QPT_DCI        ? QPT_DCT
                                        : qp->type;
}

static bool has_gid(const struct port *port, const struct address *address)
{
    for (const struct gid_entry *entry = port->gids; entry < port->gids + MAX_GIDS; entry++)
        if (entry->type == address->gid_type &&
            !memcmp(&entry->gid, &address->dgid, sizeof entry->gid))
            return true;
    return false;
}

static bool is_responder_reachable(const struct delivery *delivery)
{
    const struct port *local_port = delivery->qp->object.context->port;
    const struct port *remote_port = &delivery->peer->node->ports[delivery->responder->port];
    return local_port->is_active && remote_port->is_active &&
           local_port->is_ethernet == remote_port->is_ethernet &&
           (local_port->is_ethernet || delivery->address->dlid == delivery->peer->node->id) &&
           (!delivery->address->is_global || has_gid(remote_port, delivery->address));
}

static bool is_ready_to_receive(const struct delivery *delivery)
{
    enum ibv_qp_state state = LOAD(delivery->responder->state);
    return LOAD(delivery->responder->number) == delivery->wqe->dest_qpn &&
           (state == IBV_QPS_RTR || state == IBV_QPS_RTS);
}

/* Hardware silently drops a request that fails these checks. */
static bool is_accepted(const struct delivery *delivery)
{
    const struct endpoint *responder = delivery->responder;
    const struct qp *qp = delivery->qp;
    if (!is_ready_to_receive(delivery) || responder->type != get_responder_type(qp) ||
        responder->pkey_index != qp->attr.pkey_index || !is_responder_reachable(delivery))
        return false;
    if (is_connectionless(qp))
        return responder->qkey == delivery->wqe->qkey &&
               (!is_datagram(delivery) || delivery->wqe->length <= responder->mtu_bytes);
    return responder->dest_qpn == qp->verbs.qp_num &&
           (!is_reliable(qp) || responder->rq_psn == qp->attr.sq_psn);
}

/* A reliable responder sends a NAK, and fails if it is connected; UC and UD drop the message. */
static enum delivery_status reject_request(struct delivery *delivery, enum ibv_wc_status status)
{
    if (is_reliable(delivery->qp))
        delivery->wqe->status = status;
    if (is_reliable(delivery->qp) && !is_connectionless(delivery->qp)) {
        raise_async_event(delivery->peer, delivery->responder->port, delivery->responder->handle,
                          status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
                                                          : IBV_EVENT_QP_REQ_ERR);
        endpoint_fail(delivery->peer, delivery->responder);
    }
    return DELIVERY_DONE;
}

static void check_srq_limit(struct delivery *delivery)
{
    struct endpoint *srq = delivery->queue;
    if (LOAD(srq->srq_limit) && LOAD(srq->tail) - srq->head < srq->srq_limit) {
        srq->srq_limit = 0;
        raise_async_event(delivery->owner, srq->port, srq->handle, IBV_EVENT_SRQ_LIMIT_REACHED);
    }
}

/* A QP's receive stays queued until it completes, so that a flush finds it. An SRQ's receive is
 * dequeued immediately, because other senders share the queue. */
static const struct receive *get_next_receive(struct delivery *delivery)
{
    struct transfer *transfer = &delivery->qp->transfer;
    struct endpoint *queue = delivery->queue;
    if (transfer->dequeued_srq_number)
        return (const struct receive *)transfer->dequeued_receive;
    if (queue->head == queue->cached_tail &&
        queue->head == (queue->cached_tail = LOAD(queue->tail)))
        return NULL;
    const struct receive *receive = get_receive(delivery->owner->node, queue, queue->head);
    if (queue == delivery->responder)
        return receive;
    memcpy(transfer->dequeued_receive, receive, queue->ring_stride);
    transfer->dequeued_srq_number = queue->number;
    queue->head++;
    check_srq_limit(delivery);
    return (const struct receive *)transfer->dequeued_receive;
}

static void complete_receive(struct delivery *delivery, uint64_t wr_id, enum ibv_wc_status status)
{
    const struct wqe *wqe = delivery->wqe;
    bool has_immediate = wqe->opcode != IBV_WR_SEND,
         is_global = is_datagram(delivery) && delivery->address->is_global;
    struct completion completion = {
        .wr_id = wr_id,
        .position = MAX(delivery->message->inbox_position, delivery->qp->last_write_position),
        .freed_count = delivery->queue->freed_count,
        .byte_len = delivery->message->length,
        .imm_data = has_immediate ? wqe->imm_data : 0,
        .qp_num = wqe->dest_qpn,
        .src_qp = delivery->qp->verbs.qp_num,
        .slid = delivery->qp->object.context->port->is_ethernet ? 0 : self.node->id,
        .status = status,
        .opcode = is_send(wqe->opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
        .flags = (has_immediate ? IBV_WC_WITH_IMM : 0) | (is_global ? IBV_WC_GRH : 0),
        .sl = delivery->address->sl,
    };
    cq_push_receive(delivery->owner,
                    is_xrc(delivery) ? delivery->queue->cq : delivery->responder->cq, &completion,
                    status || wqe->flags & IBV_SEND_SOLICITED);
    delivery->qp->transfer.dequeued_srq_number = 0;
    if (delivery->queue == delivery->responder)
        delivery->queue->head++;
    __builtin_prefetch(get_receive(delivery->owner->node, delivery->queue, delivery->queue->head));
}

static enum ibv_wc_status scatter_segments(struct delivery *delivery, const struct receive *receive)
{
    struct remote_segment *segment = delivery->message->remote;
    uint64_t capacity = 0;
    for (unsigned i = 0; i < receive->num_sge && capacity < delivery->message->length; i++) {
        const struct ibv_sge *sge = &receive->sges[i];
        if (!sge->length)
            continue;
        *segment = (struct remote_segment){
            find_region(delivery->owner->node, delivery->queue->pd, sge, IBV_ACCESS_LOCAL_WRITE),
            *sge};
        if (!segment++->region)
            return IBV_WC_LOC_PROT_ERR;
        capacity += sge->length;
    }
    return capacity < delivery->message->length ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS;
}

/* A UD receive buffer starts with GRH_BYTES for the GRH, left unmodified if there is no GRH. */
static void prepend_header(struct delivery *delivery, struct ibv_grh *header)
{
    enum { NEXT_HEADER_BTH = 0x1b };
    const struct address *address = delivery->address;
    *header = (struct ibv_grh){
        .version_tclass_flow = htonl(6u << 28 | address->traffic_class << 20 | address->flow_label),
        .paylen = htons(delivery->wqe->length),
        .next_hdr = address->gid_type == GID_ROCE_V2 ? IPPROTO_UDP : NEXT_HEADER_BTH,
        .hop_limit = address->hop_limit,
        .sgid = address->sgid,
        .dgid = address->dgid,
    };
    delivery->message->local[0] = (struct local_segment){(char *)header, GRH_BYTES};
    delivery->message->length += GRH_BYTES;
    /* Always restart: another sender may have consumed the receive while this one was blocked. */
    delivery->qp->transfer.transferred_bytes = address->is_global ? 0 : GRH_BYTES;
}

static enum delivery_status respond_to_send(struct delivery *delivery)
{
    const struct receive *receive = get_next_receive(delivery);
    if (!receive && get_link_type(delivery->qp->object.context) == LINK_IWARP)
        return reject_request(delivery, IBV_WC_REM_INV_REQ_ERR); /* iWARP has no RNR retry */
    if (!receive)
        return DELIVERY_RNR;
    struct ibv_grh header;
    if (is_datagram(delivery))
        prepend_header(delivery, &header);
    enum ibv_wc_status status = scatter_segments(delivery, receive);
    if (!status && transfer_to_responder(delivery->qp, delivery->owner, delivery->wqe,
                                         delivery->message) == DELIVERY_BLOCKED)
        return DELIVERY_BLOCKED;
    complete_receive(delivery, receive->wr_id, status);
    if (status) {
        endpoint_fail(delivery->peer, delivery->responder);
        if (is_reliable(delivery->qp))
            delivery->wqe->status =
                status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
    }
    return DELIVERY_DONE;
}

static enum ibv_wc_status check_remote_access(struct delivery *delivery)
{
    const struct wqe *wqe = delivery->wqe;
    uint32_t access = is_atomic(wqe->opcode)            ? IBV_ACCESS_REMOTE_ATOMIC
                      : wqe->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ
                                                        : IBV_ACCESS_REMOTE_WRITE;
    if (is_fetch(wqe->opcode) &&
        delivery->responder->max_dest_rd_atomic < MAX(delivery->qp->attr.max_rd_atomic, 1))
        return IBV_WC_REM_INV_REQ_ERR;
    if (!(delivery->responder->access & access) ||
        (is_atomic(wqe->opcode) && wqe->remote_addr % sizeof(uint64_t)))
        return IBV_WC_REM_INV_REQ_ERR;
    struct remote_segment *segment = delivery->message->remote;
    segment->range = (struct ibv_sge){wqe->remote_addr, wqe->length, wqe->rkey};
    segment->region = find_region(delivery->owner->node, delivery->pd, &segment->range, access);
    return segment->region || !wqe->length ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR;
}

static enum delivery_status respond_to_rdma(struct delivery *delivery)
{
    enum ibv_wc_status status = check_remote_access(delivery);
    if (status)
        return reject_request(delivery, status);
    if (is_fetch(delivery->wqe->opcode))
        return transfer_from_responder(delivery->qp, delivery->owner, delivery->wqe,
                                       delivery->message);
    const struct receive *receive = NULL;
    if (delivery->wqe->opcode == IBV_WR_RDMA_WRITE_WITH_IMM &&
        !(receive = get_next_receive(delivery)))
        return DELIVERY_RNR;
    enum delivery_status result =
        transfer_to_responder(delivery->qp, delivery->owner, delivery->wqe, delivery->message);
    if (result == DELIVERY_DONE && receive)
        complete_receive(delivery, receive->wr_id, IBV_WC_SUCCESS);
    return result;
}

static enum delivery_status respond_to_request(struct delivery *delivery)
{
    uint32_t local_mtu = delivery->qp->endpoint->mtu_bytes,
             remote_mtu = delivery->responder->mtu_bytes;
    if (local_mtu != remote_mtu && !is_datagram(delivery) &&
        delivery->wqe->length > MIN(local_mtu, remote_mtu))
        return reject_request(delivery, IBV_WC_REM_INV_REQ_ERR);
    return is_send(delivery->wqe->opcode) ? respond_to_send(delivery) : respond_to_rdma(delivery);
}

static enum delivery_status respond_through_srq(struct delivery *delivery, uint32_t number)
{
    if (is_xrc(delivery))
        delivery->owner = resolve_peer(delivery->qp, &delivery->qp->srq_route, number);
    bool exists =
        delivery->owner && (delivery->owner == delivery->peer || is_peer_alive(delivery->owner));
    struct endpoint *srq = exists ? find_endpoint(delivery->owner->node, number) : NULL;
    if (!srq || srq->type != ENDPOINT_SRQ || srq->xrcd != delivery->responder->xrcd)
        return reject_request(delivery, IBV_WC_REM_INV_REQ_ERR);
    acquire_shared_lock(&srq->lock);
    delivery->queue = srq;
    if (is_xrc(delivery))
        delivery->pd = srq->pd;
    enum delivery_status result =
        srq->number == number ? respond_to_request(delivery) : DELIVERY_NO_RESPONSE;
    release_shared_lock(&srq->lock);
    return result;
}

static void handle_first_request(struct delivery *delivery)
{
    struct endpoint *responder = delivery->responder;
    responder->has_received_request = true;
    if (responder->state == IBV_QPS_RTR && !is_connectionless(delivery->qp))
        raise_async_event(delivery->peer, responder->port, responder->handle, IBV_EVENT_COMM_EST);
}

enum delivery_status deliver_request(struct qp *qp, struct wqe *wqe, struct message *message)
{
    struct delivery delivery = {.qp = qp, .wqe = wqe, .message = message};
    delivery.address = is_connectionless(qp) ? &wqe->address : &qp->address;
    delivery.owner = delivery.peer = resolve_peer(qp, &qp->route, wqe->dest_qpn);
    if (!delivery.peer || !is_peer_alive(delivery.peer))
        return DELIVERY_NO_RESPONSE;
    delivery.queue = delivery.responder = find_endpoint(delivery.peer->node, wqe->dest_qpn);
    /* Check before locking, so that an owner that is destroying the QP is not starved of the
     * lock. */
    if (!delivery.responder || !is_ready_to_receive(&delivery))
        return DELIVERY_NO_RESPONSE;
    enum delivery_status result = DELIVERY_NO_RESPONSE;
    acquire_shared_lock(&delivery.responder->lock);
    if (is_accepted(&delivery)) {
        if (!LOAD(delivery.responder->has_received_request))
            handle_first_request(&delivery);
        delivery.pd = delivery.responder->pd;
        result = is_xrc(&delivery)         ? respond_through_srq(&delivery, wqe->srqn)
                 : delivery.responder->srq ? respond_through_srq(&delivery, delivery.responder->srq)
                                           : respond_to_request(&delivery);
    }
    release_shared_lock(&delivery.responder->lock);
    return result;
}
