/* The requester: moves requests from posted to scheduled, executed and completed. */
#include "engine.h"

enum { WAKE_PEER_AFTER_NS = 10000, COMPLETION_DEFERRAL_NS = 50000, MAX_RECHECK_NS = 1000000 };

static uint64_t get_max_length(const struct qp *qp, const struct wqe *wqe)
{
    if (qp->type == QPT_SRD)
        return is_send(wqe->opcode) ? MAX_SRD_SEND_BYTES : MAX_SRD_RDMA_BYTES;
    return qp->type == IBV_QPT_UD ? qp->endpoint->mtu_bytes : MAX_MESSAGE_BYTES;
}

static enum ibv_wc_status check_length(const struct qp *qp, const struct wqe *wqe)
{
    uint64_t limit = get_max_length(qp, wqe);
    bool fits = is_atomic(wqe->opcode) ? wqe->length == sizeof(uint64_t) : wqe->length <= limit;
    return fits ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
}

/* Leaves local[0] empty, for the GRH of a datagram. */
static enum ibv_wc_status gather_segments(const struct qp *qp, struct wqe *wqe,
                                          struct message *message)
{
    struct local_segment *segment = message->local;
    *segment++ = (struct local_segment){NULL, 0};
    message->length = wqe->length;
    message->inbox_position = 0;
    if (wqe->buffered_payload) {
        *segment = (struct local_segment){wqe->buffered_payload, wqe->length};
        return IBV_WC_SUCCESS;
    }
    if (wqe->flags & IBV_SEND_INLINE)
        *segment = (struct local_segment){(char *)wqe->sges, wqe->length};
    uint32_t access = 0;
    if (is_fetch(wqe->opcode)) /* on iWARP a read response is an RDMA write */
        access = get_link_type(qp->object.context) == LINK_IWARP ? IBV_ACCESS_REMOTE_WRITE
                                                                 : IBV_ACCESS_LOCAL_WRITE;
    for (const struct ibv_sge *sge = wqe->sges; sge < wqe->sges + wqe->num_sge; sge++) {
        if (!sge->length)
            continue;
        struct region *region = find_region(self.node, qp->endpoint->pd, sge, access);
        if (!region)
            return IBV_WC_LOC_PROT_ERR;
        *segment++ = (struct local_segment){get_host_address(region, sge->addr), sge->length};
    }
    return check_length(qp, wqe);
}

/* RNR timer encoding of the InfiniBand specification: code 1 is 0.01 ms, codes 2 and 3 are 0.02 and
 * 0.03 ms, and the value doubles every two codes. Code 0 is the longest. */
static uint64_t get_rnr_timer_ns(unsigned code)
{
    code = code ?: 32;
    return code == 1 ? 10000 : (UINT64_C(10000) * (2 + code % 2)) << (code / 2 - 1);
}

static uint64_t get_retry_timeout_ns(struct qp *qp, const struct wqe *wqe, bool is_rnr)
{
    if (!is_rnr)
        return get_ack_timeout_ns(qp, qp->attr.retry_cnt + 1);
    struct endpoint *responder = find_endpoint(qp->route.peer->node, wqe->dest_qpn);
    if (qp->attr.rnr_retry == 7 || !responder)
        return INFINITE_NS / 2;
    return qp->attr.rnr_retry * get_rnr_timer_ns(responder->min_rnr_timer);
}

/* Returns whether to retry after RNR or no response. Sets wqe->status if retries are exhausted. */
static bool should_retry(struct qp *qp, struct wqe *wqe, bool is_rnr)
{
    struct transfer *transfer = &qp->transfer;
    bool is_first_attempt = !transfer->retry_deadline_ns || transfer->is_rnr != is_rnr;
    if (is_first_attempt && is_rnr) { /* once per request, because retries ignore the RNR timer */
        add_to_counter(qp->route.peer, COUNTER_OUT_OF_BUFFER, 1);
        add_to_counter(&self, COUNTER_RNR_NAK_RETRY_ERR, is_reliable(qp));
    }
    if (!is_reliable(qp))
        return false;
    uint64_t now = get_time_ns();
    if (is_first_attempt)
        transfer->retry_deadline_ns = now + get_retry_timeout_ns(qp, wqe, is_rnr);
    transfer->is_rnr = is_rnr;
    if (now < transfer->retry_deadline_ns)
        return true;
    if (!is_rnr)
        add_to_counter(&self, COUNTER_LOCAL_ACK_TIMEOUT_ERR, qp->attr.retry_cnt + 1);
    wqe->status = is_rnr ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_RETRY_EXC_ERR;
    return false;
}

/* Returns whether the request has finished, successfully or with an error. */
static bool execute_request(struct qp *qp, struct wqe *wqe)
{
    struct message message;
    wqe->inbox_position = 0;
    if (qp->discards_data || wqe->status)
        return true;
    if (qp->must_receive_first && !qp->endpoint->has_received_request)
        return false;
    if (!(wqe->status = gather_segments(qp, wqe, &message)) && !wqe->is_lost) {
        enum delivery_status result = deliver_request(qp, wqe, &message);
        if (result == DELIVERY_BLOCKED ||
            (result != DELIVERY_DONE && should_retry(qp, wqe, result == DELIVERY_RNR)))
            return false;
    }
    if (qp->transfer.retry_deadline_ns && qp->flow.is_timed)
        wqe->completion_ns = get_time_ns() + link_get_delay_ns(qp, wqe->dest_qpn);
    transfer_reset(qp);
    return true;
}

static struct peer *get_memory_owner(const struct qp *qp)
{
    return qp->verbs.qp_type == IBV_QPT_XRC_SEND ? qp->srq_route.peer : qp->route.peer;
}

/* A write to private memory is acknowledged only after the owner has applied it. */
static bool is_write_applied(struct qp *qp, struct wqe *wqe)
{
    struct peer *owner = get_memory_owner(qp);
    if (!wqe->inbox_position || !qp->last_write_position ||
        LOAD(owner->node->inbox.head) >= wqe->inbox_position)
        return true;
    if (is_peer_alive(owner))
        return false;
    wqe->status = is_reliable(qp) ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
    return true;
}

static bool copy_to_socket_buffer(struct qp *qp, struct wqe *wqe)
{
    struct message message;
    if (is_fetch(wqe->opcode) || wqe->length > qp->free_buffer_bytes ||
        gather_segments(qp, wqe, &message) || !(wqe->buffered_payload = malloc(wqe->length ?: 1)))
        return false;
    char *cursor = wqe->buffered_payload, *end = cursor + wqe->length;
    for (const struct local_segment *segment = message.local + 1; cursor != end; segment++)
        cursor = mempcpy(cursor, segment->data, segment->length);
    qp->free_buffer_bytes -= wqe->length;
    return true;
}

/* Like siw, completes a write or send once TCP has its payload, which is before it arrives. */
static void buffer_requests(struct qp *qp)
{
    if (qp->must_receive_first && !qp->endpoint->has_received_request)
        return;
    for (uint32_t index = qp->completed + qp->buffered_count;
         index != qp->posted && qp->buffered_count < MAX_BUFFERED_REQUESTS; index++) {
        struct wqe *wqe = get_wqe(qp, index);
        if (!copy_to_socket_buffer(qp, wqe))
            return;
        qp->buffered_count++;
        if (is_signalled(qp, wqe->flags))
            complete_send(qp, index, wqe->wr_id, wqe->opcode, IBV_WC_SUCCESS, wqe->length);
    }
}

static void release_buffered_payload(struct qp *qp, const struct wqe *wqe)
{
    free(wqe->buffered_payload);
    qp->free_buffer_bytes += wqe->length;
    qp->buffered_count--;
}

static void complete_oldest_request(struct qp *qp, enum ibv_wc_status status)
{
    const struct wqe *wqe = get_wqe(qp, qp->completed);
    if (qp->buffered_count)
        release_buffered_payload(qp, wqe);
    else if (status || is_signalled(qp, wqe->flags))
        complete_send(qp, qp->completed, wqe->wr_id, wqe->opcode, status, wqe->length);
    qp->completed++;
}

static void flush_send_queue(struct qp *qp)
{
    transfer_reset(qp);
    while (!qp->has_failed && qp->completed != qp->executed &&
           is_write_applied(qp, get_wqe(qp, qp->completed)))
        complete_oldest_request(qp, get_wqe(qp, qp->completed)->status);
    while (qp->completed != qp->posted)
        complete_oldest_request(qp, IBV_WC_WR_FLUSH_ERR);
    qp->scheduled = qp->executed = qp->posted;
}

/* iWARP acknowledges no write or send, so the responder's error only ends the connection. */
static bool is_error_unreported(const struct qp *qp, const struct wqe *wqe)
{
    return get_link_type(qp->object.context) == LINK_IWARP && !is_fetch(wqe->opcode) &&
           (wqe->status == IBV_WC_REM_ACCESS_ERR || wqe->status == IBV_WC_REM_INV_REQ_ERR ||
            wqe->status == IBV_WC_REM_OP_ERR);
}

static void fail_qp(struct qp *qp, const struct wqe *wqe)
{
    qp->has_failed = true;
    qp->endpoint->state = IBV_QPS_ERR;
    complete_oldest_request(qp, is_error_unreported(qp, wqe) ? IBV_WC_SUCCESS : wqe->status);
    flush_send_queue(qp);
    acquire_shared_lock(&qp->endpoint->lock);
    endpoint_fail(&self, qp->endpoint);
    release_shared_lock(&qp->endpoint->lock);
}

/* The transfer state is for one peer, so a reliable QP changes it only while it is idle. */
static bool awaits_target_change(const struct qp *qp)
{
    return qp->type >= QPT_SRD && qp->scheduled != qp->completed &&
           get_wqe(qp, qp->scheduled)->dest_qpn != get_wqe(qp, qp->scheduled - 1)->dest_qpn;
}

/* Each stage processes the requests that are due and returns the time of its next work, or 0 if it
 * is blocked on the peer. */
static uint64_t schedule_requests(struct qp *qp, uint64_t now)
{
    for (; qp->scheduled != qp->posted && !awaits_target_change(qp); qp->scheduled++) {
        struct wqe *wqe = get_wqe(qp, qp->scheduled);
        if (!qp->flow.is_timed)
            wqe->arrival_ns = wqe->completion_ns = 0;
        else if (qp->flow.link_free_ns > now)
            return qp->flow.link_free_ns;
        else
            link_schedule(qp, wqe, now);
    }
    return INFINITE_NS;
}

static uint64_t execute_requests(struct qp *qp, uint64_t now)
{
    for (; qp->executed != qp->scheduled; qp->executed++) {
        struct wqe *wqe = get_wqe(qp, qp->executed);
        if (qp->executed != qp->completed && get_wqe(qp, qp->executed - 1)->status)
            return INFINITE_NS;
        if (wqe->arrival_ns > now)
            return wqe->arrival_ns;
        if (!execute_request(qp, wqe))
            return 0;
        qp->stall_start_ns = 0;
    }
    return INFINITE_NS;
}

/* In a write pingpong over private memory, the application polls for its send completion and then
 * polls only memory, so each reply would have to wake the progress thread. Deferring the completion
 * briefly lets the CQ poll apply the reply instead. This applies to a single write posted after a
 * write from the peer. Call this before `posted` advances. */
void send_queue_detect_pingpong(struct qp *qp)
{
    uint64_t head = LOAD(self.node->inbox.head);
    bool is_pingpong = head != qp->cached_local_inbox_head && qp->built == qp->completed + 1;
    qp->deferral_deadline_ns = is_pingpong ? INFINITE_NS : 0;
    qp->cached_local_inbox_head = head;
}

static bool should_defer_completion(struct qp *qp, const struct wqe *wqe)
{
    if (!qp->deferral_deadline_ns || wqe->opcode != IBV_WR_RDMA_WRITE || !wqe->inbox_position ||
        LOAD(self.node->inbox.head) != qp->cached_local_inbox_head)
        return false;
    uint64_t now = get_time_ns();
    qp->deferral_deadline_ns =
        MIN(qp->deferral_deadline_ns,
            now + COMPLETION_DEFERRAL_NS + link_get_delay_ns(qp, wqe->dest_qpn));
    return now < qp->deferral_deadline_ns;
}

static uint64_t complete_requests(struct qp *qp, uint64_t now)
{
    while (qp->completed != qp->executed) {
        struct wqe *wqe = get_wqe(qp, qp->completed);
        if (wqe->completion_ns > now)
            return wqe->completion_ns;
        if (!is_write_applied(qp, wqe))
            return 0;
        if (should_defer_completion(qp, wqe))
            return qp->deferral_deadline_ns;
        if (wqe->status)
            fail_qp(qp, wqe);
        else
            complete_oldest_request(qp, IBV_WC_SUCCESS);
        qp->stall_start_ns = 0;
    }
    return INFINITE_NS;
}

/* Wakes a peer whose inbox has stalled. Returns the next check time, with exponential backoff. */
static uint64_t check_stalled_peer(struct qp *qp)
{
    uint64_t now = get_time_ns();
    struct peer *owner = get_memory_owner(qp);
    uint64_t head = owner ? LOAD(owner->node->inbox.head) : 0;
    if (!qp->stall_start_ns || head != qp->cached_peer_inbox_head)
        qp->stall_start_ns = now;
    qp->cached_peer_inbox_head = head;
    uint64_t stall_ns = now - qp->stall_start_ns;
    if (owner && stall_ns > WAKE_PEER_AFTER_NS && head != LOAD(owner->node->inbox.tail))
        inbox_ring_doorbell(&owner->node->inbox, THREAD_SHORT_SLEEP);
    return now + MIN(stall_ns, MAX_RECHECK_NS);
}

static uint64_t advance_stages(struct qp *qp)
{
    if (LOAD(qp->endpoint->state) == IBV_QPS_ERR) {
        flush_send_queue(qp);
        return INFINITE_NS;
    }
    uint64_t now = qp->flow.is_timed ? get_time_ns() : 0;
    uint64_t next_schedule_ns = schedule_requests(qp, now);
    uint64_t next_arrival_ns = execute_requests(qp, now);
    uint64_t next_completion_ns = complete_requests(qp, now);
    if (qp->completed == qp->posted)
        return INFINITE_NS;
    if (qp->free_buffer_bytes && qp->flow.is_timed)
        buffer_requests(qp);
    uint64_t recheck_ns =
        next_arrival_ns && next_completion_ns ? INFINITE_NS : check_stalled_peer(qp);
    return MIN(MIN(next_schedule_ns, recheck_ns),
               MIN(next_arrival_ns ?: INFINITE_NS, next_completion_ns ?: INFINITE_NS));
}

/* Returns the time of the next required call. The caller holds the QP's lock. */
uint64_t send_queue_advance(struct qp *qp)
{
    if (qp->type < QPT_SRD)
        return advance_stages(qp);
    for (;;) { /* once for each target */
        uint32_t completed = qp->completed;
        if (completed == qp->scheduled && completed != qp->posted)
            qp->flow.is_timed = link_is_timed(qp, get_wqe(qp, completed)->dest_qpn);
        uint64_t next_ns = advance_stages(qp);
        if (qp->completed == completed || qp->completed != qp->scheduled)
            return next_ns;
    }
}

/* Discards all requests without generating completions, and releases the peer references. */
void send_queue_reset(struct qp *qp)
{
    route_update(qp, &qp->srq_route, 0);
    route_update(qp, &qp->route, 0);
    while (qp->buffered_count)
        release_buffered_payload(qp, get_wqe(qp, qp->completed++));
    set_send_indexes(qp, 0);
    qp->freed_count = 0;
    qp->has_failed = qp->must_receive_first = false;
    qp->flow = (struct flow){.random_state = qp->flow.random_state};
}
