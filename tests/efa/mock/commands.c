/* Dispatches the commands that depend on the EFA model. */
#include "efa.h"

static int register_efa_memory(const struct command *command)
{
    const struct ib_uverbs_reg_mr *in = command->in;
    uint32_t unsupported = in->access_flags & ~(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                                                IB_UVERBS_ACCESS_OPTIONAL_RANGE);
    return unsupported ? REFUSE(EOPNOTSUPP, "MR with access flags %#x", unsupported)
                       : run_common_command(command);
}

int run_command(const struct command *command)
{
    int fd = command->fd;
    const void *in = command->in;
    void *out = command->out;
    switch (command->number) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
    case EXTENDED(QUERY_DEVICE):
        return query_device(command);
    case IB_USER_VERBS_CMD_REG_MR:
        return register_efa_memory(command);
    case IB_USER_VERBS_CMD_CREATE_AH:
        return create_ah(fd, in, out);
    case IB_USER_VERBS_CMD_CREATE_CQ:
        return create_cq(fd, in, out);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        return destroy_object(fd, command->handle, CQ);
    case IB_USER_VERBS_CMD_CREATE_QP:
        return create_qp(fd, in, out);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        return modify_qp(fd, in);
    case IB_USER_VERBS_CMD_QUERY_QP:
        return query_qp(fd, command->handle, out);
    default:
        return run_common_command(command);
    }
}

int run_method(int fd __attribute__((unused)),
               struct ib_uverbs_ioctl_hdr *request __attribute__((unused)))
{
    return EPROTONOSUPPORT;
}
