/* Completion queues. Each has two rings that are polled as one: process-local send completions, and
 * receive completions that peers write. A round trip therefore transfers one cache line in each
 * direction, and a poll takes no shared lock. */
#include "verbs.h"

static size_t get_shared_cq_bytes(const struct cq *cq)
{
    return sizeof *cq->shared + (cq->mask + (size_t)1) * sizeof(struct cqe);
}

static void release_cq(struct object *object)
{
    struct cq *cq = (struct cq *)object;
    if (cq->verbs.channel) {
        struct channel *channel = OBJECT_OF(cq->verbs.channel, channel);
        event_pipe_purge(&channel->events, object->handle);
        channel->verbs.refcnt = --channel->object.use_count;
    }
    progress.armed_cq_count -= cq->was_armed;
    arena_free(cq->shared_offset, get_shared_cq_bytes(cq));
    free(cq->sends);
}

static void init_shared_cq(struct cq *cq)
{
    /* A random initial sequence number avoids clearing the ring: no stale entry can match. */
    uint64_t start = hash_uint64(get_time_ns() + cq->object.handle) >> 1;
    cq->shared = get_arena_pointer(self.node, cq->shared_offset);
    cq->shared_head = start;
    *cq->shared = (struct shared_cq){
        .handle = cq->object.handle,
        .capacity = cq->verbs.cqe,
        .mask = cq->mask,
        .port = cq->object.context->port_index,
        .has_timestamps = cq->has_timestamps,
        .tail = start,
        .cached_head = start,
        .head = start,
    };
}

struct cq *cq_create(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr)
{
    if (attr->cqe < 1 || attr->cqe > MAX_CQ_DEPTH ||
        attr->comp_vector >= (uint32_t)context->num_comp_vectors ||
        (attr->channel && attr->channel->context != context))
        return fail_with_null(EINVAL);
    if (fail_with_errno(inject_fault("ibv_create_cq")))
        return NULL;
    CONTROL_SECTION;
    struct cq *cq = object_create(sizeof *cq, context, release_cq);
    if (!cq)
        return NULL;
    cq->object.verbs = &cq->verbs;
    cq->verbs = (struct ibv_cq){.context = context,
                                .cq_context = attr->cq_context,
                                .handle = cq->object.handle,
                                .cqe = attr->cqe};
    cq->has_timestamps = attr->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    cq->mask = round_up_to_power_of_two(attr->cqe) - 1;
    cq->sends = malloc((cq->mask + (size_t)1) * sizeof *cq->sends);
    cq->shared_offset = arena_allocate(get_shared_cq_bytes(cq));
    if (!cq->sends || !cq->shared_offset ||
        object_pin_memory(&cq->object, attr->cqe * sizeof(struct cqe)))
        return object_fail(&cq->object, ENOMEM);
    init_shared_cq(cq);
    if ((cq->verbs.channel = attr->channel)) {
        struct channel *channel = OBJECT_OF(attr->channel, channel);
        cq->shared->channel = make_descriptor(channel->events.writer);
        channel->verbs.refcnt = ++channel->object.use_count;
    }
    return cq;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = cqe, .cq_context = cq_context, .channel = channel, .comp_vector = comp_vector};
    struct cq *cq = cq_create(context, &attr);
    return cq ? &cq->verbs : NULL;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    return object_destroy(&OBJECT_OF(cq, cq)->object);
}

static inline __attribute__((always_inline)) bool pop_completion(struct cq *cq,
                                                                 struct completion *result)
{
    if (cq->head != cq->tail) {
        *result = cq->sends[cq->head++ & cq->mask];
        STORE(*result->freed_count, result->position);
        return true;
    }
    for (const struct completion *next; (next = get_receive_completion(cq, cq->shared_head));) {
        *result = *next;
        STORE(cq->shared->head, ++cq->shared_head);
        if (result->freed_count) {
            if (result->position)
                inbox_drain_to(result->position);
            free_receive_slot(result->freed_count);
            return true;
        }
    }
    return false;
}

/* Returns false after an overrun. Each producer sees only one ring, so the sum is checked here. */
static inline bool begin_poll(struct cq *cq)
{
    progress_poll();
    acquire_local_lock(&cq->lock);
    uint32_t send_count = cq->tail - cq->head;
    if (send_count && get_receive_completion(cq, cq->shared_head) &&
        get_receive_completion(cq, cq->shared_head + cq->verbs.cqe - send_count))
        cq_report_overrun(&self, cq->shared);
    return !LOAD(cq->shared->overrun);
}

static inline void end_poll(struct cq *cq, bool found)
{
    release_local_lock(&cq->lock);
    if (found)
        empty_poll_count = 0;
    else
        progress_handle_empty_poll();
}

bool cq_poll_one(struct cq *cq, struct completion *completion)
{
    bool found = begin_poll(cq) && pop_completion(cq, completion);
    end_poll(cq, found);
    return found;
}

static int poll_cq(struct ibv_cq *verbs, int max_count, struct ibv_wc *wc)
{
    struct cq *cq = OBJECT_OF(verbs, cq);
    int count = begin_poll(cq) ? 0 : -EOVERFLOW;
    for (struct completion next; count >= 0 && count < max_count && pop_completion(cq, &next);
         count++)
        wc[count] = (struct ibv_wc){
            .wr_id = next.wr_id,
            .status = next.status,
            .opcode = next.opcode,
            .byte_len = next.byte_len,
            .imm_data = next.imm_data,
            .qp_num = next.qp_num,
            .src_qp = next.src_qp,
            .wc_flags = next.flags,
            .slid = next.slid,
            .sl = next.sl,
        };
    end_poll(cq, count);
    return count;
}

/* Both locks are taken so that a completion either raises the event or is seen by the next poll. */
static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    struct cq *cq = OBJECT_OF(verbs, cq);
    acquire_local_lock(&cq->lock);
    acquire_shared_lock(&cq->shared->lock);
    bool is_first_arm = !cq->was_armed;
    cq->was_armed = true;
    if (cq->shared->armed != ARMED)
        cq->shared->armed = solicited_only ? ARMED_SOLICITED : ARMED;
    if (cq->object.context->settings.profile->notifies_on_arm &&
        (cq->head != cq->tail || get_receive_completion(cq, cq->shared_head)))
        cq_notify(&self, cq->shared, false);
    release_shared_lock(&cq->shared->lock);
    release_local_lock(&cq->lock);
    if (is_first_arm) {
        progress.armed_cq_count++;
        if (progress.pending_qp_count || progress.is_thread_running)
            progress_start();
    }
    return 0;
}

void install_cq_ops(struct verbs_context *verbs)
{
    verbs->context.ops.poll_cq = poll_cq;
    verbs->context.ops.req_notify_cq = req_notify_cq;
}
