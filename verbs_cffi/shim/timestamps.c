/* Polls an extended CQ into ibv_wc entries, and records the gaps between their timestamps. */
#include "endpoint.h"

#include <errno.h>

static void read_completion(struct endpoint *e, struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
    *wc = (struct ibv_wc){.wr_id = cq->wr_id, .status = cq->status};
    if (cq->status != IBV_WC_SUCCESS) {
        wc->vendor_err = ibv_wc_read_vendor_err(cq);
        return;
    }
    wc->byte_len = ibv_wc_read_byte_len(cq);
    wc->qp_num = ibv_wc_read_qp_num(cq);
    wc->wc_flags = ibv_wc_read_wc_flags(cq);
    if (wc->wc_flags & IBV_WC_WITH_IMM)
        wc->imm_data = ibv_wc_read_imm_data(cq);

    /* The counter wraps at the mask; completions of different QPs can also be out of order. */
    uint64_t timestamp = ibv_wc_read_completion_ts(cq), mask = e->spec.timestamp_mask;
    uint64_t gap = (timestamp - e->last_timestamp) & mask;
    if (e->last_timestamp)
        histogram_record(&e->gaps, gap > mask / 2 ? 0 : gap);
    e->last_timestamp = timestamp;
}

int poll_with_timestamps(struct endpoint *e, struct ibv_cq *polled_cq, struct ibv_wc *wc)
{
    if (polled_cq != (struct ibv_cq *)e->spec.timestamp_cq)
        return ibv_poll_cq(polled_cq, POLL_BATCH, wc);
    struct ibv_cq_ex *cq = e->spec.timestamp_cq;
    int count = 0, error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
    if (!error) {
        do
            read_completion(e, cq, &wc[count++]);
        while (count < POLL_BATCH && !(error = ibv_next_poll(cq)));
        ibv_end_poll(cq);
    }
    return error && error != ENOENT ? -error : count;
}
