/* Posts prebuilt requests through verbs or mlx5dv. Inlining folds a variant's constant fields. */
#pragma once
#include "mlx5_path.h"

enum { AT_RUN_TIME = -1 };

/* The parameters that a loop is specialised for. Each field is a constant, or AT_RUN_TIME. */
struct post_variant {
    bool is_mlx5dv; /* always a constant */
    int new_send, opcode, qp_type, is_inline;
};

#define GENERIC_VARIANT                                                                            \
    ((struct post_variant){false, AT_RUN_TIME, AT_RUN_TIME, AT_RUN_TIME, AT_RUN_TIME})
#define MLX5DV_VARIANT(is_inline)                                                                  \
    ((struct post_variant){true, false, AT_RUN_TIME, AT_RUN_TIME, is_inline})
#define GET_VARIANT_FIELD(e, variant, field)                                                       \
    ((variant).field == AT_RUN_TIME ? (int)(e)->spec.field : (variant).field)

/* A send's wr_id encodes its link's byte offset and the number of send slots that it frees. */
INLINE uint64_t make_wr_id(const struct link *link, uint32_t slot_count)
{
    return (uint64_t)slot_count << 32 | link->index * sizeof *link;
}

INLINE void build_operation(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr, int opcode)
{
    switch (opcode) {
    case IBV_WR_RDMA_WRITE:
        return ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
    case IBV_WR_RDMA_READ:
        return ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    case IBV_WR_SEND:
        return ibv_wr_send(qp);
    case IBV_WR_SEND_WITH_IMM:
        return ibv_wr_send_imm(qp, wr->imm_data);
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
                                       wr->wr.atomic.compare_add);
    default:
        return ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
                                     wr->wr.atomic.compare_add, wr->wr.atomic.swap);
    }
}

/* For the QP types from IBV_QPT_UD on, other than XRC. */
INLINE void set_destination(const struct endpoint *e, const struct link *link, struct ibv_qp_ex *qp,
                            struct post_variant variant)
{
    const struct link_spec *destination = &e->spec.links[link->index];
    if (GET_VARIANT_FIELD(e, variant, qp_type) == VC_QPT_DCI) {
        struct vc_mlx5_qp_ex *dc_qp = e->dc_qps[link->index];
        dc_qp->wr_set_dc_addr(dc_qp, destination->ah, destination->remote_qpn, e->spec.qkey);
    } else {
        ibv_wr_set_ud_addr(qp, destination->ah, destination->remote_qpn, e->spec.qkey);
    }
}

INLINE void build_request(const struct endpoint *e, const struct link *link, struct ibv_qp_ex *qp,
                          const struct request *request, struct post_variant variant)
{
    qp->wr_id = request->wr.wr_id | (variant.qp_type == VC_QPT_DCI ? e->wr_id_tag : 0);
    qp->wr_flags = request->wr.send_flags;
    build_operation(qp, &request->wr, GET_VARIANT_FIELD(e, variant, opcode));
    if (GET_VARIANT_FIELD(e, variant, qp_type) == IBV_QPT_XRC_SEND)
        ibv_wr_set_xrc_srqn(qp, request->wr.qp_type.xrc.remote_srqn);
    else if (GET_VARIANT_FIELD(e, variant, qp_type) >= IBV_QPT_UD)
        set_destination(e, link, qp, variant);
    if (GET_VARIANT_FIELD(e, variant, is_inline))
        ibv_wr_set_inline_data(qp, (void *)(uintptr_t)request->sge.addr, request->sge.length);
    else
        ibv_wr_set_sge(qp, request->sge.lkey, request->sge.addr, request->sge.length);
}

/* Posts `count` requests unmodified, one call each. Returns 0 or an errno. */
INLINE int post_individually(const struct endpoint *e, struct link *link, uint32_t count,
                             struct post_variant variant)
{
    if (variant.is_mlx5dv)
        return mlx5_post_requests(e, link, count, false, GET_VARIANT_FIELD(e, variant, is_inline)),
               0;
    struct request *request = link->cursor;
    struct ibv_qp *qp = link->qp;
    struct ibv_qp_ex *qp_ex = link->qp_ex;
    /* ibv_post_send would look this up again for every message. */
    __auto_type post_send = qp->context->ops.post_send;
    struct ibv_send_wr *bad_wr;
    for (; count; count--, request = request->next) {
        int error;
        if (GET_VARIANT_FIELD(e, variant, new_send)) {
            ibv_wr_start(qp_ex);
            build_request(e, link, qp_ex, request, variant);
            error = ibv_wr_complete(qp_ex);
        } else {
            error = post_send(qp, &request->wr, &bad_wr);
        }
        if (unlikely(error))
            return error;
    }
    link->cursor = request;
    return 0;
}

/* Posts the `count` requests from the cursor to `last` in one call. Returns 0 or an errno. */
INLINE int post_chain(const struct endpoint *e, struct link *link, struct request *last,
                      uint32_t count, struct post_variant variant)
{
    if (variant.is_mlx5dv)
        return mlx5_post_requests(e, link, count, true, GET_VARIANT_FIELD(e, variant, is_inline)),
               0;
    struct request *request = link->cursor;
    link->cursor = last->next;
    if (GET_VARIANT_FIELD(e, variant, new_send)) {
        struct ibv_qp_ex *qp_ex = link->qp_ex;
        ibv_wr_start(qp_ex);
        for (;; request = request->next) {
            build_request(e, link, qp_ex, request, variant);
            if (request == last)
                return ibv_wr_complete(qp_ex);
        }
    }
    struct ibv_send_wr *bad_wr, *saved_next = last->wr.next;
    last->wr.next = NULL;
    int error = ibv_post_send(link->qp, &request->wr, &bad_wr);
    last->wr.next = saved_next;
    return error;
}

INLINE void set_signal(const struct link *link, struct request *request, uint32_t slot_count)
{
    request->wr.send_flags |= IBV_SEND_SIGNALED;
    request->wr.wr_id = make_wr_id(link, slot_count);
}

INLINE void clear_signal(struct request *request)
{
    request->wr.send_flags &= ~IBV_SEND_SIGNALED;
}

/* Posts `count` requests, one call each. Signals every cq_mod-th, and the last if `signal_last`. */
INLINE int post_requests(const struct endpoint *e, struct link *link, uint32_t count,
                         bool signal_last, struct post_variant variant)
{
    if (e->spec.cq_mod == 1) /* the ring was built signalled */
        return post_individually(e, link, count, variant);
    while (count) {
        uint32_t unsignalled_count =
            MIN(count - signal_last, e->spec.cq_mod - 1 - link->unsignalled);
        int error = post_individually(e, link, unsignalled_count, variant);
        link->unsignalled += unsignalled_count;
        count -= unsignalled_count;
        if (error || !count)
            return error;
        struct request *signalled_request = link->cursor;
        set_signal(link, signalled_request, link->unsignalled + 1);
        error = post_individually(e, link, 1, variant);
        clear_signal(signalled_request);
        link->unsignalled = 0;
        count--;
        if (unlikely(error))
            return error;
    }
    return 0;
}

INLINE struct request *get_request_after(const struct endpoint *e, const struct link *link,
                                         struct request *start, uint32_t distance)
{
    struct request *request = start + distance;
    return request < link->ring + e->ring_length ? request : request - e->ring_length;
}

/* Posts `count` requests as one list, signalled as in post_requests. */
INLINE int post_list(const struct endpoint *e, struct link *link, uint32_t count, bool signal_last,
                     struct post_variant variant)
{
    struct request *first = link->cursor, *last = get_request_after(e, link, first, count - 1);
    uint32_t cq_mod = e->spec.cq_mod, first_signal = cq_mod - 1 - link->unsignalled;
    if (cq_mod == 1)
        return post_chain(e, link, last, count, variant);
    if (count == cq_mod && !link->unsignalled) { /* common case: one signal per list */
        set_signal(link, last, cq_mod);
        int error = post_chain(e, link, last, count, variant);
        clear_signal(last);
        return error;
    }
    link->unsignalled += count;
    for (uint32_t offset = first_signal; offset < count;
         offset += cq_mod, link->unsignalled -= cq_mod)
        set_signal(link, get_request_after(e, link, first, offset), cq_mod);
    if (signal_last && link->unsignalled) {
        set_signal(link, last, link->unsignalled);
        link->unsignalled = 0;
    }
    int error = post_chain(e, link, last, count, variant);
    for (uint32_t offset = first_signal; offset < count; offset += cq_mod)
        clear_signal(get_request_after(e, link, first, offset));
    clear_signal(last);
    return error;
}

/* Each remote word counts the passes over the ring, so the compare value is the pass number. */
INLINE void prepare_swaps(const struct endpoint *e, const struct link *link, uint32_t count)
{
    struct request *request = link->cursor;
    for (uint32_t i = 0; i < count; i++, request = request->next) {
        request->wr.wr.atomic.compare_add =
            (uint64_t)(link->posted + i) / e->spec.remote.slot_count;
        request->wr.wr.atomic.swap = request->wr.wr.atomic.compare_add + 1;
    }
}
