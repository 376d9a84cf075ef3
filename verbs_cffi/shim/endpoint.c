/* Endpoint lifecycle, and the stages of a repeat: handshake, run, final count exchange. */
#include "poll.h"

#include <stdlib.h>
#include <string.h>

/* How long an unreliable endpoint retransmits the final count without an acknowledgement. */
#define FINAL_COUNT_TIMEOUT_NS (200 * MILLISECOND)

void record_error(struct endpoint *e, enum error_code code, uint64_t detail)
{
    if (!e->result.error) { /* keep the first error, which is the root cause */
        e->result.error = code;
        e->result.error_detail = detail;
    }
    e->initiator_step = e->responder_step = NULL;
}

void record_completion_error(struct endpoint *e, enum error_code code, const struct ibv_wc *wc)
{
    if (!e->result.error)
        e->result.vendor_error = wc->vendor_err;
    record_error(e, code, wc->status);
}

static bool has_control(const struct endpoint *e)
{
    return e->spec.control.cq;
}

static bool build_links(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    e->links = calloc(spec->link_count, sizeof *e->links);
    e->filled_slots = calloc(spec->link_count, MAX(spec->sink.slot_count, 1));
    if (!e->links || !e->filled_slots)
        return false;
    for (uint32_t i = 0; i < spec->link_count; i++)
        e->links[i].index = i;
    return (!spec->send_cq || build_requests(e)) && (!spec->rx_depth || build_receives(e));
}

/* `spec->links` must outlive the endpoint. Returns NULL if an allocation fails. */
struct endpoint *endpoint_create(const struct endpoint_spec *spec)
{
    struct endpoint *e = calloc(1, sizeof *e);
    if (!e)
        return NULL;
    e->spec = *spec;
    if (spec->roles & ROLE_PING)
        timer_init(&e->timer);
    e->report = malloc(sizeof *e->report);
    e->poll_override = spec->timestamp_cq ? poll_with_timestamps : NULL;
    if (e->report && build_links(e) && (!spec->uses_mlx5dv || mlx5_path_open(e)))
        return e;
    endpoint_destroy(e);
    return NULL;
}

void endpoint_destroy(struct endpoint *e)
{
    for (uint32_t i = 0; e->links && i < e->spec.link_count; i++)
        free(e->links[i].ring);
    mlx5_path_close(e);
    free(e->links);
    free(e->filled_slots);
    free(e->completion_flags);
    free(e->dc_qps);
    free(e->queues);
    free(e->receives);
    free(e->report);
    free(e);
}

void endpoint_share_send_queues(struct endpoint **members, uint32_t member_count)
{
    for (uint64_t i = 0; i < member_count; i++) {
        members[i]->send_group = members;
        members[i]->wr_id_tag = i << GROUP_INDEX_SHIFT;
    }
}

struct repeat_result *endpoint_get_result(struct endpoint *e)
{
    return &e->result;
}

struct histogram *endpoint_get_gaps(struct endpoint *e)
{
    return &e->gaps;
}

uint64_t endpoint_get_posted_count(const struct endpoint *e, uint32_t link_index)
{
    return (uint64_t)e->links[link_index].posted;
}

uint8_t *endpoint_get_filled_slots(struct endpoint *e)
{
    return e->filled_slots;
}

void endpoint_request_stop(struct endpoint *e)
{
    e->is_stop_requested = true;
}

void endpoint_post_receives(struct endpoint *e)
{
    for (uint64_t i = 0; i < e->queue_count; i++)
        post_receive_chain(e, &e->receives[i * e->spec.rx_depth]);
    if (has_control(e))
        control_post_receives(e);
}

static void reset_slots(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    uint64_t slot_count = (uint64_t)spec->link_count * spec->sink.slot_count;
    memset(e->filled_slots, 0, slot_count);
    for (uint64_t slot = 0; spec->polls_last_byte && slot < slot_count; slot++)
        get_payload(e, &spec->sink, slot)[spec->size - 1] = 0;
    for (struct link *link = e->links; link < e->links + spec->link_count; link++) {
        link->completed -= link->posted;
        link->posted = 0;
        link->cursor = link->ring;
        link->awaited_index = 0;
        link->awaited_slot = (uint64_t)link->index * spec->sink.slot_count;
    }
    e->awaited_link = e->links;
    for (uint32_t i = 0; i < e->queue_count; i++)
        e->queues[i].accounted = 0;
}

void endpoint_begin_repeat(struct endpoint *e, const struct repeat_spec *repeat)
{
    e->repeat = *repeat;
    e->repeat.message_count = repeat->message_count ? repeat->message_count : NEVER;
    e->expected_count = has_control(e) ? NEVER : e->repeat.message_count;
    e->stage = STAGE_HANDSHAKE;
    e->is_stopping = false;
    e->progress = e->seen_receive_count = e->idle_ns = e->last_timestamp = 0;
    e->progress_ns = get_time_ns();
    e->wake_ns = NEVER;
    e->result.sent = e->result.received = (struct meter){0};
    e->result.lost_rounds = 0;
    histogram_clear(&e->latency);
    histogram_clear(&e->gaps);
    report_begin(e);
    reset_slots(e);
    if (has_control(e))
        control_begin_repeat(e);
}

static void start_roles(struct endpoint *e, const struct tick *tick)
{
    unsigned roles = e->spec.roles;
    e->stage = STAGE_RUNNING;
    if (roles & ROLE_RECEIVE)
        e->responder_step = receive_step;
    if (roles & ROLE_ECHO)
        e->responder_step = echo_start(e);
    if (roles & (ROLE_SEND | ROLE_COPY))
        e->initiator_step = send_start(e);
    if (roles & ROLE_PING)
        e->initiator_step = ping_start(e);
    e->started_ns = e->progress_ns = e->result.sent.first_ns = get_time_ns();
    e->stop_ns = e->started_ns + (e->repeat.duration_ns ? e->repeat.duration_ns : NEVER / 2);
    sampler_start(e, tick);
    if (roles & ROLE_PING)
        post_initial_pings(e);
}

static void tick_handshake(struct endpoint *e, const struct tick *tick)
{
    if (!has_control(e) || e->control.is_peer_ready)
        start_roles(e, tick);
    else if (e->spec.control.is_initiator)
        control_retransmit(e, tick->now);
}

static void record_progress(struct endpoint *e, const struct tick *tick)
{
    struct repeat_result *result = &e->result;
    uint64_t progress = result->sent.count - result->lost_rounds + result->received.count;
    if (progress != e->progress)
        e->progress_ns = tick->now;
    e->progress = progress;
    uint64_t polled_ns = MIN(tick->now - tick->previous_ns, MAX_TICK_GAP_NS);
    e->idle_ns = result->received.count != e->seen_receive_count ? 0 : e->idle_ns + polled_ns;
    e->seen_receive_count = result->received.count;
}

static void tick_initiator(struct endpoint *e, uint64_t now)
{
    bool is_ping = e->spec.roles & ROLE_PING;
    if (!e->is_stopping && (now >= e->stop_ns || e->is_stop_requested)) {
        e->is_stopping = true;
        (is_ping ? ping_stop : send_stop)(e);
    }
    (is_ping ? ping_tick : send_tick)(e, now);
}

static void tick_responder(struct endpoint *e)
{
    bool is_echo = e->spec.roles & ROLE_ECHO;
    (is_echo ? echo_tick : receive_tick)(e);
    uint64_t received = e->result.received.count;
    if (received > e->expected_count)
        return record_error(e, ERROR_EXTRA_MESSAGES, e->expected_count);
    /* The ping endpoint has already waited DRAIN_TIMEOUT_NS for late messages. */
    bool is_remainder_lost = !e->spec.is_reliable && e->expected_count != NEVER && has_control(e) &&
                             (is_echo || e->idle_ns > DRAIN_TIMEOUT_NS);
    if ((received == e->expected_count || is_remainder_lost) && (!is_echo || are_sends_complete(e)))
        e->responder_step = NULL;
}

/*
 * A bidirectional one-sided stream needs no final count, and the peer may have exited its loop. The
 * peer only needs our handshake: a reliable transport guarantees its delivery, and otherwise the
 * peer's own final count confirms it.
 */
static bool can_skip_final_count(const struct endpoint *e)
{
    return e->spec.roles == ROLE_SEND && !uses_receives(e->spec.opcode) &&
           (e->spec.is_reliable || e->control.local.has_total);
}

/* Sends the final message count. Returns true once it is acknowledged, timed out or not needed. */
static bool exchange_final_count(struct endpoint *e, uint64_t now)
{
    struct control *control = &e->control;
    if (!has_control(e) || !(e->spec.roles & (ROLE_SEND | ROLE_PING)) || can_skip_final_count(e))
        return true;
    if (control->local.total == NEVER) {
        control->local.total = e->result.sent.count;
        control->total_sent_ns = control->requested_ns = e->progress_ns = now;
        control->retransmit_ns = MIN_RETRANSMIT_NS;
        control_send_message(e, true);
    }
    if (control->remote.has_total ||
        (!e->spec.is_reliable && now > control->total_sent_ns + FINAL_COUNT_TIMEOUT_NS))
        return true;
    control_retransmit(e, now);
    return false;
}

/* The peer may be waiting for the last control message, so its send must complete. */
static bool are_control_sends_complete(const struct endpoint *e)
{
    return !e->control.is_send_pending && e->control.posted_count == e->control.completed_count;
}

bool endpoint_tick(struct endpoint *e, const struct tick *tick)
{
    uint64_t now = tick->now;
    bool was_in_handshake = e->stage == STAGE_HANDSHAKE, was_stopping = e->is_stopping;
    uint64_t credit = e->control.remote.credit;
    if (has_control(e))
        control_poll_messages(e);
    if (e->stage == STAGE_HANDSHAKE) {
        tick_handshake(e, tick);
    } else {
        record_progress(e, tick);
        sampler_tick(e, tick);
        if (e->initiator_step)
            tick_initiator(e, now);
        if (e->responder_step)
            tick_responder(e);
        if (!e->initiator_step && !e->result.error && exchange_final_count(e, now) &&
            !e->responder_step && are_control_sends_complete(e)) {
            e->stage = STAGE_FINISHED;
            sampler_finish(e);
        }
    }
    if (e->stage != STAGE_FINISHED && now > e->progress_ns + e->spec.timeout_ns)
        record_error(
            e, e->stage == STAGE_HANDSHAKE ? ERROR_HANDSHAKE_TIMEOUT : ERROR_PROGRESS_TIMEOUT, 0);
    return (was_in_handshake && e->stage != STAGE_HANDSHAKE) || was_stopping != e->is_stopping ||
           credit != e->control.remote.credit;
}
