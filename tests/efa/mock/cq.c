/* Completion queues. */
#include "efa.h"

int create_cq(int fd, const struct ib_uverbs_create_cq *in, struct ib_uverbs_create_cq_resp *out)
{
    const struct efa_ibv_create_cq *driver = (const void *)(in + 1);
    struct efa_ibv_create_cq_resp *driver_out = (void *)(out + 1);
    if (!in->cqe || in->cqe > MAX_CQES)
        return REFUSE(EINVAL, "CQ with %u entries", in->cqe);
    struct object *object = create_object(fd, CQ, NULL);
    if (!object)
        return ENOMEM;
    struct ring *cq = get_cq(object);
    *cq = create_ring(in->cqe, driver->cq_entry_size);
    wrap_polling(object, POINTER(in->user_handle));
    *out = (struct ib_uverbs_create_cq_resp){object->handle, cq->entries};
    driver_out->comp_mask = EFA_CREATE_CQ_RESP_DB_OFF;
    driver_out->cq_idx = object->handle;
    driver_out->db_mmap_key = cq->address;
    driver_out->q_mmap_key = get_entry_address(cq, 0);
    driver_out->q_mmap_size = cq->entries * cq->entry_size;
    return 0;
}

void push_cqe(uint32_t handle, struct cqe cqe)
{
    const struct process *owner = &get_object(handle)->owner;
    struct ring *cq = get_cq(get_object(handle));
    if ((uint16_t)(cq->index - read_doorbell(owner, cq)) >= cq->entries)
        return log_error("CQ %#x overran its %u entries", handle, cq->entries);
    uint64_t address = get_entry_address(cq, cq->index);
    /* The phase is 1 in the first pass over the ring. Inverting it last publishes the CQE. */
    cqe.flags |= !!(cq->index++ & cq->entries);
    write_in_order(owner, address, &(struct iovec){&cqe, sizeof cqe}, 1, sizeof cqe);
    cqe.flags ^= 1;
    write_in_order(owner, address + offsetof(struct cqe, flags), &(struct iovec){&cqe.flags, 1}, 1,
                   1);
}
