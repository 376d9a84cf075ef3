#include "optional.h"

#include <dlfcn.h>

/*
 * With RTLD_DEFAULT, a preloaded library takes precedence over libibverbs. It interposes only
 * public symbols, so private ones (such as ibv_query_gid_type) must never be looked up here.
 */
#define FIND_SYMBOL(name) dlsym(RTLD_DEFAULT, name)

ssize_t vc_query_gid_table(struct ibv_context *context, struct vc_gid_entry *entries,
                           size_t max_entries)
{
    ssize_t (*query)(struct ibv_context *, struct vc_gid_entry *, size_t, uint32_t, size_t) =
        FIND_SYMBOL("_ibv_query_gid_table");
    return query ? query(context, entries, max_entries, 0, sizeof *entries) : -EOPNOTSUPP;
}

bool vc_query_data_in_order(struct ibv_qp *qp, int opcode)
{
    int (*query)(struct ibv_qp *, enum ibv_wr_opcode, uint32_t) =
        FIND_SYMBOL("ibv_query_qp_data_in_order");
    return query && query(qp, opcode, 0) == 1;
}

#define DEFINE_ECE_CALL(name, handle_type)                                                         \
    int vc_##name(handle_type *handle, struct vc_ece *ece)                                         \
    {                                                                                              \
        int (*call)(handle_type *, struct vc_ece *) = FIND_SYMBOL(#name);                          \
        return call ? call(handle, ece) : EOPNOTSUPP;                                              \
    }

DEFINE_ECE_CALL(ibv_query_ece, struct ibv_qp)
DEFINE_ECE_CALL(ibv_set_ece, struct ibv_qp)
DEFINE_ECE_CALL(rdma_get_remote_ece, struct rdma_cm_id)
DEFINE_ECE_CALL(rdma_set_local_ece, struct rdma_cm_id)
