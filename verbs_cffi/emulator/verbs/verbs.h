/* The libibverbs entry points: creation, modification and destruction of objects, and polling. */
#pragma once

#include "../core/gpu_peer.h"
#include "../engine/engine.h"

#pragma GCC visibility push(hidden)

/* The file that backs a memory range. */
struct backing {
    struct descriptor file; /* inode=0: peers cannot map the range */
    uint64_t offset;
};

void install_memory_ops(struct verbs_context *verbs);
void install_cq_ops(struct verbs_context *verbs);
void install_extended_cq_ops(struct verbs_context *verbs);
void install_xrcd_ops(struct verbs_context *verbs);
void install_srq_ops(struct verbs_context *verbs);
void install_qp_ops(struct verbs_context *verbs);

/* backing.c */
int inspect_memory(const void *start, size_t length, bool writable, struct backing *backing);

/* memory.c */
struct ibv_mr *register_gpu_memory(struct ibv_pd *pd, const struct gpu_range *range, uint64_t iova,
                                   unsigned access);

/* address.c */
int make_address(struct context *context, const struct ibv_ah_attr *attr, struct address *address);

/* cq.c */
struct cq *cq_create(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr);
bool cq_poll_one(struct cq *cq, struct completion *completion);

/* qp_state.c */
void qp_apply_attributes(struct qp *qp, const struct ibv_qp_attr *attr, int mask);
void qp_clear_queues(struct qp *qp);

#pragma GCC visibility pop

/* Exports a function that older headers do not declare, or declare with another type. */
#define EXPORT_AS(symbol, declaration)                                                             \
    declaration __asm__(#symbol);                                                                  \
    declaration

/* struct ibv_ece */
struct public_ece {
    uint32_t vendor_id, options, comp_mask;
};
