/* Polls and validates completions, and reposts receives. */
#pragma once
#include "mlx5_path.h"

#include <endian.h>

INLINE uint32_t poll_batch(struct endpoint *e, struct ibv_cq *cq, struct ibv_wc *wc)
{
    int count =
        unlikely(e->poll_override) ? e->poll_override(e, cq, wc) : ibv_poll_cq(cq, POLL_BATCH, wc);
    if (unlikely(count < 0)) {
        record_error(e, ERROR_POLL, (uint64_t)-count);
        return 0;
    }
    return (uint32_t)count;
}

/* Called before `count` is added to `link->completed`. */
typedef void completion_fn(struct endpoint *e, const struct link *link, uint32_t count);

/* confirmation.c: drains the send CQ and posts due reads. Returns the messages confirmed. */
uint32_t reap_confirmed_sends(struct endpoint *e, completion_fn *on_completion);

/* Drains the send CQ. Returns the number of send slots freed. */
INLINE uint32_t reap_sends(struct endpoint *e, completion_fn *on_completion)
{
    struct ibv_wc batch[POLL_BATCH];
    char *links = (char *)e->links;
    uint64_t freed_count = 0;
    uint32_t count;
    do {
        count = poll_batch(e, e->spec.send_cq, batch);
#pragma GCC unroll 4
        for (const struct ibv_wc *wc = batch; wc < batch + count; wc++) {
            if (unlikely(wc->status != IBV_WC_SUCCESS)) {
                record_completion_error(e, ERROR_SEND_STATUS, wc);
                return 0;
            }
            struct link *link = (struct link *)(links + (uint32_t)wc->wr_id);
            uint64_t slot_count = wc->wr_id >> 32;
            if (on_completion)
                on_completion(e, link, (uint32_t)slot_count);
            link->completed += (int64_t)slot_count;
            freed_count += slot_count;
        }
    } while (count == POLL_BATCH);
    return (uint32_t)freed_count;
}

INLINE struct receive *get_receive(const struct ibv_wc *wc)
{
    return (struct receive *)(uintptr_t)wc->wr_id;
}

/* Validates one receive completion. Returns its sink slot, or -1 after an error. */
INLINE int64_t accept_receive(struct endpoint *e, const struct ibv_wc *wc)
{
    const struct endpoint_spec *spec = &e->spec;
    if (unlikely(wc->status != IBV_WC_SUCCESS))
        return record_completion_error(e, ERROR_RECEIVE_STATUS, wc), -1;
    uint32_t length = wc->byte_len - spec->header_bytes;
    if (unlikely(length != spec->size))
        return record_error(e, ERROR_LENGTH, length), -1;
    uint32_t slot = get_receive(wc)->slot;
    if (spec->opcode != IBV_WR_SEND) {
        uint32_t immediate_slot = be32toh(wc->imm_data) ^ IMMEDIATE_XOR_MASK;
        if (unlikely(!(wc->wc_flags & IBV_WC_WITH_IMM) ||
                     immediate_slot >= spec->link_count * spec->sink.slot_count))
            return record_error(e, ERROR_IMMEDIATE, be32toh(wc->imm_data)), -1;
        if (spec->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
            slot = immediate_slot;
    }
    e->filled_slots[slot] = true;
    return slot;
}

INLINE void post_receive_chain(struct endpoint *e, struct receive *first)
{
    if (unlikely(e->mlx5_path))
        return mlx5_post_receives(&e->mlx5_path->receive_queues[first->queue - e->queues],
                                  &first->wr);
    struct ibv_recv_wr *bad_wr;
    struct ibv_qp *qp = first->queue->qp;
    int error = qp ? ibv_post_recv(qp, &first->wr, &bad_wr)
                   : ibv_post_srq_recv(e->spec.srq, &first->wr, &bad_wr);
    if (unlikely(error))
        record_error(e, ERROR_POST_RECEIVE, (uint64_t)error);
}

/* Reposts the completed receives. Consecutive receives of one queue share a call. */
INLINE void repost_receives(struct endpoint *e, const struct ibv_wc *wc, uint32_t count)
{
    for (uint32_t start = 0, end; start < count; start = end) {
        struct receive *first = get_receive(&wc[start]), *last = first;
        for (end = start + 1; end < count && get_receive(&wc[end])->queue == first->queue; end++) {
            last->wr.next = &get_receive(&wc[end])->wr;
            last = get_receive(&wc[end]);
        }
        last->wr.next = NULL;
        first->queue->accounted += end - start;
        post_receive_chain(e, first);
    }
}
