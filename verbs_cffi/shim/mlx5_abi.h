/*
 * The parts of mlx5dv.h that the direct data path uses, so that the build needs no vendor header.
 * tests/mlx5/direct_probe.c checks them against that header. Device fields are big-endian.
 */
#pragma once
#include <infiniband/verbs.h>
#include <stdint.h>

/* The barriers of rdma-core's udma_barrier.h. */
#if defined(__x86_64__)
#define HAS_MLX5_BARRIERS 1
#define order_writes_to_device() __asm__ volatile("" ::: "memory")
#define order_reads_from_device() __asm__ volatile("lfence" ::: "memory")
#define flush_mmio_writes() __asm__ volatile("sfence" ::: "memory")
#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define HAS_MLX5_BARRIERS 1
#define order_writes_to_device() __asm__ volatile("dmb oshst" ::: "memory")
#define order_reads_from_device() __asm__ volatile("dmb oshld" ::: "memory")
#define flush_mmio_writes() __asm__ volatile("dsb st" ::: "memory")
#else /* mlx5_is_supported() is false, so these never run */
#define HAS_MLX5_BARRIERS 0
#define order_writes_to_device() __builtin_trap()
#define order_reads_from_device() __builtin_trap()
#define flush_mmio_writes() __builtin_trap()
#endif

/* A WQE is a sequence of 16-byte segments, and starts at a 64-byte block of its ring. */
typedef uint64_t wqe_segment __attribute__((vector_size(16), may_alias));
enum { BLOCK_SEGMENTS = 4, BLOCK_BYTES = 64 };

struct wqe_block {
    wqe_segment segments[BLOCK_SEGMENTS];
};

struct control_segment {
    uint32_t index_and_opcode, qp_num_and_segment_count;
    uint8_t signature, stream[2], flags;
    uint32_t immediate;
};

struct address_segment {
    uint64_t address;
    uint32_t rkey, reserved;
};

struct data_segment {
    uint32_t length, lkey;
    uint64_t address;
};

/* The first segment of an SRQ's WQE, which links the free list. */
struct srq_segment {
    uint16_t reserved, next_index;
    uint32_t padding[3];
};

struct cqe {
    uint8_t scattered_data[32];
    uint32_t user_index, immediate, application, length;
    uint8_t timestamp[6], vendor_syndrome, syndrome;
    uint32_t opcode_and_qp_num;
    uint16_t wqe_index;
    uint8_t signature, opcode_and_owner;
};

enum { WQE_WRITE = 0x08, WQE_WRITE_IMM, WQE_SEND, WQE_SEND_IMM, WQE_READ = 0x10 };
enum { WQE_SIGNALLED = 8, TERMINATOR_LKEY = 0x100 };
#define WQE_INLINE_FLAG 0x80000000u
enum { CQE_REQUEST, CQE_WRITE_IMM, CQE_SEND, CQE_SEND_IMM };
enum { CQE_REQUEST_ERROR = 13, CQE_RESPONSE_ERROR, CQE_INVALID };
enum { CQE_SCATTER_32 = 4, CQE_SCATTER_64 = 8 };
enum { RECEIVE_DOORBELL_RECORD, SEND_DOORBELL_RECORD };

/* The arguments of mlx5dv_init_obj. With a zero mask, libmlx5 writes no later field. */
struct dv_ring {
    void *buffer;
    uint32_t entry_count, stride;
};

struct dv_qp {
    uint32_t *doorbell_records;
    struct dv_ring send_ring, receive_ring;
    void *doorbell_register;
    uint32_t blueflame_bytes;
    uint64_t mask, later_fields[8];
};

struct dv_cq {
    void *buffer;
    uint32_t *doorbell_record;
    uint32_t entry_count, stride;
    void *arm_register;
    uint32_t number;
    uint64_t mask, later_fields[8];
};

struct dv_srq {
    void *buffer;
    uint32_t *doorbell_record;
    uint32_t stride, head, tail;
    uint64_t mask, later_fields[8];
};

enum dv_object_index { DV_QP, DV_CQ, DV_SRQ, DV_OBJECT_COUNT = 16 };

/* An element of struct mlx5dv_obj. */
struct dv_object {
    void *in, *out;
};
