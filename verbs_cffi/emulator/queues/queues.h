/* The verbs objects and their queues. Each object embeds its public libibverbs struct. */
#pragma once

#include "../core/core.h"

#pragma GCC visibility push(hidden)

struct pd {
    struct object object;
    struct ibv_pd verbs;
};

struct xrcd {
    struct object object;
    struct ibv_xrcd verbs;
    uint64_t id; /* equal in all processes that share the domain */
    int lock_fd;
};

struct channel {
    struct object object;
    struct ibv_comp_channel verbs;
    struct event_pipe events;
};

struct cq {
    struct object object;
    union {
        struct ibv_cq verbs;
        struct ibv_cq_ex extended;
    };
    _Atomic bool lock, batch_lock;
    bool was_armed, has_timestamps;
    uint32_t head, tail, mask; /* of `sends` */
    struct completion *sends;
    struct shared_cq *shared;
    uint32_t shared_offset;
    uint64_t shared_head;
    struct completion current; /* between ibv_start_poll and ibv_end_poll */
};

/* The owner's side of the receive queue of a QP or an SRQ. */
struct receive_queue {
    _Atomic bool lock;
    uint32_t depth, min_sge, max_sge, posted;
    _Atomic uint32_t freed_count; /* as on hardware, polling a completion frees its slot */
    struct endpoint *endpoint;
};

struct srq {
    struct object object;
    struct ibv_srq verbs;
    struct receive_queue queue;
    struct xrcd *xrcd;
    struct cq *cq;
};

/* A validated ibv_ah_attr. */
struct address {
    union ibv_gid sgid, dgid;
    uint32_t flow_label;
    uint16_t dlid;
    uint8_t sl, traffic_class, hop_limit, gid_type;
    bool is_global;
};

struct ah {
    struct object object;
    struct ibv_ah verbs;
    struct address address;
};

/* completion.c */
void cq_remove_completions(struct cq *cq, uint32_t qp_num, const _Atomic uint32_t *freed_count);
void cq_report_overrun(struct peer *peer, struct shared_cq *cq);
void cq_notify(struct peer *peer, struct shared_cq *cq, bool solicited);
void cq_push_receive(struct peer *peer, uint32_t cq, struct completion *completion, bool solicited);

/* receive_queue.c */
int receive_queue_create(struct receive_queue *queue, struct object *owner, uint32_t depth,
                         uint32_t max_sge);
void receive_queue_destroy(struct receive_queue *queue);

/* endpoint.c */
void endpoint_fail(struct peer *peer, struct endpoint *endpoint);
void endpoint_deactivate(struct endpoint *endpoint);

#pragma GCC visibility pop

#define OBJECT_OF(pointer, type) CONTAINER_OF(pointer, struct type, verbs)

static inline uint64_t read_timestamp_counter(void)
{
    return get_time_ns() / NS_PER_TICK & TIMESTAMP_MASK;
}

static inline struct receive *get_receive(struct node *node, struct endpoint *queue, uint32_t index)
{
    return get_arena_pointer(node, queue->ring + (index & queue->ring_mask) * queue->ring_stride);
}

static inline struct completion *get_receive_completion(struct cq *cq, uint64_t position)
{
    struct cqe *entry = &cq->shared->entries[position & cq->mask];
    return LOAD(entry->sequence) == position ? &entry->completion : NULL;
}

static inline void free_receive_slot(_Atomic uint32_t *freed_count)
{
    if (is_single_threaded())
        STORE(*freed_count, LOAD(*freed_count) + 1);
    else
        ++*freed_count;
}

static inline void cq_push_send(struct cq *cq, const struct completion *completion)
{
    acquire_local_lock(&cq->lock);
    if (cq->tail - cq->head >= (uint32_t)cq->verbs.cqe) {
        cq_report_overrun(&self, cq->shared);
    } else {
        struct completion *slot = &cq->sends[cq->tail++ & cq->mask];
        *slot = *completion;
        if (cq->has_timestamps)
            slot->timestamp = read_timestamp_counter();
        if (cq->was_armed)
            cq_notify(&self, cq->shared, slot->status != IBV_WC_SUCCESS);
    }
    release_local_lock(&cq->lock);
}
