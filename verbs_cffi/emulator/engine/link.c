/* Link model: rate, delay, loss and disturbance. A request reserves time on both ports when it
 * reaches the head of its queue. The reservation starts when the request became ready, not when
 * this code runs, so a descheduled process catches up and the average rate is exact. */
#include "engine.h"

enum { BILLION = 1000000000 };

struct link {
    struct port *local_port, *remote_port; /* `remote_port` is NULL if the QP is not found */
    struct peer *peer;
    uint64_t delay_ns, loss_ppb, link_down_ns;
};

static struct link get_link(struct qp *qp, uint32_t dest_qpn)
{
    struct port *local_port = qp->object.context->port;
    struct peer *peer = qp->discards_data ? qp->route.peer : resolve_peer(qp, &qp->route, dest_qpn);
    struct link link = {local_port,
                        NULL,
                        peer,
                        local_port->delay_ns,
                        local_port->loss_ppb,
                        local_port->link_down_ns};
    struct endpoint *endpoint = peer ? find_endpoint(peer->node, dest_qpn) : NULL;
    if (endpoint) {
        link.remote_port = &peer->node->ports[endpoint->port];
        link.delay_ns = MAX(link.delay_ns, link.remote_port->delay_ns);
        link.loss_ppb = MAX(link.loss_ppb, link.remote_port->loss_ppb);
        link.link_down_ns = MIN(link.link_down_ns, link.remote_port->link_down_ns);
    }
    return link;
}

static bool is_port_paced(const struct port *port)
{
    return port && (port->ns_per_byte || port->disturbance.length_ns);
}

bool link_is_timed(struct qp *qp, uint32_t dest_qpn)
{
    struct link link = get_link(qp, dest_qpn);
    STORE(progress.delay_ns, qp->route.peer == &self ? 0 : link.delay_ns);
    return link.delay_ns || link.loss_ppb || link.link_down_ns != INFINITE_NS ||
           is_port_paced(link.local_port) || is_port_paced(link.remote_port);
}

uint64_t link_get_delay_ns(struct qp *qp, uint32_t dest_qpn)
{
    return get_link(qp, dest_qpn).delay_ns;
}

/* timeout=0 means infinite; INFINITE_NS / 2 prevents overflow in later additions. */
uint64_t get_ack_timeout_ns(const struct qp *qp, unsigned attempts)
{
    return qp->attr.timeout ? attempts * (UINT64_C(4096) << qp->attr.timeout) : INFINITE_NS / 2;
}

/* Returns the duration of a transmission that starts at `start_ns` and takes `duration_ns` at the
 * full rate. A capacity is an amount of transmission time at the full rate. */
static double get_disturbed_duration_ns(const struct disturbance *disturbance, uint64_t start_ns,
                                        double duration_ns)
{
    if (!disturbance->length_ns)
        return duration_ns;
    double share = disturbance->rate_percent / 100.0, length_ns = disturbance->length_ns,
           phase_ns = start_ns % disturbance->period_ns, disturbed_capacity = share * length_ns,
           period_capacity = disturbed_capacity + (disturbance->period_ns - length_ns);
    /* The capacity from the start of the first period to the end of the transmission. */
    double capacity = share * MIN(phase_ns, length_ns) + MAX(phase_ns - length_ns, 0) + duration_ns;
    uint64_t period_count = capacity / period_capacity;
    capacity = MAX(capacity - period_count * period_capacity, 0);
    double end_phase_ns = capacity < disturbed_capacity ? capacity / share
                                                        : length_ns + capacity - disturbed_capacity;
    return MAX((double)period_count * disturbance->period_ns + end_phase_ns - phase_ns, 0);
}

/* Reserves the time for `bytes` on one direction of a port. Returns the end of the reservation. */
static uint64_t reserve_port_time(const struct port *port, _Atomic uint64_t *free_ns,
                                  uint64_t bytes, double *remainder, uint64_t ready_ns)
{
    uint64_t current_free_ns = LOAD(*free_ns), end_ns;
    double duration_ns;
    do {
        uint64_t start_ns = MAX(current_free_ns, ready_ns);
        duration_ns = *remainder + get_disturbed_duration_ns(&port->disturbance, start_ns,
                                                             bytes * port->ns_per_byte);
        end_ns = start_ns + (uint64_t)duration_ns;
    } while (!atomic_compare_exchange_weak(free_ns, &current_free_ns, end_ns));
    *remainder = duration_ns - (uint64_t)duration_ns;
    return end_ns;
}

static uint64_t reserve_link_time(struct flow *flow, struct port *source, struct port *destination,
                                  uint64_t bytes, uint64_t ready_ns)
{
    uint64_t sent_ns = ready_ns, received_ns = ready_ns;
    if (is_port_paced(source))
        sent_ns =
            reserve_port_time(source, &source->tx_free_ns, bytes, &flow->tx_remainder, ready_ns);
    if (is_port_paced(destination))
        received_ns = reserve_port_time(destination, &destination->rx_free_ns, bytes,
                                        &flow->rx_remainder, ready_ns);
    return MAX(sent_ns, received_ns);
}

static bool is_packet_lost(struct flow *flow, const struct link *link)
{
    flow->random_state += UINT64_C(0x9e3779b97f4a7c15);
    return hash_uint64(flow->random_state) % BILLION < link->loss_ppb;
}

/* Counts a retransmission and returns its delay: one round trip if a later packet causes a sequence
 * error NAK, otherwise an ACK timeout. */
static uint64_t retransmit_packet(const struct qp *qp, const struct link *link, bool has_nak)
{
    if (!has_nak) {
        add_to_counter(&self, COUNTER_LOCAL_ACK_TIMEOUT_ERR, qp->attr.timeout != 0);
        return get_ack_timeout_ns(qp, 1);
    }
    add_to_counter(&self, COUNTER_PACKET_SEQ_ERR, 1);
    add_to_counter(link->peer, COUNTER_OUT_OF_SEQUENCE, 1);
    return 2 * link->delay_ns;
}

/* Samples the loss of each packet. Returns the recovery time and adds retransmissions to `bytes`.
 */
static uint64_t simulate_loss(struct qp *qp, struct wqe *wqe, const struct link *link,
                              uint64_t *bytes)
{
    uint32_t mtu = qp->endpoint->mtu_bytes;
    uint64_t packet_count = MAX(howmany(MIN(wqe->length, MAX_MESSAGE_BYTES), mtu), 1),
             recovery_ns = 0;
    for (uint64_t packet = 0; packet < packet_count; packet++) {
        bool has_next_packet = packet + 1 < packet_count || qp->scheduled + 1 != qp->posted;
        for (unsigned attempt = 0; is_packet_lost(&qp->flow, link); attempt++) {
            if (!is_reliable(qp)) {
                wqe->is_lost = true;
                return 0;
            }
            recovery_ns += retransmit_packet(qp, link, has_next_packet && !attempt);
            *bytes += MIN(wqe->length, mtu);
            if (attempt == qp->attr.retry_cnt || recovery_ns >= INFINITE_NS / 2) {
                wqe->status = IBV_WC_RETRY_EXC_ERR;
                return recovery_ns;
            }
        }
    }
    return recovery_ns;
}

static void report_link_down(struct peer *owner, struct port *port, uint64_t now)
{
    if (port && now >= port->link_down_ns && !atomic_exchange(&port->is_link_down_reported, true))
        raise_async_event(owner, port - owner->node->ports, NO_OBJECT, IBV_EVENT_PORT_ERR);
}

/* A link that is down drops every packet. Each port reports it on the next send by either side. */
static void simulate_link_down(struct link *link, uint64_t now)
{
    link->loss_ppb = BILLION;
    report_link_down(&self, link->local_port, now);
    report_link_down(link->peer, link->remote_port, now);
}

void link_schedule(struct qp *qp, struct wqe *wqe, uint64_t now)
{
    struct flow *flow = &qp->flow;
    struct link link = get_link(qp, wqe->dest_qpn);
    uint64_t bytes = wqe->length, ready_ns = MAX(wqe->post_ns ?: now, flow->link_free_ns);
    if (ready_ns >= link.link_down_ns)
        simulate_link_down(&link, ready_ns);
    uint64_t recovery_ns = link.loss_ppb ? simulate_loss(qp, wqe, &link, &bytes) : 0;
    uint64_t *oldest_read = NULL;
    if (is_fetch(wqe->opcode)) {
        oldest_read =
            &flow->read_completion_ns[flow->read_count++ % MAX(qp->attr.max_rd_atomic, 1)];
        flow->link_free_ns = reserve_link_time(flow, link.remote_port, link.local_port, bytes,
                                               MAX(ready_ns, *oldest_read));
    } else {
        flow->link_free_ns =
            reserve_link_time(flow, link.local_port, link.remote_port, bytes, ready_ns);
    }
    flow->link_free_ns += recovery_ns;
    wqe->arrival_ns = flow->link_free_ns + link.delay_ns;
    wqe->completion_ns = wqe->arrival_ns + (is_reliable(qp) ? link.delay_ns : 0);
    if (oldest_read)
        *oldest_read = wqe->completion_ns;
}
