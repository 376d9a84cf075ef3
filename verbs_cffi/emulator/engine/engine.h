/* The data path: the send queue and the execution of its work requests. */
#pragma once

#include "../queues/queues.h"

#pragma GCC visibility push(hidden)

enum { MAX_BUFFERED_REQUESTS = 256 }; /* completed early; their WQEs remain in the ring */

struct wqe {
    uint64_t wr_id, length;
    uint8_t opcode, flags, status, num_sge;
    bool is_lost;
    uint32_t imm_data, rkey, dest_qpn, srqn;
    uint64_t qkey; /* or the access key of a DCT */
    uint64_t remote_addr, operand, swap;
    uint64_t post_ns, arrival_ns, completion_ns;
    uint64_t inbox_position; /* inbox end position of a write to private memory, or 0 */
    char *buffered_payload;  /* set if the request has completed early */
    struct address address;  /* only if the QP is connectionless */
    struct ibv_sge sges[];   /* or the inline data */
};

/* The peer that owns a QP or SRQ number, cached between requests. */
struct route {
    uint32_t number;
    struct peer *peer;
};

/* State of the oldest request that has not finished executing. */
struct transfer {
    uint64_t transferred_bytes;
    uint64_t retry_deadline_ns; /* 0: no retry in progress */
    bool is_rnr;                /* the retry is due to RNR, not to a missing ACK */
    int reply_slot;             /* in `reply_peer`; valid if `reply_position` != 0 */
    uint64_t reply_position;
    struct peer *reply_peer;
    uint32_t dequeued_srq_number; /* source of `dequeued_receive`, or 0 */
    uint64_t dequeued_receive[sizeof(struct receive) / 8 + MAX_SGE * sizeof(struct ibv_sge) / 8];
};

/* Per-QP link scheduling state, in virtual time. */
struct flow {
    bool is_timed;
    uint64_t link_free_ns, random_state;
    double tx_remainder, rx_remainder;
    uint64_t read_count, read_completion_ns[MAX_RD_ATOMIC];
};

/* The first members of struct mlx5dv_qp_ex. */
struct dc_builder {
    uint64_t comp_mask;
    void (*set_address)(struct dc_builder *, struct ibv_ah *, uint32_t dct_number, uint64_t key);
};

struct qp {
    struct object object;
    union {
        struct ibv_qp verbs;
        struct ibv_qp_ex extended;
    };
    int type; /* verbs.qp_type, or a QPT_* value */
    _Atomic bool lock;
    bool signal_all, discards_data, has_wr_api, has_failed, must_receive_first;
    bool was_connected;                /* an iWARP QP connects only once, even after a reset */
    bool completes_immediately;        /* discards_data, in RTS, and !flow.is_timed */
    uint32_t opcodes, builder_opcodes; /* bitmasks of the allowed opcodes */
    /* Send queue indexes, in pipeline order. */
    uint32_t built, posted, scheduled, executed, completed;
    uint32_t buffered_count, free_buffer_bytes; /* iWARP's socket buffer; from `completed` on */
    _Atomic uint32_t freed_count;
    struct ibv_qp_cap cap;
    char *wqes;
    uint32_t wqe_mask, wqe_stride;
    struct wqe *current_wqe; /* between ibv_wr_start and ibv_wr_complete */
    int build_error;
    unsigned batch_flags; /* OR of the flags of all requests in the batch */
    struct cq *send_cq;
    struct peer *owner; /* another process for a QP from ibv_open_qp */
    struct endpoint *endpoint;
    struct address address;
    struct route route, srq_route;
    struct mapping *mapping;
    uint64_t last_write_position; /* inbox position of the last write to private memory */
    uint64_t stall_start_ns, cached_peer_inbox_head;
    uint64_t cached_local_inbox_head; /* at the last post */
    uint64_t deferral_deadline_ns;    /* 0: no deferral; INFINITE_NS: not started yet */
    bool is_pending;
    struct qp *next_pending;
    struct flow flow;
    struct transfer transfer;
    struct receive_queue receives;
    struct xrcd *xrcd;
    struct dc_builder dc_builder;
    struct ibv_qp_attr attr;
    uint32_t ece_options, requested_ece_options; /* the latter applies from the next modify */
};

/* Contiguous ranges of the requester's and of the responder's memory. */
struct local_segment {
    char *data;
    uint64_t length;
};

struct remote_segment {
    struct region *region;
    struct ibv_sge range;
};

struct message {
    struct local_segment local[MAX_SGE + 1];
    struct remote_segment remote[MAX_SGE];
    uint64_t length;
    uint64_t inbox_position; /* nonzero if the transfer used the inbox */
};

enum delivery_status { DELIVERY_DONE, DELIVERY_BLOCKED, DELIVERY_NO_RESPONSE, DELIVERY_RNR };

extern struct progress {
    _Atomic unsigned pending_qp_count, armed_cq_count;
    _Atomic bool was_polled; /* since the progress thread last checked */
    _Atomic bool is_thread_running;
    _Atomic uint64_t delay_ns; /* of the inter-process link configured last */
} progress;

/* post.c, builder.c */
void install_post_ops(struct verbs_context *verbs);
void install_wr_ops(struct ibv_qp_ex *qp);
uint32_t get_allowed_opcodes(const struct context *context, int type);
int wqe_append_inline(struct qp *qp, struct wqe *wqe, const void *data, size_t length);
int wqe_set_sges(struct qp *qp, struct wqe *wqe, const struct ibv_sge *sges, size_t count);
int wqe_set_datagram(struct qp *qp, struct wqe *wqe, struct ibv_ah *ah, uint32_t qpn,
                     uint32_t qkey);
int receive_queue_post(struct receive_queue *queue, struct ibv_recv_wr *wr,
                       struct ibv_recv_wr **bad_wr);
void ring_doorbell_and_unlock(struct qp *qp);

/* send_queue.c */
uint64_t send_queue_advance(struct qp *qp);
void send_queue_detect_pingpong(struct qp *qp);
void send_queue_reset(struct qp *qp);

/* link.c */
bool link_is_timed(struct qp *qp, uint32_t dest_qpn);
void link_schedule(struct qp *qp, struct wqe *wqe, uint64_t now);
uint64_t link_get_delay_ns(struct qp *qp, uint32_t dest_qpn);
uint64_t get_ack_timeout_ns(const struct qp *qp, unsigned attempts);

/* responder.c */
enum delivery_status deliver_request(struct qp *qp, struct wqe *wqe, struct message *message);

/* transfer.c */
enum delivery_status transfer_to_responder(struct qp *qp, struct peer *peer, struct wqe *wqe,
                                           struct message *message);
enum delivery_status transfer_from_responder(struct qp *qp, struct peer *peer, struct wqe *wqe,
                                             struct message *message);
void transfer_reset(struct qp *qp);
void route_update(struct qp *qp, struct route *route, uint32_t number);

/* progress.c */
void progress_add_qp(struct qp *qp);
void progress_remove_qp(struct qp *qp);
void progress_run(void);
void progress_handle_empty_poll(void);
void progress_start(void);
void progress_stop(void);
void progress_reset_after_fork(void);
extern __thread unsigned empty_poll_count __attribute__((tls_model("initial-exec")));

#pragma GCC visibility pop

static inline bool is_reliable(const struct qp *qp)
{
    return qp->type != IBV_QPT_UC && qp->type != IBV_QPT_UD;
}

/* Returns whether each request names its destination. */
static inline bool is_connectionless(const struct qp *qp)
{
    return qp->type == IBV_QPT_UD || qp->type >= QPT_SRD;
}

static inline bool is_atomic(unsigned opcode)
{
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/* Returns whether the responder sends the payload. */
static inline bool is_fetch(unsigned opcode)
{
    return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

static inline bool is_send(unsigned opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static inline struct wqe *get_wqe(const struct qp *qp, uint32_t index)
{
    return (struct wqe *)(qp->wqes + (size_t)(index & qp->wqe_mask) * qp->wqe_stride);
}

static inline struct peer *resolve_peer(struct qp *qp, struct route *route, uint32_t number)
{
    if (route->number != number || !route->peer)
        route_update(qp, route, number);
    return route->peer;
}

static inline bool is_signalled(const struct qp *qp, unsigned flags)
{
    return flags & IBV_SEND_SIGNALED || qp->signal_all;
}

static inline int check_opcode_and_capacity(const struct qp *qp, uint32_t index, uint32_t opcodes,
                                            unsigned opcode)
{
    if (opcode > 31 || !(opcodes >> opcode & 1))
        return EINVAL;
    return index - LOAD(qp->freed_count) >= qp->cap.max_send_wr ? ENOMEM : 0;
}

/* libmlx5 has one check for both errors: it allows no SGE before RTS. */
static inline int get_state_or_sge_errno(const struct qp *qp)
{
    return qp->object.context->settings.profile->models_libmlx5 ? ENOMEM : EINVAL;
}

static inline int check_can_post(const struct qp *qp, uint32_t opcodes, unsigned opcode)
{
    enum ibv_qp_state state = qp->completes_immediately ? IBV_QPS_RTS : LOAD(qp->endpoint->state);
    return state == IBV_QPS_RTS || state == IBV_QPS_ERR
               ? check_opcode_and_capacity(qp, qp->built, opcodes, opcode)
           : get_link_type(qp->object.context) == LINK_IWARP ? ENOTCONN
                                                             : get_state_or_sge_errno(qp);
}

/* Advances all pipeline indexes to `index`, for requests that complete when posted. */
static inline void set_send_indexes(struct qp *qp, uint32_t index)
{
    qp->built = qp->posted = qp->scheduled = qp->executed = qp->completed = index;
}

/* Initializes the next WQE; `qp->built++` adds it to the queue. */
static inline struct wqe *wqe_begin(struct qp *qp, unsigned opcode, uint64_t wr_id, unsigned flags)
{
    struct wqe *wqe = get_wqe(qp, qp->built);
    wqe->wr_id = wr_id;
    wqe->length = 0;
    wqe->opcode = opcode;
    wqe->flags = flags & ~IBV_SEND_INLINE;
    wqe->status = IBV_WC_SUCCESS;
    wqe->num_sge = 0;
    wqe->is_lost = false;
    wqe->buffered_payload = NULL;
    wqe->dest_qpn = qp->attr.dest_qp_num;
    wqe->srqn = 0;
    return wqe;
}

static inline void complete_send(struct qp *qp, uint32_t index, uint64_t wr_id, unsigned opcode,
                                 unsigned status, uint32_t length)
{
    static const uint8_t opcodes[] = {
        [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
        [IBV_WR_SEND] = IBV_WC_SEND,
        [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
        [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
    };
    struct completion completion = {
        .wr_id = wr_id,
        .position = index + 1,
        .freed_count = &qp->freed_count,
        .byte_len = is_fetch(opcode) ? length : 0, /* hardware sets it for fetches only */
        .qp_num = qp->verbs.qp_num,
        .status = status,
        .opcode = opcodes[opcode],
    };
    cq_push_send(qp->send_cq, &completion);
}

/* Every CQ poll also advances all pending QPs and drains the inbox. */
static inline void progress_poll(void)
{
    if (!LOAD(progress.was_polled))
        STORE(progress.was_polled, true);
    if (LOAD(progress.pending_qp_count) || inbox_has_entries())
        progress_run();
}
