/* The device's requester: fetches, reorders, executes and completes send WQEs. */
#include "efa.h"

static enum status decode_payload(const struct qp *qp, struct send_wqe *wqe,
                                  struct payload *payload)
{
    bool is_read = (wqe->control & OPCODE_MASK) == OPCODE_READ;
    if (wqe->control & WQE_IS_INLINE) {
        *payload = (struct payload){{{wqe->inline_data, wqe->length}}, 1, wqe->length};
        return is_read ? STATUS_UNSUPPORTED_OPCODE : STATUS_OK;
    }
    const struct segment *segments = is_read ? &wqe->read.local : wqe->segments;
    *payload = (struct payload){.segment_count = wqe->length};
    if (wqe->length > (is_read ? 1 : SEND_SEGMENTS))
        return STATUS_LOCAL_LENGTH;
    for (uint32_t i = 0; i < wqe->length; i++) {
        if (!translate_address(segments[i].key & KEY_MASK, qp->pd,
                               is_read ? IBV_ACCESS_LOCAL_WRITE : 0, segments[i].address,
                               segments[i].length, &payload->segments[i]))
            return STATUS_INVALID_LKEY;
        payload->length += segments[i].length;
    }
    uint32_t max_length = is_read ? MAX_READ_BYTES : qp->is_srd ? MAX_SEND_BYTES : MTU_BYTES;
    return payload->length > max_length ? STATUS_LOCAL_LENGTH : STATUS_OK;
}

static enum status execute_wqe(const struct object *object, struct send_wqe *wqe)
{
    const struct qp *qp = get_qp(object);
    const struct object *ah = find_object(wqe->ah, AH);
    uint8_t opcode = wqe->control & OPCODE_MASK;
    struct payload payload;
    if (opcode != OPCODE_SEND && !(opcode == OPCODE_READ && qp->is_srd))
        return STATUS_UNSUPPORTED_OPCODE;
    if (is_discarding && opcode == OPCODE_READ)
        return STATUS_OK;
    if (!ah || ah->parents[0] != qp->pd)
        return STATUS_INVALID_AH;
    enum status status = decode_payload(qp, wqe, &payload);
    if (status)
        return status;
    status = deliver_request(object, wqe, &payload);
    return qp->is_srd ? status : STATUS_OK;
}

/* Returns false if the WQE must be retried. */
static bool complete_wqe(const struct object *object, struct send_wqe *wqe)
{
    const struct qp *qp = get_qp(object);
    enum status status = qp->state == IBV_QPS_ERR ? STATUS_FLUSHED : execute_wqe(object, wqe);
    if (status == STATUS_RNR && qp->rnr_retry == INFINITE_RNR_RETRY)
        return false;
    if (status && status != STATUS_FLUSHED)
        log_error("QP %#x: request %u failed with status %d", object->handle, wqe->request_id,
                  status);
    push_cqe(qp->send_cq,
             (struct cqe){wqe->request_id, status, CQE_SEND, .qp_number = object->handle});
    return true;
}

/* Appends the posted WQEs to qp->pending: in order for UD, and reversed for SRD. */
static void fetch_wqes(struct qp *qp)
{
    uint16_t count = read_doorbell(&self, &qp->sq) - qp->sq.index;
    if (qp->pending_count + count > qp->sq.entries)
        return log_error("%u WQEs posted to a send queue of %u", qp->pending_count + count,
                         qp->sq.entries);
    for (uint16_t i = 0; i < count; i++) {
        uint16_t index = qp->sq.index + (qp->is_srd ? count - 1 - i : i);
        qp->pending[qp->pending_count++] = *(struct send_wqe *)get_entry_address(&qp->sq, index);
    }
    qp->sq.index += count;
}

bool progress_object(struct object *object)
{
    struct qp *qp = get_qp(object);
    fetch_wqes(qp);
    uint32_t fetched_count = qp->pending_count;
    if (!fetched_count && qp->state != IBV_QPS_ERR)
        return false;
    lock_shared_state();
    qp->pending_count = 0;
    for (uint32_t i = 0; i < fetched_count; i++)
        if (!complete_wqe(object, &qp->pending[i]))
            qp->pending[qp->pending_count++] = qp->pending[i];
    if (qp->state == IBV_QPS_ERR)
        flush_receives(object);
    unlock_shared_state();
    return qp->pending_count != fetched_count;
}
