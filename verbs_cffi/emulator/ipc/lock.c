/* Mutexes and the slow paths of the spinlocks. A killed or stopped process must not block its peers
 * indefinitely. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>

#include "ipc.h"

enum {
    SPIN_ATTEMPTS = 100,
    YIELD_ATTEMPTS = 1000,
    SLEEP_US = 500,
    STOPPED_HOLDER_SLEEP_ATTEMPTS = 1000
};

/* Returns the state character of proc(5), or 'X' if `pid` does not exist. */
static char read_process_state(pid_t pid)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT || errno == ESRCH ? 'X' : '?';
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[MAX(length, 0)] = '\0';
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] ? name_end[2] : 'X';
}

static bool steal_lock(shared_lock *lock, const char *holder_states)
{
    uint32_t holder = *lock;
    return holder && holder != (uint32_t)self.pid &&
           strchr(holder_states, read_process_state(holder)) &&
           atomic_compare_exchange_strong(lock, &holder, self.pid);
}

/* Acquires `lock` if its holder has exited. */
bool recover_shared_lock(shared_lock *lock)
{
    return steal_lock(lock, "XZ");
}

static void back_off(unsigned attempt)
{
    if (attempt < SPIN_ATTEMPTS)
        cpu_relax();
    else if (attempt < SPIN_ATTEMPTS + YIELD_ATTEMPTS)
        sched_yield();
    else
        usleep(SLEEP_US);
}

void wait_for_local_lock(_Atomic bool *lock)
{
    for (unsigned attempt = 0; !try_local_lock(lock); attempt++)
        back_off(attempt);
}

void wait_for_shared_lock(shared_lock *lock)
{
    for (unsigned attempt = 0; LOAD(*lock) || !try_shared_lock(lock); attempt++) {
        if (attempt > SPIN_ATTEMPTS + YIELD_ATTEMPTS && recover_shared_lock(lock))
            return;
        if (attempt > SPIN_ATTEMPTS + YIELD_ATTEMPTS + STOPPED_HOLDER_SLEEP_ATTEMPTS &&
            steal_lock(lock, "T"))
            return;
        back_off(attempt);
    }
}

struct critical_section enter_critical_section(pthread_mutex_t *mutex)
{
    struct critical_section critical_section = {.mutex = mutex};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &critical_section.cancel_state);
    pthread_mutex_lock(mutex);
    return critical_section;
}

void leave_critical_section(struct critical_section *critical_section)
{
    pthread_mutex_unlock(critical_section->mutex);
    pthread_setcancelstate(critical_section->cancel_state, NULL);
}
