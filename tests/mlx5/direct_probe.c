/* Drives one connection through libmlx5 or through mlx5_queues.h, for check_direct_queues.py. */
#include "verbs_cffi/shim/mlx5_queues.h"

#include <infiniband/mlx5dv.h>
#include <stdlib.h>

#define SAME_OFFSET(type, field, vendor_type, vendor_field)                                        \
    _Static_assert(offsetof(struct type, field) == offsetof(struct vendor_type, vendor_field),     \
                   #field)

SAME_OFFSET(dv_qp, receive_ring, mlx5dv_qp, rq);
SAME_OFFSET(dv_qp, doorbell_register, mlx5dv_qp, bf.reg);
SAME_OFFSET(dv_qp, mask, mlx5dv_qp, comp_mask);
SAME_OFFSET(dv_cq, stride, mlx5dv_cq, cqe_size);
SAME_OFFSET(dv_cq, mask, mlx5dv_cq, comp_mask);
SAME_OFFSET(dv_srq, tail, mlx5dv_srq, tail);
SAME_OFFSET(dv_srq, mask, mlx5dv_srq, comp_mask);
SAME_OFFSET(cqe, immediate, mlx5_cqe64, imm_inval_pkey);
SAME_OFFSET(cqe, length, mlx5_cqe64, byte_cnt);
SAME_OFFSET(cqe, opcode_and_qp_num, mlx5_cqe64, sop_drop_qpn);
SAME_OFFSET(cqe, wqe_index, mlx5_cqe64, wqe_counter);
SAME_OFFSET(cqe, opcode_and_owner, mlx5_cqe64, op_own);
SAME_OFFSET(cqe, vendor_syndrome, mlx5_err_cqe, vendor_err_synd);
SAME_OFFSET(cqe, syndrome, mlx5_err_cqe, syndrome);
_Static_assert(sizeof(struct mlx5dv_obj) <= DV_OBJECT_COUNT * sizeof(struct dv_object), "objects");

enum { MAX_LIST_LENGTH = 64 };

struct connection {
    bool is_direct;
    struct ibv_qp *sender, *receiver;
    struct ibv_srq *srq;
    struct ibv_cq *cqs[2]; /* send, receive */
    struct mlx5_send_queue send_queue;
    struct mlx5_receive_queue receive_queue;
    struct mlx5_completion_queue completion_queues[2];
    uint32_t register_offset;
};

/* Opens the queues in either mode, since the test reads their memory. Returns NULL on failure. */
struct connection *open_connection(bool is_direct, struct ibv_qp *sender, struct ibv_qp *receiver,
                                   struct ibv_srq *srq, struct ibv_cq *send_cq,
                                   struct ibv_cq *receive_cq)
{
    struct connection *c = malloc(sizeof *c);
    *c = (struct connection){is_direct, sender, receiver, srq, .cqs = {send_cq, receive_cq}};
    bool is_open = mlx5_open_send_queue(&c->send_queue, sender) &&
                   (srq ? mlx5_open_srq(&c->receive_queue, srq)
                        : mlx5_open_receive_queue(&c->receive_queue, receiver)) &&
                   mlx5_open_cq(&c->completion_queues[0], send_cq) &&
                   mlx5_open_cq(&c->completion_queues[1], receive_cq);
    return is_open ? c : NULL;
}

/* Stores (address, length) pairs, taken from the vendor's structures. See REGION_NAMES. */
void list_regions(const struct connection *c, uint64_t *regions)
{
    struct mlx5dv_qp sender = {0}, receiver = {0};
    struct mlx5dv_srq srq = {0};
    struct mlx5dv_cq cqs[2] = {0};
    mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {c->sender, &sender}}, MLX5DV_OBJ_QP);
    mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {c->receiver, &receiver}, .srq = {c->srq, &srq}},
                    c->srq ? MLX5DV_OBJ_SRQ : MLX5DV_OBJ_QP);
    for (int i = 0; i < 2; i++)
        mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {c->cqs[i], &cqs[i]}}, MLX5DV_OBJ_CQ);
    const struct {
        void *address;
        uint64_t length;
    } list[] = {
        {sender.sq.buf, sender.sq.wqe_cnt * sender.sq.stride},
        {sender.bf.reg, 2 * sender.bf.size},
        {&sender.dbrec[MLX5_SND_DBR], 4},
        {c->srq ? srq.buf : receiver.rq.buf,
         c->srq ? (srq.tail + 1) * srq.stride : receiver.rq.wqe_cnt * receiver.rq.stride},
        {c->srq ? srq.dbrec : &receiver.dbrec[MLX5_RCV_DBR], 4},
        {cqs[0].dbrec, 4},
        {cqs[1].dbrec, 4},
    };
    memcpy(regions, list, sizeof list);
}

/* Posts a list. Request i is signalled if bit i of `signals` is set. */
int post_sends(struct connection *c, int opcode, bool is_inline, uint32_t count, uint64_t signals,
               uint64_t first_id, struct ibv_sge *sge, uint64_t remote_address, uint32_t rkey,
               uint32_t srq_number)
{
    struct ibv_send_wr list[MAX_LIST_LENGTH], *bad_wr;
    struct wqe_block wqes[MAX_LIST_LENGTH];
    struct mlx5_last_wqe last = {0};
    for (uint32_t i = 0; i < count; i++) {
        list[i] = (struct ibv_send_wr){
            .wr_id = first_id + i,
            .next = i + 1 < count ? &list[i + 1] : NULL,
            .sg_list = sge,
            .num_sge = 1,
            .opcode = opcode,
            .send_flags =
                (signals >> i & 1 ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0),
            .imm_data = (uint32_t)(first_id + i) * 0x01020305,
            .wr.rdma = {remote_address + i, rkey},
            .qp_type.xrc.remote_srqn = srq_number,
        };
        if (c->is_direct) {
            mlx5_build_wqe(&wqes[i], c->sender, &list[i]);
            last = mlx5_write_wqe(&c->send_queue, &wqes[i], &list[i], is_inline);
        }
    }
    if (!c->is_direct)
        return ibv_post_send(c->sender, list, &bad_wr);
    mlx5_ring_doorbell(&c->send_queue, &c->register_offset, last, count == 1, is_inline);
    return 0;
}

int post_receives(struct connection *c, uint32_t count, uint64_t first_id, struct ibv_sge *sge)
{
    struct ibv_recv_wr list[MAX_LIST_LENGTH], *bad_wr;
    for (uint32_t i = 0; i < count; i++)
        list[i] = (struct ibv_recv_wr){first_id + i, i + 1 < count ? &list[i + 1] : NULL, sge, 1};
    if (c->is_direct)
        return mlx5_post_receives(&c->receive_queue, list), 0;
    return c->srq ? ibv_post_srq_recv(c->srq, list, &bad_wr)
                  : ibv_post_recv(c->receiver, list, &bad_wr);
}

void vc_run_software_device(void);

/* Returns whether there was a completion. Stores status, vendor_err, wr_id, length, immediate. */
bool poll_completion(struct connection *c, bool is_receive, uint64_t *fields)
{
    struct ibv_wc wc = {0};
    struct mlx5_completion_queue *queue = &c->completion_queues[is_receive];
    if (c->is_direct) {
        vc_run_software_device();
        const struct cqe *cqe = mlx5_pop_cqe(queue);
        if (!cqe)
            return false;
        order_reads_from_device();
        if (mlx5_parse_status(cqe, &wc) && is_receive)
            mlx5_complete_receive(&c->receive_queue, cqe, &wc);
        else if (!wc.status)
            wc.wr_id = mlx5_get_send_wr_id(&c->send_queue, cqe);
        mlx5_release_cqes(queue);
    } else if (ibv_poll_cq(c->cqs[is_receive], 1, &wc) != 1) {
        return false;
    }
    bool is_arrival = is_receive && !wc.status;
    uint64_t values[] = {wc.status, wc.status ? wc.vendor_err : 0, wc.status ? 0 : wc.wr_id,
                         is_arrival ? wc.byte_len : 0,
                         is_arrival && wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : UINT64_MAX};
    memcpy(fields, values, sizeof values);
    return true;
}

/* Turns the unread CQE at `index` of the send CQ into an error CQE. */
void set_syndrome(struct connection *c, uint32_t index, uint8_t syndrome)
{
    struct mlx5_completion_queue *queue = &c->completion_queues[0];
    char *entry_end = queue->buffer + (index % queue->entry_count + 1) * queue->stride;
    volatile struct mlx5_err_cqe *cqe = (struct mlx5_err_cqe *)entry_end - 1;
    uint8_t owner = !!(index & queue->entry_count);
    while (cqe->op_own != (MLX5_CQE_REQ << 4 | owner))
        vc_run_software_device();
    cqe->syndrome = syndrome;
    cqe->vendor_err_synd = ~syndrome;
    cqe->op_own = MLX5_CQE_REQ_ERR << 4 | owner;
}
