/* Completion channels and asynchronous events. */
#include "verbs.h"

static void release_channel(struct object *object)
{
    struct channel *channel = (struct channel *)object;
    if (channel->verbs.context)
        event_pipe_close(&channel->events);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    if (fail_with_errno(inject_fault("ibv_create_comp_channel")))
        return NULL;
    CONTROL_SECTION;
    struct channel *channel = object_create(sizeof *channel, context, release_channel);
    if (!channel)
        return NULL;
    int error = event_pipe_open(&channel->events);
    if (error)
        return object_fail(&channel->object, error);
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = channel->events.reader};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    return object_destroy(&OBJECT_OF(channel, channel)->object);
}

/* Returns the object of the next event, which must be acknowledged, or NULL with errno set. */
static void *read_event(struct ibv_context *context, int fd, uint32_t *type)
{
    for (struct event_record record; read(fd, &record, sizeof record) == sizeof record;) {
        *type = record.type;
        if (record.handle == NO_OBJECT)
            return context;
        CONTROL_SECTION;
        struct object *object = object_find(get_context(context), record.handle);
        if (object) {
            object->unacknowledged_events++;
            return object->verbs;
        }
    }
    return NULL;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    uint32_t type;
    struct ibv_cq *signalled = read_event(channel->context, channel->fd, &type);
    if (!signalled)
        return -1;
    *cq = signalled;
    *cq_context = signalled->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int count)
{
    object_acknowledge_events(&OBJECT_OF(cq, cq)->object, count);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    uint32_t type;
    void *element = read_event(context, context->async_fd, &type);
    if (!element)
        return -1;
    event->element.qp = element; /* a union of pointers */
    event->event_type = type;
    if (type == IBV_EVENT_PORT_ERR)
        event->element.port_num = PORT_NUMBER;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type == IBV_EVENT_CQ_ERR)
        object_acknowledge_events(&OBJECT_OF(event->element.cq, cq)->object, 1);
    else if (event->event_type == IBV_EVENT_SRQ_LIMIT_REACHED)
        object_acknowledge_events(&OBJECT_OF(event->element.srq, srq)->object, 1);
    else if (event->event_type != IBV_EVENT_PORT_ERR)
        object_acknowledge_events(&OBJECT_OF(event->element.qp, qp)->object, 1);
}
