/* Posting of sends and receives, and the WQE setters shared with the ibv_wr_* functions. */
#include "engine.h"

uint32_t get_allowed_opcodes(const struct context *context, int type)
{
    uint32_t opcodes = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM;
    if (type != IBV_QPT_UD)
        opcodes |= 1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_WRITE_WITH_IMM;
    if (type != IBV_QPT_UC && type != IBV_QPT_UD) {
        opcodes |= 1 << IBV_WR_RDMA_READ;
        if (has_feature(context, HAS_ATOMICS))
            opcodes |= 1 << IBV_WR_ATOMIC_CMP_AND_SWP | 1 << IBV_WR_ATOMIC_FETCH_AND_ADD;
    }
    if (!has_feature(context, HAS_IMMEDIATES))
        opcodes &= ~(1 << IBV_WR_SEND_WITH_IMM | 1 << IBV_WR_RDMA_WRITE_WITH_IMM);
    return type == IBV_QPT_XRC_RECV || type == QPT_DCT ? 0 : opcodes;
}

int wqe_append_inline(struct qp *qp, struct wqe *wqe, const void *data, size_t length)
{
    if (is_fetch(wqe->opcode))
        return EINVAL;
    if (length > qp->cap.max_inline_data - wqe->length)
        return ENOMEM;
    if (length && !qp->discards_data)
        memcpy((char *)wqe->sges + wqe->length, data, length);
    wqe->flags |= IBV_SEND_INLINE;
    wqe->length += length;
    return 0;
}

int wqe_set_sges(struct qp *qp, struct wqe *wqe, const struct ibv_sge *sges, size_t count)
{
    if (count > qp->cap.max_send_sge || (count > 1 && is_fetch(wqe->opcode) &&
                                         count > qp->object.context->settings.profile->max_sge_rd))
        return get_state_or_sge_errno(qp);
    for (size_t i = 0; i < count; i++) {
        wqe->sges[i] = sges[i];
        wqe->length += sges[i].length;
    }
    wqe->num_sge = count;
    return 0;
}

int wqe_set_datagram(struct qp *qp, struct wqe *wqe, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
    if (!ah || ah->pd != qp->verbs.pd ||
        (has_feature(qp->object.context, HAS_SRD) && !is_signalled(qp, wqe->flags)))
        return EINVAL;
    wqe->address = OBJECT_OF(ah, ah)->address;
    wqe->dest_qpn = qpn & 0xffffff;
    wqe->qkey = qkey >> 31 ? qp->attr.qkey : qkey; /* the top bit selects the QP's Q_Key */
    return 0;
}

static int set_payload(struct qp *qp, struct wqe *wqe, const struct ibv_send_wr *wr)
{
    if (!(wr->send_flags & IBV_SEND_INLINE))
        return wqe_set_sges(qp, wqe, wr->sg_list, wr->num_sge);
    int error = 0;
    for (int i = 0; i < wr->num_sge && !error; i++)
        error = wqe_append_inline(qp, wqe, (void *)(uintptr_t)wr->sg_list[i].addr,
                                  wr->sg_list[i].length);
    return error;
}

static int build_wqe(struct qp *qp, const struct ibv_send_wr *wr)
{
    struct wqe *wqe = wqe_begin(qp, wr->opcode, wr->wr_id, wr->send_flags);
    wqe->imm_data = wr->imm_data;
    wqe->srqn = wr->qp_type.xrc.remote_srqn;
    if (is_connectionless(qp))
        return wqe_set_datagram(qp, wqe, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey)
                   ?: set_payload(qp, wqe, wr);
    if (is_atomic(wr->opcode)) {
        wqe->remote_addr = wr->wr.atomic.remote_addr;
        wqe->rkey = wr->wr.atomic.rkey;
        wqe->operand = wr->wr.atomic.compare_add;
        wqe->swap = wr->wr.atomic.swap;
    } else {
        wqe->remote_addr = wr->wr.rdma.remote_addr;
        wqe->rkey = wr->wr.rdma.rkey;
    }
    return set_payload(qp, wqe, wr);
}

/* Exchanges the WQE at `posted` with a random one that is not yet scheduled. */
static void reorder_wqe(struct qp *qp)
{
    uint64_t candidate_count = qp->posted - qp->scheduled + UINT64_C(1);
    uint32_t index = qp->scheduled + hash_uint64(++qp->flow.random_state) % candidate_count;
    if (index == qp->posted)
        return;
    char saved[qp->wqe_stride];
    memcpy(saved, get_wqe(qp, index), sizeof saved);
    memcpy(get_wqe(qp, index), get_wqe(qp, qp->posted), sizeof saved);
    memcpy(get_wqe(qp, qp->posted), saved, sizeof saved);
}

/* Submits the WQEs between `posted` and `built`. */
void ring_doorbell_and_unlock(struct qp *qp)
{
    bool was_idle = qp->posted == qp->completed;
    if (was_idle && is_connectionless(qp) && qp->built != qp->posted)
        qp->flow.is_timed = link_is_timed(qp, get_wqe(qp, qp->posted)->dest_qpn);
    /* Backlogged flows reserve their earlier port time before this flow reserves any. */
    if (was_idle && qp->flow.is_timed && LOAD(progress.pending_qp_count))
        progress_run();
    send_queue_detect_pingpong(qp);
    uint64_t now = qp->flow.is_timed ? get_time_ns() : 0;
    for (; qp->posted != qp->built; qp->posted++) {
        get_wqe(qp, qp->posted)->post_ns = now;
        if (qp->type == QPT_SRD)
            reorder_wqe(qp);
    }
    /* With a backlog, leave this to the next poll, which saves a clock read. SRD always does, so
     * that separate posts are reordered too. */
    if ((was_idle || !qp->flow.is_timed) && qp->type != QPT_SRD)
        send_queue_advance(qp);
    bool has_pending_requests = qp->posted != qp->completed;
    if (has_pending_requests)
        progress_add_qp(qp);
    release_local_lock(&qp->lock);
    empty_poll_count = 0;
    if (has_pending_requests && (!qp->discards_data || progress.armed_cq_count))
        progress_start();
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    int error = 0;
    acquire_local_lock(&qp->lock);
    for (; wr && !(error = check_can_post(qp, qp->opcodes, wr->opcode) ?: build_wqe(qp, wr));
         wr = wr->next)
        qp->built++;
    ring_doorbell_and_unlock(qp);
    if (error)
        *bad_wr = wr;
    return error;
}

/* With discards_data on an untimed link, a request completes without a WQE. */
static inline int discard_request(struct qp *qp, const struct ibv_send_wr *wr, uint32_t index)
{
    int error = check_opcode_and_capacity(qp, index, qp->opcodes, wr->opcode);
    if (!error && is_signalled(qp, wr->send_flags))
        complete_send(qp, index, wr->wr_id, wr->opcode, IBV_WC_SUCCESS,
                      wr->num_sge ? wr->sg_list->length : 0);
    return error;
}

static OUT_OF_LINE int discard_chain(struct ibv_qp *verbs, struct ibv_send_wr *wr,
                                     struct ibv_send_wr **bad_wr)
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    if (!qp->completes_immediately)
        return post_send(verbs, wr, bad_wr);
    int error = 0;
    acquire_local_lock(&qp->lock);
    uint32_t index = qp->built;
    for (; wr && !(error = discard_request(qp, wr, index)); wr = wr->next)
        index++;
    set_send_indexes(qp, index);
    release_local_lock(&qp->lock);
    if (error)
        *bad_wr = wr;
    return error;
}

/* Fast path for loop overhead measurements: one unsignalled request, no lock, no stack frame. */
static int post_send_and_discard(struct ibv_qp *verbs, struct ibv_send_wr *wr,
                                 struct ibv_send_wr **bad_wr)
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    if (!wr || wr->next || !qp->completes_immediately || is_signalled(qp, wr->send_flags) ||
        !is_single_threaded() || check_opcode_and_capacity(qp, qp->built, qp->opcodes, wr->opcode))
        return discard_chain(verbs, wr, bad_wr);
    set_send_indexes(qp, qp->built + 1);
    return 0;
}

/* Returns whether such receives can fill the inbox and block senders while the owner sleeps. */
static bool can_fill_inbox(const struct receive_queue *queue, const struct ibv_sge *sge)
{
    return (uint64_t)sge->length * queue->depth * queue->max_sge > INBOX_BYTES / 2 &&
           !LOAD(progress.is_thread_running) &&
           self.node->regions[sge->lkey % MAX_REGIONS].is_private;
}

static bool is_full(struct receive_queue *queue)
{
    uint32_t outstanding = queue->posted - LOAD(queue->freed_count);
    return outstanding >= queue->depth &&
           outstanding - LOAD(queue->endpoint->abandoned_count) >= queue->depth;
}

int receive_queue_post(struct receive_queue *queue, struct ibv_recv_wr *wr,
                       struct ibv_recv_wr **bad_wr)
{
    int error = 0;
    bool needs_thread = false;
    acquire_local_lock(&queue->lock);
    for (; wr; wr = wr->next) {
        uint32_t sge_count = wr->num_sge;
        if ((error = sge_count < queue->min_sge || sge_count > queue->max_sge ? EINVAL
                     : is_full(queue)                                         ? ENOMEM
                                                                              : 0)) {
            *bad_wr = wr;
            break;
        }
        struct receive *receive = get_receive(self.node, queue->endpoint, queue->posted++);
        receive->wr_id = wr->wr_id;
        receive->num_sge = wr->num_sge;
        for (int i = 0; i < wr->num_sge; i++) {
            receive->sges[i] = wr->sg_list[i];
            needs_thread |= can_fill_inbox(queue, &wr->sg_list[i]);
        }
    }
    STORE(queue->endpoint->tail, queue->posted);
    release_local_lock(&queue->lock);
    if (needs_thread)
        progress_start();
    return error;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    struct endpoint *endpoint = qp->endpoint;
    if (!qp->receives.endpoint || LOAD(endpoint->state) == IBV_QPS_RESET) {
        *bad_wr = wr;
        return EINVAL;
    }
    int error = receive_queue_post(&qp->receives, wr, bad_wr);
    if (LOAD(endpoint->state) == IBV_QPS_ERR) {
        acquire_shared_lock(&endpoint->lock);
        endpoint_fail(&self, endpoint);
        release_shared_lock(&endpoint->lock);
    }
    return error;
}

void install_post_ops(struct verbs_context *verbs)
{
    bool discards_data = get_context(&verbs->context)->settings.profile->discards_data;
    verbs->context.ops.post_send = discards_data ? post_send_and_discard : post_send;
    verbs->context.ops.post_recv = post_recv;
}
