/*
 * Extends the mlx5 mock so that callgrind counts only the polling thread, outside the mock, for a
 * window of messages in mid-run. That excludes start-up, calibration and reporting. It needs
 * callgrind's --instr-atstart=no and --collect-atstart=no.
 */
#include "tests/mlx5/mock/mlx5.h"

#include <valgrind/callgrind.h>

enum { WINDOW_START = 1600, WINDOW_END = 14400, SLEEP_US = 20, WAIT_TIMEOUT_NS = 200000000 };

struct counters {
    uint64_t wqe_count, send_cqe_count, cqe_count;
    bool has_unread_cqes;
};

static struct counters read_counters(void)
{
    struct counters total = {};
    for (uint32_t handle = FIRST_HANDLE; handle < get_handle_limit(); handle++) {
        const struct object *object = get_object(handle);
        if (object->type == QP && is_self(&object->owner)) {
            total.wqe_count += get_qp(object)->wqe_count;
            total.send_cqe_count += get_qp(object)->cqe_count;
        } else if (object->type == CQ && is_self(&object->owner)) {
            uint32_t produced = LOAD(&get_cq(object)->produced);
            uint32_t consumed = be32toh(LOAD((__be32 *)get_cq(object)->doorbell));
            total.cqe_count += produced;
            total.has_unread_cqes |= (produced - consumed) & 0xffffff;
        }
    }
    return total;
}

/* The messages that this process has sent or received, whichever count is higher. */
static uint64_t count_messages(void)
{
    struct counters total = read_counters();
    return MAX(total.wqe_count, total.cqe_count - total.send_cqe_count);
}

/*
 * Without this wait, the count of empty polls would depend on the peer's speed. A tool can also
 * poll with nothing outstanding, so after a timeout there is no wait until the next message.
 */
static void wait_for_completion(void)
{
    static uint64_t count_at_timeout;
    uint64_t deadline = read_clock_ns() + WAIT_TIMEOUT_NS;
    while (!read_counters().has_unread_cqes && count_messages() != count_at_timeout) {
        usleep(SLEEP_US);
        run_before_poll();
        if (read_clock_ns() > deadline)
            count_at_timeout = count_messages();
    }
}

/* Before the loop is called: callgrind misattributes functions that it did not see entered. */
void prepare_cq(void)
{
    CALLGRIND_START_INSTRUMENTATION;
}

void prepare_poll(void)
{
    static uint64_t start_count;
    static enum { BEFORE_WINDOW, IN_WINDOW, AFTER_WINDOW } state;
    if (state == IN_WINDOW)
        CALLGRIND_TOGGLE_COLLECT;
    run_before_poll();
    if (state == IN_WINDOW)
        wait_for_completion();
    else if (!read_counters().has_unread_cqes) /* spinning would delay the peer on a busy host */
        usleep(SLEEP_US);
    if (!RUNNING_ON_VALGRIND)
        return;
    uint64_t message_count = count_messages();
    if (state == BEFORE_WINDOW && message_count >= WINDOW_START) {
        start_count = message_count;
        state = IN_WINDOW;
    } else if (state == IN_WINDOW && message_count >= WINDOW_END) {
        CALLGRIND_DUMP_STATS;
        CALLGRIND_STOP_INSTRUMENTATION;
        append_log("window", "%lu", message_count - start_count);
        state = AFTER_WINDOW;
    }
    if (state == IN_WINDOW)
        CALLGRIND_TOGGLE_COLLECT;
}
