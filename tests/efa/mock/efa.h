/*
 * A model of the efa kernel driver and an EFA device, for the unmodified libibverbs and libefa.
 * uverbs.h has the general settings and limits.
 *
 *   MOCK_EFA_DISCARD=1  completes reads without checks or data transfer
 *
 * Supported: UD and SRD sends, with and without immediates; SRD reads. SRD delivers and completes
 * each batch of requests in reverse order, and a later request can overtake one that is retried.
 *
 * Limits:
 * - Only the two libraries are real. The kernel's checks, the device limits and the transport are
 *   a model, and its timing is not a NIC's.
 * - No RDMA write and no completion channels; the device's capabilities report that.
 * - A failed request does not change the QP's state. No GRH contents or packet loss.
 */
#pragma once

#include "descriptors.h"
#include "model.h"

#include <rdma/efa-abi.h>

enum {
    GRH_BYTES = 40,
    MTU_BYTES = 4096,
    MAX_SEND_BYTES = 8928,
    MAX_READ_BYTES = 1 << 30,
    MAX_SEND_WQES = 4096,
    MAX_RECEIVE_WQES = 1 << 15,
    MAX_RECEIVE_SEGMENTS = 3,
    MAX_CQES = 1 << 15,
    INFINITE_RNR_RETRY = 7,
};

/* A doorbell page, followed by `entries` descriptors. The address is in the owner's memory. */
struct ring {
    uint64_t address;
    uint32_t entries, entry_size;
    uint16_t index; /* the device's position, which wraps as the doorbell's does */
};

struct qp {
    bool is_srd;
    uint8_t state, rnr_retry;
    uint32_t pd, send_cq, receive_cq, qkey;
    struct ring sq, rq;
    struct send_wqe *pending; /* fetched but not completed; valid in the owner only */
    uint32_t pending_count;
};

/* The local buffers of a send WQE. */
struct payload {
    struct iovec segments[SEND_SEGMENTS];
    uint32_t segment_count;
    uint64_t length;
};

DEFINE_STATE_GETTER(cq, struct ring)
DEFINE_STATE_GETTER(qp, struct qp)

/* device.c */
extern bool is_discarding;
int query_device(const struct command *command);
int create_ah(int fd, const struct ib_uverbs_create_ah *in, struct ib_uverbs_create_ah_resp *out);

/* ring.c */
struct ring create_ring(uint32_t entries, uint32_t entry_size);
void destroy_ring(const struct ring *ring);
uint64_t get_entry_address(const struct ring *ring, uint16_t index);
uint16_t read_doorbell(const struct process *owner, const struct ring *ring);

/* cq.c */
int create_cq(int fd, const struct ib_uverbs_create_cq *in, struct ib_uverbs_create_cq_resp *out);
void push_cqe(uint32_t handle, struct cqe cqe);

/* qp.c */
int create_qp(int fd, const struct ib_uverbs_create_qp *in, struct ib_uverbs_create_qp_resp *out);
int modify_qp(int fd, const struct ib_uverbs_modify_qp *in);
int query_qp(int fd, uint32_t handle, struct ib_uverbs_query_qp_resp *out);

/* responder.c */
enum status deliver_request(const struct object *sender, const struct send_wqe *wqe,
                            const struct payload *payload);
void flush_receives(struct object *object);
