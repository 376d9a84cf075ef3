/* Verbs missing from rdma-core 28. They are resolved at run time, so one build loads on all. */
#pragma once

#include <infiniband/verbs.h>
#include <net/if.h>
#include <stdbool.h>

/* struct ibv_gid_entry, which older headers do not have. */
struct vc_gid_entry {
    union ibv_gid gid;
    uint32_t gid_index, port_num, gid_type, ndev_ifindex;
};

/* Returns the number of entries in use on all ports, or a negative errno. */
ssize_t vc_query_gid_table(struct ibv_context *context, struct vc_gid_entry *entries,
                           size_t max_entries);

/* Also returns false if libibverbs does not provide the query. */
bool vc_query_data_in_order(struct ibv_qp *qp, int opcode);

/* struct ibv_ece. The calls fail with EOPNOTSUPP if the library does not provide them. */
struct vc_ece {
    uint32_t vendor_id, options, comp_mask;
};
struct rdma_cm_id;
int vc_ibv_query_ece(struct ibv_qp *qp, struct vc_ece *ece);
int vc_ibv_set_ece(struct ibv_qp *qp, struct vc_ece *ece);
int vc_rdma_get_remote_ece(struct rdma_cm_id *id, struct vc_ece *ece);
int vc_rdma_set_local_ece(struct rdma_cm_id *id, struct vc_ece *ece);

/* struct ibv_cq_init_attr_ex, which lacks `parent_domain` in older headers. */
enum { VC_CQ_INIT_ATTR_MASK_PD = 1 << 1 };
struct vc_cq_init_attr {
    uint32_t cqe;
    void *cq_context;
    struct ibv_comp_channel *channel;
    uint32_t comp_vector;
    uint64_t wc_flags;
    uint32_t comp_mask, flags;
    struct ibv_pd *parent_domain;
};
