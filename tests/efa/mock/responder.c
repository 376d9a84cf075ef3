/* The device's responder: finds the target QP, checks access, and consumes receives. */
#include "efa.h"

enum { UNKNOWN_AH = 0xffff };

struct receive {
    struct receive_descriptor descriptors[MAX_RECEIVE_SEGMENTS];
    uint32_t descriptor_count;
};

/* Returns false if no receive is posted. */
static bool pop_receive(struct object *target, struct receive *receive)
{
    struct ring *rq = &get_qp(target)->rq;
    uint16_t posted = read_doorbell(&target->owner, rq);
    *receive = (struct receive){};
    while (rq->index != posted && receive->descriptor_count < MAX_RECEIVE_SEGMENTS) {
        struct receive_descriptor *descriptor = &receive->descriptors[receive->descriptor_count++];
        read_memory(&target->owner, get_entry_address(rq, rq->index++), descriptor,
                    sizeof *descriptor);
        if (descriptor->key_and_flags & RECEIVE_IS_LAST)
            break;
    }
    return receive->descriptor_count;
}

void flush_receives(struct object *object)
{
    for (struct receive receive; pop_receive(object, &receive);)
        push_cqe(get_qp(object)->receive_cq,
                 (struct cqe){receive.descriptors[0].request_id, STATUS_FLUSHED, CQE_RECEIVE,
                              .qp_number = object->handle});
}

/* All processes share one GID, so any AH of the target's PD is one for the sender. */
static uint16_t find_sender_ah(const struct object *target)
{
    for (uint32_t handle = FIRST_HANDLE; handle < get_handle_limit(); handle++)
        if (find_object(handle, AH) && get_object(handle)->parents[0] == get_qp(target)->pd)
            return handle;
    return UNKNOWN_AH;
}

/* Copies `payload` into the buffers of `receive`, starting at byte `offset`. */
static enum status scatter_payload(const struct object *target, const struct receive *receive,
                                   const struct payload *payload, uint32_t offset)
{
    struct iovec buffers[MAX_RECEIVE_SEGMENTS];
    uint64_t capacity = 0;
    for (uint32_t i = 0; i < receive->descriptor_count; i++) {
        const struct receive_descriptor *descriptor = &receive->descriptors[i];
        uint32_t skipped = MIN(offset, descriptor->length);
        if (!translate_address(descriptor->key_and_flags & KEY_MASK, get_qp(target)->pd,
                               IBV_ACCESS_LOCAL_WRITE, descriptor->address + skipped,
                               descriptor->length - skipped, &buffers[i]))
            return STATUS_INVALID_LKEY;
        capacity += buffers[i].iov_len;
        offset -= skipped;
    }
    if (offset || capacity < payload->length)
        return STATUS_LOCAL_LENGTH;
    ssize_t copied = process_vm_writev(target->owner.pid, payload->segments, payload->segment_count,
                                       buffers, receive->descriptor_count, 0);
    return copied == (ssize_t)payload->length ? STATUS_OK : STATUS_INVALID_LKEY;
}

static enum status deliver_send(const struct object *sender, struct object *target,
                                const struct send_wqe *wqe, const struct payload *payload)
{
    struct receive receive;
    if (!pop_receive(target, &receive))
        return STATUS_RNR;
    uint32_t header_bytes = get_qp(target)->is_srd ? 0 : GRH_BYTES;
    enum status status = scatter_payload(target, &receive, payload, header_bytes);
    if (status)
        log_error("QP %#x: receive of %lu bytes failed with status %d", target->handle,
                  payload->length, status);
    struct cqe cqe = {
        .request_id = receive.descriptors[0].request_id,
        .status = status,
        .flags = CQE_RECEIVE | (wqe->control & WQE_HAS_IMMEDIATE ? CQE_HAS_IMMEDIATE : 0),
        .qp_number = target->handle,
        .length = header_bytes + payload->length,
        .ah = find_sender_ah(target),
        .source_qp = sender->handle,
        .immediate = wqe->immediate,
    };
    push_cqe(get_qp(target)->receive_cq, cqe);
    return !status                         ? STATUS_OK
           : status == STATUS_LOCAL_LENGTH ? STATUS_REMOTE_LENGTH
                                           : STATUS_REMOTE_ABORT;
}

static enum status deliver_read(const struct object *target, const struct segment *remote,
                                const struct payload *payload)
{
    struct iovec range;
    if (find_sender_ah(target) == UNKNOWN_AH)
        return STATUS_UNKNOWN_PEER;
    if (!translate_address(remote->key, get_qp(target)->pd, IBV_ACCESS_REMOTE_READ, remote->address,
                           remote->length, &range))
        return STATUS_REMOTE_ADDRESS;
    ssize_t copied = process_vm_readv(target->owner.pid, payload->segments, payload->segment_count,
                                      &range, 1, 0);
    return copied == (ssize_t)payload->length ? STATUS_OK : STATUS_REMOTE_ADDRESS;
}

enum status deliver_request(const struct object *sender, const struct send_wqe *wqe,
                            const struct payload *payload)
{
    struct object *target = find_object(wqe->destination_qp, QP);
    if (!target || !is_alive(&target->owner))
        return STATUS_INVALID_DESTINATION;
    const struct qp *qp = get_qp(target);
    if (qp->is_srd != get_qp(sender)->is_srd || qp->qkey != wqe->qkey ||
        (qp->state != IBV_QPS_RTR && qp->state != IBV_QPS_RTS))
        return STATUS_INVALID_DESTINATION;
    return (wqe->control & OPCODE_MASK) == OPCODE_READ
               ? deliver_read(target, &wqe->read.remote, payload)
               : deliver_send(sender, target, wqe, payload);
}
