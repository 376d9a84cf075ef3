/* The object registry. Like the kernel, it tracks use counts, unacknowledged events and locked
 * memory. */
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "core.h"

pthread_mutex_t control_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;
static size_t pinned_bytes;

void registry_reset_after_fork(void)
{
    pthread_mutex_init(&control_mutex, NULL);
    pinned_bytes = 0;
}

/* Returns a zeroed struct whose first member is a struct object. `release` is its destructor and
 * must accept a partially initialized object. */
void *object_create(size_t bytes, struct ibv_context *context, void (*release)(struct object *))
{
    static uint32_t last_handle;
    struct object *object = aligned_alloc(64, roundup(bytes, 64));
    if (!object)
        return NULL;
    memset(object, 0, bytes);
    object->context = get_context(context);
    object->release = release;
    object->handle = ++last_handle;
    object->previous = object->context->last_object;
    if (object->previous)
        object->previous->next = object;
    return object->context->last_object = object;
}

static void object_free(struct object *object)
{
    if (object->release)
        object->release(object);
    if (object->previous)
        object->previous->next = object->next;
    *(object->next ? &object->next->previous : &object->context->last_object) = object->previous;
    event_pipe_purge(&object->context->async_events, object->handle);
    pinned_bytes -= object->pinned_bytes;
    free(object);
}

void *object_fail(struct object *object, int error)
{
    object_free(object);
    return fail_with_null(error);
}

/* Blocks until the object's events are acknowledged, as libibverbs does. */
int object_destroy(struct object *object)
{
    CONTROL_SECTION;
    if (object->use_count)
        return fail_with_errno(EBUSY);
    while (object->unacknowledged_events)
        pthread_cond_wait(&acknowledged, &control_mutex);
    object_free(object);
    return 0;
}

/* Frees in reverse creation order, because an object depends only on earlier ones. */
void release_all_objects(struct context *context)
{
    while (context->last_object)
        object_free(context->last_object);
}

struct object *object_find(struct context *context, uint32_t handle)
{
    struct object *object = context->last_object;
    while (object && object->handle != handle)
        object = object->previous;
    return object;
}

void object_acknowledge_events(struct object *object, unsigned event_count)
{
    CONTROL_SECTION;
    object->unacknowledged_events -= MIN(event_count, object->unacknowledged_events);
    pthread_cond_broadcast(&acknowledged);
}

static bool has_ipc_lock_capability(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    return !syscall(SYS_capget, &header, sets) && sets[0].effective & 1u << CAP_IPC_LOCK;
}

int object_pin_memory(struct object *object, size_t bytes)
{
    struct rlimit limit;
    if (!object->context->settings.profile->models_hardware || getrlimit(RLIMIT_MEMLOCK, &limit))
        return 0;
    bytes = roundup(bytes, getpagesize());
    if (pinned_bytes + bytes > limit.rlim_cur && !has_ipc_lock_capability())
        return ENOMEM;
    object->pinned_bytes += bytes;
    pinned_bytes += bytes;
    return 0;
}
