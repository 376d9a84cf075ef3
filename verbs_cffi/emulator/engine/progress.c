/* Advances pending requests and drains the inbox. Polling threads do this inline. The progress
 * thread starts on demand, for applications that sleep or poll only memory. */
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "engine.h"

enum {
    POLLS_BEFORE_YIELD = 256,
    POLLS_BETWEEN_YIELDS = 16,
    YIELDED_POLL_COUNT = 1 << 30, /* value of empty_poll_count after the first yield */
    MAX_SPIN_NS = 1000000,
    /* Interval between checks that the application still polls. Each check preempts it. */
    MIN_SHORT_SLEEP_NS = 4000000,
    MAX_SHORT_SLEEP_NS = 32000000,
    SPIN_NS = 20000, /* approximate cost of a sleep and wakeup */
};

static _Atomic bool list_lock, is_stopping;
static struct qp *pending_list;
static _Atomic(struct qp *) incoming_list; /* lock-free, so posting does not take list_lock */
static pthread_t thread;

/* The caller holds the QP's lock. */
void progress_add_qp(struct qp *qp)
{
    if (qp->is_pending)
        return;
    qp->is_pending = true;
    progress.pending_qp_count++;
    qp->next_pending = incoming_list;
    while (!atomic_compare_exchange_weak(&incoming_list, &qp->next_pending, qp))
        ;
}

static void merge_incoming_list(void)
{
    struct qp *qp = LOAD(incoming_list) ? atomic_exchange(&incoming_list, NULL) : NULL;
    for (struct qp *next; qp; qp = next) {
        next = qp->next_pending;
        qp->next_pending = pending_list;
        pending_list = qp;
    }
}

static void unlink_qp(struct qp **link)
{
    (*link)->is_pending = false;
    *link = (*link)->next_pending;
    progress.pending_qp_count--;
}

void progress_remove_qp(struct qp *qp)
{
    acquire_local_lock(&list_lock);
    merge_incoming_list();
    for (struct qp **link = &pending_list; *link; link = &(*link)->next_pending)
        if (*link == qp) {
            unlink_qp(link);
            break;
        }
    release_local_lock(&list_lock);
}

/* Returns the earliest time at which a pending QP has work. */
static uint64_t advance_pending_qps(void)
{
    if (!LOAD(progress.pending_qp_count))
        return INFINITE_NS;
    if (!try_local_lock(&list_lock))
        return get_time_ns() + 2 * SPIN_NS;
    merge_incoming_list();
    uint64_t earliest_due_ns = INFINITE_NS;
    for (struct qp **link = &pending_list, *qp; (qp = *link);) {
        bool locked = try_local_lock(&qp->lock);
        uint64_t due_ns = locked ? send_queue_advance(qp) : get_time_ns() + 2 * SPIN_NS;
        earliest_due_ns = MIN(earliest_due_ns, due_ns);
        if (due_ns == INFINITE_NS)
            unlink_qp(link);
        else
            link = &qp->next_pending;
        if (locked)
            release_local_lock(&qp->lock);
    }
    release_local_lock(&list_lock);
    return earliest_due_ns;
}

void progress_run(void)
{
    if (inbox_drain())
        empty_poll_count = 0;
    advance_pending_qps();
    empty_poll_count += 3; /* costs as much as several empty polls */
}

/* sched_yield can lose a full time slice to another process, far more than a short link delay. */
static bool is_round_trip_pending(bool is_first_yield)
{
    static __thread uint64_t start_ns;
    uint64_t delay = LOAD(progress.delay_ns);
    if (!delay)
        return false;
    uint64_t now = get_time_ns();
    if (is_first_yield)
        start_ns = now;
    return now - start_ns < MIN(2 * delay + SPIN_NS, MAX_SPIN_NS);
}

/* Yields periodically; otherwise two pollers on one core need a time slice per message. */
void progress_handle_empty_poll(void)
{
    static __thread bool is_cpu_contended __attribute__((tls_model("initial-exec")));
    bool is_first_yield = ++empty_poll_count < YIELDED_POLL_COUNT;
    if (empty_poll_count % YIELDED_POLL_COUNT <
        (is_first_yield && !is_cpu_contended ? POLLS_BEFORE_YIELD : POLLS_BETWEEN_YIELDS))
        return;
    empty_poll_count = YIELDED_POLL_COUNT;
    is_cpu_contended = check_cpu_contention();
    if (!is_round_trip_pending(is_first_yield) || is_cpu_contended)
        sched_yield();
}

static void sleep_until(enum thread_state sleep_state, uint64_t deadline)
{
    struct timespec end_time = {deadline / 1000000000, deadline % 1000000000};
    syscall(SYS_futex, &self.node->inbox.doorbell, FUTEX_WAIT_BITSET, sleep_state,
            deadline == INFINITE_NS ? NULL : &end_time, NULL, FUTEX_BITSET_MATCH_ANY);
}

static bool is_application_polling(void)
{
    return atomic_exchange(&progress.was_polled, false) && !progress.armed_cq_count;
}

/* Spins for SPIN_NS after the last access, because accesses arrive in bursts. */
static void serve_inbox(void)
{
    for (uint64_t end_time = 0; !is_stopping; cpu_relax()) {
        if (inbox_drain())
            end_time = get_time_ns() + SPIN_NS;
        else if (get_time_ns() >= end_time || LOAD(progress.pending_qp_count))
            return;
    }
}

/* Since Linux 6.12, a thread with a short time slice preempts a spinning thread on wakeup. */
static void request_short_time_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attr;
    if (syscall(SYS_sched_getattr, 0, &attr, sizeof attr, 0) || attr.policy != SCHED_OTHER)
        return;
    attr.runtime_ns = 100000;
    syscall(SYS_sched_setattr, 0, &attr, 0);
}

static void *run_thread(void *unused)
{
    _Atomic uint32_t *doorbell = &self.node->inbox.doorbell;
    prctl(PR_SET_NAME, "emu0");
    prctl(PR_SET_TIMERSLACK, 1);
    request_short_time_slices();
    for (uint64_t sleep_ns = MIN_SHORT_SLEEP_NS; !is_stopping;) {
        if (is_application_polling()) {
            *doorbell = THREAD_SHORT_SLEEP;
            if (!is_stopping && !progress.armed_cq_count)
                sleep_until(THREAD_SHORT_SLEEP, get_time_ns() + sleep_ns);
            sleep_ns = MIN(2 * sleep_ns, MAX_SHORT_SLEEP_NS);
            if (*doorbell == THREAD_RUNNING)
                serve_inbox();
            continue;
        }
        sleep_ns = MIN_SHORT_SLEEP_NS;
        *doorbell = THREAD_RUNNING;
        serve_inbox();
        if (advance_pending_qps() < get_time_ns() + SPIN_NS)
            continue;
        *doorbell = THREAD_LONG_SLEEP; /* new work now rings the doorbell; recheck for a race */
        uint64_t due_ns = advance_pending_qps();
        if (!is_stopping && !inbox_has_entries())
            sleep_until(THREAD_LONG_SLEEP, due_ns == INFINITE_NS ? INFINITE_NS : due_ns - SPIN_NS);
    }
    *doorbell = THREAD_RUNNING;
    return unused;
}

/* Starts the progress thread, or notifies it of new work if it is running. */
void progress_start(void)
{
    if (LOAD(progress.is_thread_running) || atomic_exchange(&progress.is_thread_running, true)) {
        inbox_ring_doorbell(&self.node->inbox,
                            progress.armed_cq_count ? THREAD_SHORT_SLEEP : THREAD_LONG_SLEEP);
        return;
    }
    sigset_t all_signals, saved_mask; /* keep the application's signals off this thread */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &saved_mask);
    if (pthread_create(&thread, NULL, run_thread, NULL))
        progress.is_thread_running = false;
    pthread_sigmask(SIG_SETMASK, &saved_mask, NULL);
}

void progress_stop(void)
{
    if (!progress.is_thread_running)
        return;
    is_stopping = true;
    inbox_ring_doorbell(&self.node->inbox, THREAD_SHORT_SLEEP);
    pthread_join(thread, NULL);
    is_stopping = progress.is_thread_running = false;
}

void progress_reset_after_fork(void)
{
    memset(&progress, 0, sizeof progress);
    list_lock = is_stopping = false;
    incoming_list = pending_list = NULL;
}
