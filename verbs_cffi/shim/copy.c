/* The op=memcpy loop: a local baseline that uses the same message slots. */
#include "endpoint.h"

#include <string.h>

#define BURST_BYTES (64u << 10)

uint32_t copy_step(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    struct link *link = e->links;
    uint32_t count = (uint32_t)MIN(1 + BURST_BYTES / spec->stride, link->limit - link->posted);
    uint64_t slot = get_slot(&spec->sink, 0, (uint64_t)link->posted);
    for (uint32_t i = 0; i < count; i++) {
        memcpy(get_payload(e, &spec->sink, slot), get_payload(e, &spec->source, slot), spec->size);
        if (unlikely(spec->verify_every))
            verify_message(e, slot);
        slot = slot + 1 == spec->sink.slot_count ? 0 : slot + 1;
    }
    link->completed = link->posted += count;
    e->result.sent.count += count;
    if (link->posted == link->limit) {
        e->result.sent.last_ns = get_time_ns();
        e->initiator_step = NULL;
    }
    return count;
}
