/*
 * Confirms the delivery of an iWARP stream. A send or write may complete once TCP has its payload
 * (RFC 5040), but a read is answered only after all earlier messages of its QP were placed. So a
 * message counts as complete when a later read completes, and tx_depth limits the unconfirmed ones.
 */
#include "poll.h"
#include "post.h"

/* Marks the wr_id of a read, whose slot count is the number of messages that it confirms. */
#define CONFIRMATION_FLAG (1ull << 63)

static bool is_read_due(const struct endpoint *e, const struct link *link, uint32_t message_count)
{
    const struct confirmation_spec *spec = &e->spec.confirmation;
    if (!message_count || link->confirmation_count == spec->depth)
        return false;
    return message_count >= spec->interval || link->posted == link->limit ||
           !link->confirmation_count;
}

static void post_read_if_due(struct endpoint *e, struct link *link)
{
    uint32_t message_count = (uint32_t)(link->posted - link->completed) - link->confirming_count;
    if (!is_read_due(e, link, message_count))
        return;
    struct ibv_sge sge = {e->spec.confirmation.address, 1, e->spec.confirmation.key};
    struct ibv_send_wr *bad_wr, wr = {
                                    .wr_id = make_wr_id(link, message_count) | CONFIRMATION_FLAG,
                                    .sg_list = &sge,
                                    .num_sge = 1,
                                    .opcode = IBV_WR_RDMA_READ,
                                    .send_flags = IBV_SEND_SIGNALED,
                                    .wr.rdma = {e->spec.remote.address, e->spec.remote.key},
                                };
    int error = ibv_post_send(link->qp, &wr, &bad_wr);
    if (error)
        return record_error(e, ERROR_POST_SEND, (uint64_t)error);
    link->confirmation_count++;
    link->confirming_count += message_count;
}

/* Returns the number of messages that the read confirms. */
static uint32_t complete_read(struct endpoint *e, uint64_t wr_id, completion_fn *on_completion)
{
    struct link *link = (struct link *)((char *)e->links + (uint32_t)wr_id);
    uint32_t message_count = (uint32_t)((wr_id & ~CONFIRMATION_FLAG) >> 32);
    for (uint32_t count = 1; e->spec.interval_ns && count <= message_count; count++)
        on_completion(e, link, count);
    link->completed += message_count;
    link->confirming_count -= message_count;
    link->confirmation_count--;
    return message_count;
}

uint32_t reap_confirmed_sends(struct endpoint *e, completion_fn *on_completion)
{
    struct ibv_wc batch[POLL_BATCH];
    uint32_t count, confirmed_count = 0;
    do {
        count = poll_batch(e, e->spec.send_cq, batch);
        for (const struct ibv_wc *wc = batch; wc < batch + count; wc++) {
            if (wc->status != IBV_WC_SUCCESS)
                return record_completion_error(e, ERROR_SEND_STATUS, wc), 0;
            if (wc->wr_id & CONFIRMATION_FLAG)
                confirmed_count += complete_read(e, wc->wr_id, on_completion);
        }
    } while (count == POLL_BATCH);
    e->result.sent.count += confirmed_count;
    for (struct link *link = e->links; link < e->links + e->spec.link_count; link++)
        post_read_if_due(e, link);
    return confirmed_count;
}
