/* Posting and polling, with checks that prevent invalid Python calls from crashing. */
#pragma once

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

enum vc_work_type { VC_CONNECTED, VC_DATAGRAM, VC_RECEIVE };

/* Validation errors. They are negative, whereas device errors are positive errno values. */
enum { VC_CLOSED = -1, VC_MISMATCH = -2 };

/* The completions that a chain of work requests generates if it succeeds. */
struct vc_signals {
    int count;
    bool is_last_unsignalled;
};

/* A chain of work requests. */
struct vc_work {
    void *first_wr;
    bool **open_flags; /* one for each referenced memory region and address handle */
    int dependency_count;
    enum vc_work_type type;
    int posted_count; /* after a failure, the number of requests that the device accepted */
    struct vc_signals signals;
};

/* Covers the first `request_count` requests, at least one. */
struct vc_signals vc_count_signals(const struct vc_work *work, int request_count);

/* A NULL `qp` or `srq` means that the queue is closed. */
int vc_post_send(struct ibv_qp *qp, struct vc_work *work);
int vc_post_recv(struct ibv_qp *qp, struct vc_work *work);
int vc_post_srq_recv(struct ibv_srq *srq, struct vc_work *work);

enum { VC_POLL_MAX = 64 };

struct vc_completion {
    uint64_t wr_id, timestamp;
    uint32_t byte_len, imm, qp_num, src_qp, vendor_err;
    uint8_t status, opcode;
    bool has_imm;
};

struct vc_poller {
    struct ibv_cq *cq;
    struct ibv_cq_ex *extended_cq;
    bool has_timestamps;
};

/* Returns the number of completions, or a negative errno. */
int vc_poll_completions(const struct vc_poller *poller, intptr_t limit,
                        struct vc_completion completions[VC_POLL_MAX]);
