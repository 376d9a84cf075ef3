/* The NIC's requester: decodes, executes and completes send WQEs. */
#include "mlx5.h"

static void *get_send_block(const struct qp *qp, uint32_t index)
{
    return POINTER(qp->send_buffer + (index & (qp->send_blocks - 1)) * MLX5_SEND_WQE_BB);
}

static const char *read_segment(const char *source, void *destination, size_t size)
{
    memcpy(destination, source, size);
    return source + size;
}

/* Reads the segments after the control segment. Inline payloads keep pointing into the WQE. */
static int decode_segments(const struct qp *qp, const char *cursor, const char *end,
                           struct request *request)
{
    uint8_t opcode = request->opcode;
    if (!(is_send(opcode) || (is_write(opcode) && qp->transport != UD) ||
          (is_fetch(opcode) && is_reliable(qp))))
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    if (qp->transport == XRC_SEND) {
        request->srq_number = be32toh(*(const __be32 *)cursor) & 0xffffff;
        cursor += 16;
    }
    if (qp->transport == UD || qp->transport == DCI)
        cursor = read_segment(cursor, &request->av, sizeof request->av);
    if (!is_send(opcode))
        cursor = read_segment(cursor, &request->remote, sizeof request->remote);
    if (is_atomic(opcode))
        cursor = read_segment(cursor, &request->atomic, sizeof request->atomic);
    uint64_t total = 0;
    while (cursor < end) {
        const struct mlx5_wqe_data_seg *data = (const void *)cursor;
        struct iovec *segment = &request->segments[request->segment_count++];
        uint32_t length = be32toh(data->byte_count);
        if (length & MLX5_INLINE_SEG) {
            if (is_fetch(opcode))
                return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
            *segment = (struct iovec){(char *)cursor + 4, length & 0x3ff};
            cursor += roundup(4 + segment->iov_len, 16);
        } else if (translate_address(be32toh(data->lkey), qp->pd,
                                     is_fetch(opcode) ? IBV_ACCESS_LOCAL_WRITE : 0,
                                     be64toh(data->addr), length ?: 1u << 31, segment)) {
            cursor += sizeof *data;
        } else {
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
        }
        total += segment->iov_len;
    }
    request->length = total;
    if (cursor != end)
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    if (total > (qp->transport == UD ? 4096 : MAX_MESSAGE) ||
        (is_atomic(opcode) && request->segments[0].iov_len != 8))
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    return WQE_SUCCESS;
}

/* Returns `result` (negative) until the QP's retries are exhausted, then the error syndrome. */
static int apply_retry_limit(struct qp *qp, int result)
{
    bool is_rnr = result == NO_RECEIVE;
    uint64_t now = read_clock_ns();
    if (!qp->retry_deadline) {
        qp->rnr_wait_count += is_rnr;
        qp->retry_deadline =
            now + (is_rnr ? qp->attr.rnr_retry * 1000000ull
                          : (4096ull << (qp->attr.timeout & 31)) * (qp->attr.retry_cnt + 1));
    }
    if (now < qp->retry_deadline || (is_rnr ? qp->attr.rnr_retry == 7 : !qp->attr.timeout))
        return result;
    return is_rnr ? MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR : MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
}

/* Sets the length, and any response that is scattered to the CQE, in `cqe`. */
static int execute_wqe(struct object *object, uint32_t size, struct mlx5_cqe64 *cqe)
{
    struct qp *qp = get_qp(object);
    _Alignas(16) char wqe[MAX_SEND_WQE + MLX5_SEND_WQE_BB]; /* contiguous even if the ring wraps */
    const struct mlx5_wqe_ctrl_seg *control = (const void *)wqe;
    for (uint32_t i = 0; i == 0 || i * MLX5_SEND_WQE_BB < size; i++)
        memcpy(wqe + i * MLX5_SEND_WQE_BB, get_send_block(qp, qp->executed + i), MLX5_SEND_WQE_BB);
    uint32_t header = be32toh(control->opmod_idx_opcode);
    if ((uint16_t)(header >> 8) != qp->executed || be32toh(control->qpn_ds) >> 8 != object->handle)
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    struct request request = {
        .opcode = header, .flags = control->fm_ce_se, .immediate = control->imm};
    int result = decode_segments(qp, wqe + sizeof *control, wqe + size, &request);
    if (result)
        return result;
    qp->target_change_count += qp->dc_target != request.av.dqp_dct;
    qp->dc_target = request.av.dqp_dct;
    cqe->byte_cnt = htobe32(request.length);
    if (is_fetch(request.opcode) && qp->scatters_responses &&
        request.flags & MLX5_WQE_CTRL_CQ_UPDATE && request.length <= CQE_PAYLOAD) {
        request.segments[0] = (struct iovec){cqe, request.length};
        request.segment_count = 1;
        cqe->op_own = MLX5_INLINE_SCATTER_32;
    }
    result = deliver_request(object, &request);
    if (!is_reliable(qp))
        return WQE_SUCCESS;
    return result < 0 ? apply_retry_limit(qp, result) : result;
}

static uint16_t read_send_doorbell(const struct qp *qp)
{
    return be32toh(LOAD((__be32 *)qp->doorbell + MLX5_SND_DBR));
}

static uint8_t get_opcode(const struct mlx5_wqe_ctrl_seg *control)
{
    return be32toh(control->opmod_idx_opcode);
}

static uint32_t get_size(const struct mlx5_wqe_ctrl_seg *control)
{
    return (be32toh(control->qpn_ds) & 0x3f) * 16;
}

static bool is_discarded(uint8_t op)
{
    return is_discarding && (op == MLX5_OPCODE_RDMA_WRITE || op == MLX5_OPCODE_RDMA_READ);
}

/* Fast path for benchmarks: skips unsignaled one-block WQEs, except the last one posted. */
static void skip_discarded(struct qp *qp, uint16_t posted)
{
    uint16_t index = qp->executed;
    for (; (uint16_t)(index + 1) != posted; index++) {
        const struct mlx5_wqe_ctrl_seg *control = get_send_block(qp, index);
        if (control->fm_ce_se || get_size(control) > MLX5_SEND_WQE_BB ||
            !is_discarded(get_opcode(control)))
            break;
    }
    qp->wqe_count += (uint16_t)(index - qp->executed);
    qp->executed = index;
}

/* Returns false if the WQE must be retried. */
static bool complete_wqe(struct object *object, const struct mlx5_wqe_ctrl_seg *control)
{
    struct qp *qp = get_qp(object);
    uint8_t opcode = get_opcode(control);
    bool is_flushed = qp->attr.qp_state == IBV_QPS_ERR,
         is_signaled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    struct mlx5_cqe64 cqe = {
        .srqn_uidx = htobe32(qp->user_index),
        .wqe_counter = htobe16(qp->executed),
        .sop_drop_qpn = htobe32(opcode << 24 | object->handle),
    };
    int result = is_flushed             ? MLX5_CQE_SYNDROME_WR_FLUSH_ERR
                 : is_discarded(opcode) ? WQE_SUCCESS
                                        : execute_wqe(object, get_size(control), &cqe);
    if (result < 0)
        return false;
    if (result && !is_flushed)
        log_error("%s QP %#x: WQE %u, opcode %#x, failed with syndrome %#x",
                  transport_names[qp->transport], object->handle, qp->executed, opcode, result);
    if (result) {
        qp->attr.qp_state = IBV_QPS_ERR;
        push_error_cqe(qp->send_cq, MLX5_CQE_REQ_ERR, result, object->handle, qp->user_index,
                       qp->executed);
    } else if (is_signaled) {
        push_cqe(qp->send_cq, &cqe, false);
    }
    qp->retry_deadline = 0;
    qp->cqe_count += result || is_signaled;
    return true;
}

static void run_send_queue(struct object *object)
{
    struct qp *qp = get_qp(object);
    for (uint16_t posted = read_send_doorbell(qp); qp->executed != posted; qp->wqe_count++) {
        if (is_discarding && qp->attr.qp_state != IBV_QPS_ERR)
            skip_discarded(qp, posted);
        const struct mlx5_wqe_ctrl_seg *control = get_send_block(qp, qp->executed);
        /* Read first: once the CQE is written, the program may reuse the WQE. */
        uint16_t blocks = MIN(howmany(get_size(control), MLX5_SEND_WQE_BB) ?: 1,
                              (uint16_t)(posted - qp->executed));
        if (!complete_wqe(object, control))
            return;
        qp->executed += blocks;
    }
}

static bool run_qp(struct object *object)
{
    struct qp *qp = get_qp(object);
    uint8_t state = LOAD(&qp->attr.qp_state);
    uint64_t previous = qp->wqe_count;
    bool has_sends =
        state >= IBV_QPS_RTS && qp->send_blocks && read_send_doorbell(qp) != qp->executed;
    if (!has_sends && !(state == IBV_QPS_ERR && has_receive(&self, &qp->rq)))
        return false;
    lock_shared_state();
    if (has_sends)
        run_send_queue(object);
    while (qp->attr.qp_state == IBV_QPS_ERR && has_receive(&self, &qp->rq))
        push_error_cqe(qp->receive_cq, MLX5_CQE_RESP_ERR, MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
                       object->handle, qp->user_index, qp->rq.consumed++);
    unlock_shared_state();
    return qp->wqe_count != previous;
}

bool progress_object(struct object *object)
{
    return object->type == CQ ? raise_event(get_cq(object)) : run_qp(object);
}
