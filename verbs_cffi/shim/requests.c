/* Builds all work requests before timing starts. */
#include "poll.h"
#include "post.h"

#include <stdlib.h>

static uint64_t get_slot_address(const struct endpoint *e, const struct slot_ring *ring,
                                 uint64_t slot)
{
    return ring->address + slot * e->spec.stride;
}

void set_request_destination(struct ibv_send_wr *wr, const struct link_spec *link, uint32_t qkey)
{
    wr->qp_type.xrc.remote_srqn = link->remote_srqn;
    if (link->ah) {
        wr->wr.ud.ah = link->ah;
        wr->wr.ud.remote_qpn = link->remote_qpn;
        wr->wr.ud.remote_qkey = qkey;
    }
}

static void set_remote_target(const struct endpoint *e, struct ibv_send_wr *wr,
                              uint64_t remote_slot)
{
    const struct slot_ring *remote = &e->spec.remote;
    wr->imm_data = htobe32((uint32_t)remote_slot ^ IMMEDIATE_XOR_MASK);
    if (is_atomic(wr->opcode)) {
        wr->wr.atomic.remote_addr = get_slot_address(e, remote, remote_slot);
        wr->wr.atomic.rkey = remote->key;
        wr->wr.atomic.compare_add = 1;
    } else {
        wr->wr.rdma.remote_addr = get_slot_address(e, remote, remote_slot);
        wr->wr.rdma.rkey = remote->key;
    }
}

static void init_request(const struct endpoint *e, struct link *link, uint32_t index)
{
    const struct endpoint_spec *spec = &e->spec;
    const struct slot_ring *local = is_fetch(spec->opcode) ? &spec->sink : &spec->source;
    struct request *request = &link->ring[index];
    request->next = get_request_after(e, link, request, 1);
    request->sge = (struct ibv_sge){get_slot_address(e, local, get_slot(local, link->index, index)),
                                    spec->size, local->key};
    request->wr = (struct ibv_send_wr){
        .wr_id = make_wr_id(link, 1),
        .next = spec->post_list > 1 ? &request->next->wr : NULL,
        .sg_list = &request->sge,
        .num_sge = 1,
        .opcode = spec->opcode,
        /* With ibv_wr_* the data setter inlines, but Soft-RoCE needs the flag as well. */
        .send_flags =
            (spec->cq_mod == 1 ? IBV_SEND_SIGNALED : 0) | (spec->is_inline ? IBV_SEND_INLINE : 0),
    };
    set_remote_target(e, &request->wr, get_slot(&spec->remote, link->index, index));
    /* The ibv_wr_* path reads the link's destination, since wr.ud overlaps wr.rdma. */
    if (!spec->new_send || spec->qp_type == IBV_QPT_XRC_SEND)
        set_request_destination(&request->wr, &spec->links[link->index], spec->qkey);
}

/* The smallest multiple of the slot count that holds post_list requests. */
static uint32_t get_ring_length(const struct endpoint_spec *spec)
{
    uint32_t slot_count = is_fetch(spec->opcode) ? spec->sink.slot_count : spec->remote.slot_count;
    return (spec->post_list + slot_count - 1) / slot_count * slot_count;
}

static bool build_transport_state(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    if (spec->qp_type == VC_QPT_SRD)
        return (e->completion_flags = calloc(spec->link_count, spec->tx_depth * sizeof(bool)));
    if (spec->qp_type != VC_QPT_DCI)
        return true;
    if (!(e->dc_qps = calloc(spec->link_count, sizeof *e->dc_qps)))
        return false;
    for (uint32_t i = 0; i < spec->link_count; i++)
        if (!(e->dc_qps[i] = vc_get_mlx5_qp_ex(e->links[i].qp_ex)))
            return false;
    return true;
}

bool build_requests(struct endpoint *e)
{
    e->ring_length = get_ring_length(&e->spec);
    for (uint32_t i = 0; i < e->spec.link_count; i++) {
        struct link *link = &e->links[i];
        link->qp = e->spec.links[i].send_qp;
        link->qp_ex = e->spec.new_send ? ibv_qp_to_qp_ex(link->qp) : NULL;
        link->ring = calloc(e->ring_length, sizeof *link->ring);
        if (!link->ring || (e->spec.new_send && !link->qp_ex))
            return false;
        for (uint32_t index = 0; index < e->ring_length; index++)
            init_request(e, link, index);
    }
    return build_transport_state(e);
}

static void init_receive(struct endpoint *e, uint32_t queue, uint32_t index)
{
    const struct endpoint_spec *spec = &e->spec;
    struct receive *receive = &e->receives[(uint64_t)queue * spec->rx_depth + index];
    uint32_t header_bytes = spec->header_bytes;
    receive->queue = &e->queues[queue];
    receive->slot = spec->srq ? index % (spec->link_count * spec->sink.slot_count)
                              : (uint32_t)get_slot(&spec->sink, queue, index);
    receive->sge = (struct ibv_sge){get_slot_address(e, &spec->sink, receive->slot) - header_bytes,
                                    spec->size + header_bytes, spec->sink.key};
    receive->wr = (struct ibv_recv_wr){
        .wr_id = (uintptr_t)receive,
        .next = index + 1 < spec->rx_depth ? &receive[1].wr : NULL,
        .sg_list = &receive->sge,
        .num_sge = 1,
    };
}

bool build_receives(struct endpoint *e)
{
    const struct endpoint_spec *spec = &e->spec;
    uint32_t queue_count = spec->srq ? 1 : spec->link_count;
    e->queues = calloc(queue_count, sizeof *e->queues);
    e->receives = calloc((uint64_t)queue_count * spec->rx_depth, sizeof *e->receives);
    if (!e->queues || !e->receives)
        return false;
    e->queue_count = queue_count;
    for (uint32_t queue = 0; queue < queue_count; queue++) {
        e->queues[queue].qp = spec->srq ? NULL : spec->links[queue].receive_qp;
        for (uint32_t index = 0; index < spec->rx_depth; index++)
            init_receive(e, queue, index);
    }
    return true;
}
