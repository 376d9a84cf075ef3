#include "datapath.h"

static inline int validate_work(const void *queue, struct vc_work *work, enum vc_work_type type)
{
    if (!queue)
        return VC_CLOSED;
    if (work->type != type)
        return VC_MISMATCH;
    for (int i = 0; i < work->dependency_count; i++)
        if (!*work->open_flags[i])
            return VC_CLOSED;
    return 0;
}

/* Providers return an errno, its negative, or -1 with errno set. */
static int normalize_errno(int result)
{
    return result == -1 && errno ? errno : result < 0 ? -result : result;
}

struct vc_signals vc_count_signals(const struct vc_work *work, int request_count)
{
    struct vc_signals signals = {0};
    const struct ibv_send_wr *sends = work->first_wr;
    for (int i = 0; i < request_count; i++) {
        signals.is_last_unsignalled =
            work->type != VC_RECEIVE && !(sends[i].send_flags & IBV_SEND_SIGNALED);
        signals.count += !signals.is_last_unsignalled;
    }
    return signals;
}

int vc_post_send(struct ibv_qp *qp, struct vc_work *work)
{
    struct ibv_send_wr *first_wr = work->first_wr, *bad_wr = NULL;
    int result =
        validate_work(qp, work, qp && qp->qp_type == IBV_QPT_UD ? VC_DATAGRAM : VC_CONNECTED);
    if (result || !(result = ibv_post_send(qp, first_wr, &bad_wr)))
        return result;
    work->posted_count = bad_wr ? bad_wr - first_wr : 0;
    return normalize_errno(result);
}

static int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, struct vc_work *work)
{
    struct ibv_recv_wr *first_wr = work->first_wr, *bad_wr = NULL;
    int result = validate_work(qp ? (void *)qp : srq, work, VC_RECEIVE);
    if (result)
        return result;
    result = qp ? ibv_post_recv(qp, first_wr, &bad_wr) : ibv_post_srq_recv(srq, first_wr, &bad_wr);
    work->posted_count = result && bad_wr ? bad_wr - first_wr : 0;
    return normalize_errno(result);
}

int vc_post_recv(struct ibv_qp *qp, struct vc_work *work)
{
    return post_receives(qp, NULL, work);
}

int vc_post_srq_recv(struct ibv_srq *srq, struct vc_work *work)
{
    return post_receives(NULL, srq, work);
}

/* Copies the fields that verbs defines for this status and opcode; the rest are zero. */
static inline struct vc_completion copy_defined_fields(const struct ibv_wc *wc)
{
    struct vc_completion completion = {
        .wr_id = wc->wr_id, .status = wc->status, .qp_num = wc->qp_num};
    if (wc->status) {
        completion.vendor_err = wc->vendor_err;
        return completion;
    }
    completion.opcode = wc->opcode;
    if (wc->opcode & IBV_WC_RECV) {
        completion.byte_len = wc->byte_len;
        completion.src_qp = wc->src_qp;
        completion.has_imm = wc->wc_flags & IBV_WC_WITH_IMM;
        completion.imm = completion.has_imm ? ntohl(wc->imm_data) : 0;
    }
    return completion;
}

static int poll_basic_cq(struct ibv_cq *cq, int limit, struct vc_completion *completions)
{
    struct ibv_wc wc[VC_POLL_MAX];
    int count = ibv_poll_cq(cq, limit, wc);
    for (int i = 0; i < count; i++)
        completions[i] = copy_defined_fields(&wc[i]);
    return count < 0 ? -EIO : count;
}

static struct vc_completion read_current_completion(struct ibv_cq_ex *cq, bool has_timestamps)
{
    struct ibv_wc wc = {.wr_id = cq->wr_id, .status = cq->status, .qp_num = ibv_wc_read_qp_num(cq)};
    if (wc.status) {
        wc.vendor_err = ibv_wc_read_vendor_err(cq);
        return copy_defined_fields(&wc);
    }
    wc.opcode = ibv_wc_read_opcode(cq);
    if (wc.opcode & IBV_WC_RECV) {
        wc.byte_len = ibv_wc_read_byte_len(cq);
        wc.src_qp = ibv_wc_read_src_qp(cq);
        wc.wc_flags = ibv_wc_read_wc_flags(cq);
        wc.imm_data = wc.wc_flags & IBV_WC_WITH_IMM ? ibv_wc_read_imm_data(cq) : 0;
    }
    struct vc_completion completion = copy_defined_fields(&wc);
    completion.timestamp = has_timestamps ? ibv_wc_read_completion_ts(cq) : 0;
    return completion;
}

static int poll_extended_cq(const struct vc_poller *poller, int limit,
                            struct vc_completion *completions)
{
    struct ibv_cq_ex *cq = poller->extended_cq;
    int count = 0, result = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
    if (result)
        return result == ENOENT ? 0 : -normalize_errno(result);
    do
        completions[count++] = read_current_completion(cq, poller->has_timestamps);
    while (count < limit && !ibv_next_poll(cq));
    ibv_end_poll(cq);
    return count;
}

int vc_poll_completions(const struct vc_poller *poller, intptr_t limit,
                        struct vc_completion completions[VC_POLL_MAX])
{
    if (!poller || limit < 1)
        return -EINVAL;
    if (limit > VC_POLL_MAX)
        limit = VC_POLL_MAX;
    return poller->extended_cq ? poll_extended_cq(poller, limit, completions)
                               : poll_basic_cq(poller->cq, limit, completions);
}
