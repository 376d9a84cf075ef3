/* Device and port attribute queries. */
#include <endian.h>
#include <stdio.h>

#include "core.h"

static const uint16_t PKEYS[] = {0xffff, 0x8001};

__be64 get_node_guid(void)
{
    return htobe64(UINT64_C(2) << 56 | (self.node ? self.node->id : 0));
}

unsigned get_pkey_count(const struct context *context)
{
    return get_link_type(context) == LINK_INFINIBAND ? ARRAY_SIZE(PKEYS) : 1;
}

int ibv_query_device(struct ibv_context *verbs, struct ibv_device_attr *attr)
{
    const struct context *context = get_context(verbs);
    const struct profile *profile = context->settings.profile;
    bool has_srq = has_feature(context, HAS_SRQ);
    int max_rd_atomic = has_feature(context, HAS_SRD) ? 0 : MAX_RD_ATOMIC;
    if (fail_with_errno(inject_fault("ibv_query_device")))
        return errno;
    *attr = (struct ibv_device_attr){
        .node_guid = get_node_guid(),
        .sys_image_guid = get_node_guid(),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~UINT64_C(0xfff),
        .vendor_part_id = context->settings.part_id,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_QUEUE_DEPTH,
        .device_cap_flags = IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
                            (has_feature(context, HAS_XRC) ? IBV_DEVICE_XRC : 0),
        .max_sge = profile->max_sge,
        .max_sge_rd = profile->max_sge_rd,
        .max_cq = 1 << 16,
        .max_cqe = MAX_CQ_DEPTH,
        .max_mr = MAX_REGIONS,
        .max_pd = 1 << 16,
        .max_qp_rd_atom = max_rd_atomic,
        .max_res_rd_atom = max_rd_atomic * MAX_QPS,
        .max_qp_init_rd_atom = max_rd_atomic,
        .atomic_cap = has_feature(context, HAS_ATOMICS) ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
        .max_ah = has_feature(context, HAS_UD) ? 1 << 16 : 0,
        .max_srq = has_srq ? MAX_SRQS : 0,
        .max_srq_wr = has_srq ? MAX_QUEUE_DEPTH : 0,
        .max_srq_sge = has_srq ? profile->max_sge : 0,
        .max_pkeys = get_pkey_count(context),
        .phys_port_cnt = 1,
    };
    snprintf(attr->fw_ver, sizeof attr->fw_ver, "emulated-%s", profile->name);
    return 0;
}

static void fill_odp_caps(struct ibv_device_attr_ex *attr)
{
    uint32_t two_sided = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    uint32_t all_operations =
        two_sided | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    attr->odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    attr->odp_caps.per_transport_caps.rc_odp_caps = attr->xrc_odp_caps = all_operations;
    attr->odp_caps.per_transport_caps.uc_odp_caps = two_sided | IBV_ODP_SUPPORT_WRITE;
    attr->odp_caps.per_transport_caps.ud_odp_caps = two_sided;
}

/* The caller's struct may be smaller or larger, depending on its header version. */
void copy_attributes(void *destination, size_t capacity, const void *source, size_t bytes)
{
    memset(destination, 0, capacity);
    memcpy(destination, source, MIN(capacity, bytes));
}

static int query_device_ex(struct ibv_context *verbs, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *result, size_t capacity)
{
    (void)input;
    const struct context *context = get_context(verbs);
    struct ibv_device_attr_ex attr = {.max_dm_size = context->settings.profile->device_memory};
    if (ibv_query_device(verbs, &attr.orig_attr))
        return errno;
    attr.device_cap_flags_ex = attr.orig_attr.device_cap_flags;
    if (has_feature(context, HAS_ODP))
        fill_odp_caps(&attr);
    if (has_feature(context, HAS_TIMESTAMPS)) {
        attr.completion_timestamp_mask = TIMESTAMP_MASK;
        attr.hca_core_clock = 1000000 / NS_PER_TICK;
    }
    copy_attributes(result, capacity, &attr, sizeof attr);
    return 0;
}

/* Leaves width and speed unset unless their product equals `rate_bps`: an approximation would make
 * the reported percentage of line rate wrong. */
static void fill_width_and_speed(struct ibv_port_attr *attr, uint64_t rate_bps)
{
    static const struct {
        uint8_t code, value;
    } widths[] = {{2, 4}, {1, 1}, {16, 2}, {4, 8}, {8, 12}},
      speeds_gbps[] = {{8, 10}, {32, 25}, {64, 50}, {128, 100}};
    for (size_t width = 0; width < ARRAY_SIZE(widths); width++)
        for (size_t speed = 0; speed < ARRAY_SIZE(speeds_gbps); speed++)
            if (UINT64_C(1000000000) * widths[width].value * speeds_gbps[speed].value == rate_bps) {
                attr->active_width = widths[width].code;
                attr->active_speed = speeds_gbps[speed].code;
                return;
            }
}

static int query_port(struct ibv_context *verbs, uint8_t port, struct ibv_port_attr *result,
                      size_t capacity)
{
    enum { PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5 };
    const struct context *context = get_context(verbs);
    const struct settings *settings = &context->settings;
    bool is_ethernet = context->port->is_ethernet, is_efa = get_link_type(context) == LINK_EFA;
    if (fail_with_errno(port == PORT_NUMBER ? inject_fault("ibv_query_port") : EINVAL))
        return errno;
    enum ibv_port_state state =
        get_time_ns() < context->port->link_down_ns ? settings->port_state : IBV_PORT_DOWN;
    struct ibv_port_attr attr = {
        .state = state,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = settings->mtu,
        .gid_tbl_len = MAX_GIDS,
        .port_cap_flags =
            IBV_PORT_CM_SUP | (get_link_type(context) == LINK_ROCE ? IBV_PORT_IP_BASED_GIDS : 0),
        .max_msg_sz = is_efa ? MAX_SRD_SEND_BYTES : MAX_MESSAGE_BYTES,
        .pkey_tbl_len = get_pkey_count(context),
        .lid = is_ethernet ? 0 : self.node->id,
        .sm_lid = !is_ethernet,
        .max_vl_num = 1,
        .phys_state = state == IBV_PORT_DOWN ? PHYSICAL_DISABLED : PHYSICAL_LINK_UP,
        .link_layer = is_efa        ? IBV_LINK_LAYER_UNSPECIFIED
                      : is_ethernet ? IBV_LINK_LAYER_ETHERNET
                                    : IBV_LINK_LAYER_INFINIBAND,
        .flags = get_link_type(context) == LINK_ROCE ? IBV_QPF_GRH_REQUIRED : 0,
    };
    fill_width_and_speed(&attr, settings->rate_bps);
    copy_attributes(result, capacity, &attr, sizeof attr);
    return 0;
}

int(ibv_query_port)(struct ibv_context *verbs, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    return query_port(verbs, port, (struct ibv_port_attr *)attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

const struct gid_entry *get_gid_entry(struct ibv_context *verbs, uint32_t port, uint32_t index)
{
    if (port != PORT_NUMBER || index >= MAX_GIDS)
        return fail_with_null(EINVAL);
    return &get_context(verbs)->settings.gids[index];
}

int ibv_query_gid(struct ibv_context *verbs, uint8_t port, int index, union ibv_gid *gid)
{
    const struct gid_entry *entry = get_gid_entry(verbs, port, index);
    if (!entry)
        return -1;
    *gid = entry->gid;
    return 0;
}

int ibv_query_pkey(struct ibv_context *verbs, uint8_t port, int index, __be16 *pkey)
{
    if (port != PORT_NUMBER || (unsigned)index >= get_pkey_count(get_context(verbs)))
        return fail_with_minus_one(EINVAL);
    *pkey = htobe16(PKEYS[index]);
    return 0;
}

int ibv_get_pkey_index(struct ibv_context *verbs, uint8_t port, __be16 pkey)
{
    __be16 candidate = 0;
    for (int index = 0; !ibv_query_pkey(verbs, port, index, &candidate); index++)
        if (candidate == pkey)
            return index;
    return -1;
}

static int query_rt_values(struct ibv_context *verbs, struct ibv_values_ex *values)
{
    if (!has_feature(get_context(verbs), HAS_TIMESTAMPS))
        return EOPNOTSUPP;
    values->comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
    values->raw_clock = (struct timespec){.tv_nsec = get_time_ns() / NS_PER_TICK & TIMESTAMP_MASK};
    return 0;
}

void install_query_ops(struct verbs_context *verbs)
{
    verbs->query_device_ex = query_device_ex;
    verbs->query_port = query_port;
    verbs->query_rt_values = query_rt_values;
}
