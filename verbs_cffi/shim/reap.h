/* Send completions that reap_sends cannot attribute: unordered ones, and those of a shared QP. */
#pragma once
#include "poll.h"

INLINE struct link *get_completed_link(const struct endpoint *e, const struct ibv_wc *wc)
{
    return (struct link *)((char *)e->links + (uint32_t)wc->wr_id);
}

/* Replaces the slot count in the wr_id of the next `count` requests with their message index. */
INLINE void assign_message_indexes(const struct link *link, uint32_t count)
{
    struct request *request = link->cursor;
    for (uint32_t i = 0; i < count; i++, request = request->next)
        request->wr.wr_id = (uint64_t)(link->posted + i) << 32 | (uint32_t)request->wr.wr_id;
}

typedef void message_fn(struct endpoint *e, const struct link *link, int64_t index);

/*
 * `link->completed` advances only over consecutive completed messages, so no slot is reused while
 * its request is outstanding. Returns the completion count.
 */
INLINE uint32_t reap_unordered_sends(struct endpoint *e, message_fn *on_message)
{
    struct ibv_wc batch[POLL_BATCH];
    uint32_t count = poll_batch(e, e->spec.send_cq, batch), depth = e->spec.tx_depth;
    for (const struct ibv_wc *wc = batch; wc < batch + count; wc++) {
        if (unlikely(wc->status != IBV_WC_SUCCESS))
            return record_completion_error(e, ERROR_SEND_STATUS, wc), 0;
        struct link *link = get_completed_link(e, wc);
        bool *is_complete = &e->completion_flags[(uint64_t)link->index * depth];
        int64_t index = link->completed + (uint32_t)((wc->wr_id >> 32) - link->completed);
        on_message(e, link, index);
        is_complete[index % depth] = true;
        for (; is_complete[link->completed % depth]; e->result.sent.count++)
            is_complete[link->completed++ % depth] = false;
    }
    return count;
}

/* Credits each completion to the endpoint that posted its request. Returns the completion count. */
INLINE uint32_t reap_shared_sends(struct endpoint *e, completion_fn *on_completion)
{
    struct ibv_wc batch[POLL_BATCH];
    struct endpoint *first_member = e->send_group[0];
    /* An error flushes the other members' requests, which are not the cause. */
    if (unlikely(first_member->has_send_group_failed))
        return 0;
    uint32_t count = poll_batch(e, e->spec.send_cq, batch);
    for (const struct ibv_wc *wc = batch; wc < batch + count; wc++) {
        struct endpoint *owner = e->send_group[wc->wr_id >> GROUP_INDEX_SHIFT];
        if (unlikely(wc->status != IBV_WC_SUCCESS)) {
            first_member->has_send_group_failed = true;
            return record_completion_error(owner, ERROR_SEND_STATUS, wc), 0;
        }
        struct link *link = get_completed_link(owner, wc);
        uint32_t slot_count = (uint32_t)((wc->wr_id ^ owner->wr_id_tag) >> 32);
        on_completion(owner, link, slot_count);
        link->completed += slot_count;
        owner->result.sent.count += slot_count;
    }
    return count;
}
