/* Receive queues: ring buffers in the arena. The owner produces entries; senders consume them. */
#include "queues.h"

static size_t get_ring_bytes(const struct endpoint *endpoint)
{
    return (endpoint->ring_mask + (size_t)1) * endpoint->ring_stride;
}

/* The caller has set `queue->endpoint`. */
int receive_queue_create(struct receive_queue *queue, struct object *owner, uint32_t depth,
                         uint32_t max_sge)
{
    struct endpoint *endpoint = queue->endpoint;
    if (depth > MAX_QUEUE_DEPTH || max_sge > owner->context->settings.profile->max_sge)
        return EINVAL;
    queue->depth = depth;
    queue->min_sge = get_link_type(owner->context) == LINK_IWARP; /* siw's provider requires one */
    queue->max_sge = max_sge;
    endpoint->freed_count = &queue->freed_count;
    endpoint->ring_mask = round_up_to_power_of_two(depth) - 1;
    endpoint->ring_stride = sizeof(struct receive) + max_sge * sizeof(struct ibv_sge);
    endpoint->ring = arena_allocate(get_ring_bytes(endpoint));
    return endpoint->ring ? object_pin_memory(owner, depth * max_sge * sizeof(struct ibv_sge))
                          : ENOMEM;
}

void receive_queue_destroy(struct receive_queue *queue)
{
    if (queue->endpoint)
        arena_free(queue->endpoint->ring, get_ring_bytes(queue->endpoint));
}
