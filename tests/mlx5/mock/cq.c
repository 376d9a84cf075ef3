/* Completion queues: creation, CQEs and events. */
#include "mlx5.h"

int create_cq(int fd, uint64_t user_handle, uint32_t depth, int channel_fd,
              const struct mlx5_ib_create_cq *driver, struct ib_uverbs_create_cq_resp *out,
              struct mlx5_ib_create_cq_resp *driver_out)
{
    uint32_t channel = channel_fd < 0 ? 0 : find_channel(fd, channel_fd);
    if (depth >= MAX_CQES || (channel_fd >= 0 && !channel))
        return REFUSE(EINVAL, "CQ with %u entries and channel %d", depth, channel_fd);
    struct object *object = create_object(fd, CQ, NULL);
    if (!object)
        return ENOMEM;
    *get_cq(object) = (struct cq){driver->buf_addr, driver->db_addr,
                                  user_handle,      round_up_to_power_of_two(depth + 1),
                                  driver->cqe_size, .channel = channel};
    ((__be32 *)driver->db_addr)[1] =
        htobe32(3u << 28); /* not armed: a first arm record is all zeros */
    get_cq(object)->has_timestamps = ((struct ibv_cq_ex *)user_handle)->read_completion_ts;
    wrap_polling(object, POINTER(user_handle));
    if (channel)
        activate_object(object);
    *out = (struct ib_uverbs_create_cq_resp){object->handle, get_cq(object)->entries - 1};
    driver_out->cqn = object->handle;
    return 0;
}

/* Reports the count of events that the program has read, which it must acknowledge. */
int destroy_cq(int fd, uint32_t handle, struct ib_uverbs_destroy_cq_resp *out)
{
    int error = destroy_object(fd, handle, CQ);
    if (error)
        return error;
    const struct cq *cq = get_cq(get_object(handle));
    if (cq->channel)
        out->comp_events_reported = cq->event_count - remove_events(cq->channel, cq->user_handle);
    return 0;
}

void push_cqe(uint32_t handle, struct mlx5_cqe64 *cqe, bool is_solicited)
{
    struct object *object = get_object(handle);
    struct cq *cq = get_cq(object);
    if (((cq->produced - cq->consumed) & 0xffffff) >= cq->entries) {
        __be32 consumed;
        if (cq->has_overrun ||
            !read_memory(&object->owner, cq->doorbell, &consumed, sizeof consumed))
            return;
        cq->consumed = be32toh(consumed);
        if ((cq->has_overrun = ((cq->produced - cq->consumed) & 0xffffff) >= cq->entries))
            return log_error("CQ %#x overran its %u entries", handle, cq->entries);
    }
    if (cq->has_timestamps)
        cqe->timestamp = htobe64((unsigned __int128)read_clock_ns() * CLOCK_KHZ / 1000000);
    cqe->op_own |= !!(cq->produced & cq->entries);
    uint64_t slot = cq->buffer +
                    (uint64_t)((cq->produced & (cq->entries - 1)) + 1) * cq->entry_size -
                    sizeof *cqe;
    if (is_self(&object->owner)) {
        memcpy(POINTER(slot), cqe, offsetof(struct mlx5_cqe64, op_own));
        __atomic_store_n(&((struct mlx5_cqe64 *)slot)->op_own, cqe->op_own, __ATOMIC_RELEASE);
    } else {
        write_in_order(&object->owner, slot, &(struct iovec){cqe, sizeof *cqe}, 1, sizeof *cqe);
    }
    if (is_solicited)
        cq->last_solicited = cq->produced + 1;
    __atomic_store_n(&cq->produced, cq->produced + 1, __ATOMIC_RELEASE);
}

void push_error_cqe(uint32_t cq, uint8_t opcode, uint8_t syndrome, uint32_t qp_number,
                    uint32_t user_index, uint16_t counter)
{
    union {
        struct mlx5_cqe64 plain;
        struct mlx5_err_cqe error;
    } cqe = {.error = {
                 .srqn = htobe32(user_index),
                 .syndrome = syndrome,
                 .s_wqe_opcode_qpn = htobe32(qp_number),
                 .wqe_counter = htobe16(counter),
                 .op_own = opcode << 4,
             }};
    push_cqe(cq, &cqe.plain, true);
}

/* A CQ is armed while the sequence number in its arm record equals the count of its events. */
bool raise_event(struct cq *cq)
{
    uint32_t arm = be32toh(LOAD((__be32 *)cq->doorbell + 1));
    uint32_t newest =
        arm & MLX5_CQ_DB_REQ_NOT_SOL ? LOAD(&cq->last_solicited) : LOAD(&cq->produced);
    if ((arm >> 28 & 3) != (cq->event_count & 3) || (int32_t)((newest - arm) << 8) <= 0)
        return false;
    cq->event_count++;
    return write_event(cq->channel, cq->user_handle);
}
