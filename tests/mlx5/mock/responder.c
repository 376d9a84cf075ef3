/* The NIC's responder: finds the target QP, checks access, and consumes receive WQEs. */
#include "mlx5.h"

bool has_receive(const struct process *owner, const struct rq *rq)
{
    __be32 posted;
    return rq->entries && read_memory(owner, rq->doorbell, &posted, sizeof posted) &&
           (uint16_t)be32toh(posted) != rq->consumed;
}

/* Consumes one receive WQE and returns its index. An SRQ is a linked list; an RQ is a ring. */
static uint16_t pop_receive(const struct process *owner, struct rq *rq,
                            struct mlx5_wqe_data_seg *wqe)
{
    uint16_t index = rq->is_shared ? rq->head : rq->consumed;
    read_memory(owner, rq->buffer + (index & (rq->entries - 1)) * rq->entry_size, wqe,
                rq->entry_size);
    rq->head = be16toh(((struct mlx5_wqe_srq_next_seg *)wqe)->next_wqe_index);
    rq->consumed++;
    return index;
}

/* Copies a send's payload into the buffers of a receive WQE, starting at byte `offset`. */
static int scatter_payload(const struct process *owner, const struct rq *rq,
                           const struct mlx5_wqe_data_seg *wqe, const struct request *request,
                           uint32_t offset, bool is_dry_run)
{
    struct iovec destination[MAX_SEGMENTS];
    uint32_t remaining = request->length + offset, count = 0;
    for (uint32_t i = rq->is_shared; remaining && i < rq->entry_size / sizeof *wqe; i++, count++) {
        if (be32toh(wqe[i].lkey) == MLX5_INVALID_LKEY)
            break;
        uint32_t length = MIN(remaining, be32toh(wqe[i].byte_count) ?: 1u << 31),
                 segment_offset = MIN(offset, length);
        if (!translate_address(be32toh(wqe[i].lkey), rq->pd, IBV_ACCESS_LOCAL_WRITE,
                               be64toh(wqe[i].addr) + segment_offset, length - segment_offset,
                               &destination[count]))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
        remaining -= length;
        offset -= segment_offset;
    }
    if (remaining)
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    if (!is_dry_run && process_vm_writev(owner->pid, request->segments, request->segment_count,
                                         destination, count, 0) != request->length)
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    return WQE_SUCCESS;
}

static void gather_payload(const struct request *request, void *destination)
{
    for (uint32_t i = 0; i < request->segment_count; i++)
        destination =
            mempcpy(destination, request->segments[i].iov_base, request->segments[i].iov_len);
}

static int complete_receive(const struct object *sender, struct object *target,
                            const struct process *owner, struct rq *rq,
                            const struct request *request)
{
    struct qp *qp = get_qp(target);
    struct mlx5_wqe_data_seg wqe[MAX_RECEIVE_WQE / sizeof(struct mlx5_wqe_data_seg)] = {};
    uint32_t cq = rq->cq ?: qp->receive_cq, user_index = rq->cq ? rq->user_index : qp->user_index;
    uint32_t header = qp->transport == UD ? GRH_BYTES : 0;
    uint32_t has_grh = header && (is_roce || be32toh(request->av.grh_gid_fl) >> 30);
    uint16_t index = pop_receive(owner, rq, wqe);
    bool in_cqe =
        is_send(request->opcode) && qp->scatters_receives && request->length <= CQE_PAYLOAD;
    int syndrome = is_send(request->opcode)
                       ? scatter_payload(owner, rq, wqe, request, header, in_cqe)
                       : WQE_SUCCESS;
    if (syndrome) {
        log_error("QP %#x: receive of %u bytes failed with syndrome %#x", target->handle,
                  request->length, syndrome);
        push_error_cqe(cq, MLX5_CQE_RESP_ERR, syndrome, target->handle, user_index, index);
        qp->attr.qp_state = IBV_QPS_ERR;
        return syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR
                   ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
                   : MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
    }
    uint8_t opcode = request->opcode == MLX5_OPCODE_SEND       ? MLX5_CQE_RESP_SEND
                     : request->opcode == MLX5_OPCODE_SEND_IMM ? MLX5_CQE_RESP_SEND_IMM
                                                               : MLX5_CQE_RESP_WR_IMM;
    struct mlx5_cqe64 cqe = {
        .slid = htobe16(is_roce ? 0 : LID),
        .flags_rqpn = htobe32(has_grh << 28 | sender->handle),
        .srqn_uidx = htobe32(user_index),
        .imm_inval_pkey = request->immediate,
        .byte_cnt = htobe32(request->length + header),
        .sop_drop_qpn = htobe32(target->handle),
        .wqe_counter = htobe16(index),
        .op_own = opcode << 4 | (in_cqe ? MLX5_INLINE_SCATTER_32 : 0),
    };
    if (in_cqe)
        gather_payload(request, &cqe);
    push_cqe(cq, &cqe, request->flags & MLX5_WQE_CTRL_SOLICITED);
    return WQE_SUCCESS;
}

static bool execute_atomic(const struct process *owner, uint64_t address,
                           const struct request *request)
{
    uint64_t old_value, new_value = be64toh(request->atomic.swap_add);
    if (!read_memory(owner, address, &old_value, sizeof old_value))
        return false;
    if (request->opcode == MLX5_OPCODE_ATOMIC_FA)
        new_value += old_value;
    else if (old_value != be64toh(request->atomic.compare))
        new_value = old_value;
    memcpy(request->segments[0].iov_base, &old_value, sizeof old_value);
    return new_value == old_value ||
           write_in_order(owner, address, &(struct iovec){&new_value, sizeof new_value}, 1,
                          sizeof new_value);
}

static int access_remote(const struct qp *target, const struct process *owner, uint32_t pd,
                         const struct request *request)
{
    uint32_t access = is_write(request->opcode)    ? IBV_ACCESS_REMOTE_WRITE
                      : is_atomic(request->opcode) ? IBV_ACCESS_REMOTE_ATOMIC
                                                   : IBV_ACCESS_REMOTE_READ;
    uint64_t iova = be64toh(request->remote.raddr);
    struct iovec range;
    /* The kernel driver clears the read and atomic rights of a QP with max_dest_rd_atomic 0. */
    bool has_resources =
        is_write(request->opcode) || target->attr.max_dest_rd_atomic || target->transport == DCT;
    if (!(target->attr.qp_access_flags & access) || !has_resources ||
        (is_atomic(request->opcode) && iova % 8))
        return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    if (!request->length)
        return WQE_SUCCESS;
    if (!translate_address(be32toh(request->remote.rkey), pd, access, iova, request->length,
                           &range))
        return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    uint64_t address = (uintptr_t)range.iov_base;
    bool is_copied;
    if (is_write(request->opcode))
        is_copied = write_in_order(owner, address, request->segments, request->segment_count,
                                   request->length);
    else if (is_atomic(request->opcode))
        is_copied = execute_atomic(owner, address, request);
    else
        is_copied = process_vm_readv(owner->pid, request->segments, request->segment_count, &range,
                                     1, 0) == request->length;
    return is_copied ? WQE_SUCCESS : MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
}

static struct object *find_responder(const struct object *sender, const struct request *request)
{
    static const enum transport responders[TRANSPORT_COUNT] = {RC, UC, UD, XRC_RECV, [DCI] = DCT};
    const struct qp *qp = get_qp(sender);
    bool is_connected = qp->transport != UD && qp->transport != DCI;
    uint32_t number = is_connected ? qp->attr.dest_qp_num : be32toh(request->av.dqp_dct);
    uint16_t lid = is_connected ? qp->attr.dest.dlid : be16toh(request->av.rlid);
    struct object *target = find_object(number & 0xffffff, QP);
    if (!target || (!is_roce && lid != LID) ||
        get_qp(target)->transport != responders[qp->transport])
        return NULL;
    const struct ib_uverbs_modify_qp *peer = &get_qp(target)->attr;
    uint32_t qkey = be32toh(request->av.key.qkey.qkey);
    if ((peer->qp_state != IBV_QPS_RTR && peer->qp_state != IBV_QPS_RTS) ||
        (qp->transport == UD && peer->qkey != (qkey >> 31 ? qp->attr.qkey : qkey)) ||
        (qp->transport == DCI && get_qp(target)->dc_key != be64toh(request->av.key.dc_key)) ||
        (is_connected && is_reliable(qp) &&
         (peer->dest_qp_num != sender->handle || ((peer->rq_psn ^ qp->attr.sq_psn) & 0xffffff))))
        return NULL;
    return is_alive(&target->owner) ? target : NULL;
}

static bool is_same_xrcd(uint32_t first, uint32_t second)
{
    uint64_t inode = get_object(first)->xrcd_inode;
    return first == second || (inode && inode == get_object(second)->xrcd_inode);
}

int deliver_request(const struct object *sender, const struct request *request)
{
    struct object *target = find_responder(sender, request);
    if (!target)
        return NO_RESPONDER;
    struct qp *qp = get_qp(target);
    struct object *srq =
        find_object(qp->transport == XRC_RECV ? request->srq_number : qp->srq, SRQ);
    const struct process *owner = srq ? &srq->owner : &target->owner;
    struct rq *rq = srq ? get_srq(srq) : &qp->rq;
    bool needs_receive = is_send(request->opcode) || request->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    int result = WQE_SUCCESS;
    if (qp->transport == XRC_RECV &&
        (!srq || !is_same_xrcd(rq->xrcd, qp->xrcd) || !is_alive(owner)))
        result = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    else if (needs_receive && !has_receive(owner, rq))
        return NO_RECEIVE;
    else if (!is_send(request->opcode)) /* under XRC, an rkey must be of the SRQ's PD */
        result = access_remote(qp, owner, qp->transport == XRC_RECV ? rq->pd : qp->pd, request);
    if (result && is_reliable(qp) && qp->transport != DCT)
        qp->attr.qp_state = IBV_QPS_ERR;
    return !result && needs_receive ? complete_receive(sender, target, owner, rq, request) : result;
}
