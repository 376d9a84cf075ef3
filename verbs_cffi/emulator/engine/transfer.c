/* Copies a message's payload: directly if the responder's memory can be mapped, otherwise through
 * its inbox. A blocked transfer resumes at `transferred_bytes` on the next call. */
#include "engine.h"

enum { FRAGMENT_BYTES = 64 << 10 };

void transfer_reset(struct qp *qp)
{
    struct transfer *transfer = &qp->transfer;
    if (transfer->reply_position)
        release_shared_lock(&transfer->reply_peer->node->inbox.reply_locks[transfer->reply_slot]);
    if (transfer->dequeued_srq_number) {
        struct peer *owner = qp->srq_route.peer ?: qp->route.peer;
        struct endpoint *srq = find_endpoint(owner->node, transfer->dequeued_srq_number);
        if (srq)
            srq->abandoned_count++;
    }
    transfer->transferred_bytes = transfer->retry_deadline_ns = transfer->reply_position = 0;
    transfer->dequeued_srq_number = 0;
}

/* number=0 clears the route. */
void route_update(struct qp *qp, struct route *route, uint32_t number)
{
    struct peer *old_peer = route->peer, *new_peer = number ? peer_get(number) : NULL;
    if (old_peer && new_peer != old_peer) {
        transfer_reset(qp);
        mapping_put(qp->mapping);
        qp->mapping = NULL;
        qp->last_write_position = 0;
    }
    peer_put(old_peer);
    *route = (struct route){number, new_peer};
}

/* Returns the local mapping of the responder's `address`, or NULL if it cannot be mapped. */
static char *map_remote_address(struct qp *qp, struct peer *peer, const struct region *region,
                                uint64_t address)
{
    if (peer == &self)
        return get_host_address(region, address);
    if (!region->file.inode)
        return NULL;
    struct mapping *mapping = qp->mapping;
    if (!mapping || mapping->file.inode != region->file.inode ||
        mapping->length < region->file_offset + region->length) {
        mapping_put(mapping);
        if (!(mapping = qp->mapping = mapping_get(peer, region)))
            return NULL;
    }
    return mapping->base + region->file_offset + (address - region->iova);
}

/* A part of a message that is contiguous in both local and remote memory. */
struct fragment {
    char *local, *mapped;
    struct access access;
};

static struct fragment get_next_fragment(struct qp *qp, struct peer *peer,
                                         const struct message *message)
{
    const struct local_segment *local_segment = message->local;
    const struct remote_segment *remote_segment = message->remote;
    uint64_t local_offset = qp->transfer.transferred_bytes,
             remote_offset = qp->transfer.transferred_bytes;
    for (; local_offset >= local_segment->length; local_segment++)
        local_offset -= local_segment->length;
    for (; remote_offset >= remote_segment->range.length; remote_segment++)
        remote_offset -= remote_segment->range.length;
    struct ibv_sge range = {
        remote_segment->range.addr + remote_offset,
        MIN(local_segment->length - local_offset, remote_segment->range.length - remote_offset),
        remote_segment->range.lkey};
    return (struct fragment){local_segment->data + local_offset,
                             map_remote_address(qp, peer, remote_segment->region, range.addr),
                             {.range = range}};
}

/* A direct access must not be reordered before this QP's writes that are still in the inbox. */
static bool has_pending_writes(const struct qp *qp, struct peer *peer)
{
    return qp->last_write_position && LOAD(peer->node->inbox.head) < qp->last_write_position;
}

enum delivery_status transfer_to_responder(struct qp *qp, struct peer *peer, struct wqe *wqe,
                                           struct message *message)
{
    struct inbox *inbox = &peer->node->inbox;
    while (qp->transfer.transferred_bytes < message->length) {
        struct fragment fragment = get_next_fragment(qp, peer, message);
        fragment.access.type = ACCESS_WRITE;
        if (fragment.mapped) {
            if (has_pending_writes(qp, peer))
                return DELIVERY_BLOCKED;
            perform_access(&fragment.access, fragment.mapped, fragment.local);
        } else {
            fragment.access.range.length = MIN(fragment.access.range.length, FRAGMENT_BYTES);
            if (!(message->inbox_position = inbox_push(inbox, &fragment.access, fragment.local))) {
                inbox_ring_doorbell(inbox, THREAD_LONG_SLEEP);
                return DELIVERY_BLOCKED;
            }
            /* A send's payload need not be visible until its receive completion is polled. */
            if (!is_send(wqe->opcode)) {
                wqe->inbox_position = qp->last_write_position = message->inbox_position;
                inbox_ring_doorbell(inbox, THREAD_LONG_SLEEP);
            }
        }
        qp->transfer.transferred_bytes += fragment.access.range.length;
    }
    return DELIVERY_DONE;
}

/* Queues a read or an atomic on private memory. Returns the reply, or NULL while it is pending. */
static const char *fetch_through_inbox(struct transfer *transfer, struct peer *peer,
                                       struct access *access)
{
    struct inbox *inbox = &peer->node->inbox;
    if (!transfer->reply_position) {
        if ((transfer->reply_slot = inbox_acquire_reply_slot(inbox)) < 0)
            return NULL;
        transfer->reply_peer = peer;
        access->reply_slot = transfer->reply_slot;
        if (!(transfer->reply_position = inbox_push(inbox, access, NULL)))
            release_shared_lock(&inbox->reply_locks[transfer->reply_slot]);
        inbox_ring_doorbell(inbox, THREAD_LONG_SLEEP);
        return NULL;
    }
    bool has_reply = LOAD(inbox->head) >= transfer->reply_position;
    return has_reply ? inbox->replies[transfer->reply_slot] : NULL;
}

enum delivery_status transfer_from_responder(struct qp *qp, struct peer *peer, struct wqe *wqe,
                                             struct message *message)
{
    struct transfer *transfer = &qp->transfer;
    while (transfer->transferred_bytes < message->length) {
        struct fragment fragment = get_next_fragment(qp, peer, message);
        fragment.access.type = wqe->opcode == IBV_WR_RDMA_READ              ? ACCESS_READ
                               : wqe->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? ACCESS_FETCH_ADD
                                                                            : ACCESS_CMP_SWAP;
        fragment.access.operand = wqe->operand;
        fragment.access.swap = wqe->swap;
        if (fragment.mapped) {
            if (has_pending_writes(qp, peer))
                return DELIVERY_BLOCKED;
            perform_access(&fragment.access, fragment.mapped, fragment.local);
        } else {
            fragment.access.range.length = MIN(fragment.access.range.length, REPLY_BYTES);
            const char *reply = fetch_through_inbox(transfer, peer, &fragment.access);
            if (!reply)
                return DELIVERY_BLOCKED;
            memcpy(fragment.local, reply, fragment.access.range.length);
            release_shared_lock(&peer->node->inbox.reply_locks[transfer->reply_slot]);
            transfer->reply_position = 0;
        }
        transfer->transferred_bytes += fragment.access.range.length;
    }
    return DELIVERY_DONE;
}
