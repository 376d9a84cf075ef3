/* Completion and asynchronous events use pipes, because a peer can reopen a pipe through /proc. */
#include <fcntl.h>

#include "ipc.h"

/* The write fd also serves nonblocking reads, regardless of the flags on the application's fd. */
static const int WRITER_FLAGS = O_RDWR | O_NONBLOCK;

int event_pipe_open(struct event_pipe *events)
{
    int fds[2];
    if (pipe2(fds, O_CLOEXEC))
        return errno;
    events->reader = fds[0];
    events->writer = reopen_descriptor(self.pid, make_descriptor(fds[1]), WRITER_FLAGS);
    int error = events->writer < 0 ? errno : 0;
    close(fds[1]);
    if (error)
        close(fds[0]);
    return error;
}

void event_pipe_close(struct event_pipe *events)
{
    close(events->reader);
    close(events->writer);
}

static bool write_record(int fd, struct event_record record)
{
    return write(fd, &record, sizeof record) == sizeof record;
}

/* Discards the unread events of `handle` when its object is destroyed, as the kernel does. */
void event_pipe_purge(struct event_pipe *events, uint32_t handle)
{
    static struct event_record records[(64 << 10) / sizeof(struct event_record)];
    ssize_t bytes = read(events->writer, records, sizeof records);
    for (ssize_t i = 0; i < bytes / (ssize_t)sizeof *records; i++)
        if (records[i].handle != handle)
            write_record(events->writer, records[i]);
}

void raise_event(struct peer *peer, struct descriptor pipe, uint32_t handle, uint32_t type)
{
    int fd = peer == &self ? pipe.fd : reopen_descriptor(peer->pid, pipe, WRITER_FLAGS);
    if (fd < 0 || !pipe.inode)
        return;
    write_record(fd, (struct event_record){handle, type});
    if (peer != &self)
        close(fd);
}

void raise_async_event(struct peer *peer, uint32_t port, uint32_t handle, enum ibv_event_type type)
{
    raise_event(peer, peer->node->ports[port].async_events, handle, type);
}
