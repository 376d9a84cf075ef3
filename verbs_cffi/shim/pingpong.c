/* Both pingpong roles, specialised by how an endpoint detects the arrival of a message. */
#include "poll.h"
#include "post.h"

#include <string.h>

enum arrival_detection { BY_RECEIVE, BY_LAST_BYTE, BY_COMPLETION };

/* A reply after the timeout still counts, so these only determine when the next ping starts. */
#define INITIAL_PING_TIMEOUT_NS (50 * MILLISECOND)
#define MIN_PING_TIMEOUT_NS MILLISECOND

/* Never zero, and different for consecutive messages in one slot. */
INLINE uint8_t get_last_byte_tag(uint64_t index)
{
    return (uint8_t)(1 + index % 255);
}

INLINE struct link *get_link_after(struct endpoint *e, const struct link *link, uint32_t distance)
{
    uint32_t index = link->index + distance;
    return &e->links[index < e->spec.link_count ? index : index - e->spec.link_count];
}

/* ---- Sending ---- */

INLINE void tag_message(struct endpoint *e, struct link *link)
{
    const struct endpoint_spec *spec = &e->spec;
    uint8_t *message = spec->source.memory + (link->cursor->sge.addr - spec->source.address);
    if (spec->polls_last_byte)
        message[spec->size - 1] = get_last_byte_tag((uint64_t)link->posted);
    else if (spec->sequence_bytes)
        memcpy(message, &(uint32_t){htole32(link->sequence)}, spec->sequence_bytes);
}

INLINE void end_round(struct endpoint *e, uint64_t ticks)
{
    struct ping_state *ping = &e->ping;
    if (ping->is_round_open)
        histogram_record(&e->latency, timer_convert_to_ns(&e->timer, ticks - ping->posted_ticks));
    ping->is_round_open = false;
}

INLINE void begin_round(struct endpoint *e, uint64_t ticks)
{
    end_round(e, ticks);
    e->ping.posted_ticks = ticks;
    e->ping.posted_ns = e->spec.sequence_bytes ? get_time_ns() : 0;
    e->ping.is_round_open = true;
}

INLINE bool try_post_message(struct endpoint *e, struct link *link, bool is_ping)
{
    if (unlikely(link->posted - link->completed >= e->spec.tx_depth))
        return false;
    if (unlikely(e->spec.opcode == IBV_WR_ATOMIC_CMP_AND_SWP))
        prepare_swaps(e, link, 1);
    else if (!is_fetch(e->spec.opcode))
        tag_message(e, link);
    /* Read before posting. If read after, an interrupt between the two would shorten the round. */
    uint64_t ticks = is_ping ? timer_read_ticks(&e->timer) : 0;
    int error = e->mlx5_path ? post_requests(e, link, 1, false, MLX5DV_VARIANT(AT_RUN_TIME))
                             : post_requests(e, link, 1, false, GENERIC_VARIANT);
    if (unlikely(error))
        record_error(e, ERROR_POST_SEND, (uint64_t)error);
    link->posted++;
    if (is_ping)
        begin_round(e, ticks);
    return true;
}

INLINE void post_or_defer(struct endpoint *e, struct link *link, bool is_ping)
{
    if (unlikely(link->deferred_count || !try_post_message(e, link, is_ping))) {
        link->deferred_count++;
        e->deferred_count++;
    }
}

/* Reaps send completions and posts deferred messages. Returns the number of slots freed. */
static uint32_t process_sends(struct endpoint *e, bool is_ping)
{
    uint32_t freed_count = reap_sends(e, NULL);
    for (struct link *link = e->links; e->deferred_count && link < e->links + e->spec.link_count;
         link++)
        for (; link->deferred_count && try_post_message(e, link, is_ping); link->deferred_count--)
            e->deferred_count--;
    return freed_count;
}

/* Returns whether no deferred or signalled send is outstanding, so that the loop can exit. */
bool are_sends_complete(struct endpoint *e)
{
    process_sends(e, e->spec.roles & ROLE_PING);
    for (const struct link *link = e->links; link < e->links + e->spec.link_count; link++)
        if (link->deferred_count || link->posted - link->completed > link->unsignalled)
            return false;
    return true;
}

/* ---- Ping role ---- */

INLINE void start_next_ping(struct endpoint *e, struct link *link)
{
    struct ping_state *ping = &e->ping;
    if (ping->started == ping->limit || link->posted + link->deferred_count >= link->limit)
        return;
    ping->started++;
    ping->link = link;
    link->sequence = ++ping->sequence;
    post_or_defer(e, link, true);
}

static void end_last_round(struct endpoint *e)
{
    end_round(e, timer_read_ticks(&e->timer));
    e->result.sent.last_ns = get_time_ns();
}

INLINE void advance_round(struct endpoint *e, struct link *link)
{
    if (unlikely(++e->result.sent.count == e->ping.limit))
        end_last_round(e);
    else
        start_next_ping(e, get_link_after(e, link, e->spec.in_flight));
}

static bool is_same_sequence(const struct endpoint *e, uint32_t a, uint32_t b)
{
    return !((a ^ b) << (32 - 8 * e->spec.sequence_bytes));
}

/* Returns whether `sequence` is the current ping's. A late reply reverts its ping's loss count. */
static bool match_reply(struct endpoint *e, uint32_t sequence)
{
    struct ping_state *ping = &e->ping;
    struct overdue_ping *overdue = &ping->overdue[sequence % PING_HISTORY];
    if (ping->is_round_open && !e->deferred_count && is_same_sequence(e, sequence, ping->sequence))
        return true;
    if (overdue->sent_ns && is_same_sequence(e, sequence, overdue->sequence)) {
        histogram_record(&e->latency, get_time_ns() - overdue->sent_ns);
        e->result.lost_rounds--;
        overdue->sent_ns = 0;
    }
    return false;
}

static uint64_t get_ping_timeout_ns(const struct endpoint *e)
{
    uint64_t mean_ns = e->latency.count ? e->latency.sum / e->latency.count : e->ping.mean_round_ns;
    return mean_ns ? MAX(MIN_PING_TIMEOUT_NS, 4 * mean_ns) : INITIAL_PING_TIMEOUT_NS;
}

static void mark_ping_lost(struct endpoint *e)
{
    struct ping_state *ping = &e->ping;
    ping->overdue[ping->sequence % PING_HISTORY] =
        (struct overdue_ping){ping->sequence, ping->posted_ns};
    e->result.lost_rounds++;
    ping->is_round_open = false;
    e->idle_ns = 0;
    advance_round(e, ping->link);
}

/* Queries the peer, because a descheduled peer is otherwise indistinguishable from a lost ping. */
static bool confirm_ping_loss(struct endpoint *e, uint64_t now)
{
    /* Polls once more: the reply may have arrived just before the control message. */
    if (e->control.remote.credit >= e->ping.started)
        return !e->initiator_step(e);
    e->control.local.sent = e->ping.started;
    control_retransmit(e, now);
    return false;
}

/* Posts no ping after the current round, until ping_resume. */
void ping_pause(struct endpoint *e)
{
    if (e->ping.started < e->ping.limit) {
        e->ping.limit = e->ping.started;
        e->ping.is_pausing = true;
    }
}

void ping_resume(struct endpoint *e)
{
    e->ping.limit = e->repeat.message_count;
    e->ping.is_pausing = false;
    start_next_ping(e, get_link_after(e, e->ping.link, e->spec.in_flight));
}

/* Ends a timed run after the current round. */
void ping_stop(struct endpoint *e)
{
    e->ping.limit = e->ping.started;
    e->ping.is_pausing = false;
}

void ping_tick(struct endpoint *e, uint64_t now)
{
    struct ping_state *ping = &e->ping;
    if (e->result.sent.count == ping->limit) {
        if (are_sends_complete(e) && (!e->result.lost_rounds || e->idle_ns > DRAIN_TIMEOUT_NS))
            e->initiator_step = NULL;
        return;
    }
    if (e->idle_ns > MIN_PING_TIMEOUT_NS && !is_fetch(e->spec.opcode))
        process_sends(e, true); /* the ping itself may have failed */
    if (!e->spec.sequence_bytes || !ping->is_round_open || e->deferred_count)
        return;
    if (now > ping->posted_ns + get_ping_timeout_ns(e) && e->idle_ns >= MIN_PING_TIMEOUT_NS &&
        are_sends_complete(e) && confirm_ping_loss(e, now))
        mark_ping_lost(e);
}

/* Reports to the ping endpoint which pings will receive no further reply. */
void echo_tick(struct endpoint *e)
{
    struct control *control = &e->control;
    if (control->remote.sent > control->local.credit && !e->responder_step(e) &&
        are_sends_complete(e)) {
        control->local.credit = control->remote.sent;
        control_send_message(e, false);
    }
}

/* ---- Arrivals ---- */

/*
 * Without a control channel, the echo role replies to a fixed count, although rdma-core's
 * ibv_srq_pingpong client sends more. Timing starts at the last initial ping, which excludes the
 * peer's setup.
 */
INLINE bool admit_ping(struct endpoint *e)
{
    struct meter *meter = &e->result.received;
    if (unlikely(meter->count + 1 == e->spec.in_flight)) {
        meter->first_ns = get_time_ns();
        meter->first_count = e->spec.in_flight;
    }
    if (unlikely(meter->count + 1 == e->expected_count))
        meter->last_ns = get_time_ns();
    return meter->count < e->expected_count;
}

INLINE void handle_arrival(struct endpoint *e, struct link *link, uint64_t slot, bool is_ping)
{
    uint32_t sequence = 0;
    if (!is_ping && !e->spec.control.cq && !admit_ping(e))
        return;
    if (e->spec.sequence_bytes)
        memcpy(&sequence, get_payload(e, &e->spec.sink, slot), e->spec.sequence_bytes);
    if (unlikely(e->spec.verify_every))
        verify_message(e, slot);
    if (!is_ping) {
        link->sequence = le32toh(sequence);
        post_or_defer(e, link, false);
    } else if (!e->spec.sequence_bytes || match_reply(e, le32toh(sequence))) {
        advance_round(e, link);
    }
    e->result.received.count++;
}

/* Messages usually use the links round-robin, so the search starts at the next expected link. */
INLINE struct link *find_link(struct endpoint *e, const struct ibv_wc *wc)
{
    if (!e->spec.srq || e->spec.link_count == 1)
        return &e->links[get_receive(wc)->queue - e->queues];
    struct link *link = &e->links[e->result.received.count % e->spec.link_count];
    for (uint32_t attempt = 0; attempt < e->spec.link_count;
         attempt++, link = get_link_after(e, link, 1))
        if (e->spec.links[link->index].receive_qp->qp_num == wc->qp_num)
            break;
    return link;
}

INLINE uint32_t poll_receives(struct endpoint *e, bool is_ping)
{
    struct ibv_wc batch[POLL_BATCH];
    uint32_t count = poll_batch(e, e->spec.receive_cq, batch);
    /* With spare receives, the repost can be deferred until the reply is posted. */
    bool has_spare_receives = e->spec.rx_depth >= 2 * e->spec.link_count;
    for (uint32_t i = 0; i < count; i++) {
        int64_t slot = accept_receive(e, &batch[i]);
        if (unlikely(slot < 0))
            return 0;
        if (!has_spare_receives)
            repost_receives(e, &batch[i], 1);
        handle_arrival(e, find_link(e, &batch[i]), (uint64_t)slot, is_ping);
    }
    if (has_spare_receives)
        repost_receives(e, batch, count);
    return count;
}

INLINE uint32_t poll_last_byte(struct endpoint *e, bool is_ping)
{
    struct link *link = e->awaited_link;
    uint8_t *last_byte = get_payload(e, &e->spec.sink, link->awaited_slot) + e->spec.size - 1;
    if (__atomic_load_n(last_byte, __ATOMIC_ACQUIRE) != get_last_byte_tag(link->awaited_index))
        return 0;
    handle_arrival(e, link, link->awaited_slot, is_ping);
    e->filled_slots[link->awaited_slot] = true;
    link->awaited_slot = get_slot(&e->spec.sink, link->index, ++link->awaited_index);
    e->awaited_link = get_link_after(e, link, 1);
    return 1;
}

INLINE uint32_t poll_fetch_completion(struct endpoint *e)
{
    if (!reap_sends(e, e->spec.verify_every ? verify_fetched : NULL))
        return 0;
    advance_round(e, e->ping.link);
    return 1;
}

INLINE uint32_t step_pingpong(struct endpoint *e, enum arrival_detection detection, bool is_ping)
{
    if (detection == BY_COMPLETION)
        return poll_fetch_completion(e);
    uint32_t arrival_count =
        detection == BY_RECEIVE ? poll_receives(e, is_ping) : poll_last_byte(e, is_ping);
    /*
     * Last-byte polling always polls the send CQ, since a software device may need that to make
     * progress. So does event mode: on mlx5, a completion left in a CQ raises events repeatedly.
     */
    if (detection == BY_LAST_BYTE || arrival_count || e->deferred_count || e->uses_events)
        return arrival_count + (process_sends(e, is_ping) && !arrival_count);
    return 0;
}

#define DEFINE_STEP(name, detection, is_ping)                                                      \
    static uint32_t name(struct endpoint *e)                                                       \
    {                                                                                              \
        return step_pingpong(e, detection, is_ping);                                               \
    }

DEFINE_STEP(ping_by_receive, BY_RECEIVE, true)
DEFINE_STEP(ping_by_last_byte, BY_LAST_BYTE, true)
DEFINE_STEP(ping_by_completion, BY_COMPLETION, true)
DEFINE_STEP(echo_by_receive, BY_RECEIVE, false)
DEFINE_STEP(echo_by_last_byte, BY_LAST_BYTE, false)

step_fn *ping_start(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    uint64_t round_count = e->repeat.message_count;
    e->ping = (struct ping_state){
        .limit = round_count, .sequence = e->ping.sequence, .mean_round_ns = e->ping.mean_round_ns};
    for (uint32_t i = 0; i < spec->link_count; i++)
        e->links[i].limit = (int64_t)MIN((round_count - 1) / spec->link_count + 1, INT64_MAX);
    timer_calibrate(&e->timer);
    if (is_fetch(spec->opcode))
        return ping_by_completion;
    return spec->polls_last_byte ? ping_by_last_byte : ping_by_receive;
}

/* Separate from ping_start, so that timing starts after the setup and before the first post. */
void post_initial_pings(struct endpoint *e)
{
    for (uint32_t i = 0; i < e->spec.in_flight; i++)
        start_next_ping(e, &e->links[i]);
}

step_fn *echo_start(struct endpoint *e)
{
    return e->spec.polls_last_byte ? echo_by_last_byte : echo_by_receive;
}
