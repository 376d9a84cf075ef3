/* Adds completions to a CQ, removes them, and raises the events of a CQ. */
#include "queues.h"

void cq_report_overrun(struct peer *peer, struct shared_cq *cq)
{
    if (!atomic_exchange(&cq->overrun, true))
        raise_async_event(peer, cq->port, cq->handle, IBV_EVENT_CQ_ERR);
}

void cq_notify(struct peer *peer, struct shared_cq *cq, bool solicited)
{
    if (LOAD(cq->armed) >= (solicited ? ARMED_SOLICITED : ARMED) &&
        atomic_exchange(&cq->armed, UNARMED))
        raise_event(peer, cq->channel, cq->handle, 0);
}

void cq_push_receive(struct peer *peer, uint32_t offset, struct completion *completion,
                     bool solicited)
{
    struct shared_cq *cq = get_arena_pointer(peer->node, offset);
    if (cq->has_timestamps)
        completion->timestamp = read_timestamp_counter();
    acquire_shared_lock(&cq->lock);
    if (cq->tail - cq->cached_head >= cq->capacity)
        cq->cached_head = LOAD(cq->head);
    if (cq->tail - cq->cached_head >= cq->capacity) {
        cq_report_overrun(peer, cq);
    } else {
        struct cqe *entry = &cq->entries[cq->tail & cq->mask];
        entry->completion = *completion;
        STORE(entry->sequence, cq->tail);
        cq->tail++;
        cq_notify(peer, cq, solicited);
    }
    release_shared_lock(&cq->lock);
}

/* Removes the unpolled completions of a QP or SRQ that is being reset or destroyed. */
void cq_remove_completions(struct cq *cq, uint32_t qp_num, const _Atomic uint32_t *freed_count)
{
    acquire_local_lock(&cq->lock);
    uint32_t new_tail = cq->head;
    for (uint32_t index = cq->head; index != cq->tail; index++)
        if (cq->sends[index & cq->mask].qp_num != qp_num)
            cq->sends[new_tail++ & cq->mask] = cq->sends[index & cq->mask];
    cq->tail = new_tail;
    struct completion *next;
    for (uint64_t position = cq->shared_head; (next = get_receive_completion(cq, position));
         position++)
        if (next->freed_count && (next->qp_num == qp_num || next->freed_count == freed_count)) {
            free_receive_slot(next->freed_count);
            next->freed_count = NULL;
        }
    while ((next = get_receive_completion(cq, cq->shared_head)) && !next->freed_count)
        STORE(cq->shared->head, ++cq->shared_head);
    release_local_lock(&cq->lock);
}
