/* Schedules the device's work: before each CQ poll, and in a background thread. */
#include "model.h"

#include <signal.h>
#include <sys/prctl.h>

static bool has_thread, was_polled;

/* Not inlined, so that a profile shows the device's work under this name. */
__attribute__((noipa)) static bool run_device(bool includes_qps)
{
    bool has_progressed = false;
    if (pthread_mutex_trylock(&process_mutex))
        return false;
    for (struct object *object = active_objects; object; object = object->next_active)
        if (object->type == CQ || (includes_qps && object->type == QP))
            has_progressed |= progress_object(object);
    pthread_mutex_unlock(&process_mutex);
    return has_progressed;
}

/* Serves a program that waits without polling a CQ: on a channel, or on its own memory. */
static void *run_thread(void *unused)
{
    prctl(PR_SET_TIMERSLACK, 1000);
    for (long pause_ns = 0;; nanosleep(&(struct timespec){.tv_nsec = pause_ns}, NULL)) {
        bool is_polling = __atomic_exchange_n(&was_polled, false, __ATOMIC_RELAXED);
        pause_ns = run_device(!is_polling) ? 10000 : MIN(pause_ns * 3 / 2 + 10000, 500000);
    }
    return unused;
}

static void start_thread(void)
{
    pthread_t thread;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    has_thread = !pthread_create(&thread, NULL, run_thread, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void start_device(void)
{
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* Yama otherwise allows access only to ancestors */
    if (!has_thread)
        start_thread();
}

void reset_progress(void)
{
    active_objects = NULL;
    has_thread = false;
}

void run_before_poll(void)
{
    static _Thread_local __attribute__((tls_model("initial-exec"))) unsigned idle_polls;
    __atomic_store_n(&was_polled, true, __ATOMIC_RELAXED);
    if (run_device(true))
        idle_polls = 0;
    else if (++idle_polls % 256 == 0) /* the peer may need this core */
        sched_yield();
}
