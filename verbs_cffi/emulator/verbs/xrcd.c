/* XRC domains. A file-backed domain exists while a process holds a lock on byte INT32_MAX of the
 * file. The kernel releases the lock when its holder exits. */
#include <fcntl.h>
#include <sys/stat.h>

#include "verbs.h"

static void release_xrcd(struct object *object)
{
    struct xrcd *xrcd = (struct xrcd *)object;
    if (xrcd->lock_fd >= 0)
        close(xrcd->lock_fd);
}

static int open_named_domain(struct xrcd *xrcd, int fd, int oflags)
{
    struct stat file;
    if (fstat(fd, &file) ||
        (xrcd->lock_fd = reopen_descriptor(self.pid, make_descriptor(fd), O_RDONLY)) < 0)
        return errno;
    struct flock read_lock = {.l_type = F_RDLCK, .l_start = INT32_MAX, .l_len = 1},
                 conflicting_lock = read_lock;
    conflicting_lock.l_type = F_WRLCK;
    if (fcntl(xrcd->lock_fd, F_OFD_SETLK, &read_lock) ||
        fcntl(xrcd->lock_fd, F_OFD_GETLK, &conflicting_lock))
        return errno;
    xrcd->id = hash_uint64(hash_uint64(file.st_dev) + file.st_ino) | UINT64_C(1) << 63;
    if (conflicting_lock.l_type == F_UNLCK)
        return oflags & O_CREAT ? 0 : EAGAIN;
    return oflags & O_EXCL ? EINVAL : 0;
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    if (!has_feature(get_context(context), HAS_XRC))
        return fail_with_null(EOPNOTSUPP);
    if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS))
        return fail_with_null(EINVAL);
    if (fail_with_errno(inject_fault("ibv_open_xrcd")))
        return NULL;
    CONTROL_SECTION;
    struct xrcd *xrcd = object_create(sizeof *xrcd, context, release_xrcd);
    if (!xrcd)
        return NULL;
    xrcd->verbs.context = context;
    xrcd->lock_fd = -1;
    xrcd->id = (uint64_t)self.pid << 32 | xrcd->object.handle;
    int error = attr->fd == -1 ? 0 : open_named_domain(xrcd, attr->fd, attr->oflags);
    return error ? object_fail(&xrcd->object, error) : &xrcd->verbs;
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
    return object_destroy(&OBJECT_OF(xrcd, xrcd)->object);
}

void install_xrcd_ops(struct verbs_context *verbs)
{
    verbs->open_xrcd = open_xrcd;
    verbs->close_xrcd = close_xrcd;
}
