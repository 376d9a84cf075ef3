/* The object table: handles, owners and reference counts. */
#include "model.h"

struct object *active_objects;

static bool is_owned(const struct object *object, int fd)
{
    return object && object->type != FREE && is_self(&object->owner) && object->context_fd == fd;
}

struct object *find_owned(int fd, uint32_t handle, enum object_type type)
{
    return is_owned(find_object(handle, type), fd) ? get_object(handle) : NULL;
}

/* A parent cannot be destroyed before the new object. Unused parents are 0, a placeholder slot. */
struct object *create_object(int fd, enum object_type type, const uint32_t parents[MAX_PARENTS])
{
    for (int attempt = 0; attempt < MAX_OBJECTS; attempt++) {
        uint32_t handle =
            FIRST_HANDLE + shared_state->allocation_count++ % (MAX_OBJECTS - FIRST_HANDLE);
        struct object *object = get_object(handle);
        if (object->type != FREE && is_alive(&object->owner))
            continue;
        memset(object, 0, sizeof *object);
        object->type = type;
        object->owner = self;
        object->context_fd = fd;
        object->handle = handle;
        for (int i = 0; parents && i < MAX_PARENTS; i++)
            get_object(object->parents[i] = parents[i])->reference_count++;
        return object;
    }
    return REFUSE(NULL, "more than %d objects", MAX_OBJECTS - FIRST_HANDLE);
}

int create_handle(int fd, enum object_type type, uint32_t parent, uint32_t *handle)
{
    struct object *object = create_object(fd, type, (uint32_t[MAX_PARENTS]){parent});
    if (!object)
        return ENOMEM;
    *handle = object->handle;
    return 0;
}

void activate_object(struct object *object)
{
    object->next_active = active_objects;
    active_objects = object;
}

static void release_object(struct object *object)
{
    for (struct object **link = &active_objects; object->type >= CHANNEL && *link;
         link = &(*link)->next_active)
        if (*link == object) {
            *link = object->next_active;
            break;
        }
    if (object->type == CHANNEL) {
        NEXT(close)(object->channel.read_fd);
        NEXT(close)(object->channel.write_fd);
    }
    finalize_object(object);
    for (int i = 0; i < MAX_PARENTS; i++)
        get_object(object->parents[i])->reference_count--;
    object->type = FREE;
}

int destroy_object(int fd, uint32_t handle, enum object_type type)
{
    struct object *object = find_owned(fd, handle, type);
    if (!object)
        return REFUSE(EINVAL, "no object %#x to destroy", handle);
    if (object->reference_count)
        return REFUSE(EBUSY, "object %#x has %u references", handle, object->reference_count);
    release_object(object);
    return 0;
}

void release_context(int fd)
{
    for (uint32_t handle = FIRST_HANDLE; handle < get_handle_limit(); handle++)
        if (is_owned(get_object(handle), fd))
            release_object(get_object(handle));
}
