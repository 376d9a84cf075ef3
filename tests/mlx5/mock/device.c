/* The device and its port: settings, sysfs files and attributes. */
#include "mlx5.h"

#include <limits.h>
#include <sys/eventfd.h>

#define NODE_GUID 0x0200000000000001ull

const char device_name[] = "mlx5_0";
bool is_roce, is_discarding;

void configure_model(void)
{
    is_roce = is_enabled("MOCK_MLX5_ROCE");
    is_discarding = is_enabled("MOCK_MLX5_DISCARD");
}

void create_model_sysfs(void)
{
    const char *loopback_gid = "0000:0000:0000:0000:0000:ffff:7f00:0001";
    write_device_attribute("node_type", "1: CA");
    write_device_attribute("device/modalias",
                           "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00");
    if (is_roce) {
        write_device_attribute("ports/1/gids/0", loopback_gid);
        write_device_attribute("ports/1/gids/1", loopback_gid);
        write_device_attribute("ports/1/gid_attrs/types/0", "IB/RoCE v1");
        write_device_attribute("ports/1/gid_attrs/types/1", "RoCE v2");
    } else {
        write_device_attribute("ports/1/gids/0", "fe80:0000:0000:0000:0200:0000:0000:0001");
    }
}

int create_context(struct ib_uverbs_get_context_resp *out)
{
    struct mlx5_ib_alloc_ucontext_resp driver = {
        .qp_tab_size = MAX_OBJECTS,
        .bf_reg_size = 512,
        .cache_line_size = 64,
        .num_ports = 1,
        .max_sq_desc_sz = MAX_SEND_WQE,
        .max_rq_desc_sz = MAX_RECEIVE_WQE,
        .max_send_wqebb = MAX_WQES,
        .max_recv_wr = MAX_WQES,
        .max_srq_recv_wr = MAX_WQES,
        .cqe_version = 1,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
    };
    *out = (struct ib_uverbs_get_context_resp){eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 8};
    memcpy(out + 1, &driver, offsetof(__typeof__(driver), dump_fill_mkey));
    start_device();
    return 0;
}

int query_device(void *out, size_t size)
{
    const uint32_t odp = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                         IBV_ODP_SUPPORT_ATOMIC | IBV_ODP_SUPPORT_SRQ_RECV;
    const uint32_t flags = IBV_DEVICE_XRC | IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID;
    struct ib_uverbs_ex_query_device_resp device = {
        .base =
            {
                .fw_ver = 20ull << 32,
                .node_guid = htobe64(NODE_GUID),
                .sys_image_guid = htobe64(NODE_GUID),
                .max_mr_size = UINT64_MAX,
                .page_size_cap = -PAGE_BYTES,
                .vendor_id = 0x2c9,
                .vendor_part_id = 4123,
                .max_qp = MAX_OBJECTS,
                .max_qp_wr = MAX_WQES,
                .device_cap_flags = flags,
                .max_sge = 30,
                .max_sge_rd = 30,
                .max_cq = MAX_OBJECTS,
                .max_cqe = MAX_CQES - 1,
                .max_mr = MAX_OBJECTS,
                .max_pd = MAX_OBJECTS,
                .max_qp_rd_atom = MAX_RD_ATOMIC,
                .max_qp_init_rd_atom = MAX_RD_ATOMIC,
                .max_res_rd_atom = MAX_OBJECTS * MAX_RD_ATOMIC,
                .atomic_cap = IBV_ATOMIC_HCA,
                .max_ah = INT_MAX,
                .max_srq = MAX_OBJECTS,
                .max_srq_wr = MAX_WQES - 1,
                .max_srq_sge = 31,
                .max_pkeys = 1,
                .local_ca_ack_delay = 16,
                .phys_port_cnt = 1,
            },
        .response_length = MIN(size, sizeof device),
        .device_cap_flags_ex = flags,
        .odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                     {odp | IBV_ODP_SUPPORT_RECV, 0, IBV_ODP_SUPPORT_SEND}},
        .xrc_odp_caps = odp,
        .timestamp_mask = INT64_MAX,
        .hca_core_clock = CLOCK_KHZ,
        .max_dm_size = MAX_DEVICE_MEMORY,
    };
    memcpy(out, &device, device.response_length);
    return 0;
}

static uint32_t count_gids(void)
{
    return is_roce ? 2 : 1;
}

int query_port(const struct ib_uverbs_query_port *in, struct ib_uverbs_query_port_resp *out)
{
    *out = (struct ib_uverbs_query_port_resp){
        .max_msg_sz = MAX_MESSAGE,
        .gid_tbl_len = count_gids(),
        .pkey_tbl_len = 1,
        .lid = is_roce ? 0 : LID,
        .sm_lid = is_roce ? 0 : LID,
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .max_vl_num = 1,
        .active_width = 2,
        .active_speed = 32,
        .phys_state = 5,
        .link_layer = is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = is_roce ? IBV_QPF_GRH_REQUIRED : 0,
    };
    return in->port_num == 1 ? 0 : EINVAL;
}

int check_address(uint8_t port, bool is_global, uint8_t gid_index)
{
    if (port != 1 || (is_roce && !is_global) || (is_global && gid_index >= count_gids()))
        return REFUSE(EINVAL, "address with port %u, is_global %d, sgid_index %u", port, is_global,
                      gid_index);
    return 0;
}
