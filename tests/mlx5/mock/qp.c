/* Creates and queries queue pairs. */
#include "mlx5.h"

const char *const transport_names[] = {"RC", "UC", "UD", "XRC_SEND", "XRC_RECV", "DCI", "DCT"};

static enum transport find_transport(uint8_t qp_type, uint32_t flags)
{
    switch (qp_type) {
    case IBV_QPT_RC:
        return RC;
    case IBV_QPT_UC:
        return UC;
    case IBV_QPT_UD:
        return UD;
    case IBV_QPT_XRC_SEND:
        return XRC_SEND;
    case IBV_QPT_XRC_RECV:
        return XRC_RECV;
    case IBV_QPT_DRIVER:
        return flags & MLX5_QP_FLAG_TYPE_DCT ? DCT : DCI;
    default:
        return TRANSPORT_COUNT;
    }
}

int create_qp(int fd, const struct ib_uverbs_create_qp *in, struct ib_uverbs_create_qp_resp *out)
{
    const struct mlx5_ib_create_qp *driver = (const void *)(in + 1);
    enum transport transport = find_transport(in->qp_type, driver->flags);
    if (transport == TRANSPORT_COUNT || driver->flags & MLX5_QP_FLAG_SIGNATURE)
        return REFUSE(EOPNOTSUPP, "QP type %u with flags %#x", in->qp_type, driver->flags);
    bool is_target = transport == XRC_RECV, receives = !is_target && transport != XRC_SEND;
    bool scatters = driver->flags & MLX5_QP_FLAG_SCATTER_CQE;
    struct qp qp = {
        transport,
        .pd = is_target ? 0 : in->pd_handle,
        .xrcd = is_target ? in->pd_handle : 0,
        .send_cq = is_target ? 0 : in->send_cq_handle,
        .receive_cq = receives ? in->recv_cq_handle : 0,
        .srq = receives && in->is_srq ? in->srq_handle : 0,
        .user_index = driver->uidx,
        .send_blocks = is_target ? 0 : driver->sq_wqe_count,
        .doorbell = driver->db_addr,
        .dc_key = driver->access_key,
        .signals_all = in->sq_sig_all,
        .scatters_receives = scatters && (transport == RC || transport == UC),
        .scatters_responses = scatters && transport == RC &&
                              (in->sq_sig_all || driver->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE),
    };
    if (!find_owned(fd, in->pd_handle, is_target ? XRCD : PD) ||
        (qp.srq && !find_owned(fd, qp.srq, SRQ)) ||
        (!is_target && !find_owned(fd, qp.send_cq, CQ)) ||
        (receives && !find_owned(fd, qp.receive_cq, CQ)))
        return REFUSE(EINVAL, "%s QP without its PD, XRC domain, CQ or SRQ",
                      transport_names[transport]);
    /* As in the kernel, an XRC_SEND QP has no RQ in front of its SQ, even if libmlx5 allocated one.
     */
    if (receives && !qp.srq && in->max_recv_wr)
        qp.rq = (struct rq){
            .buffer = driver->buf_addr,
            .doorbell = driver->db_addr,
            .entries = driver->rq_wqe_count,
            .entry_size = 1u << driver->rq_wqe_shift,
            .pd = qp.pd,
        };
    qp.send_buffer = driver->buf_addr + qp.rq.entries * qp.rq.entry_size;
    struct object *object = create_object(
        fd, QP, (uint32_t[MAX_PARENTS]){in->pd_handle, qp.send_cq, qp.receive_cq, qp.srq});
    if (!object)
        return ENOMEM;
    *get_qp(object) = qp;
    activate_object(object);
    TRACE("%s QP %#x: %u send blocks, %u receives, %u bytes inline", transport_names[transport],
          object->handle, qp.send_blocks, qp.rq.entries, in->max_inline_data);
    *out = (struct ib_uverbs_create_qp_resp){
        .qp_handle = object->handle,
        .qpn = object->handle,
        .max_send_wr = in->max_send_wr,
        .max_recv_wr = qp.rq.entries,
        .max_send_sge = in->max_send_sge,
        .max_recv_sge = in->max_recv_sge,
        .max_inline_data = in->max_inline_data,
    };
    return 0;
}

int query_qp(int fd, uint32_t handle, struct ib_uverbs_query_qp_resp *out)
{
    if (!find_owned(fd, handle, QP))
        return REFUSE(EINVAL, "no QP %#x to query", handle);
    const struct qp *qp = get_qp(get_object(handle));
    const struct ib_uverbs_modify_qp *attr = &qp->attr;
    *out = (struct ib_uverbs_query_qp_resp){
        .dest = attr->dest,
        .max_recv_wr = qp->rq.entries,
        .max_recv_sge = qp->rq.entry_size / 16,
        .qkey = attr->qkey,
        .rq_psn = attr->rq_psn,
        .sq_psn = attr->sq_psn,
        .dest_qp_num = attr->dest_qp_num,
        .qp_state = attr->qp_state,
        .cur_qp_state = attr->qp_state,
        .qp_access_flags = attr->qp_access_flags,
        .path_mtu = attr->path_mtu,
        .max_rd_atomic = attr->max_rd_atomic,
        .max_dest_rd_atomic = attr->max_dest_rd_atomic,
        .port_num = attr->port_num,
        .min_rnr_timer = attr->min_rnr_timer,
        .timeout = attr->timeout,
        .retry_cnt = attr->retry_cnt,
        .rnr_retry = attr->rnr_retry,
        .sq_sig_all = qp->signals_all,
    };
    return 0;
}

void finalize_object(struct object *object)
{
    const struct qp *qp = get_qp(object);
    if (object->type == QP)
        TRACE("%s QP %#x: %lu WQEs, %lu send CQEs, %lu RNR waits", transport_names[qp->transport],
              object->handle, qp->wqe_count, qp->cqe_count, qp->rnr_wait_count);
    if (object->type == QP && qp->transport == DCI)
        TRACE("DCI QP %#x: %u target changes", object->handle, qp->target_change_count);
}
