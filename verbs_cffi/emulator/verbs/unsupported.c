/* Stubs for unsupported public functions. The real libraries would treat an emulated object as
 * their own and crash. No verbs header is included, so all stubs can share one signature. */
#include <errno.h>
#include <stdint.h>

#define DEFINE_STUB(name, result)                                                                  \
    intptr_t name(void)                                                                            \
    {                                                                                              \
        errno = EOPNOTSUPP;                                                                        \
        return result;                                                                             \
    }
#define STUB_RETURNING_NULL(name) DEFINE_STUB(name, 0)
#define STUB_RETURNING_ERRNO(name) DEFINE_STUB(name, EOPNOTSUPP)
#define STUB_RETURNING_MINUS_ONE(name) DEFINE_STUB(name, -1)

STUB_RETURNING_NULL(ibv_alloc_buf)
STUB_RETURNING_NULL(ibv_alloc_dmah)
STUB_RETURNING_NULL(ibv_create_comp_cntr)
STUB_RETURNING_NULL(ibv_free_buf)
STUB_RETURNING_NULL(ibv_import_device)
STUB_RETURNING_NULL(ibv_import_dm)
STUB_RETURNING_NULL(ibv_import_mr)
STUB_RETURNING_NULL(ibv_import_pd)
STUB_RETURNING_NULL(ibv_reg_buf_mr)
STUB_RETURNING_NULL(ibv_unimport_dm)
STUB_RETURNING_NULL(ibv_unimport_mr)
STUB_RETURNING_NULL(ibv_unimport_pd)

STUB_RETURNING_ERRNO(_ibv_query_comp_cntr_caps)
STUB_RETURNING_ERRNO(ibv_attach_mcast)
STUB_RETURNING_ERRNO(ibv_dealloc_dmah)
STUB_RETURNING_ERRNO(ibv_destroy_comp_cntr)
STUB_RETURNING_ERRNO(ibv_detach_mcast)
STUB_RETURNING_ERRNO(ibv_inc_comp_cntr)
STUB_RETURNING_ERRNO(ibv_inc_err_comp_cntr)
STUB_RETURNING_ERRNO(ibv_qp_attach_comp_cntr)
STUB_RETURNING_ERRNO(ibv_read_comp_cntr)
STUB_RETURNING_ERRNO(ibv_read_err_comp_cntr)
STUB_RETURNING_ERRNO(ibv_resize_cq)
STUB_RETURNING_ERRNO(ibv_set_comp_cntr)
STUB_RETURNING_ERRNO(ibv_set_err_comp_cntr)

STUB_RETURNING_MINUS_ONE(ibv_dm_export_dmabuf_fd)
STUB_RETURNING_MINUS_ONE(ibv_export_buf_dmabuf_fd)
STUB_RETURNING_MINUS_ONE(ibv_get_device_index)
STUB_RETURNING_MINUS_ONE(ibv_rereg_mr)
STUB_RETURNING_MINUS_ONE(ibv_resolve_eth_l2_from_gid)

STUB_RETURNING_MINUS_ONE(rdma_join_multicast)
STUB_RETURNING_MINUS_ONE(rdma_join_multicast_ex)
STUB_RETURNING_MINUS_ONE(rdma_leave_multicast)
STUB_RETURNING_MINUS_ONE(rdma_query_addrinfo)
STUB_RETURNING_MINUS_ONE(rdma_reject_ece)
STUB_RETURNING_MINUS_ONE(rdma_resolve_addrinfo)
STUB_RETURNING_MINUS_ONE(rdma_write_cm_event)
STUB_RETURNING_MINUS_ONE(rsocket)
