/*
 * Divides continuous traffic into samples. It runs only in a tick, so it costs nothing per message.
 *
 * A sample ends at a completion that left no backlog in the CQ. A boundary set by time alone would
 * be off by a batch of completions, and one inside a backlog would move messages into the next
 * sample, whose rate could then exceed the link's.
 */
#include "endpoint.h"

/* A pause delayed no traffic if the thread finds no completion within this time after it. */
#define PAUSE_EFFECT_NS (250 * MICROSECOND)
/* Bounds the wait for an offered load to return to its schedule, as a multiple of the pause. */
#define MAX_RECOVERY_FACTOR 10

/* An unreliable stream is counted where it arrives. */
static bool counts_receives(const struct endpoint *e)
{
    unsigned roles = e->spec.roles;
    return !(roles & (ROLE_SEND | ROLE_PING | ROLE_COPY)) ||
           (roles & ROLE_RECEIVE && !e->spec.is_reliable);
}

static uint64_t get_count(const struct endpoint *e)
{
    return counts_receives(e) ? e->result.received.count : e->result.sent.count;
}

static bool is_traffic_complete(const struct endpoint *e)
{
    if (counts_receives(e))
        return e->expected_count != NEVER && e->spec.roles & ROLE_RECEIVE && !e->spec.is_reliable;
    if (e->spec.roles & ROLE_PING)
        return e->result.sent.count == e->ping.limit && !e->ping.is_pausing;
    return !e->initiator_step;
}

/* Returns the messages of an offered load that are due but not complete. */
static double get_schedule_backlog(const struct endpoint *e, uint64_t now)
{
    if (!e->spec.interval_ns)
        return 0;
    return (double)(now - e->started_ns) / e->spec.interval_ns - (double)get_count(e);
}

static bool is_behind_schedule(const struct endpoint *e, uint64_t now)
{
    double tolerance = (double)e->spec.link_count * MAX(e->spec.post_list, e->spec.cq_mod);
    return now < e->sampler.recovery_deadline_ns &&
           get_schedule_backlog(e, now) > e->sampler.schedule_backlog + tolerance;
}

static void open_sample(struct endpoint *e, uint64_t start_ns)
{
    struct sampler *sampler = &e->sampler;
    /* The effect of a pause can outlast a sample; 1 ns marks the next one as affected too. */
    bool is_recovering = is_behind_schedule(e, start_ns) && sampler->sample.off_cpu_ns;
    if (!is_recovering)
        sampler->schedule_backlog = get_schedule_backlog(e, MAX(start_ns, e->started_ns));
    sampler->sample = (struct sample){.start_ns = start_ns, .off_cpu_ns = is_recovering};
    sampler->backlog_end_count = NEVER;
}

static void close_sample(struct endpoint *e, uint64_t end_ns)
{
    struct sampler *sampler = &e->sampler;
    struct sample *sample = &sampler->sample;
    sample->end_ns = MAX(end_ns, sample->start_ns);
    sample->count = get_count(e) - sampler->reported_count;
    sample->lost = (int64_t)(e->result.lost_rounds - sampler->reported_lost);
    sampler->reported_count += sample->count;
    sampler->reported_lost = e->result.lost_rounds;
    if (e->latency.count)
        e->ping.mean_round_ns = e->latency.sum / e->latency.count;
    report_append_sample(e, sample);
    histogram_clear(&e->latency);
    histogram_clear(&e->gaps);
}

static void rotate_sample(struct endpoint *e, uint64_t boundary_ns)
{
    close_sample(e, boundary_ns);
    open_sample(e, boundary_ns);
}

void sampler_start(struct endpoint *e, const struct tick *tick)
{
    /* Messages may have arrived since the previous tick, which found the peer not ready. */
    uint64_t start_ns = counts_receives(e) ? tick->previous_ns : e->started_ns;
    e->sampler = (struct sampler){.progress_ns = e->started_ns, .is_active = e->repeat.sample_ns};
    open_sample(e, start_ns);
    if (counts_receives(e) && !e->spec.is_reliable)
        e->sampler.sample.off_cpu_ns = tick->off_cpu_ns;
}

/* Charges the thread's last pause to the sample, once a completion shows that work was waiting. */
static void track_pause(struct sampler *sampler, const struct tick *tick, bool has_progress)
{
    if (tick->previous_ns > sampler->pause.now + PAUSE_EFFECT_NS)
        sampler->pause.off_cpu_ns = sampler->excused_ns = 0;
    if (tick->off_cpu_ns) {
        /* The loop yields throughout a stall. Only the first and last yield can delay traffic. */
        uint64_t earlier_ns = sampler->excused_ns;
        if (!tick->has_yielded || !earlier_ns)
            sampler->excused_ns += tick->off_cpu_ns;
        sampler->pause = *tick;
        sampler->pause.off_cpu_ns += earlier_ns;
    }
    uint64_t pause_ns = sampler->pause.off_cpu_ns;
    if (!pause_ns || !has_progress)
        return;
    *(sampler->pause.has_yielded ? &sampler->sample.yielded_ns : &sampler->sample.off_cpu_ns) +=
        pause_ns;
    sampler->recovery_deadline_ns =
        MAX(sampler->recovery_deadline_ns, tick->now + MAX_RECOVERY_FACTOR * pause_ns);
    sampler->backlog_end_count = sampler->caught_up_ns = NEVER;
    sampler->pause.off_cpu_ns = sampler->excused_ns = 0;
}

/* Closes the sample between two rounds, so that no round's latency includes this work. */
static void tick_pingpong(struct endpoint *e, bool is_due)
{
    if (e->ping.is_pausing && e->result.sent.count == e->ping.limit) {
        close_sample(e, e->result.sent.last_ns);
        uint64_t now = e->sampler.progress_ns = get_time_ns();
        e->stop_ns += now - e->result.sent.last_ns;
        open_sample(e, now);
        ping_resume(e);
    } else if (is_due) {
        ping_pause(e);
    }
}

/*
 * No backlog remains after an empty tick, or after a whole queue of further completions. The last
 * completion of a backlog was polled late, so it is no boundary either.
 */
static void tick_stream(struct endpoint *e, uint64_t now, uint64_t due_ns, bool has_progress)
{
    struct sampler *sampler = &e->sampler;
    if (!has_progress)
        sampler->caught_up_ns = MIN(sampler->caught_up_ns, now);
    if (sampler->progress_ns < due_ns)
        return;
    uint64_t count = get_count(e);
    uint64_t depth = counts_receives(e) ? e->spec.rx_depth : e->spec.tx_depth;
    sampler->backlog_end_count =
        MIN(sampler->backlog_end_count, count + depth * e->spec.link_count);
    bool is_prompt = !has_progress && sampler->progress_ns > sampler->caught_up_ns;
    if (is_prompt || (has_progress && count >= sampler->backlog_end_count))
        rotate_sample(e, sampler->progress_ns);
}

void sampler_tick(struct endpoint *e, const struct tick *tick)
{
    struct sampler *sampler = &e->sampler;
    if (!sampler->is_active)
        return;
    uint64_t progress = get_count(e) - e->result.lost_rounds;
    bool has_progress = progress != sampler->progress;
    sampler->progress = progress;
    track_pause(sampler, tick, has_progress);
    if (has_progress)
        sampler->progress_ns = tick->now;
    if (is_traffic_complete(e)) {
        if (!sampler->complete_ns)
            sampler->complete_ns = tick->now;
        return;
    }
    /* Only empty polls prove a stall, so the time since the previous tick does not count yet. */
    uint64_t stall_start_ns = sampler->progress_ns + sampler->excused_ns;
    if (tick->previous_ns > stall_start_ns)
        sampler->sample.stall_ns =
            MAX(sampler->sample.stall_ns, tick->previous_ns - stall_start_ns);

    uint64_t due_ns = sampler->sample.start_ns + e->repeat.sample_ns;
    if (tick->now >= due_ns && !report_make_room(e, tick->now))
        due_ns = NEVER;
    if (e->spec.roles & ROLE_PING)
        tick_pingpong(e, tick->now >= due_ns);
    else
        tick_stream(e, tick->now, due_ns, has_progress);
    /* A long stall is reported while it lasts. */
    if (tick->now >= sampler->sample.start_ns + e->repeat.sample_ns + e->repeat.report_ns &&
        due_ns != NEVER)
        rotate_sample(e, tick->now);
}

/* Excludes the final count exchange and the wait for late messages. */
static uint64_t get_traffic_end_ns(const struct endpoint *e)
{
    if (!counts_receives(e))
        return e->result.sent.last_ns;
    bool has_loss = e->result.received.count < e->expected_count;
    return MAX(e->sampler.progress_ns, has_loss ? e->sampler.complete_ns : 0);
}

void sampler_finish(struct endpoint *e)
{
    if (!e->sampler.is_active)
        return;
    e->sampler.is_active = false;
    close_sample(e, e->stage == STAGE_FINISHED ? get_traffic_end_ns(e) : get_time_ns());
    report_finish(e);
}
