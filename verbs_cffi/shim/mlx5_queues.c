#include "mlx5_queues.h"

#include "../verbs/vendor.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *find_init_function(void)
{
    return vc_find_vendor_symbol("libmlx5.so.1", "mlx5dv_init_obj");
}

/* Has libmlx5 describe `object`. Call mlx5_is_supported first: other providers' objects crash it.
 */
static bool describe_object(enum dv_object_index index, void *object, void *description)
{
    int (*init_object)(struct dv_object *, uint64_t) = find_init_function();
    struct dv_object objects[DV_OBJECT_COUNT] = {0};
    objects[index] = (struct dv_object){object, description};
    return init_object && !init_object(objects, 1u << index);
}

/* Reads a boolean variable as libmlx5 does. */
static bool read_flag(const char *name, bool default_value)
{
    const char *value = getenv(name);
    return value ? strcmp(value, "0") != 0 : default_value;
}

static void *get_library_base(void *symbol)
{
    Dl_info info;
    return symbol && dladdr(symbol, &info) ? info.dli_fbase : NULL;
}

bool mlx5_is_supported(struct ibv_context *context)
{
    /* A preloaded device can claim to be an mlx5, but its objects are not libmlx5's. */
    void *provider_base =
        get_library_base(vc_find_vendor_symbol("libmlx5.so.1", "mlx5dv_is_supported"));
    return HAS_MLX5_BARRIERS && vc_is_mlx5_device(context) &&
           provider_base == get_library_base(find_init_function());
}

bool mlx5_open_send_queue(struct mlx5_send_queue *queue, struct ibv_qp *qp)
{
    struct dv_qp dv = {0};
    if (!describe_object(DV_QP, qp, &dv) || dv.send_ring.stride != BLOCK_BYTES)
        return false;
    uint32_t blueflame_bytes = read_flag("MLX5_SHUT_UP_BF", false) ? 0 : dv.blueflame_bytes;
    *queue = (struct mlx5_send_queue){
        .blocks = dv.send_ring.buffer,
        .index_mask = dv.send_ring.entry_count - 1,
        .doorbell_record = &dv.doorbell_records[SEND_DOORBELL_RECORD],
        .doorbell_register = dv.doorbell_register,
        .register_stride = dv.blueflame_bytes,
        .blueflame_bytes = blueflame_bytes,
        .prefers_blueflame = blueflame_bytes && read_flag("MLX5_POST_SEND_PREFER_BF", true),
        .wr_ids = calloc(dv.send_ring.entry_count, sizeof *queue->wr_ids),
    };
    return queue->wr_ids;
}

bool mlx5_open_receive_queue(struct mlx5_receive_queue *queue, struct ibv_qp *qp)
{
    struct dv_qp dv = {0};
    if (!describe_object(DV_QP, qp, &dv))
        return false;
    *queue = (struct mlx5_receive_queue){
        .buffer = dv.receive_ring.buffer,
        .stride = dv.receive_ring.stride,
        .index_mask = dv.receive_ring.entry_count - 1,
        .doorbell_record = &dv.doorbell_records[RECEIVE_DOORBELL_RECORD],
        .wr_ids = calloc(dv.receive_ring.entry_count, sizeof *queue->wr_ids),
    };
    return queue->wr_ids;
}

bool mlx5_open_srq(struct mlx5_receive_queue *queue, struct ibv_srq *srq)
{
    struct dv_srq dv = {0};
    if (!describe_object(DV_SRQ, srq, &dv))
        return false;
    *queue = (struct mlx5_receive_queue){
        .buffer = dv.buffer,
        .stride = dv.stride,
        .head = dv.head,
        .tail = dv.tail,
        .is_shared = true,
        .doorbell_record = dv.doorbell_record,
        /* The free list of an unused SRQ runs from index 0 to `tail`. */
        .wr_ids = calloc(dv.tail + 1, sizeof *queue->wr_ids),
    };
    return queue->wr_ids;
}

bool mlx5_open_cq(struct mlx5_completion_queue *queue, struct ibv_cq *cq)
{
    struct dv_cq dv = {0};
    if (!describe_object(DV_CQ, cq, &dv))
        return false;
    *queue = (struct mlx5_completion_queue){dv.buffer, dv.entry_count, dv.stride,
                                            .doorbell_record = dv.doorbell_record};
    return true;
}

/* ---- Sends ---- */

static struct data_segment build_data_segment(const struct ibv_sge *sge)
{
    return (struct data_segment){htobe32(sge->length), htobe32(sge->lkey), htobe64(sge->addr)};
}

static uint32_t count_inline_segments(uint32_t length)
{
    return (sizeof(uint32_t) + length + sizeof(wqe_segment) - 1) / sizeof(wqe_segment);
}

void mlx5_build_wqe(struct wqe_block *wqe, const struct ibv_qp *qp, const struct ibv_send_wr *wr)
{
    static const uint8_t opcodes[] = {
        [IBV_WR_RDMA_WRITE] = WQE_WRITE, [IBV_WR_RDMA_WRITE_WITH_IMM] = WQE_WRITE_IMM,
        [IBV_WR_SEND] = WQE_SEND,        [IBV_WR_SEND_WITH_IMM] = WQE_SEND_IMM,
        [IBV_WR_RDMA_READ] = WQE_READ,
    };
    uint32_t opcode = opcodes[wr->opcode], count = 1, length = wr->sg_list->length;
    *wqe = (struct wqe_block){0};
    if (qp->qp_type == IBV_QPT_XRC_SEND)
        memcpy(&wqe->segments[count++], &(uint32_t){htobe32(wr->qp_type.xrc.remote_srqn)}, 4);
    if (opcode != WQE_SEND && opcode != WQE_SEND_IMM) {
        struct address_segment remote = {htobe64(wr->wr.rdma.remote_addr),
                                         .rkey = htobe32(wr->wr.rdma.rkey)};
        memcpy(&wqe->segments[count++], &remote, sizeof remote);
    }
    if (wr->send_flags & IBV_SEND_INLINE) {
        memcpy(&wqe->segments[count], &(uint32_t){htobe32(length | WQE_INLINE_FLAG)}, 4);
        count += count_inline_segments(length);
    } else {
        struct data_segment data = build_data_segment(wr->sg_list);
        memcpy(&wqe->segments[count++], &data, sizeof data);
    }
    struct control_segment control = {
        .index_and_opcode = htobe32(opcode),
        .qp_num_and_segment_count = htobe32(qp->qp_num << 8 | count),
        .immediate = opcode == WQE_WRITE_IMM || opcode == WQE_SEND_IMM ? wr->imm_data : 0,
    };
    memcpy(&wqe->segments[0], &control, sizeof control);
}

/* Writes all but the control segment, and returns the number of blocks. The data may wrap. */
uint32_t mlx5_write_inline_wqe(const struct mlx5_send_queue *queue, uint32_t index,
                               const struct wqe_block *wqe, const struct ibv_sge *payload)
{
    uint32_t segment_count = (uint32_t)(wqe->segments[0][0] >> 56), length = payload->length;
    uint32_t header_count = segment_count - count_inline_segments(length);
    wqe_segment *segments = queue->blocks[index].segments;
    for (uint32_t i = 1; i <= header_count; i++)
        segments[i] = wqe->segments[i];
    char *data = (char *)&segments[header_count] + sizeof(uint32_t);
    const char *source = (const char *)(uintptr_t)payload->addr;
    uint64_t space = (uint64_t)((char *)&queue->blocks[queue->index_mask + 1] - data);
    if (length > space) {
        memcpy(queue->blocks, source + space, length - space);
        length = (uint32_t)space;
    }
    memcpy(data, source, length);
    return (segment_count + BLOCK_SEGMENTS - 1) / BLOCK_SEGMENTS;
}

void mlx5_copy_to_register(const struct mlx5_send_queue *queue, uint32_t index,
                           uint32_t block_count, volatile wqe_segment *target)
{
    for (uint32_t block = 0; block < block_count; block++)
        for (int i = 0; i < BLOCK_SEGMENTS; i++)
            *target++ = queue->blocks[(index + block) & queue->index_mask].segments[i];
}

/* ---- Receives ---- */

static struct srq_segment *get_srq_segment(const struct mlx5_receive_queue *queue, uint32_t index)
{
    return (struct srq_segment *)(queue->buffer + (uint64_t)index * queue->stride);
}

static struct data_segment *get_receive_data(const struct mlx5_receive_queue *queue, uint32_t index)
{
    return (struct data_segment *)(queue->buffer + (uint64_t)index * queue->stride) +
           queue->is_shared;
}

void mlx5_post_receives(struct mlx5_receive_queue *queue, const struct ibv_recv_wr *wr)
{
    bool has_terminator = queue->stride / sizeof(wqe_segment) > 1u + queue->is_shared;
    for (; wr; wr = wr->next, queue->posted_count++) {
        uint32_t index = queue->is_shared ? queue->head : queue->head++ & queue->index_mask;
        if (queue->is_shared)
            queue->head = be16toh(get_srq_segment(queue, index)->next_index);
        struct data_segment *data = get_receive_data(queue, index);
        data[0] = build_data_segment(wr->sg_list);
        if (has_terminator)
            data[1] = (struct data_segment){.lkey = htobe32(TERMINATOR_LKEY)};
        queue->wr_ids[index] = wr->wr_id;
    }
    order_writes_to_device();
    *queue->doorbell_record = htobe32(queue->posted_count);
}

void mlx5_complete_receive(struct mlx5_receive_queue *queue, const struct cqe *cqe,
                           struct ibv_wc *wc)
{
    uint32_t index = be16toh(cqe->wqe_index) & (queue->is_shared ? UINT16_MAX : queue->index_mask);
    if (queue->is_shared) {
        get_srq_segment(queue, queue->tail)->next_index = cqe->wqe_index;
        queue->tail = index;
    }
    wc->wr_id = queue->wr_ids[index];
    wc->byte_len = be32toh(cqe->length);
    wc->imm_data = cqe->immediate;
    wc->wc_flags = cqe->opcode_and_owner >> 4 == CQE_SEND ? 0 : IBV_WC_WITH_IMM;
    if (!(cqe->opcode_and_owner & (CQE_SCATTER_32 | CQE_SCATTER_64)))
        return;
    /* The device has put a small message into the CQ entry, instead of the buffer. */
    const struct data_segment *data = get_receive_data(queue, index);
    const void *source = cqe->opcode_and_owner & CQE_SCATTER_32 ? cqe : cqe - 1;
    if (wc->byte_len > be32toh(data->length))
        wc->status = IBV_WC_LOC_LEN_ERR;
    else
        memcpy((void *)(uintptr_t)be64toh(data->address), source, wc->byte_len);
}

/* ---- Completions ---- */

static enum ibv_wc_status convert_syndrome(uint8_t syndrome)
{
    static const uint8_t statuses[UINT8_MAX + 1] = {
        [0x01] = IBV_WC_LOC_LEN_ERR,    [0x02] = IBV_WC_LOC_QP_OP_ERR,
        [0x04] = IBV_WC_LOC_PROT_ERR,   [0x05] = IBV_WC_WR_FLUSH_ERR,
        [0x06] = IBV_WC_MW_BIND_ERR,    [0x10] = IBV_WC_BAD_RESP_ERR,
        [0x11] = IBV_WC_LOC_ACCESS_ERR, [0x12] = IBV_WC_REM_INV_REQ_ERR,
        [0x13] = IBV_WC_REM_ACCESS_ERR, [0x14] = IBV_WC_REM_OP_ERR,
        [0x15] = IBV_WC_RETRY_EXC_ERR,  [0x16] = IBV_WC_RNR_RETRY_EXC_ERR,
        [0x22] = IBV_WC_REM_ABORT_ERR,
    };
    return statuses[syndrome] ?: IBV_WC_GENERAL_ERR;
}

bool mlx5_parse_status(const struct cqe *cqe, struct ibv_wc *wc)
{
    uint8_t opcode = cqe->opcode_and_owner >> 4;
    wc->qp_num = be32toh(cqe->opcode_and_qp_num) & 0xffffff;
    wc->status = IBV_WC_SUCCESS;
    wc->vendor_err = 0;
    if (opcode <= CQE_SEND_IMM)
        return true;
    bool is_error = opcode == CQE_REQUEST_ERROR || opcode == CQE_RESPONSE_ERROR;
    wc->status = is_error ? convert_syndrome(cqe->syndrome) : IBV_WC_GENERAL_ERR;
    wc->vendor_err = cqe->vendor_syndrome;
    return false;
}
