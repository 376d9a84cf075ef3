/* The file that all processes map, and its lock. */
#include "uverbs.h"

#include <limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

struct shared_state *shared_state;
pthread_mutex_t process_mutex;

void map_shared_state(void)
{
    char path[PATH_MAX];
    struct stat file;
    snprintf(path, sizeof path, "%s/state", state_directory);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    struct shared_state *shared = MAP_FAILED;
    if (fd >= 0 && !flock(fd, LOCK_EX) && !fstat(fd, &file) &&
        (file.st_size || !ftruncate(fd, sizeof *shared)))
        shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED || (file.st_size && file.st_size != sizeof *shared)) {
        fprintf(stderr,
                "mock: cannot map %s; MOCK_UVERBS_DIRECTORY must be a new, writable directory\n",
                path);
        _exit(EXIT_FAILURE);
    }
    if (!file.st_size) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&shared->mutex, &attributes);
        create_sysfs();
    }
    flock(fd, LOCK_UN);
    close(fd);
    shared_state = shared;
}

void lock_shared_state(void)
{
    if (pthread_mutex_lock(&shared_state->mutex) == EOWNERDEAD)
        pthread_mutex_consistent(&shared_state->mutex);
}

void unlock_shared_state(void)
{
    pthread_mutex_unlock(&shared_state->mutex);
}

void lock_all(void)
{
    pthread_mutex_lock(&process_mutex);
    lock_shared_state();
}

void unlock_all(void)
{
    unlock_shared_state();
    pthread_mutex_unlock(&process_mutex);
}
