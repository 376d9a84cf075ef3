/* Shared receive queues and XRC domains. */
#include "mlx5.h"

#include <sys/stat.h>

int open_xrcd(int fd, const struct ib_uverbs_open_xrcd *in, uint32_t *handle)
{
    struct stat file = {};
    if ((int)in->fd != -1 && fstat(in->fd, &file))
        return REFUSE(EBADF, "XRC domain on a closed file");
    int error = create_handle(fd, XRCD, 0, handle);
    if (!error)
        get_object(*handle)->xrcd_inode = file.st_ino;
    return error;
}

int create_srq(int fd, const struct ib_uverbs_create_xsrq *in,
               const struct mlx5_ib_create_srq *driver, struct ib_uverbs_create_srq_resp *out)
{
    bool is_xrc = in->srq_type == IBV_SRQT_XRC;
    uint32_t xrcd = is_xrc ? in->xrcd_handle : 0, cq = is_xrc ? in->cq_handle : 0;
    uint32_t entry_size = MAX(32, round_up_to_power_of_two(16 * (in->max_sge + 1)));
    if (in->srq_type > IBV_SRQT_XRC || driver->flags)
        return REFUSE(EOPNOTSUPP, "SRQ type %u with flags %#x", in->srq_type, driver->flags);
    if (!find_owned(fd, in->pd_handle, PD) ||
        (is_xrc && !(find_owned(fd, xrcd, XRCD) && find_owned(fd, cq, CQ))))
        return REFUSE(EINVAL, "SRQ without its PD, XRC domain or CQ");
    if (in->max_wr >= MAX_WQES || entry_size > MAX_RECEIVE_WQE)
        return REFUSE(EINVAL, "SRQ with max_wr %u and max_sge %u", in->max_wr, in->max_sge);
    struct object *object =
        create_object(fd, SRQ, (uint32_t[MAX_PARENTS]){in->pd_handle, xrcd, cq});
    if (!object)
        return ENOMEM;
    *get_srq(object) = (struct rq){driver->buf_addr,
                                   driver->db_addr,
                                   round_up_to_power_of_two(in->max_wr + 1),
                                   entry_size,
                                   in->pd_handle,
                                   xrcd,
                                   cq,
                                   driver->uidx,
                                   .is_shared = true};
    *out = (struct ib_uverbs_create_srq_resp){object->handle, get_srq(object)->entries - 1,
                                              in->max_sge, object->handle};
    ((struct mlx5_ib_create_srq_resp *)(out + 1))->srqn = object->handle;
    return 0;
}
