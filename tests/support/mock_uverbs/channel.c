/* Completion channels. Each is a pipe, and an event is the user_handle of its CQ. */
#include "uverbs.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

/* The mock duplicates the pipe's read descriptor, so that it never writes to a closed pipe. */
int create_channel(int fd, struct ib_uverbs_create_comp_channel_resp *out)
{
    int pipe_fds[2];
    if (pipe2(pipe_fds, O_CLOEXEC))
        return errno;
    struct object *object = create_object(fd, CHANNEL, NULL);
    if (!object) {
        NEXT(close)(pipe_fds[0]);
        NEXT(close)(pipe_fds[1]);
        return ENOMEM;
    }
    object->channel =
        (struct channel){fcntl(pipe_fds[0], F_DUPFD_CLOEXEC, 0), pipe_fds[1], pipe_fds[0]};
    activate_object(object);
    out->fd = pipe_fds[0];
    return 0;
}

uint32_t find_channel(int fd, int channel_fd)
{
    struct stat requested, found;
    for (uint32_t handle = FIRST_HANDLE;
         !fstat(channel_fd, &requested) && handle < get_handle_limit(); handle++)
        if (find_owned(fd, handle, CHANNEL) &&
            !fstat(get_object(handle)->channel.read_fd, &found) && found.st_ino == requested.st_ino)
            return handle;
    return 0;
}

/* libibverbs destroys a channel by closing its descriptor, without a command. */
void close_channel(int program_fd)
{
    lock_all();
    for (struct object *object = active_objects; object; object = object->next_active)
        if (object->type == CHANNEL && object->channel.program_fd == program_fd) {
            destroy_object(object->context_fd, object->handle, CHANNEL);
            break;
        }
    unlock_all();
}

bool write_event(uint32_t channel, uint64_t user_handle)
{
    return NEXT(write)(get_object(channel)->channel.write_fd, &user_handle, sizeof user_handle) > 0;
}

/* Removes the unread events of one CQ, and returns their count. */
uint32_t remove_events(uint32_t channel, uint64_t user_handle)
{
    int read_fd = get_object(channel)->channel.read_fd, queued_bytes = 0;
    uint32_t removed_count = 0;
    NEXT(ioctl)(read_fd, FIONREAD, &queued_bytes);
    for (uint64_t event; queued_bytes > 0 && read(read_fd, &event, sizeof event) > 0;
         queued_bytes -= sizeof event)
        if (event == user_handle)
            removed_count++;
        else
            write_event(channel, event);
    return removed_count;
}
