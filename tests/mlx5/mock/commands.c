/* Dispatches the write() commands that depend on the mlx5 model. */
#include "mlx5.h"

static int create_ah(int fd, const struct ib_uverbs_create_ah *in, uint32_t *handle)
{
    int error = check_address(in->attr.port_num, in->attr.is_global, in->attr.grh.sgid_index);
    return error ?: create_handle(fd, AH, in->pd_handle, handle);
}

static int create_basic_cq(int fd, const struct ib_uverbs_create_cq *in,
                           struct ib_uverbs_create_cq_resp *out)
{
    return create_cq(fd, in->user_handle, in->cqe, in->comp_channel, (const void *)(in + 1), out,
                     (void *)(out + 1));
}

static int create_extended_cq(const struct command *command)
{
    const struct ib_uverbs_ex_create_cq *in = command->in;
    return create_cq(command->fd, in->user_handle, in->cqe, in->comp_channel, command->driver_in,
                     command->out, command->driver_out);
}

static int create_basic_srq(int fd, const struct ib_uverbs_create_srq *in, void *out)
{
    struct ib_uverbs_create_xsrq extended = {
        .pd_handle = in->pd_handle, .max_wr = in->max_wr, .max_sge = in->max_sge};
    return create_srq(fd, &extended, (const void *)(in + 1), out);
}

static int modify_extended_qp(int fd, const struct ib_uverbs_modify_qp *in,
                              struct mlx5_ib_modify_qp_resp *driver_out)
{
    *driver_out = (struct mlx5_ib_modify_qp_resp){sizeof *driver_out, .dctn = in->qp_handle};
    return modify_qp(fd, in);
}

int run_command(const struct command *command)
{
    int fd = command->fd;
    const void *in = command->in;
    void *out = command->out;
    switch (command->number) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        return query_device(out, sizeof(struct ib_uverbs_query_device_resp));
    case EXTENDED(QUERY_DEVICE):
        return query_device(out, command->out_size);
    case IB_USER_VERBS_CMD_OPEN_XRCD:
        return open_xrcd(fd, in, out);
    case IB_USER_VERBS_CMD_CREATE_AH:
        return create_ah(fd, in, out);
    case IB_USER_VERBS_CMD_CREATE_CQ:
        return create_basic_cq(fd, in, out);
    case EXTENDED(CREATE_CQ):
        return create_extended_cq(command);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        return destroy_cq(fd, command->handle, out);
    case IB_USER_VERBS_CMD_CREATE_SRQ:
        return create_basic_srq(fd, in, out);
    case IB_USER_VERBS_CMD_CREATE_XSRQ:
        return create_srq(fd, in, (const void *)((const struct ib_uverbs_create_xsrq *)in + 1),
                          out);
    case IB_USER_VERBS_CMD_CREATE_QP:
        return create_qp(fd, in, out);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        return modify_qp(fd, in);
    case EXTENDED(MODIFY_QP):
        return modify_extended_qp(fd, in, command->driver_out);
    case IB_USER_VERBS_CMD_QUERY_QP:
        return query_qp(fd, command->handle, out);
    default:
        return run_common_command(command);
    }
}
