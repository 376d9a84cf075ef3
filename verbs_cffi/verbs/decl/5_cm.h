/* librdmacm. The caller always creates the QPs, so rdma_create_qp is not declared. */
// clang-format off
enum { RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RAI_PASSIVE, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, ... };

struct rdma_event_channel { int fd; ...; };
struct rdma_cm_id { struct ibv_context *verbs; uint8_t port_num; ...; };
struct rdma_addrinfo {
    int ai_flags, ai_family, ai_qp_type, ai_port_space;
    uint32_t ai_src_len;
    struct sockaddr *ai_src_addr;
    ...;
};
struct rdma_conn_param {
    const void *private_data;
    uint8_t private_data_len, responder_resources, initiator_depth, flow_control, retry_count,
        rnr_retry_count, srq;
    uint32_t qp_num;
};
struct rdma_ud_param {
    const void *private_data;
    uint8_t private_data_len;
    struct ibv_ah_attr ah_attr;
    uint32_t qp_num, qkey;
    ...;
};
struct rdma_cm_event { struct rdma_cm_id *id; int event, status; ...; };

void *vc_get_event_parameters(struct rdma_cm_event *event);
struct rdma_event_channel *rdma_create_event_channel(void);
void rdma_destroy_event_channel(struct rdma_event_channel *channel);
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event);
int rdma_ack_cm_event(struct rdma_cm_event *event);
int rdma_create_ep(struct rdma_cm_id **id, struct rdma_addrinfo *info, struct ibv_pd *pd,
                   struct ibv_qp_init_attr *attr);
int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel);
int rdma_destroy_id(struct rdma_cm_id *id);
int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t length);
uint16_t rdma_get_src_port(struct rdma_cm_id *id);
int rdma_listen(struct rdma_cm_id *id, int backlog);
int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *destination,
                      int timeout_ms);
int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms);
int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask);
int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters);
int rdma_establish(struct rdma_cm_id *id);
int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *parameters);
int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t length);
int rdma_disconnect(struct rdma_cm_id *id);

struct vc_ece { uint32_t vendor_id, options, comp_mask; };

int vc_ibv_query_ece(struct ibv_qp *qp, struct vc_ece *ece);
int vc_ibv_set_ece(struct ibv_qp *qp, struct vc_ece *ece);
int vc_rdma_get_remote_ece(struct rdma_cm_id *id, struct vc_ece *ece);
int vc_rdma_set_local_ece(struct rdma_cm_id *id, struct vc_ece *ece);
