/*
 * A model of the mlx5 kernel driver and a ConnectX-6, for the unmodified libibverbs and libmlx5.
 * It executes the WQEs that libmlx5 builds, and writes the CQEs that libmlx5 parses. It shares no
 * code with the emulator. uverbs.h has the general settings and limits.
 *
 *   MOCK_MLX5_ROCE=1     an Ethernet port instead of InfiniBand
 *   MOCK_MLX5_DISCARD=1  completes RDMA writes and reads without checks or data transfer
 *
 * Supported: RC, UC, UD, XRC and DC; send, write, read and atomics; SRQs; completion channels and
 * timestamps; scatter to CQE; on-demand paging (as flags only); device memory.
 *
 * Limits:
 * - Only the two libraries are real. The kernel's checks, the device limits and the transport are
 *   a model, and its timing is not a NIC's.
 * - Doorbell records are read; doorbell registers are ordinary memory.
 * - The last byte of a write always arrives last.
 * - No memory windows, multicast, shared XRC QPs, CQ resizing, DEVX objects, GRH contents, relaxed
 *   ordering or packet loss.
 */
#pragma once

#include "model.h"

#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>

enum {
    LID = 1,
    GRH_BYTES = 40,
    CQE_PAYLOAD = 32,
    CLOCK_KHZ = 156250,
    MAX_WQES = 1 << 15,
    MAX_CQES = 1 << 22,
    MAX_SEND_WQE = 1024,
    MAX_RECEIVE_WQE = 512,
    MAX_SEGMENTS = 64,
    MAX_MESSAGE = 1 << 30,
    MAX_RD_ATOMIC = 16,
    MAX_DEVICE_MEMORY = 128 << 10,
};

/* The result of a WQE is one of these or an MLX5_CQE_SYNDROME_* value. */
enum { WQE_SUCCESS = 0, NO_RESPONDER = -1, NO_RECEIVE = -2 };

enum transport { RC, UC, UD, XRC_SEND, XRC_RECV, DCI, DCT, TRANSPORT_COUNT };

struct dm {
    uint64_t address, length;
};

struct cq {
    uint64_t buffer, doorbell, user_handle;
    uint32_t entries, entry_size, produced, consumed, last_solicited, channel, event_count;
    bool has_timestamps, has_overrun;
};

/* A QP's own receive queue, or an SRQ. Only an XRC SRQ has an xrcd and a cq. */
struct rq {
    uint64_t buffer, doorbell;
    uint32_t entries, entry_size, pd, xrcd, cq, user_index;
    uint16_t consumed, head;
    bool is_shared;
};

struct qp {
    enum transport transport;
    uint32_t pd, xrcd, send_cq, receive_cq, srq, user_index, send_blocks;
    uint64_t send_buffer, doorbell, dc_key, retry_deadline;
    uint16_t executed; /* in 64-byte blocks, as the doorbell record counts */
    bool signals_all, scatters_receives, scatters_responses;
    struct rq rq;
    struct ib_uverbs_modify_qp attr;
    uint64_t wqe_count, cqe_count, rnr_wait_count;
    uint32_t dc_target, target_change_count;
};

/* A decoded send WQE. */
struct request {
    uint8_t opcode, flags;
    __be32 immediate;
    uint32_t srq_number, length, segment_count;
    struct mlx5_wqe_av av;
    struct mlx5_wqe_raddr_seg remote;
    struct mlx5_wqe_atomic_seg atomic;
    struct iovec segments[MAX_SEGMENTS];
};

DEFINE_STATE_GETTER(dm, struct dm)
DEFINE_STATE_GETTER(cq, struct cq)
DEFINE_STATE_GETTER(srq, struct rq)
DEFINE_STATE_GETTER(qp, struct qp)

extern const char *const transport_names[TRANSPORT_COUNT];
extern bool is_roce, is_discarding;

static inline bool is_atomic(uint8_t op)
{
    return op == MLX5_OPCODE_ATOMIC_CS || op == MLX5_OPCODE_ATOMIC_FA;
}

static inline bool is_write(uint8_t op)
{
    return op == MLX5_OPCODE_RDMA_WRITE || op == MLX5_OPCODE_RDMA_WRITE_IMM;
}

static inline bool is_send(uint8_t op)
{
    return op == MLX5_OPCODE_SEND || op == MLX5_OPCODE_SEND_IMM;
}

static inline bool is_fetch(uint8_t op)
{
    return op == MLX5_OPCODE_RDMA_READ || is_atomic(op);
}

static inline bool is_reliable(const struct qp *qp)
{
    return qp->transport != UC && qp->transport != UD;
}

/* device.c */
int query_device(void *out, size_t size);
int check_address(uint8_t port, bool is_global, uint8_t gid_index);

/* cq.c */
int create_cq(int fd, uint64_t user_handle, uint32_t depth, int channel_fd,
              const struct mlx5_ib_create_cq *driver, struct ib_uverbs_create_cq_resp *out,
              struct mlx5_ib_create_cq_resp *driver_out);
int destroy_cq(int fd, uint32_t handle, struct ib_uverbs_destroy_cq_resp *out);
void push_cqe(uint32_t handle, struct mlx5_cqe64 *cqe, bool is_solicited);
void push_error_cqe(uint32_t cq, uint8_t opcode, uint8_t syndrome, uint32_t qp_number,
                    uint32_t user_index, uint16_t counter);
bool raise_event(struct cq *cq);

/* srq.c */
int open_xrcd(int fd, const struct ib_uverbs_open_xrcd *in, uint32_t *handle);
int create_srq(int fd, const struct ib_uverbs_create_xsrq *in,
               const struct mlx5_ib_create_srq *driver, struct ib_uverbs_create_srq_resp *out);

/* qp.c */
int create_qp(int fd, const struct ib_uverbs_create_qp *in, struct ib_uverbs_create_qp_resp *out);
int query_qp(int fd, uint32_t handle, struct ib_uverbs_query_qp_resp *out);

/* qp_state.c */
int modify_qp(int fd, const struct ib_uverbs_modify_qp *in);

/* responder.c */
bool has_receive(const struct process *owner, const struct rq *rq);
int deliver_request(const struct object *sender, const struct request *request);
