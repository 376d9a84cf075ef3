/* Devices, ports and their events. The compiler fills in whatever "..." leaves out. */
// clang-format off
enum { IBV_DEVICE_XRC, IBV_QPF_GRH_REQUIRED, IBV_ODP_SUPPORT, IBV_ODP_SUPPORT_IMPLICIT, ... };

struct ibv_device { int node_type; int transport_type; char ibdev_path[...]; ...; };
struct ibv_context { struct ibv_device *device; int async_fd; int num_comp_vectors; ...; };
union ibv_gid { uint8_t raw[16]; ...; };

struct ibv_device_attr {
    char fw_ver[64];
    uint64_t node_guid, max_mr_size;
    uint32_t vendor_id, vendor_part_id, hw_ver;
    unsigned device_cap_flags;
    int max_qp, max_qp_wr, max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_ah;
    int max_qp_rd_atom, max_qp_init_rd_atom, max_srq, max_srq_wr, max_srq_sge;
    int atomic_cap;
    uint8_t phys_port_cnt;
    ...;
};
struct ibv_odp_caps {
    uint64_t general_caps;
    struct { uint32_t rc_odp_caps, uc_odp_caps, ud_odp_caps; } per_transport_caps;
    ...;
};
struct ibv_device_attr_ex {
    struct ibv_device_attr orig_attr;
    struct ibv_odp_caps odp_caps;
    uint64_t completion_timestamp_mask, hca_core_clock, max_dm_size;
    uint32_t xrc_odp_caps;
    ...;
};
struct ibv_port_attr {
    int state, max_mtu, active_mtu, gid_tbl_len;
    uint32_t max_msg_sz;
    uint16_t pkey_tbl_len, lid;
    uint8_t active_width, active_speed, link_layer, flags;
    ...;
};
struct ibv_async_event {
    union { struct ibv_qp *qp; int port_num; } element;
    int event_type;
    ...;
};
struct vc_gid_entry { union ibv_gid gid; uint32_t gid_index, port_num, gid_type, ndev_ifindex; };

struct ibv_device **ibv_get_device_list(int *count);
void ibv_free_device_list(struct ibv_device **list);
const char *ibv_get_device_name(struct ibv_device *device);
struct ibv_context *ibv_open_device(struct ibv_device *device);
int ibv_close_device(struct ibv_context *context);
int ibv_query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                        struct ibv_device_attr_ex *attr);
int ibv_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr);
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid);
int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, uint16_t *pkey);
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event);
void ibv_ack_async_event(struct ibv_async_event *event);
ssize_t vc_query_gid_table(struct ibv_context *context, struct vc_gid_entry *entries,
                           size_t max_entries);
unsigned if_nametoindex(const char *name);
