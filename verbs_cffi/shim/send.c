/* The sender of a stream: one loop body, specialised for each variant at the end of the file. */
#include "post.h"
#include "reap.h"

/* Limits the bytes per step: posting can be slow on a software device, and the timers must run. */
#define BURST_BYTES (256u << 20)

static uint64_t get_due_ns(const struct endpoint *e, const struct link *link, int64_t index)
{
    double position = (double)index * e->spec.link_count + link->index + 1;
    return e->result.sent.first_ns + (uint64_t)(position * e->spec.interval_ns);
}

static int64_t count_due_messages(const struct endpoint *e, const struct link *link, uint64_t now)
{
    int64_t total_due = (int64_t)((double)(now - e->result.sent.first_ns) / e->spec.interval_ns);
    return (total_due + e->spec.link_count - 1 - link->index) / e->spec.link_count;
}

/* Returns the maximum `link->posted` that the receiver's credit and the offered load allow. */
static int64_t get_post_limit(struct endpoint *e, const struct link *link, uint64_t now)
{
    int64_t post_limit = INT64_MAX;
    if (e->spec.credit_window)
        post_limit = (int64_t)e->control.remote.credit + e->spec.credit_window;
    if (e->spec.interval_ns) {
        int64_t due = count_due_messages(e, link, now);
        e->wake_ns = MIN(e->wake_ns, get_due_ns(e, link, due));
        post_limit = MIN(post_limit, due);
    }
    return post_limit;
}

/* Measured from the scheduled send time, so that queueing delay is included. */
INLINE void record_latency(struct endpoint *e, const struct link *link, int64_t index)
{
    uint64_t now = get_time_ns(), due = get_due_ns(e, link, index);
    histogram_record(&e->latency, now > due ? now - due : 0);
}

static void inspect_unordered_completion(struct endpoint *e, const struct link *link, int64_t index)
{
    if (e->spec.verify_every && is_fetch(e->spec.opcode))
        verify_message(e, get_slot(&e->spec.sink, link->index, (uint64_t)index));
    if (e->spec.interval_ns)
        record_latency(e, link, index);
}

static void inspect_completion(struct endpoint *e, const struct link *link, uint32_t count)
{
    if (e->spec.verify_every && is_fetch(e->spec.opcode))
        verify_fetched(e, link, count);
    if (e->spec.interval_ns && e->spec.is_reliable)
        record_latency(e, link, link->completed + count - 1);
}

/* Other SRD streams only count their completions, for which the order is irrelevant. */
INLINE bool tracks_message_indexes(struct post_variant variant, bool is_general)
{
    return is_general && variant.qp_type == VC_QPT_SRD;
}

INLINE bool shares_send_queues(struct post_variant variant, bool is_general)
{
    return is_general && variant.qp_type == VC_QPT_DCI;
}

/* True only for step_confirmed. */
INLINE bool confirms_delivery(struct post_variant variant, bool is_general)
{
    return is_general && variant.qp_type == IBV_QPT_RC && variant.new_send == AT_RUN_TIME;
}

/* Updates the sent counts. Returns 0 if the CQ was empty. */
INLINE uint32_t reap_completions(struct endpoint *e, struct post_variant variant, bool is_general)
{
    if (tracks_message_indexes(variant, is_general))
        return reap_unordered_sends(e, inspect_unordered_completion);
    if (shares_send_queues(variant, is_general))
        return reap_shared_sends(e, inspect_completion);
    if (confirms_delivery(variant, is_general))
        return reap_confirmed_sends(e, inspect_completion);
    uint32_t completed = reap_sends(e, is_general ? inspect_completion : NULL);
    e->result.sent.count += completed;
    return completed;
}

/* Posts full lists, or the final partial list, until `link->posted` reaches `post_limit`. */
INLINE int post_lists(struct endpoint *e, struct link *link, int64_t post_limit,
                      struct post_variant variant, bool is_general)
{
    const struct endpoint_spec *spec = &e->spec;
    uint32_t list_length = spec->post_list;
    uint32_t depth =
        spec->credit_window ? MIN(spec->tx_depth, spec->credit_window) : spec->tx_depth;
    /* Otherwise unsignalled sends could leave no queue space for the list that signals them. */
    bool signal_every_list = list_length + spec->cq_mod - 1 > depth;
    while (link->posted < post_limit) {
        uint32_t count = (uint32_t)MIN(list_length, link->limit - link->posted);
        if (link->posted + count > post_limit)
            break;
        if (is_general && spec->opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
            prepare_swaps(e, link, count);
        if (tracks_message_indexes(variant, is_general))
            assign_message_indexes(link, count);
        link->posted += count;
        bool signal_last = signal_every_list || link->posted == link->limit;
        int error = post_list(e, link, count, signal_last, variant);
        if (unlikely(error))
            return error;
    }
    return 0;
}

INLINE int post_up_to(struct endpoint *e, struct link *link, int64_t post_limit,
                      struct post_variant variant, bool is_general)
{
    if (e->spec.post_list > 1 || tracks_message_indexes(variant, is_general) ||
        (is_general && e->spec.opcode == IBV_WR_ATOMIC_CMP_AND_SWP))
        return post_lists(e, link, post_limit, variant, is_general);
    uint32_t count = (uint32_t)(post_limit - link->posted);
    link->posted = post_limit;
    return post_requests(e, link, count, post_limit == link->limit, variant);
}

/* `is_general` enables credits, pacing, compare-and-swap and per-message verification. */
INLINE uint32_t step_send(struct endpoint *e, struct post_variant variant, bool is_general)
{
    const struct endpoint_spec *spec = &e->spec;
    /* One list per step makes a shared QP change its target after every list. */
    uint32_t max_burst = shares_send_queues(variant, is_general)
                             ? spec->post_list
                             : MAX(spec->post_list, BURST_BYTES / spec->size);
    if (confirms_delivery(variant, is_general))
        max_burst = spec->confirmation.interval;
    uint64_t now = is_general && spec->interval_ns ? get_time_ns() : 0;
    int64_t posted = 0;
    if (is_general && spec->credit_window)
        control_poll_messages(e);
    if (now)
        e->wake_ns = NEVER;
    for (struct link *link = e->links; link < e->links + spec->link_count; link++) {
        int64_t initial_posted = link->posted;
        int64_t post_limit = MIN(link->limit, link->completed + spec->tx_depth);
        if (is_general) {
            int64_t flow_limit = get_post_limit(e, link, now);
            post_limit = MIN(post_limit, flow_limit);
        }
        if (post_limit <= initial_posted)
            continue;
        int error =
            post_up_to(e, link, MIN(post_limit, initial_posted + max_burst), variant, is_general);
        if (unlikely(error))
            return record_error(e, ERROR_POST_SEND, (uint64_t)error), 0;
        posted += link->posted - initial_posted;
    }
    uint32_t completed = reap_completions(e, variant, is_general);
    if (unlikely(e->result.sent.count == e->repeat.message_count)) {
        e->result.sent.last_ns = get_time_ns();
        e->initiator_step = NULL;
    }
    return (uint32_t)MAX(posted, completed);
}

#define DEFINE_STEP(name, is_general, ...)                                                         \
    static uint32_t name(struct endpoint *e)                                                       \
    {                                                                                              \
        return step_send(e, (struct post_variant){false, __VA_ARGS__}, is_general);                \
    }

/* ibv_post_send reads the other fields from the request, so one variant covers all cases. */
DEFINE_STEP(step_classic, false, false, AT_RUN_TIME, AT_RUN_TIME, AT_RUN_TIME)
DEFINE_STEP(step_wr_write, false, true, IBV_WR_RDMA_WRITE, IBV_QPT_RC, false)
DEFINE_STEP(step_wr_read, false, true, IBV_WR_RDMA_READ, IBV_QPT_RC, false)
DEFINE_STEP(step_wr_send, false, true, IBV_WR_SEND, IBV_QPT_RC, false)
DEFINE_STEP(step_wr_xrc_write, false, true, IBV_WR_RDMA_WRITE, IBV_QPT_XRC_SEND, false)
DEFINE_STEP(step_wr_xrc_read, false, true, IBV_WR_RDMA_READ, IBV_QPT_XRC_SEND, false)
DEFINE_STEP(step_wr_xrc_send, false, true, IBV_WR_SEND, IBV_QPT_XRC_SEND, false)
DEFINE_STEP(step_wr_srd, false, true, AT_RUN_TIME, VC_QPT_SRD, AT_RUN_TIME)
DEFINE_STEP(step_wr_dc, false, true, AT_RUN_TIME, VC_QPT_DCI, AT_RUN_TIME)
DEFINE_STEP(step_wr_any, false, true, AT_RUN_TIME, AT_RUN_TIME, AT_RUN_TIME)
DEFINE_STEP(step_general_classic, true, false, AT_RUN_TIME, AT_RUN_TIME, AT_RUN_TIME)
DEFINE_STEP(step_general_wr, true, true, AT_RUN_TIME, AT_RUN_TIME, AT_RUN_TIME)
DEFINE_STEP(step_confirmed, true, AT_RUN_TIME, AT_RUN_TIME, IBV_QPT_RC, AT_RUN_TIME)
DEFINE_STEP(step_indexed_srd, true, true, AT_RUN_TIME, VC_QPT_SRD, AT_RUN_TIME)
DEFINE_STEP(step_shared_dc, true, true, AT_RUN_TIME, VC_QPT_DCI, AT_RUN_TIME)

#define DEFINE_MLX5DV_STEP(name, is_general, is_inline)                                            \
    static uint32_t name(struct endpoint *e)                                                       \
    {                                                                                              \
        return step_send(e, MLX5DV_VARIANT(is_inline), is_general);                                \
    }

DEFINE_MLX5DV_STEP(step_mlx5dv, false, false)
DEFINE_MLX5DV_STEP(step_mlx5dv_inline, false, true)
DEFINE_MLX5DV_STEP(step_general_mlx5dv, true, AT_RUN_TIME)

static step_fn *select_step(const struct endpoint_spec *spec)
{
    bool is_xrc = spec->qp_type == IBV_QPT_XRC_SEND;
    if (spec->roles & ROLE_COPY)
        return copy_step;
    if (spec->confirmation.depth)
        return step_confirmed;
    if (spec->qp_type == VC_QPT_SRD)
        return spec->interval_ns || spec->verify_every ? step_indexed_srd : step_wr_srd;
    bool is_general = spec->credit_window || spec->interval_ns ||
                      spec->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
                      (spec->verify_every && is_fetch(spec->opcode));
    if (spec->uses_mlx5dv)
        return is_general        ? step_general_mlx5dv
               : spec->is_inline ? step_mlx5dv_inline
                                 : step_mlx5dv;
    if (is_general)
        return spec->new_send ? step_general_wr : step_general_classic;
    if (!spec->new_send)
        return step_classic;
    if (spec->qp_type == VC_QPT_DCI)
        return step_wr_dc;
    if (spec->is_inline || spec->qp_type == IBV_QPT_UD)
        return step_wr_any;
    switch (spec->opcode) {
    case IBV_WR_RDMA_WRITE:
        return is_xrc ? step_wr_xrc_write : step_wr_write;
    case IBV_WR_RDMA_READ:
        return is_xrc ? step_wr_xrc_read : step_wr_read;
    case IBV_WR_SEND:
        return is_xrc ? step_wr_xrc_send : step_wr_send;
    default:
        return step_wr_any;
    }
}

step_fn *send_start(struct endpoint *e)
{
    for (uint32_t i = 0; i < e->spec.link_count; i++)
        e->links[i].limit = (int64_t)MIN(e->repeat.message_count / e->spec.link_count, INT64_MAX);
    return e->send_group ? step_shared_dc : select_step(&e->spec);
}

/* Ends a timed run. A link posts once more if its last send was unsignalled or it sent none. */
void send_stop(struct endpoint *e)
{
    e->repeat.message_count = 0;
    for (struct link *link = e->links; link < e->links + e->spec.link_count; link++) {
        link->limit = link->posted + (link->unsignalled || !link->posted);
        e->repeat.message_count += (uint64_t)link->limit;
    }
}

/* A sender without credit reports its sent count, in case data or control messages were lost. */
void send_tick(struct endpoint *e, uint64_t now)
{
    if (!e->spec.credit_window)
        return;
    int64_t sent = INT64_MAX;
    int64_t post_limit = (int64_t)e->control.remote.credit + e->spec.credit_window;
    bool is_out_of_credit = false;
    for (const struct link *link = e->links; link < e->links + e->spec.link_count; link++) {
        sent = MIN(sent, link->completed);
        is_out_of_credit |=
            link->posted < link->limit && link->posted + e->spec.post_list > post_limit;
    }
    e->control.local.sent = (uint64_t)sent;
    if (is_out_of_credit && now > e->progress_ns + 100 * MICROSECOND)
        control_retransmit(e, now);
}
