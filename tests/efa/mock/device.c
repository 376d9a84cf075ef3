/* The device and its port: sysfs files, attributes and address handles. */
#include "efa.h"

#include <sys/eventfd.h>

const char device_name[] = "efa_0";
bool is_discarding;
static const uint8_t PORT_GID[16] = {0xfe, 0x80, [8] = 2, [15] = 1};

void configure_model(void)
{
    is_discarding = is_enabled("MOCK_EFA_DISCARD");
}

void create_model_sysfs(void)
{
    write_device_attribute("node_type", "7: unspecified");
    write_device_attribute("device/modalias",
                           "pci:v00001D0Fd0000EFA0sv00001D0Fsd0000EFA0bc02sc00i00");
    write_device_attribute("ports/1/gids/0", "fe80:0000:0000:0000:0200:0000:0000:0001");
}

int create_context(struct ib_uverbs_get_context_resp *out)
{
    struct efa_ibv_alloc_ucontext_resp *driver = (void *)(out + 1);
    *out = (struct ib_uverbs_get_context_resp){eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 1};
    driver->cmds_supp_udata_mask =
        EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH;
    driver->sub_cqs_per_cq = 1;
    driver->inline_buf_size = INLINE_BYTES;
    driver->max_llq_size = MAX_SEND_WQES * sizeof(struct send_wqe);
    driver->min_sq_wr = 16;
    start_device();
    return 0;
}

int query_device(const struct command *command)
{
    struct ib_uverbs_ex_query_device_resp device = {
        .base =
            {
                .max_mr_size = 1ull << 36,
                .page_size_cap = PAGE_BYTES,
                .vendor_id = 0x1d0f,
                .vendor_part_id = 0xefa0,
                .max_qp = MAX_OBJECTS,
                .max_qp_wr = MAX_SEND_WQES,
                .max_sge = SEND_SEGMENTS,
                .max_sge_rd = 1,
                .max_cq = MAX_OBJECTS,
                .max_cqe = MAX_CQES,
                .max_mr = MAX_OBJECTS,
                .max_pd = MAX_OBJECTS,
                .max_ah = MAX_OBJECTS,
                .max_pkeys = 1,
                .phys_port_cnt = 1,
            },
        .response_length = MIN(command->out_size, sizeof device),
    };
    struct efa_ibv_ex_query_device_resp driver = {
        .max_sq_wr = MAX_SEND_WQES,
        .max_rq_wr = MAX_RECEIVE_WQES,
        .max_sq_sge = SEND_SEGMENTS,
        .max_rq_sge = MAX_RECEIVE_SEGMENTS,
        .max_rdma_size = MAX_READ_BYTES,
        .device_caps = EFA_QUERY_DEVICE_CAPS_RDMA_READ | EFA_QUERY_DEVICE_CAPS_RNR_RETRY,
    };
    memcpy(command->out, &device, device.response_length);
    if (command->driver_out_size)
        memcpy(command->driver_out, &driver, MIN(command->driver_out_size, sizeof driver));
    return 0;
}

/* The link layer is unspecified, and there is no LID. */
int query_port(const struct ib_uverbs_query_port *in, struct ib_uverbs_query_port_resp *out)
{
    *out = (struct ib_uverbs_query_port_resp){
        .max_msg_sz = MAX_SEND_BYTES,
        .gid_tbl_len = 1,
        .pkey_tbl_len = 1,
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .max_vl_num = 1,
        .active_width = 2,
        .active_speed = 32,
        .phys_state = 5,
    };
    return in->port_num == 1 ? 0 : EINVAL;
}

int create_ah(int fd, const struct ib_uverbs_create_ah *in, struct ib_uverbs_create_ah_resp *out)
{
    const struct ib_uverbs_ah_attr *attr = &in->attr;
    if (!find_owned(fd, in->pd_handle, PD) || attr->port_num != 1 || !attr->is_global ||
        attr->grh.sgid_index || memcmp(attr->grh.dgid, PORT_GID, sizeof PORT_GID))
        return REFUSE(EINVAL,
                      "address with port %u, is_global %u, sgid_index %u, or an unknown dgid",
                      attr->port_num, attr->is_global, attr->grh.sgid_index);
    int error = create_handle(fd, AH, in->pd_handle, &out->ah_handle);
    ((struct efa_ibv_create_ah_resp *)(out + 1))->efa_address_handle = out->ah_handle;
    return error;
}
