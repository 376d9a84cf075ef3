/* Event channels. A channel is an epoll set of the sockets of its ids. */
#include <sys/epoll.h>

#include "cm.h"

struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct rdma_event_channel *channel = malloc(sizeof *channel);
    if (!channel || (channel->fd = epoll_create1(EPOLL_CLOEXEC)) >= 0)
        return channel;
    int error = errno;
    free(channel);
    return fail_with_null(error);
}

/* Older rping versions destroy a channel while another thread waits on it, and the kernel leaves
 * that thread blocked. The last destroyed channel therefore stays allocated, with fd=-1, which poll
 * ignores. */
void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    static _Atomic(struct rdma_event_channel *) last_destroyed;
    close(__atomic_exchange_n(&channel->fd, -1, __ATOMIC_SEQ_CST));
    free(atomic_exchange(&last_destroyed, channel));
}

void cm_unwatch_socket(struct cm_id *id)
{
    epoll_ctl(id->verbs.channel->fd, EPOLL_CTL_DEL, id->socket, NULL);
}

/* The socket is always writable, so EPOLLOUT makes the channel readable immediately. */
void cm_watch_socket(struct cm_id *id)
{
    bool expects_message = id->state >= STATE_LISTENING && id->state <= STATE_CONNECTED;
    struct epoll_event watch = {
        (id->pending_events ? EPOLLOUT : 0) | (expects_message ? EPOLLIN : 0), {id}};
    cm_unwatch_socket(id);
    if (watch.events)
        epoll_ctl(id->verbs.channel->fd, EPOLL_CTL_ADD, id->socket, &watch);
}

void cm_raise_event(struct cm_id *id, enum rdma_cm_event_type type, int pending_status)
{
    id->pending_events |= 1u << type;
    id->pending_status = pending_status;
    cm_watch_socket(id);
}
