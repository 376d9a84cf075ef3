/* Inter-process communication: peer discovery and shared memory, without a daemon or a file. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "layout.h"

#define LOAD(object) atomic_load_explicit(&(object), memory_order_acquire)
#define STORE(object, value) atomic_store_explicit(&(object), value, memory_order_release)
#define ARRAY_SIZE(array) (sizeof(array) / sizeof *(array))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define OUT_OF_LINE __attribute__((noinline))
#define INFINITE_NS UINT64_MAX

/* glibc 2.32 and later clear this when a second thread starts. */
extern char __libc_single_threaded __attribute__((weak));

#pragma GCC visibility push(hidden)

/* A peer's memfd, mapped here. */
struct mapping {
    struct mapping *next;
    struct descriptor file; /* the application's fd in the peer process */
    char *base;
    size_t length;
    unsigned reference_count;
};

struct peer {
    struct peer *next;
    struct node *node;
    pid_t pid;
    struct descriptor arena;
    unsigned reference_count;
    _Atomic bool has_exited;
    _Atomic uint64_t last_check_ns;
    struct mapping *mappings;
};

enum access_type { ACCESS_SKIP, ACCESS_WRITE, ACCESS_READ, ACCESS_FETCH_ADD, ACCESS_CMP_SWAP };

struct access {
    enum access_type type;
    uint32_t reply_slot;
    struct ibv_sge range;
    uint64_t operand, swap;
};

extern struct peer self;

/* descriptor.c */
enum { PATH_BYTES = 64 };
uint64_t get_fd_inode(pid_t pid, int fd, char path[PATH_BYTES]);
bool is_descriptor_open(pid_t pid, struct descriptor descriptor);
struct descriptor make_descriptor(int fd);
int reopen_descriptor(pid_t pid, struct descriptor descriptor, int flags);
int find_descriptor(pid_t pid, bool (*matches)(const char *path, const void *),
                    const void *expected);

/* node.c; callers hold control_mutex */
int node_start(void);
void node_reset(void);
uint32_t arena_allocate(size_t bytes);
void arena_free(uint32_t offset, size_t bytes);
struct endpoint *endpoint_allocate(bool is_srq, uint32_t *number);
socklen_t build_socket_address(struct sockaddr_un *address, const char *type, unsigned number);
pid_t get_same_user_peer_pid(int socket_fd);

/* peer.c */
struct peer *peer_get(uint32_t number);
void peer_put(struct peer *peer);
bool peer_check_alive(struct peer *peer);
bool check_cpu_contention(void);
void peers_collect_garbage(void);
void peers_reset_after_fork(void);
struct mapping *mapping_get(struct peer *peer, const struct region *region);
void mapping_put(struct mapping *mapping);

/* lock.c */
struct critical_section {
    pthread_mutex_t *mutex;
    int cancel_state;
};
struct critical_section enter_critical_section(pthread_mutex_t *mutex);
void leave_critical_section(struct critical_section *critical_section);
/* Locks `mutex` and disables thread cancellation until the end of the enclosing block. */
#define LOCKED(mutex)                                                                              \
    __attribute__((cleanup(leave_critical_section),                                                \
                   unused)) struct critical_section critical_section =                             \
        enter_critical_section(mutex)
void wait_for_local_lock(_Atomic bool *lock);
void wait_for_shared_lock(shared_lock *lock);
bool recover_shared_lock(shared_lock *lock);

/* inbox.c */
uint64_t inbox_push(struct inbox *inbox, const struct access *access, const void *payload);
int inbox_acquire_reply_slot(struct inbox *inbox);
void inbox_ring_doorbell(struct inbox *inbox, enum thread_state minimum);
void inbox_reset_after_fork(void);
bool inbox_drain(void);
void inbox_drain_to(uint64_t position);
void inbox_invalidate_region(struct region *region);
void perform_access(const struct access *access, char *memory, void *data);

/* event_pipe.c */
struct event_pipe {
    int reader, writer;
};
enum { NO_OBJECT = 0 }; /* the handle of a port event */
struct event_record {
    uint32_t handle, type;
};
int event_pipe_open(struct event_pipe *events);
void event_pipe_close(struct event_pipe *events);
void event_pipe_purge(struct event_pipe *events, uint32_t handle);
void raise_event(struct peer *peer, struct descriptor pipe, uint32_t handle, uint32_t type);
void raise_async_event(struct peer *peer, uint32_t port, uint32_t handle, enum ibv_event_type type);

#pragma GCC visibility pop

static inline uint64_t read_clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static inline uint64_t get_time_ns(void)
{
    return read_clock_ns(CLOCK_MONOTONIC);
}

/* Makes at most one liveness check per CLOCK_MONOTONIC_COARSE tick. */
static inline bool is_peer_alive(struct peer *peer)
{
    if (peer == &self)
        return true;
    return peer->last_check_ns == read_clock_ns(CLOCK_MONOTONIC_COARSE) ? !peer->has_exited
                                                                        : peer_check_alive(peer);
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline bool is_single_threaded(void)
{
    return &__libc_single_threaded && __libc_single_threaded;
}

static inline bool try_local_lock(_Atomic bool *lock)
{
    if (LOAD(*lock))
        return false;
    if (!is_single_threaded())
        return !atomic_exchange_explicit(lock, true, memory_order_acquire);
    STORE(*lock, true);
    return true;
}

static inline void acquire_local_lock(_Atomic bool *lock)
{
    if (!try_local_lock(lock))
        wait_for_local_lock(lock);
}

static inline void release_local_lock(_Atomic bool *lock)
{
    STORE(*lock, false);
}

static inline bool try_shared_lock(shared_lock *lock)
{
    uint32_t unlocked = 0;
    return atomic_compare_exchange_strong(lock, &unlocked, self.pid);
}

static inline void acquire_shared_lock(shared_lock *lock)
{
    if (!try_shared_lock(lock))
        wait_for_shared_lock(lock);
}

static inline void release_shared_lock(shared_lock *lock)
{
    STORE(*lock, 0);
}

static inline void add_to_counter(struct peer *owner, enum counter_index index, uint64_t count)
{
    if (owner)
        atomic_fetch_add_explicit(&owner->node->counters[index].value, count, memory_order_relaxed);
}

static inline bool inbox_has_entries(void)
{
    return LOAD(self.node->inbox.tail) != LOAD(self.node->inbox.head);
}

static inline uint32_t round_up_to_power_of_two(uint32_t minimum)
{
    return minimum <= 1 ? 1 : UINT32_C(2) << (31 - __builtin_clz(minimum - 1));
}

/* SplitMix64's output function. */
static inline uint64_t hash_uint64(uint64_t value)
{
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* The three error conventions of libibverbs and librdmacm. Each sets errno. */
static inline void *fail_with_null(int error)
{
    errno = error;
    return NULL;
}

static inline int fail_with_errno(int error)
{
    return error ? errno = error : 0;
}

static inline int fail_with_minus_one(int error)
{
    return fail_with_errno(error) ? -1 : 0;
}
