/* Listing, opening and closing the device. */
#include "verbs.h"

static unsigned open_context_count;

static void reset_after_fork(void)
{
    registry_reset_after_fork();
    progress_reset_after_fork();
    inbox_reset_after_fork();
    peers_reset_after_fork();
    node_reset();
    open_context_count = 0;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, reset_after_fork);
}

static int load_settings(struct settings *settings, const char *verb)
{
    return node_start() ?: read_settings(settings) ?: inject_fault(verb);
}

static void fill_device(struct ibv_device *device, const struct profile *profile)
{
    bool is_iwarp = profile->link_type == LINK_IWARP;
    *device = (struct ibv_device){
        .node_type = is_iwarp ? IBV_NODE_RNIC : IBV_NODE_CA,
        .transport_type = is_iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB,
        .name = "emu0",
        .dev_name = "emu0",
        .dev_path = "/sys/class/infiniband_verbs/emu0",
        .ibdev_path = "/sys/class/infiniband/emu0",
    };
}

struct ibv_device **(ibv_get_device_list)(int *count)
{
    static struct context unopened; /* so that every ibv_device has settings */
    CONTROL_SECTION;
    int error = load_settings(&unopened.settings, "ibv_get_device_list");
    struct ibv_device **list = error ? NULL : calloc(2, sizeof *list);
    if (count)
        *count = list != NULL;
    if (!list)
        return fail_with_null(error ?: ENOMEM);
    fill_device(&unopened.device, unopened.settings.profile);
    list[0] = &unopened.device;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    (void)device;
    return get_node_guid();
}

static int open_port(struct context *context)
{
    const struct settings *settings = &context->settings;
    while (self.node->ports[context->port_index].is_used)
        if (++context->port_index == MAX_PORTS)
            return ENOMEM;
    int error = event_pipe_open(&context->async_events);
    if (error)
        return error;
    context->port = &self.node->ports[context->port_index];
    *context->port = (struct port){
        .is_used = true,
        .is_active = settings->port_state == IBV_PORT_ACTIVE,
        .is_ethernet = get_link_type(context) != LINK_INFINIBAND,
        .ns_per_byte = settings->rate_bps ? 8e9 / settings->rate_bps : 0,
        .delay_ns = settings->delay_ns,
        .loss_ppb = settings->loss_ppb,
        .disturbance = settings->disturbance,
        .link_down_ns =
            settings->link_lifetime_ns ? get_time_ns() + settings->link_lifetime_ns : INFINITE_NS,
        .async_events = make_descriptor(context->async_events.writer),
    };
    memcpy(context->port->gids, settings->gids, sizeof settings->gids);
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    (void)device;
    CONTROL_SECTION;
    struct context *context = calloc(1, sizeof *context);
    int error = context ? load_settings(&context->settings, "ibv_open_device") ?: open_port(context)
                        : ENOMEM;
    if (error) {
        free(context);
        return fail_with_null(error);
    }
    fill_device(&context->device, context->settings.profile);
    struct verbs_context *verbs = &context->verbs;
    verbs->sz = sizeof *verbs;
    verbs->context = (struct ibv_context){
        .device = &context->device,
        .cmd_fd = -1,
        .async_fd = context->async_events.reader,
        .num_comp_vectors = 1,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    install_query_ops(verbs);
    install_memory_ops(verbs);
    install_cq_ops(verbs);
    install_extended_cq_ops(verbs);
    install_xrcd_ops(verbs);
    install_srq_ops(verbs);
    install_qp_ops(verbs);
    install_post_ops(verbs);
    open_context_count++;
    return &verbs->context;
}

int ibv_close_device(struct ibv_context *verbs)
{
    CONTROL_SECTION;
    struct context *context = get_context(verbs);
    release_all_objects(context);
    context->port->is_used = context->port->is_active = false;
    event_pipe_close(&context->async_events);
    free(context);
    if (--open_context_count == 0)
        progress_stop();
    peers_collect_garbage();
    return 0;
}
