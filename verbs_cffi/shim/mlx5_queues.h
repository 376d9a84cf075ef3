/*
 * mlx5 queues without libmlx5's post and poll. Once opened, a queue must not be used through verbs.
 * One thread owns each queue and its doorbell register, and never posts beyond the queue's depth.
 */
#pragma once
#include "mlx5_abi.h"

#include <endian.h>
#include <stdbool.h>

#define MLX5_INLINE static inline __attribute__((always_inline))

struct mlx5_send_queue {
    struct wqe_block *blocks;
    uint32_t index_mask, producer_index;
    volatile uint32_t *doorbell_record;
    char *doorbell_register;
    uint32_t register_stride; /* between the register's two alternating buffers */
    uint32_t blueflame_bytes; /* the largest WQE that is copied to the register; 0: none */
    bool prefers_blueflame;   /* also for a WQE without inline data */
    uint64_t *wr_ids;         /* by block, of the signalled WQEs */
};

/* A QP's receive ring or an SRQ. `head` is a counter, or with `tail` an SRQ's free list. */
struct mlx5_receive_queue {
    char *buffer;
    uint32_t stride, index_mask, head, tail;
    uint16_t posted_count;
    bool is_shared;
    volatile uint32_t *doorbell_record;
    uint64_t *wr_ids;
};

struct mlx5_completion_queue {
    char *buffer;
    uint32_t entry_count, stride, consumer_index;
    volatile uint32_t *doorbell_record;
};

bool mlx5_is_supported(struct ibv_context *context);

/* These return false on failure. The caller frees `wr_ids` in either case. */
bool mlx5_open_send_queue(struct mlx5_send_queue *queue, struct ibv_qp *qp);
bool mlx5_open_receive_queue(struct mlx5_receive_queue *queue, struct ibv_qp *qp);
bool mlx5_open_srq(struct mlx5_receive_queue *queue, struct ibv_srq *srq);
bool mlx5_open_cq(struct mlx5_completion_queue *queue, struct ibv_cq *cq);

/* Builds the WQE of `wr`, which has one SGE, except for its index, signal and inline data. */
void mlx5_build_wqe(struct wqe_block *wqe, const struct ibv_qp *qp, const struct ibv_send_wr *wr);
void mlx5_post_receives(struct mlx5_receive_queue *queue, const struct ibv_recv_wr *wr);
/* Returns whether `cqe` is a success, and sets the status, vendor_err and qp_num of `wc`. */
bool mlx5_parse_status(const struct cqe *cqe, struct ibv_wc *wc);
/* For a successful receive CQE: frees the WQE, and sets the other fields of `wc`. */
void mlx5_complete_receive(struct mlx5_receive_queue *queue, const struct cqe *cqe,
                           struct ibv_wc *wc);
/* `index` is the first block of the WQE. */
uint32_t mlx5_write_inline_wqe(const struct mlx5_send_queue *queue, uint32_t index,
                               const struct wqe_block *wqe, const struct ibv_sge *payload);
void mlx5_copy_to_register(const struct mlx5_send_queue *queue, uint32_t index,
                           uint32_t block_count, volatile wqe_segment *target);

/* The WQE that a doorbell announces. */
struct mlx5_last_wqe {
    wqe_segment control;
    const struct wqe_block *wqe;
    uint32_t index, block_count;
};

/* Appends `wqe`, which mlx5_build_wqe built from `wr`. */
MLX5_INLINE struct mlx5_last_wqe mlx5_write_wqe(struct mlx5_send_queue *queue,
                                                const struct wqe_block *wqe,
                                                const struct ibv_send_wr *wr, bool is_inline)
{
    uint32_t index = queue->producer_index & queue->index_mask, block_count = 1;
    wqe_segment *segments = queue->blocks[index].segments;
    /* The control segment as two little-endian words. */
    uint64_t index_bits = (uint64_t)htobe16((uint16_t)queue->producer_index) << 8;
    wqe_segment control = wqe->segments[0] | (wqe_segment){index_bits, 0};
    if (wr->send_flags & IBV_SEND_SIGNALED) {
        control |= (wqe_segment){0, WQE_SIGNALLED << 24};
        queue->wr_ids[index] = wr->wr_id;
    }
    segments[0] = control;
    if (is_inline) {
        block_count = mlx5_write_inline_wqe(queue, index, wqe, wr->sg_list);
    } else {
        segments[1] = wqe->segments[1];
        segments[2] = wqe->segments[2];
        segments[3] = wqe->segments[3];
    }
    queue->producer_index += block_count;
    return (struct mlx5_last_wqe){control, wqe, index, block_count};
}

/*
 * Like libmlx5, copies a WQE that is posted alone to the register (BlueFlame), and otherwise writes
 * the first 8 bytes of the last WQE. `register_offset` alternates between its two buffers.
 */
MLX5_INLINE void mlx5_ring_doorbell(const struct mlx5_send_queue *queue, uint32_t *register_offset,
                                    struct mlx5_last_wqe last, bool is_single_post, bool is_inline)
{
    volatile wqe_segment *target = (wqe_segment *)(queue->doorbell_register + *register_offset);
    order_writes_to_device();
    *queue->doorbell_record = htobe32(queue->producer_index & 0xffff);
    flush_mmio_writes();
    if (is_single_post && is_inline && last.block_count * BLOCK_BYTES <= queue->blueflame_bytes) {
        mlx5_copy_to_register(queue, last.index, last.block_count, target);
    } else if (is_single_post && !is_inline && queue->prefers_blueflame) {
        target[0] = last.control;
        target[1] = last.wqe->segments[1];
        target[2] = last.wqe->segments[2];
        target[3] = last.wqe->segments[3];
    } else {
        *(volatile uint64_t *)target = last.control[0];
    }
    flush_mmio_writes();
    *register_offset ^= queue->register_stride;
}

/* Returns the next CQE, or NULL. Read it after order_reads_from_device, until mlx5_release_cqes. */
MLX5_INLINE const struct cqe *mlx5_pop_cqe(struct mlx5_completion_queue *queue)
{
    uint64_t index = queue->consumer_index & (queue->entry_count - 1);
    /* A 128-byte entry has its CQE in the second half. */
    const struct cqe *cqe = (struct cqe *)(queue->buffer + (index + 1) * queue->stride) - 1;
    uint8_t opcode_and_owner = *(const volatile uint8_t *)&cqe->opcode_and_owner;
    bool expected_owner = queue->consumer_index & queue->entry_count;
    if (opcode_and_owner >> 4 == CQE_INVALID || (opcode_and_owner & 1) != expected_owner)
        return NULL;
    queue->consumer_index++;
    return cqe;
}

MLX5_INLINE void mlx5_release_cqes(const struct mlx5_completion_queue *queue)
{
    __atomic_thread_fence(__ATOMIC_RELEASE); /* the device may overwrite the entries from here on */
    *queue->doorbell_record = htobe32(queue->consumer_index & 0xffffff);
}

MLX5_INLINE uint64_t mlx5_get_send_wr_id(const struct mlx5_send_queue *queue, const struct cqe *cqe)
{
    return queue->wr_ids[be16toh(cqe->wqe_index) & queue->index_mask];
}
