/* Endpoint state changes that both the owner and a remote requester can make. */
#include "queues.h"

/* Makes `endpoint` unreachable and waits for any sender that holds its lock. */
void endpoint_deactivate(struct endpoint *endpoint)
{
    endpoint->number = 0;
    acquire_shared_lock(&endpoint->lock);
    release_shared_lock(&endpoint->lock);
}

/* Puts a QP in the error state and flushes its receives. The caller holds its lock. */
void endpoint_fail(struct peer *peer, struct endpoint *endpoint)
{
    endpoint->state = IBV_QPS_ERR;
    if (endpoint->srq && !endpoint->is_flushed)
        raise_async_event(peer, endpoint->port, endpoint->handle, IBV_EVENT_QP_LAST_WQE_REACHED);
    endpoint->is_flushed = true;
    for (endpoint->cached_tail = endpoint->tail; endpoint->head != endpoint->cached_tail;
         endpoint->head++) {
        struct completion flushed = {
            .wr_id = get_receive(peer->node, endpoint, endpoint->head)->wr_id,
            .freed_count = endpoint->freed_count,
            .qp_num = endpoint->number,
            .status = IBV_WC_WR_FLUSH_ERR,
            .opcode = IBV_WC_RECV,
        };
        cq_push_receive(peer, endpoint->cq, &flushed, true);
    }
}
