/* The monotonic clock, and a cheaper TSC-based timer for the critical path of a round trip. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

struct timer {
    bool uses_tsc; /* false: a tick is one nanosecond of CLOCK_MONOTONIC */
    uint64_t origin_ticks, origin_ns;
    double ns_per_tick;
};

static inline uint64_t get_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline uint64_t timer_read_ticks(__attribute__((unused)) const struct timer *timer)
{
#ifdef __x86_64__
    if (timer->uses_tsc)
        return __builtin_ia32_rdtsc();
#endif
    return get_time_ns();
}

static inline uint64_t timer_convert_to_ns(const struct timer *timer, uint64_t ticks)
{
    return (uint64_t)((double)ticks * timer->ns_per_tick + 0.5);
}

void timer_init(struct timer *timer);
/* Computes ns_per_tick over the time elapsed since timer_init. */
void timer_calibrate(struct timer *timer);
