/* The per-thread loop: steps the endpoints, and periodically runs timers and polls descriptors. */
#include "endpoint.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>

/*
 * The clock is read after a fixed amount of work, whether polls are empty or not: 64 empty polls,
 * about 4,000 small messages, or 256 KiB of payload. One step counts as at most half of that, so
 * that two bursts share the cost of a tick.
 */
enum { WORK_PER_TICK = 4096, EMPTY_POLL_WORK = 64, BYTES_PER_WORK = 64 };

/* System calls increase tail latency, so a busy loop polls its descriptors rarely. */
#define BUSY_POLL_INTERVAL_NS (50 * MILLISECOND)
#define IDLE_POLL_INTERVAL_NS (250 * MICROSECOND)
/* Shorter absences from the CPU are interrupts, which are part of any measurement. */
#define MIN_PAUSE_NS (50 * MICROSECOND)
/* The maximum overshoot of a sleep: timer slack plus the exit latency of a CPU idle state. */
#define WAKEUP_LATENCY_NS (200 * MICROSECOND)

enum {
    CHANNEL_COUNT = sizeof((struct run *)0)->channels / sizeof(void *),
    WATCHED_FD_COUNT = sizeof((struct run *)0)->watched_fds / sizeof(int)
};

struct last_event_times {
    uint64_t tick_ns, poll_ns, heartbeat_ns;
    uint64_t slept_ns;  /* in the requested sleep since the last tick */
    bool has_yielded;   /* since the last tick */
    uint64_t absent_ns; /* monotonic time minus thread CPU time, plus later requested sleeps */
};

int get_current_cpu(void)
{
    return sched_getcpu();
}

static uint64_t read_absent_ns(void)
{
    struct timespec cpu_time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu_time);
    return get_time_ns() - (uint64_t)cpu_time.tv_sec * 1000000000 - (uint64_t)cpu_time.tv_nsec;
}

/*
 * A long gap between ticks is a pause only as far as the thread's CPU time confirms it, since a
 * software device can be slow to post or poll. That clock costs a system call, so it is read only
 * after a gap.
 */
static struct tick begin_tick(struct last_event_times *times)
{
    struct tick tick = {get_time_ns(), times->tick_ns, 0, times->has_yielded};
    uint64_t gap_ns = tick.now - tick.previous_ns - times->slept_ns;
    times->absent_ns += times->slept_ns;
    if (gap_ns > MIN_PAUSE_NS) {
        uint64_t absent_ns = read_absent_ns();
        if (absent_ns > times->absent_ns + MIN_PAUSE_NS)
            tick.off_cpu_ns = MIN(gap_ns, absent_ns - times->absent_ns);
        times->absent_ns = absent_ns;
    }
    times->tick_ns = tick.now;
    times->slept_ns = 0;
    times->has_yielded = false;
    return tick;
}

static bool uses_events(const struct run *run)
{
    return run->channels[0];
}

/* Steps until the next tick is due. Returns whether the last iteration made progress. */
static bool step_endpoints(const struct run *run)
{
    for (uint64_t work = 0;;) {
        bool made_progress = false, is_running = false;
        for (uint32_t i = 0; i < run->endpoint_count; i++) {
            struct endpoint *e = run->endpoints[i];
            uint64_t count = e->initiator_step ? e->initiator_step(e) : 0;
            count += e->responder_step ? e->responder_step(e) : 0;
            uint64_t step_work = count * (1 + e->spec.size / BYTES_PER_WORK);
            work += count ? MIN(step_work, WORK_PER_TICK / 2) : EMPTY_POLL_WORK;
            made_progress |= count > 0;
            is_running |= e->initiator_step || e->responder_step;
        }
        if (work >= WORK_PER_TICK || !is_running || (uses_events(run) && !made_progress))
            return made_progress;
    }
}

/* Arms the unarmed CQs. Returns whether it armed any; the caller must then poll before blocking. */
static bool arm_cqs(struct endpoint *e)
{
    struct ibv_cq *cqs[] = {e->spec.send_cq, e->spec.receive_cq, e->spec.control.cq};
    bool armed_any = false;
    e->uses_events = true;
    for (int i = 0; i < 3; i++) {
        if (e->armed_cqs[i] == cqs[i])
            continue;
        int error = ibv_req_notify_cq(cqs[i], 0);
        if (error)
            record_error(e, ERROR_EVENT, (uint64_t)error);
        e->armed_cqs[i] = cqs[i];
        armed_any = true;
    }
    return armed_any;
}

static void consume_cq_event(const struct run *run, struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq;
    void *context;
    if (ibv_get_cq_event(channel, &cq, &context)) {
        if (errno != EAGAIN && errno != EINTR)
            record_error(run->endpoints[0], ERROR_EVENT, (uint64_t)errno);
        return;
    }
    ibv_ack_cq_events(cq, 1);
    for (uint32_t i = 0; i < run->endpoint_count; i++)
        for (int cq_index = 0; cq_index < 3; cq_index++)
            if (run->endpoints[i]->armed_cqs[cq_index] == cq)
                run->endpoints[i]->armed_cqs[cq_index] = NULL;
}

/* Waits up to `timeout_ns` for an event. Returns whether one of watched_fds is readable. */
static bool poll_descriptors(const struct run *run, uint64_t timeout_ns)
{
    struct pollfd fds[CHANNEL_COUNT + WATCHED_FD_COUNT];
    for (int i = 0; i < CHANNEL_COUNT; i++)
        fds[i] = (struct pollfd){run->channels[i] ? run->channels[i]->fd : -1, POLLIN, 0};
    for (int i = 0; i < WATCHED_FD_COUNT; i++)
        fds[CHANNEL_COUNT + i] = (struct pollfd){run->watched_fds[i], POLLIN, 0};
    int ready_count =
        ppoll(fds, CHANNEL_COUNT + WATCHED_FD_COUNT, &(struct timespec){0, (long)timeout_ns}, NULL);
    for (int i = 0; i < CHANNEL_COUNT && ready_count > 0; i++) {
        if (fds[i].revents) {
            consume_cq_event(run, run->channels[i]);
            ready_count--;
        }
    }
    return ready_count > 0;
}

/* Returns how long the thread may block on its channels, in ns; 0 if it must poll first. */
static uint64_t prepare_sleep(const struct run *run, uint64_t now)
{
    uint64_t wake_ns = now + BUSY_POLL_INTERVAL_NS / 5;
    for (uint32_t i = 0; i < run->endpoint_count; i++) {
        struct endpoint *e = run->endpoints[i];
        if (e->stage == STAGE_FINISHED)
            continue;
        if (arm_cqs(e))
            wake_ns = now;
        if (e->initiator_step)
            wake_ns = MIN(wake_ns, MAX(e->wake_ns, now));
        if (!e->spec.is_reliable || e->repeat.sample_ns)
            wake_ns = MIN(wake_ns, now + MAX_TICK_GAP_NS);
    }
    return wake_ns - now;
}

static void send_heartbeat(const struct run *run, struct last_event_times *times, uint64_t now)
{
    if (run->heartbeat_fd < 0 || now < times->heartbeat_ns + run->heartbeat_ns)
        return;
    times->heartbeat_ns = now;
    write_heartbeat(run->heartbeat_fd);
}

/* Blocks, yields or continues, depending on progress. Returns whether a watched fd is readable. */
static bool check_external_events(const struct run *run, struct last_event_times *times,
                                  bool made_progress, uint64_t progress_ns)
{
    uint64_t now = times->tick_ns;
    uint64_t sleep_ns = uses_events(run) && !made_progress ? prepare_sleep(run, now) : 0;
    bool is_idle = now > progress_ns + IDLE_POLL_INTERVAL_NS;
    if (!sleep_ns &&
        now < times->poll_ns + (is_idle ? IDLE_POLL_INTERVAL_NS : BUSY_POLL_INTERVAL_NS))
        return false;
    times->poll_ns = now;
    send_heartbeat(run, times, now);
    times->has_yielded = is_idle && !uses_events(run);
    if (times->has_yielded) /* the peer may be runnable on the same CPU */
        sched_yield();
    bool is_readable = poll_descriptors(run, sleep_ns);
    if (sleep_ns)
        times->slept_ns = MIN(get_time_ns() - now, sleep_ns + WAKEUP_LATENCY_NS);
    return is_readable;
}

static enum run_status abort_endpoints(const struct run *run)
{
    for (uint32_t i = 0; i < run->endpoint_count; i++)
        sampler_finish(run->endpoints[i]);
    return RUN_ERROR;
}

enum run_status run_endpoints(const struct run *run)
{
    uint64_t absent_ns = read_absent_ns(), start_ns = get_time_ns();
    struct last_event_times times = {start_ns, start_ns, start_ns, .absent_ns = absent_ns};
    for (;;) {
        bool made_progress = step_endpoints(run), is_finished = true;
        struct tick tick = begin_tick(&times);
        uint64_t progress_ns = 0;
        for (uint32_t i = 0; i < run->endpoint_count; i++) {
            struct endpoint *e = run->endpoints[i];
            if (e->stage != STAGE_FINISHED && !e->result.error)
                made_progress |= endpoint_tick(e, &tick);
            if (e->result.error)
                return abort_endpoints(run);
            is_finished &= e->stage == STAGE_FINISHED;
            progress_ns = MAX(progress_ns, e->progress_ns);
        }
        if (is_finished)
            return RUN_DONE;
        if (check_external_events(run, &times, made_progress, progress_ns))
            return RUN_FD_READABLE;
    }
}
