/* The receiver of a stream: validates and counts messages, and grants credit. */
#include "poll.h"

/* Idle time after which messages that the peer reports as sent are credited as lost. */
#define LOSS_TIMEOUT_NS (250 * MICROSECOND)

static uint32_t count_links_per_queue(const struct endpoint *e)
{
    return e->spec.link_count / e->queue_count;
}

/* Sends the credit to the peer once it has grown by `min_increment`. */
static void grant_credit(struct endpoint *e, uint64_t min_increment)
{
    uint64_t min_accounted = NEVER;
    for (uint32_t i = 0; i < e->queue_count; i++)
        min_accounted = MIN(min_accounted, e->queues[i].accounted);
    uint64_t credit = min_accounted / count_links_per_queue(e);
    if (credit >= e->control.local.credit + min_increment) {
        e->control.local.credit = credit;
        control_send_message(e, false);
    }
}

uint32_t receive_step(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    struct ibv_wc batch[POLL_BATCH];
    uint32_t count = poll_batch(e, spec->receive_cq, batch);
    if (!count)
        return 0;
    for (uint32_t i = 0; i < count; i++) {
        int64_t slot = accept_receive(e, &batch[i]);
        if (unlikely(slot < 0))
            return 0;
        if (unlikely(spec->verify_every))
            verify_message(e, (uint64_t)slot);
    }
    repost_receives(e, batch, count);
    e->result.received.count += count;
    if (spec->credit_window) /* often enough that the window always reopens by post_list */
        grant_credit(e,
                     MIN(spec->credit_window / 4 + 1, spec->credit_window - spec->post_list + 1));
    return count;
}

/* Credits lost messages. They consume no receive, so each would shrink the window permanently. */
void receive_tick(struct endpoint *e)
{
    if (!e->spec.credit_window || e->spec.is_reliable || e->idle_ns < LOSS_TIMEOUT_NS)
        return;
    uint64_t sent = e->control.remote.sent * count_links_per_queue(e);
    if (receive_step(e))
        return;
    for (uint32_t i = 0; i < e->queue_count; i++)
        e->queues[i].accounted = MAX(e->queues[i].accounted, sent);
    grant_credit(e, 1);
}
