/* Decodes write() commands and ioctl() attributes, and runs the commands that all models share. */
#include "model.h"

static struct command decode_extended_command(const struct ib_uverbs_cmd_hdr *header)
{
    const struct ib_uverbs_ex_cmd_hdr *extension = (const void *)(header + 1);
    return (struct command){
        .in = extension + 1,
        .driver_in = (const char *)(extension + 1) + header->in_words * 8,
        .out = POINTER(extension->response),
        .driver_out = POINTER(extension->response + header->out_words * 8),
        .out_size = header->out_words * 8,
        .driver_out_size = extension->provider_out_words * 8,
    };
}

/* If the command has a response, its address precedes the arguments. */
static struct command decode_command(const struct ib_uverbs_cmd_hdr *header)
{
    struct command command = {.in = header + 1, .out_size = header->out_words * 4};
    size_t handle_offset = command.out_size ? sizeof(uint64_t) : 0;
    if (command.out_size)
        command.out = POINTER(*(const uint64_t *)command.in);
    if (header->in_words * 4 > sizeof *header + handle_offset)
        memcpy(&command.handle, (const char *)command.in + handle_offset, sizeof command.handle);
    return command;
}

int dispatch_command(int fd, const struct ib_uverbs_cmd_hdr *header)
{
    struct command command = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED
                                 ? decode_extended_command(header)
                                 : decode_command(header);
    command.fd = fd;
    command.number = header->command;
    if (command.out)
        memset(command.out, 0, command.out_size);
    return run_command(&command);
}

int run_common_command(const struct command *command)
{
    int fd = command->fd;
    switch (command->number) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
        return create_context(command->out);
    case IB_USER_VERBS_CMD_QUERY_PORT:
        return query_port(command->in, command->out);
    case IB_USER_VERBS_CMD_ALLOC_PD:
        return create_handle(fd, PD, 0, command->out);
    case IB_USER_VERBS_CMD_REG_MR:
        return register_memory(fd, command->in, command->out);
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        return create_channel(fd, command->out);
    case IB_USER_VERBS_CMD_DEALLOC_PD:
        return destroy_object(fd, command->handle, PD);
    case IB_USER_VERBS_CMD_CLOSE_XRCD:
        return destroy_object(fd, command->handle, XRCD);
    case IB_USER_VERBS_CMD_DEREG_MR:
        return destroy_object(fd, command->handle, MR);
    case IB_USER_VERBS_CMD_DESTROY_AH:
        return destroy_object(fd, command->handle, AH);
    case IB_USER_VERBS_CMD_DESTROY_SRQ:
        return destroy_object(fd, command->handle, SRQ);
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return destroy_object(fd, command->handle, QP);
    default:
        return REFUSE(EOPNOTSUPP, "command %#x is not implemented", command->number);
    }
}

struct ib_uverbs_attr *find_attribute(struct ib_uverbs_ioctl_hdr *request, uint16_t id)
{
    static struct ib_uverbs_attr missing_attribute;
    for (int i = 0; i < request->num_attrs; i++)
        if (request->attrs[i].attr_id == id)
            return &request->attrs[i];
    return &missing_attribute;
}

/* Returns an input of up to 8 bytes, or a handle. */
uint64_t get_input(struct ib_uverbs_ioctl_hdr *request, uint16_t id)
{
    const struct ib_uverbs_attr *attribute = find_attribute(request, id);
    uint32_t value32;
    memcpy(&value32, &attribute->data, sizeof value32);
    return attribute->len == sizeof value32 ? value32 : attribute->data;
}

void set_output(struct ib_uverbs_ioctl_hdr *request, uint16_t id, uint64_t value)
{
    struct ib_uverbs_attr *attribute = find_attribute(request, id);
    if (attribute->len == 2)
        *(uint16_t *)attribute->data = value;
    else if (attribute->len == 4)
        *(uint32_t *)attribute->data = value;
    else if (attribute->len == 8)
        *(uint64_t *)attribute->data = value;
    else /* a handle */
        attribute->data = value;
}
