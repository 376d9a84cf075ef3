/*
 * The vendor-independent part of a mock kernel driver, for the unmodified libibverbs and provider.
 * A mock is an LD_PRELOAD library of these files and a device model, which implements model.h.
 *
 *   MOCK_UVERBS_DIRECTORY  required; processes with the same directory share one device. Refused
 *                          commands and failed WQEs go to stderr and to its file `errors`.
 *   MOCK_UVERBS_TRACE=1    logs every command, and each QP's counters, to its file `trace`.
 *
 * Limits:
 * - WQEs execute just before each CQ poll, or in a background thread within about 1 ms.
 * - The requester accesses the responder with process_vm_readv and process_vm_writev, so both need
 *   the same user and PID namespace. A process that opens the device allows ptrace by that user.
 * - One lock serializes all processes, so a process stopped inside the mock blocks the others.
 * - Pages are not pinned, and RLIMIT_MEMLOCK is ignored. No rdma_cm or asynchronous events.
 * - Requires Linux 5.14, glibc 2.35 and 4 KiB pages.
 */
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <unistd.h>

#define POINTER(address) ((void *)(uintptr_t)(address))
#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define log_error(...) append_log("errors", __VA_ARGS__)
#define TRACE(...) (is_tracing ? append_log("trace", __VA_ARGS__) : (void)0)
#define REFUSE(error, ...) (log_error("refused: " __VA_ARGS__), error)
/* The libc function that the mock interposes. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *next;                                                             \
        next ?: (next = dlsym(RTLD_NEXT, #name));                                                  \
    })

enum { PAGE_BYTES = 4096, FIRST_HANDLE = 0x100, MAX_OBJECTS = 1 << 16, MAX_PARENTS = 4 };

enum object_type { FREE, PD, XRCD, MR, DM, AH, CHANNEL, CQ, SRQ, QP };

/* The token distinguishes a process from a later one with the same pid. */
struct process {
    pid_t pid;
    uint64_t token, token_address;
};

struct mr {
    uint32_t pd, key, access;
    uint64_t iova, address, length;
};

struct channel {
    int read_fd, write_fd, program_fd;
};

struct object {
    enum object_type type;
    struct process owner;
    int context_fd;
    uint32_t handle, reference_count, parents[MAX_PARENTS];
    struct object *next_active;                                       /* valid in the owner only */
    int (*start_poll)(struct ibv_cq_ex *, struct ibv_poll_cq_attr *); /* the provider's, of a CQ */
    union {
        uint64_t xrcd_inode;
        struct mr mr;
        struct channel channel;
        uint64_t model_state[40];
    };
};

/* Defines get_NAME(object), which returns the model's state of an object. */
#define DEFINE_STATE_GETTER(name, state_type)                                                      \
    _Static_assert(sizeof(state_type) <= sizeof(((struct object *)0)->model_state), #name);        \
    static inline state_type *get_##name(const struct object *object)                              \
    {                                                                                              \
        return (state_type *)object->model_state;                                                  \
    }

/* Mapped by all processes. Handles are also the QP, CQ and SRQ numbers. */
struct shared_state {
    pthread_mutex_t mutex;
    uint64_t allocation_count;
    struct object objects[MAX_OBJECTS];
};

/* A decoded write() command. Only an extended command has driver_in and driver_out. */
struct command {
    int fd;
    uint32_t number; /* includes IB_USER_VERBS_CMD_FLAG_EXTENDED */
    uint32_t handle; /* the first argument, which is the object's handle in most commands */
    const void *in, *driver_in;
    void *out, *driver_out;
    size_t out_size, driver_out_size;
};

#define EXTENDED(name) (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_##name)

extern struct shared_state *shared_state; /* NULL while the mock is inactive */
extern const char *state_directory;
extern bool is_tracing;
extern struct process self;
extern pthread_mutex_t process_mutex; /* locked before shared_state->mutex */
extern struct object *active_objects; /* this process's QPs, channels and CQs with a channel */

static inline uint32_t round_up_to_power_of_two(uint32_t n)
{
    return n < 2 ? 1 : 2u << (31 - __builtin_clz(n - 1));
}

static inline bool is_self(const struct process *process)
{
    return process->token == self.token;
}

static inline struct object *get_object(uint32_t handle)
{
    return &shared_state->objects[handle];
}

/* No handle at or above this has been used, so a scan need not touch those pages. */
static inline uint32_t get_handle_limit(void)
{
    return MIN(FIRST_HANDLE + shared_state->allocation_count, MAX_OBJECTS);
}

static inline struct object *find_object(uint32_t handle, enum object_type type)
{
    return handle < MAX_OBJECTS && get_object(handle)->type == type ? get_object(handle) : NULL;
}

static inline uint64_t read_clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* startup.c */
bool is_enabled(const char *name);

/* log.c */
__attribute__((format(printf, 2, 3))) void append_log(const char *file_name, const char *format,
                                                      ...);

/* sysfs.c */
void create_sysfs(void);
void write_device_attribute(const char *name, const char *text);

/* shared_state.c */
void map_shared_state(void);
void lock_shared_state(void);
void unlock_shared_state(void);
void lock_all(void);
void unlock_all(void);

/* objects.c */
struct object *find_owned(int fd, uint32_t handle, enum object_type type);
struct object *create_object(int fd, enum object_type type, const uint32_t parents[MAX_PARENTS]);
int create_handle(int fd, enum object_type type, uint32_t parent, uint32_t *handle);
void activate_object(struct object *object);
int destroy_object(int fd, uint32_t handle, enum object_type type);
void release_context(int fd);

/* memory.c */
bool read_memory(const struct process *process, uint64_t address, void *destination, size_t length);
bool write_in_order(const struct process *process, uint64_t address, const struct iovec *source,
                    size_t count, size_t length);
bool is_alive(const struct process *process);
bool translate_address(uint32_t key, uint32_t pd, uint32_t access, uint64_t iova, uint64_t length,
                       struct iovec *range);
int create_mr(int fd, struct mr mr, uint32_t dm, struct ib_uverbs_reg_mr_resp *out);
int register_memory(int fd, const struct ib_uverbs_reg_mr *in, struct ib_uverbs_reg_mr_resp *out);
int register_dmabuf(int fd, struct ib_uverbs_ioctl_hdr *request);

/* channel.c */
int create_channel(int fd, struct ib_uverbs_create_comp_channel_resp *out);
uint32_t find_channel(int fd, int channel_fd);
void close_channel(int program_fd);
bool write_event(uint32_t channel, uint64_t user_handle);
uint32_t remove_events(uint32_t channel, uint64_t user_handle);

/* commands.c */
int dispatch_command(int fd, const struct ib_uverbs_cmd_hdr *header);
int run_common_command(const struct command *command);
struct ib_uverbs_attr *find_attribute(struct ib_uverbs_ioctl_hdr *request, uint16_t id);
uint64_t get_input(struct ib_uverbs_ioctl_hdr *request, uint16_t id);
void set_output(struct ib_uverbs_ioctl_hdr *request, uint16_t id, uint64_t value);

/* polling.c */
void wrap_polling(struct object *object, struct ibv_cq_ex *cq);
void prepare_cq(void);
void prepare_poll(void);

/* progress.c */
void start_device(void);
void reset_progress(void);
void run_before_poll(void);
