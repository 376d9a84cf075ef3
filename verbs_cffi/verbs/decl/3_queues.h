/* Completion queues, shared receive queues, XRC domains, queue pairs and address handles. */
// clang-format off
enum { IBV_WC_EX_WITH_BYTE_LEN, IBV_WC_EX_WITH_IMM, IBV_WC_EX_WITH_QP_NUM, IBV_WC_EX_WITH_SRC_QP,
       IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, ... };
enum { IBV_CQ_INIT_ATTR_MASK_FLAGS, VC_CQ_INIT_ATTR_MASK_PD, IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
       ... };
enum { IBV_XRCD_INIT_ATTR_FD, IBV_XRCD_INIT_ATTR_OFLAGS, ... };
enum { IBV_SRQT_XRC, IBV_SRQ_INIT_ATTR_TYPE, IBV_SRQ_INIT_ATTR_PD, IBV_SRQ_INIT_ATTR_XRCD,
       IBV_SRQ_INIT_ATTR_CQ, ... };
enum { IBV_QP_INIT_ATTR_PD, IBV_QP_INIT_ATTR_XRCD, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
       IBV_QP_OPEN_ATTR_NUM, IBV_QP_OPEN_ATTR_XRCD, IBV_QP_OPEN_ATTR_TYPE, ... };
enum { IBV_QP_STATE, IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_AV,
       IBV_QP_PATH_MTU, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN,
       IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN, IBV_QP_MAX_DEST_RD_ATOMIC,
       IBV_QP_DEST_QPN, ... };

struct ibv_comp_channel { int fd; ...; };
struct ibv_cq { int cqe; ...; };
struct ibv_cq_ex { ...; };
struct ibv_cq_init_attr_ex { ...; };
struct vc_cq_init_attr {
    uint32_t cqe, comp_vector, comp_mask, flags;
    struct ibv_pd *parent_domain;
    struct ibv_comp_channel *channel;
    uint64_t wc_flags;
    ...;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context);
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel);
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector);
struct ibv_cq_ex *ibv_create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);
struct ibv_cq *ibv_cq_ex_to_cq(struct ibv_cq_ex *cq);
int ibv_destroy_cq(struct ibv_cq *cq);
int ibv_req_notify_cq(struct ibv_cq *cq, int solicited_only);
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context);
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count);

struct ibv_xrcd { ...; };
struct ibv_xrcd_init_attr { uint32_t comp_mask; int fd, oflags; ...; };
struct ibv_srq { ...; };
struct ibv_srq_attr { uint32_t max_wr, max_sge; ...; };
struct ibv_srq_init_attr { struct ibv_srq_attr attr; ...; };
struct ibv_srq_init_attr_ex {
    struct ibv_srq_attr attr;
    uint32_t comp_mask;
    int srq_type;
    struct ibv_pd *pd;
    struct ibv_xrcd *xrcd;
    struct ibv_cq *cq;
    ...;
};

struct ibv_xrcd *ibv_open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr);
int ibv_close_xrcd(struct ibv_xrcd *xrcd);
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr);
struct ibv_srq *ibv_create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr);
int ibv_get_srq_num(struct ibv_srq *srq, uint32_t *number);
int ibv_destroy_srq(struct ibv_srq *srq);

struct ibv_ah { ...; };
struct ibv_global_route {
    union ibv_gid dgid;
    uint32_t flow_label;
    uint8_t sgid_index, hop_limit, traffic_class;
    ...;
};
struct ibv_ah_attr {
    struct ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl, is_global, port_num;
    ...;
};

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr);
int ibv_destroy_ah(struct ibv_ah *ah);

struct ibv_qp { uint32_t qp_num; int state; ...; };
struct ibv_qp_ex { ...; };
struct ibv_qp_cap {
    uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
    ...;
};
struct ibv_qp_init_attr { ...; };
struct ibv_qp_init_attr_ex {
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_qp_cap cap;
    int qp_type;
    uint32_t comp_mask;
    struct ibv_pd *pd;
    struct ibv_xrcd *xrcd;
    uint64_t send_ops_flags;
    ...;
};
struct ibv_qp_open_attr { uint32_t comp_mask, qp_num; struct ibv_xrcd *xrcd; int qp_type; ...; };
struct ibv_qp_attr {
    int qp_state, path_mtu;
    uint32_t qkey, rq_psn, sq_psn, dest_qp_num;
    unsigned qp_access_flags;
    struct ibv_ah_attr ah_attr;
    uint16_t pkey_index;
    uint8_t max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
        rnr_retry;
    ...;
};

struct ibv_qp *ibv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
struct ibv_qp *ibv_open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr);
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp);
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init_attr);
int ibv_destroy_qp(struct ibv_qp *qp);
bool vc_query_data_in_order(struct ibv_qp *qp, int opcode);
