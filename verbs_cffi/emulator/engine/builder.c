/* The ibv_wr_* functions. A batch is atomic: if any request is invalid, none is posted. */
#include "engine.h"

static struct qp *get_qp(struct ibv_qp_ex *extended)
{
    return CONTAINER_OF(extended, struct qp, extended);
}

static void start_batch(struct ibv_qp_ex *extended)
{
    struct qp *qp = get_qp(extended);
    acquire_local_lock(&qp->lock);
    qp->build_error = qp->batch_flags = 0;
    qp->current_wqe = NULL;
}

static void abort_batch(struct ibv_qp_ex *extended)
{
    struct qp *qp = get_qp(extended);
    qp->built = qp->posted;
    release_local_lock(&qp->lock);
}

static OUT_OF_LINE int complete_batch_slow_path(struct qp *qp)
{
    int error = qp->build_error;
    if (error) {
        abort_batch(&qp->extended);
    } else if (!qp->completes_immediately) {
        ring_doorbell_and_unlock(qp);
    } else {
        for (uint32_t index = qp->posted; index != qp->built; index++) {
            const struct wqe *wqe = get_wqe(qp, index);
            if (is_signalled(qp, wqe->flags))
                complete_send(qp, index, wqe->wr_id, wqe->opcode, IBV_WC_SUCCESS, wqe->length);
        }
        set_send_indexes(qp, qp->built);
        release_local_lock(&qp->lock);
    }
    return error;
}

static int complete_batch(struct ibv_qp_ex *extended)
{
    struct qp *qp = get_qp(extended);
    if (!qp->completes_immediately || qp->build_error || is_signalled(qp, qp->batch_flags))
        return complete_batch_slow_path(qp);
    set_send_indexes(qp, qp->built);
    release_local_lock(&qp->lock);
    return 0;
}

static inline struct wqe *begin_request(struct ibv_qp_ex *extended, unsigned opcode, uint32_t rkey,
                                        uint64_t remote_addr)
{
    struct qp *qp = get_qp(extended);
    int error = qp->build_error ?: check_can_post(qp, qp->builder_opcodes, opcode);
    if (error) {
        qp->build_error = error;
        return qp->current_wqe = NULL;
    }
    qp->batch_flags |= extended->wr_flags;
    struct wqe *wqe = wqe_begin(qp, opcode, extended->wr_id, extended->wr_flags);
    wqe->rkey = rkey;
    wqe->remote_addr = remote_addr;
    qp->built++;
    return qp->current_wqe = wqe;
}

static void build_send(struct ibv_qp_ex *qp)
{
    begin_request(qp, IBV_WR_SEND, 0, 0);
}

static void build_send_imm(struct ibv_qp_ex *qp, __be32 imm_data)
{
    struct wqe *wqe = begin_request(qp, IBV_WR_SEND_WITH_IMM, 0, 0);
    if (wqe)
        wqe->imm_data = imm_data;
}

static void build_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr)
{
    begin_request(qp, IBV_WR_RDMA_WRITE, rkey, remote_addr);
}

static void build_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr, __be32 imm)
{
    struct wqe *wqe = begin_request(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, remote_addr);
    if (wqe)
        wqe->imm_data = imm;
}

static void build_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr)
{
    begin_request(qp, IBV_WR_RDMA_READ, rkey, remote_addr);
}

static void build_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr, uint64_t add)
{
    struct wqe *wqe = begin_request(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, remote_addr);
    if (wqe)
        wqe->operand = add;
}

static void build_cmp_swap(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
                           uint64_t compare, uint64_t swap)
{
    struct wqe *wqe = begin_request(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, remote_addr);
    if (wqe) {
        wqe->operand = compare;
        wqe->swap = swap;
    }
}

/* A setter that is called before any request fails the batch with EINVAL. */
static bool check_current_wqe(struct qp *qp)
{
    if (!qp->current_wqe && !qp->build_error)
        qp->build_error = EINVAL;
    return !qp->build_error;
}

static void set_ud_addr(struct ibv_qp_ex *extended, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
    struct qp *qp = get_qp(extended);
    if (check_current_wqe(qp))
        qp->build_error = wqe_set_datagram(qp, qp->current_wqe, ah, qpn, qkey);
}

static void set_dc_addr(struct dc_builder *builder, struct ibv_ah *ah, uint32_t dct_number,
                        uint64_t key)
{
    struct qp *qp = CONTAINER_OF(builder, struct qp, dc_builder);
    set_ud_addr(&qp->extended, ah, dct_number, 0);
    if (!qp->build_error)
        qp->current_wqe->qkey = key;
}

static void set_xrc_srqn(struct ibv_qp_ex *extended, uint32_t srqn)
{
    struct qp *qp = get_qp(extended);
    if (check_current_wqe(qp))
        qp->current_wqe->srqn = srqn;
}

static void set_inline_data(struct ibv_qp_ex *extended, void *data, size_t length)
{
    struct qp *qp = get_qp(extended);
    if (check_current_wqe(qp))
        qp->build_error = wqe_append_inline(qp, qp->current_wqe, data, length);
}

static void set_inline_data_list(struct ibv_qp_ex *qp, size_t count,
                                 const struct ibv_data_buf *list)
{
    for (size_t i = 0; i < count; i++)
        set_inline_data(qp, list[i].addr, list[i].length);
}

static void set_sge_list(struct ibv_qp_ex *extended, size_t count, const struct ibv_sge *sges)
{
    struct qp *qp = get_qp(extended);
    if (check_current_wqe(qp))
        qp->build_error = wqe_set_sges(qp, qp->current_wqe, sges, count);
}

static void set_sge(struct ibv_qp_ex *extended, uint32_t lkey, uint64_t addr, uint32_t length)
{
    struct qp *qp = get_qp(extended);
    if (!check_current_wqe(qp) || (qp->build_error = qp->cap.max_send_sge ? 0 : EINVAL))
        return;
    qp->current_wqe->sges[0] = (struct ibv_sge){addr, length, lkey};
    qp->current_wqe->length = length;
    qp->current_wqe->num_sge = 1;
}

void install_wr_ops(struct ibv_qp_ex *qp)
{
    qp->wr_start = start_batch;
    qp->wr_complete = complete_batch;
    qp->wr_abort = abort_batch;
    qp->wr_send = build_send;
    qp->wr_send_imm = build_send_imm;
    qp->wr_rdma_write = build_write;
    qp->wr_rdma_write_imm = build_write_imm;
    qp->wr_rdma_read = build_read;
    qp->wr_atomic_fetch_add = build_fetch_add;
    qp->wr_atomic_cmp_swp = build_cmp_swap;
    qp->wr_set_ud_addr = set_ud_addr;
    get_qp(qp)->dc_builder.set_address = set_dc_addr;
    qp->wr_set_xrc_srqn = set_xrc_srqn;
    qp->wr_set_inline_data = set_inline_data;
    qp->wr_set_inline_data_list = set_inline_data_list;
    qp->wr_set_sge = set_sge;
    qp->wr_set_sge_list = set_sge_list;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *verbs)
{
    struct qp *qp = OBJECT_OF(verbs, qp);
    return qp->has_wr_api ? &qp->extended : NULL;
}
