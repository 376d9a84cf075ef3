#include "timer.h"

#include <stdio.h>
#include <string.h>

enum { READ_ATTEMPTS = 4, MIN_CALIBRATION_NS = 100000 };

/* Linux selects the TSC as its clocksource only if it is stable and synchronized across CPUs. */
static bool is_clocksource_tsc(void)
{
    char name[8] = "";
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
    if (!file)
        return false;
    bool is_tsc = fgets(name, sizeof name, file) && !strcmp(name, "tsc\n");
    fclose(file);
    return is_tsc;
}

/* Reads both clocks together. An interrupt can separate them, so the smallest gap is used. */
static void read_both_clocks(const struct timer *timer, uint64_t *ticks, uint64_t *ns)
{
    uint64_t min_gap = UINT64_MAX;
    for (int i = 0; i < READ_ATTEMPTS; i++) {
        uint64_t before = get_time_ns(), reading = timer_read_ticks(timer),
                 gap = get_time_ns() - before;
        if (gap < min_gap) {
            min_gap = gap;
            *ticks = reading;
            *ns = before + gap / 2;
        }
    }
}

void timer_init(struct timer *timer)
{
    *timer = (struct timer){.uses_tsc = is_clocksource_tsc(), .ns_per_tick = 1};
    read_both_clocks(timer, &timer->origin_ticks, &timer->origin_ns);
}

void timer_calibrate(struct timer *timer)
{
    uint64_t ticks = 0, ns = 0;
    if (!timer->uses_tsc)
        return;
    while (ns < timer->origin_ns + MIN_CALIBRATION_NS)
        read_both_clocks(timer, &ticks, &ns);
    timer->ns_per_tick = (double)(ns - timer->origin_ns) / (double)(ticks - timer->origin_ticks);
}
