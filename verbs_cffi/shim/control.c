/*
 * The control channel between two active endpoints. It is unreliable if the case's transport is: on
 * a lossy link, RC's retransmission timer would stall the credits and distort the measurement.
 */
#include "endpoint.h"

#include <endian.h>

enum {
    MESSAGE_STRIDE = 128,
    MESSAGE_OFFSET = 64,
    MESSAGE_WORDS = sizeof(struct control_message) / sizeof(uint64_t)
};

_Static_assert(2 * CONTROL_DEPTH * MESSAGE_STRIDE == CONTROL_BYTES, "one slot per work request");

#define MAX_RETRANSMIT_NS (4 * MILLISECOND)

/* Slots below CONTROL_DEPTH are receive buffers; the rest are send buffers. */
static uint64_t *get_message_words(const struct endpoint *e, uint64_t slot)
{
    return (uint64_t *)(e->spec.control.buffer.memory + slot * MESSAGE_STRIDE + MESSAGE_OFFSET);
}

static struct ibv_sge make_message_sge(const struct endpoint *e, uint64_t slot,
                                       uint32_t header_bytes)
{
    const struct slot_ring *buffer = &e->spec.control.buffer;
    return (struct ibv_sge){buffer->address + slot * MESSAGE_STRIDE + MESSAGE_OFFSET - header_bytes,
                            sizeof(struct control_message) + header_bytes, buffer->key};
}

/* Converts between host and network byte order, in either direction. */
static void swap_message_bytes(uint64_t *target, const uint64_t *source)
{
    for (int i = 0; i < MESSAGE_WORDS; i++)
        target[i] = htobe64(source[i]);
}

static void post_control_receive(struct endpoint *e, uint64_t slot)
{
    struct ibv_sge sge = make_message_sge(e, slot, e->spec.header_bytes);
    struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *bad_wr;
    int error = ibv_post_recv(e->spec.control.link.receive_qp, &wr, &bad_wr);
    if (error)
        record_error(e, ERROR_POST_RECEIVE, (uint64_t)error);
}

void control_post_receives(struct endpoint *e)
{
    for (uint64_t slot = 0; slot < CONTROL_DEPTH; slot++)
        post_control_receive(e, slot);
}

void control_send_message(struct endpoint *e, bool needs_reply)
{
    struct control *control = &e->control;
    control->local.needs_reply |= needs_reply;
    control->is_send_pending = control->posted_count - control->completed_count == CONTROL_DEPTH;
    if (control->is_send_pending)
        return;
    uint64_t slot = CONTROL_DEPTH + control->posted_count++ % CONTROL_DEPTH;
    swap_message_bytes(get_message_words(e, slot), (const uint64_t *)&control->local);
    control->local.needs_reply = false;
    struct ibv_sge sge = make_message_sge(e, slot, 0);
    struct ibv_send_wr *bad_wr, wr = {.wr_id = slot,
                                      .sg_list = &sge,
                                      .num_sge = 1,
                                      .opcode = IBV_WR_SEND,
                                      .send_flags = IBV_SEND_SIGNALED};
    set_request_destination(&wr, &e->spec.control.link, e->spec.qkey);
    int error = ibv_post_send(e->spec.control.link.send_qp, &wr, &bad_wr);
    if (error)
        record_error(e, ERROR_POST_SEND, (uint64_t)error);
}

/* On an unreliable transport, retransmits with exponential backoff (250 us to 4 ms). */
void control_retransmit(struct endpoint *e, uint64_t now)
{
    struct control *control = &e->control;
    if (e->spec.is_reliable)
        return;
    if (e->progress_ns > control->requested_ns)
        control->retransmit_ns = 0;
    if (now >= control->requested_ns + control->retransmit_ns) {
        control->requested_ns = now;
        control->retransmit_ns =
            MIN(MAX(2 * control->retransmit_ns, MIN_RETRANSMIT_NS), MAX_RETRANSMIT_NS);
        control_send_message(e, true);
    }
}

static void handle_message(struct endpoint *e, const struct control_message *message)
{
    struct control *control = &e->control;
    if (message->run_number != e->repeat.run_number)
        return;
    control->is_peer_ready = true;
    control->is_send_pending |= message->needs_reply;
    control->remote.sent = MAX(control->remote.sent, message->sent);
    control->remote.credit = MAX(control->remote.credit, message->credit);
    control->remote.has_total |= message->has_total;
    if (message->total != NEVER && !control->local.has_total) {
        e->expected_count = message->total;
        e->idle_ns = 0;
        control->local.has_total = true;
    }
}

void control_poll_messages(struct endpoint *e)
{
    struct ibv_wc batch[2 * CONTROL_DEPTH];
    int count = ibv_poll_cq(e->spec.control.cq, 2 * CONTROL_DEPTH, batch);
    if (count < 0)
        return record_error(e, ERROR_POLL, (uint64_t)-count);
    for (const struct ibv_wc *wc = batch; wc < batch + count; wc++) {
        bool is_receive = wc->wr_id < CONTROL_DEPTH;
        if (wc->status != IBV_WC_SUCCESS)
            return record_completion_error(e, is_receive ? ERROR_RECEIVE_STATUS : ERROR_SEND_STATUS,
                                           wc);
        if (is_receive) {
            struct control_message message;
            swap_message_bytes((uint64_t *)&message, get_message_words(e, wc->wr_id));
            handle_message(e, &message);
            post_control_receive(e, wc->wr_id);
        } else {
            e->control.completed_count++;
        }
    }
    if (e->control.is_send_pending)
        control_send_message(e, false);
}

void control_begin_repeat(struct endpoint *e)
{
    e->control = (struct control){
        .local = {.run_number = e->repeat.run_number, .total = NEVER},
        .posted_count = e->control.posted_count,
        .completed_count = e->control.completed_count,
        .requested_ns = e->progress_ns,
        .retransmit_ns = MIN_RETRANSMIT_NS,
    };
    if (e->spec.control.is_initiator)
        control_send_message(e, true);
}
