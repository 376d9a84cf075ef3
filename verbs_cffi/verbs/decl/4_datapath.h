/* Work requests and completions; datapath.h explains the vc_ helpers. */
// clang-format off
enum { IBV_SEND_SIGNALED, IBV_SEND_SOLICITED, IBV_SEND_INLINE, IBV_SEND_FENCE, ... };
enum { VC_CONNECTED, VC_DATAGRAM, VC_RECEIVE, VC_CLOSED, VC_MISMATCH, VC_POLL_MAX, ... };

struct ibv_send_wr {
    uint64_t wr_id;
    struct ibv_send_wr *next;
    struct ibv_sge *sg_list;
    int num_sge, opcode;
    unsigned send_flags;
    uint32_t imm_data;
    union {
        struct { uint64_t remote_addr; uint32_t rkey; } rdma;
        struct { uint64_t remote_addr, compare_add, swap; uint32_t rkey; } atomic;
        struct { struct ibv_ah *ah; uint32_t remote_qpn, remote_qkey; } ud;
    } wr;
    union { struct { uint32_t remote_srqn; } xrc; } qp_type;
    ...;
};
struct ibv_recv_wr {
    uint64_t wr_id;
    struct ibv_recv_wr *next;
    struct ibv_sge *sg_list;
    int num_sge;
    ...;
};
struct vc_signals { int count; bool is_last_unsignalled; };
struct vc_work {
    void *first_wr;
    bool **open_flags;
    int dependency_count, type, posted_count;
    struct vc_signals signals;
    ...;
};
struct vc_poller { struct ibv_cq *cq; struct ibv_cq_ex *extended_cq; bool has_timestamps; };

struct vc_signals vc_count_signals(const struct vc_work *work, int request_count);
uint32_t htonl(uint32_t value);
