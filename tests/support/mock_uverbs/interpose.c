/* The libc functions through which libibverbs finds and commands the kernel driver. */
#undef _FORTIFY_SOURCE
#include "model.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define EXPORT __attribute__((visibility("default")))
#define NODE_PATH "/dev/infiniband/uverbs0"

enum { MAX_FDS = 1 << 16 };

static bool is_node[MAX_FDS];

static int set_errno(int error)
{
    errno = error;
    return -1;
}

static bool is_node_fd(int fd)
{
    return fd >= 0 && fd < MAX_FDS && is_node[fd];
}

static bool is_pipe(int fd)
{
    struct stat status;
    return !fstat(fd, &status) && S_ISFIFO(status.st_mode);
}

static bool is_node_path(const char *path)
{
    return shared_state && !strcmp(path, NODE_PATH);
}

/* libibverbs requires a character device with the numbers in sysfs, so /dev/null is opened. */
EXPORT int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode =
        flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if (!is_node_path(path))
        return NEXT(open)(path, flags, mode);
    int fd = NEXT(open)("/dev/null", flags);
    if (fd >= MAX_FDS) {
        NEXT(close)(fd);
        return set_errno(EMFILE);
    }
    if (fd >= 0)
        is_node[fd] = true;
    return fd;
}

EXPORT int stat(const char *path, struct stat *status)
{
    return NEXT(stat)(is_node_path(path) ? "/dev/null" : path, status);
}

/* A libibverbs that was built against glibc 2.32 or older calls this instead of stat. */
EXPORT int __xstat(int version __attribute__((unused)), const char *path, struct stat *status)
{
    return stat(path, status);
}

/* A child of vfork shares this memory, and must not release its parent's context. */
EXPORT int close(int fd)
{
    if (is_node_fd(fd) && getpid() == self.pid) {
        lock_all();
        release_context(fd);
        is_node[fd] = false;
        unlock_all();
    } else if (active_objects && is_pipe(fd) && getpid() == self.pid) {
        close_channel(fd);
    }
    return NEXT(close)(fd);
}

EXPORT ssize_t write(int fd, const void *data, size_t length)
{
    if (!is_node_fd(fd))
        return NEXT(write)(fd, data, length);
    lock_all();
    int error = dispatch_command(fd, data);
    unlock_all();
    TRACE("command %#x: %s", *(const uint32_t *)data, strerror(error));
    return error ? set_errno(error) : (ssize_t)length;
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (!is_node_fd(fd) || request != RDMA_VERBS_IOCTL)
        return NEXT(ioctl)(fd, request, argument);
    lock_all();
    int error = run_method(fd, argument);
    unlock_all();
    return error ? set_errno(error) : 0;
}

EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    if (flags & MAP_ANONYMOUS || !is_node_fd(fd))
        return NEXT(mmap)(address, length, protection, flags, fd, offset);
    return map_device_memory(address, length, protection, fd, offset);
}

/* libibverbs lists devices from sysfs only if RDMA netlink is missing. */
EXPORT int socket(int domain, int type, int protocol)
{
    if (shared_state && domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return set_errno(EPROTONOSUPPORT);
    return NEXT(socket)(domain, type, protocol);
}
