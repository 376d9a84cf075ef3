/* Id lifecycle and the steps before a connection: bind, listen, address and route resolution. */
#include "cm.h"

enum { FIRST_EPHEMERAL_PORT = 32768, EPHEMERAL_PORT_COUNT = 28232 };

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **result, void *context,
                   enum rdma_port_space ps)
{
    bool datagram = ps == RDMA_PS_UDP || ps == RDMA_PS_IPOIB;
    if (!datagram && ps != RDMA_PS_TCP && ps != RDMA_PS_IB)
        return fail_with_minus_one(EINVAL);
    if (fail_with_minus_one(inject_fault("rdma_create_id")))
        return -1;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct cm_id *id = cm_id_create(channel, context, ps, datagram ? IBV_QPT_UD : IBV_QPT_RC, fd);
    if (!id)
        return -1;
    *result = &id->verbs;
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *verbs)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    cm_release_event(verbs);
    LOCKED(&cm_mutex);
    id->state = STATE_CLOSED;
    id->pending_events = 0;
    cm_unwatch_socket(id);
    cm_wait_for_event_acks(id);
    cm_id_free(id);
    return 0;
}

int rdma_migrate_id(struct rdma_cm_id *verbs, struct rdma_event_channel *channel)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    if (id->is_synchronous && !channel)
        return fail_with_minus_one(EINVAL);
    struct rdma_event_channel *target = channel ?: rdma_create_event_channel();
    if (!target)
        return -1;
    cm_release_event(verbs);
    LOCKED(&cm_mutex);
    cm_wait_for_event_acks(id);
    cm_unwatch_socket(id);
    if (id->is_synchronous)
        rdma_destroy_event_channel(verbs->channel);
    id->is_synchronous = !channel;
    verbs->channel = target;
    cm_watch_socket(id);
    return 0;
}

int rdma_set_option(struct rdma_cm_id *verbs, int level, int name, void *value, size_t length)
{
    enum { ACK_TIMEOUT = 3 }; /* missing from the oldest supported headers */
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    if (level != RDMA_OPTION_ID || name < 0 || name > ACK_TIMEOUT)
        return fail_with_minus_one(ENOSYS);
    bool is_byte = name == RDMA_OPTION_ID_TOS || name == ACK_TIMEOUT;
    if (length != (is_byte ? 1 : sizeof(int)))
        return fail_with_minus_one(EINVAL);
    if (is_byte)
        *(name == ACK_TIMEOUT ? &id->ack_timeout : &id->local.tos) = *(uint8_t *)value;
    return 0;
}

static int bind_port(struct cm_id *id, uint16_t port)
{
    struct sockaddr_un name;
    socklen_t length = cm_build_socket_address(&name, id, port);
    if (bind(id->socket, (struct sockaddr *)&name, length))
        return errno;
    id->local.source.v4.sin_port = htons(port);
    return 0;
}

static int bind_ephemeral_port(struct cm_id *id)
{
    int error = EADDRINUSE;
    for (unsigned attempt = 0; attempt < EPHEMERAL_PORT_COUNT && error == EADDRINUSE; attempt++)
        error =
            bind_port(id, FIRST_EPHEMERAL_PORT + (id->local.psn + attempt) % EPHEMERAL_PORT_COUNT);
    return error;
}

/* As in the kernel, a wildcard or loopback address does not select a device yet. */
static int bind_address(struct cm_id *id, const struct sockaddr *address)
{
    union ip_address *source = &id->local.source;
    if (id->state != STATE_IDLE || !get_sockaddr_length(address))
        return EINVAL;
    memcpy(source, address, get_sockaddr_length(address));
    int error = 0;
    if (!ip_is_wildcard(source) && !ip_is_loopback(source))
        error = cm_attach_device(id) ?: cm_is_local_address(id, source) ? 0 : EADDRNOTAVAIL;
    if (!error)
        error = source->v4.sin_port ? bind_port(id, ntohs(source->v4.sin_port))
                                    : bind_ephemeral_port(id);
    if (error) {
        cm_detach_device(id);
        return error;
    }
    id->state = STATE_BOUND;
    cm_publish_route(id);
    return 0;
}

static int bind_if_idle(struct cm_id *id, const struct sockaddr *address, sa_family_t family)
{
    union ip_address wildcard = {.v6.sin6_family = family};
    return id->state == STATE_IDLE
               ? bind_address(id, get_sockaddr_length(address) ? address : &wildcard.any)
               : 0;
}

int rdma_bind_addr(struct rdma_cm_id *verbs, struct sockaddr *address)
{
    LOCKED(&cm_mutex);
    return fail_with_minus_one(inject_fault("rdma_bind_addr")
                                   ?: bind_address(OBJECT_OF(verbs, cm_id), address));
}

int rdma_listen(struct rdma_cm_id *verbs, int backlog)
{
    (void)backlog; /* a real peer retries while the backlog is full */
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    LOCKED(&cm_mutex);
    int error = inject_fault("rdma_listen") ?: bind_if_idle(id, NULL, AF_INET);
    if (error || id->state != STATE_BOUND)
        return fail_with_minus_one(error ?: EINVAL);
    if (listen(id->socket, SOMAXCONN))
        return -1;
    id->state = STATE_LISTENING;
    cm_watch_socket(id);
    return 0;
}

static int resolve_address(struct cm_id *id, const struct sockaddr *source,
                           const struct sockaddr *destination)
{
    LOCKED(&cm_mutex);
    if (!get_sockaddr_length(destination) || id->state > STATE_BOUND)
        return EINVAL;
    int error = bind_if_idle(id, source, destination->sa_family) ?: cm_attach_device(id);
    if (error || id->local.source.any.sa_family != destination->sa_family)
        return error ?: EINVAL;
    memcpy(&id->local.destination, destination, get_sockaddr_length(destination));
    if ((error = cm_select_gid(id, NULL))) {
        cm_raise_event(id, RDMA_CM_EVENT_ADDR_ERROR, -error);
        return 0;
    }
    cm_select_source_address(id);
    id->state = STATE_ADDRESS_RESOLVED;
    cm_publish_route(id);
    cm_raise_event(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
    return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *verbs, struct sockaddr *source,
                      struct sockaddr *destination, int timeout_ms)
{
    (void)timeout_ms;
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    return cm_complete_call(id, inject_fault("rdma_resolve_addr")
                                    ?: resolve_address(id, source, destination));
}

static int resolve_route(struct cm_id *id)
{
    LOCKED(&cm_mutex);
    if (id->state != STATE_ADDRESS_RESOLVED)
        return EINVAL;
    id->state = STATE_ROUTE_RESOLVED;
    cm_publish_route(id);
    cm_raise_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *verbs, int timeout_ms)
{
    (void)timeout_ms;
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    return cm_complete_call(id, inject_fault("rdma_resolve_route") ?: resolve_route(id));
}
