/* The device context of the ids. As in librdmacm it stays open, until the settings change. */
#include "cm.h"

pthread_mutex_t cm_mutex = PTHREAD_MUTEX_INITIALIZER;

static struct cm_device *current_device;

static bool is_up_to_date(const struct cm_device *device)
{
    CONTROL_SECTION;
    struct settings settings;
    return !read_settings(&settings) &&
           !memcmp(&settings, &device->context->settings, sizeof settings);
}

/* A context that still has application objects stays open. */
static void close_if_unused(struct cm_device *device)
{
    if (!device || device == current_device || device->use_count)
        return;
    if (device->xrcd)
        ibv_close_xrcd(device->xrcd);
    ibv_dealloc_pd(device->pd);
    if (!device->context->last_object)
        ibv_close_device(&device->context->verbs.context);
    free(device);
}

static struct cm_device *open_device(void)
{
    struct ibv_context *context = ibv_open_device(NULL);
    if (!context)
        return NULL;
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct cm_device *device = pd ? malloc(sizeof *device) : NULL;
    if (!device) {
        int error = errno;
        ibv_close_device(context);
        return fail_with_null(error);
    }
    *device = (struct cm_device){.context = get_context(context), .pd = pd};
    return device;
}

static struct cm_device *acquire_device(void)
{
    struct cm_device *old_device = current_device;
    if (!old_device || !is_up_to_date(old_device)) {
        struct cm_device *new_device = open_device();
        if (!new_device)
            return NULL;
        current_device = new_device;
        close_if_unused(old_device);
    }
    current_device->use_count++;
    return current_device;
}

int cm_attach_device(struct cm_id *id)
{
    if (!id->device && !(id->device = acquire_device()))
        return errno;
    const struct context *context = id->device->context;
    id->verbs.verbs = &id->device->context->verbs.context;
    id->verbs.pd = id->verbs.pd ?: id->device->pd;
    id->verbs.port_num = PORT_NUMBER;
    id->local.lid = self.node->id;
    id->local.mtu = context->settings.mtu;
    return 0;
}

void cm_detach_device(struct cm_id *id)
{
    if (id->device) {
        id->device->use_count--;
        close_if_unused(id->device);
    }
    id->device = NULL;
    id->verbs.verbs = NULL;
    id->verbs.pd = NULL;
    id->verbs.port_num = 0;
}

struct ibv_xrcd *cm_get_default_xrcd(struct cm_id *id)
{
    LOCKED(&cm_mutex);
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                      O_CREAT};
    if (!id->device->xrcd)
        id->device->xrcd = ibv_open_xrcd(id->verbs.verbs, &attr);
    return id->device->xrcd;
}

static void cm_reset_after_fork(void)
{
    pthread_mutex_init(&cm_mutex, NULL);
    current_device = NULL;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, cm_reset_after_fork);
}

/* The application may use the context after freeing the list, so it is never released. */
struct ibv_context **rdma_get_devices(int *count)
{
    LOCKED(&cm_mutex);
    struct cm_device *device = acquire_device();
    struct ibv_context **list = device ? calloc(2, sizeof *list) : NULL;
    if (list)
        list[0] = &device->context->verbs.context;
    if (count)
        *count = list != NULL;
    return list;
}

void rdma_free_devices(struct ibv_context **list)
{
    free(list);
}
