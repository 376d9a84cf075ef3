/* CM event delivery. An event is raised locally by an id or derived from a message on its
 * socket. */
#include <poll.h>
#include <sys/epoll.h>

#include "cm.h"

static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

static bool is_nonblocking(const struct rdma_event_channel *channel)
{
    int flags = fcntl(channel->fd, F_GETFL);
    return flags >= 0 && flags & O_NONBLOCK;
}

/* Event types are numbered in order of occurrence, and an error event is always last. */
static bool pop_pending_event(struct cm_id *id, struct rdma_cm_event *event)
{
    event->event = __builtin_ctz(id->pending_events);
    id->pending_events &= id->pending_events - 1;
    event->status = id->pending_events ? 0 : id->pending_status;
    return true;
}

static bool try_get_event(struct rdma_event_channel *channel, struct cm_event *event)
{
    LOCKED(&cm_mutex);
    for (struct epoll_event ready; epoll_wait(channel->fd, &ready, 1, 0) == 1;) {
        struct cm_id *id = ready.data.ptr;
        *event = (struct cm_event){.verbs.id = &id->verbs, .owner = id};
        bool has_event = id->pending_events             ? pop_pending_event(id, &event->verbs)
                         : id->state == STATE_LISTENING ? cm_receive_request(id, event)
                                                        : cm_receive_message(id, event);
        cm_watch_socket(id);
        if (has_event) {
            id->unacknowledged_events++;
            return true;
        }
        if (event->verbs.status) /* out of fds or memory: a retry would busy-loop */
            return fail_with_errno(-event->verbs.status), false;
    }
    errno = EAGAIN;
    return false;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **result)
{
    struct cm_event event;
    while (!try_get_event(channel, &event)) {
        if (errno != EAGAIN || is_nonblocking(channel))
            return -1;
        poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, -1);
    }
    struct cm_event *heap_event = malloc(sizeof *heap_event);
    if (!heap_event)
        return -1;
    *heap_event = event;
    if (event.verbs.param.conn.private_data_len) /* `ud` starts with the same two fields */
        heap_event->verbs.param.conn.private_data = heap_event->data;
    *result = &heap_event->verbs;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *verbs)
{
    if (!verbs)
        return fail_with_minus_one(EINVAL);
    struct cm_event *event = OBJECT_OF(verbs, cm_event);
    LOCKED(&cm_mutex);
    event->owner->unacknowledged_events--;
    pthread_cond_broadcast(&acknowledged);
    free(event);
    return 0;
}

void cm_wait_for_event_acks(struct cm_id *id)
{
    while (id->unacknowledged_events)
        pthread_cond_wait(&acknowledged, &cm_mutex);
}

/* A synchronous id retains its last event in `verbs->event`. */
void cm_release_event(struct rdma_cm_id *verbs)
{
    if (verbs->event)
        rdma_ack_cm_event(verbs->event);
    verbs->event = NULL;
}

/* Completes a call that raises an event. A synchronous id waits for that event. */
int cm_complete_call(struct cm_id *id, int error)
{
    struct rdma_cm_id *verbs = &id->verbs;
    if (error || !id->is_synchronous)
        return fail_with_minus_one(error);
    cm_release_event(verbs);
    if (rdma_get_cm_event(verbs->channel, &verbs->event))
        return -1;
    return fail_with_minus_one(verbs->event->status > 0 ? ECONNREFUSED : -verbs->event->status);
}
