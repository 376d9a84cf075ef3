/* The internal state of an endpoint, shared by all loops. */
#pragma once
#include "../verbs/vendor.h"
#include "api.h"
#include "timer.h"

#define INLINE static inline __attribute__((always_inline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define MICROSECOND 1000ull
#define MILLISECOND 1000000ull
#define NEVER UINT64_MAX
/* A longer gap between ticks means that the thread was descheduled, not that the link was idle. */
#define MAX_TICK_GAP_NS MILLISECOND
#define MIN_RETRANSMIT_NS (250 * MICROSECOND)

/* Idle time after which an unreliable endpoint counts the outstanding messages as lost. */
#define DRAIN_TIMEOUT_NS (20 * MILLISECOND)

enum { POLL_BATCH = 64, PING_HISTORY = 256 };

/* A wr_id's bits from this one on are the index of its endpoint in `send_group`. */
enum { GROUP_INDEX_SHIFT = 53 };
_Static_assert(MAX_SEND_GROUP_MEMBERS == 1 << (64 - GROUP_INDEX_SHIFT), "one index per member");

/* XORed into the immediate value, so that a missing (zero) one does not decode as slot 0. */
#define IMMEDIATE_XOR_MASK 0x5a000000u

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
    struct request *next;
    const struct wqe_block *wqe; /* with mlx5dv */
};

struct link {
    struct ibv_qp *qp;
    struct ibv_qp_ex *qp_ex;
    struct request *ring, *cursor;
    /* Unsignalled sends can remain from a previous pingpong, so `completed` may start below 0. */
    int64_t posted, completed, limit;
    uint32_t unsignalled;
    uint32_t index;
    uint32_t deferred_count;              /* pingpong messages waiting for a send slot */
    uint32_t sequence;                    /* sequence number of the next ping or reply */
    uint64_t awaited_index, awaited_slot; /* of the message whose last byte is polled */
    uint32_t confirmation_count;          /* iWARP: outstanding reads */
    uint32_t confirming_count;            /* the messages that those reads confirm */
};

struct receive_queue {
    struct ibv_qp *qp;  /* NULL: the SRQ */
    uint64_t accounted; /* messages received or counted as lost */
};

struct receive {
    struct ibv_recv_wr wr;
    struct ibv_sge sge;
    struct receive_queue *queue;
    uint32_t slot;
};

/* Carries the sender's complete state, so loss and duplication are harmless. */
struct control_message {
    uint64_t run_number;
    uint64_t needs_reply;
    uint64_t sent;   /* minimum over all links of the messages sent */
    uint64_t credit; /* minimum over all links of the messages received or lost */
    uint64_t total;  /* final message count; NEVER until the sender has finished */
    uint64_t has_total;
};

struct control {
    struct control_message local, remote;
    bool is_peer_ready, is_send_pending;
    uint64_t posted_count, completed_count;
    uint64_t requested_ns, retransmit_ns, total_sent_ns;
};

/* What the thread observed since its previous tick. */
struct tick {
    uint64_t now, previous_ns;
    uint64_t off_cpu_ns; /* excludes the sleep that it requested */
    bool has_yielded;
};

/* See TrafficSample in model/sample.py. */
struct sample {
    uint64_t start_ns, end_ns, count;
    int64_t lost;
    uint64_t stall_ns, off_cpu_ns, yielded_ns;
};

struct sampler {
    bool is_active;
    struct sample sample;
    uint64_t reported_count, reported_lost;
    uint64_t progress, progress_ns;
    uint64_t complete_ns;       /* when the traffic was first seen to be complete */
    uint64_t backlog_end_count; /* the count at which any backlog has been polled */
    uint64_t caught_up_ns;      /* the first empty tick after the last pause; NEVER until then */
    struct tick pause;          /* the last one that is not yet charged to a sample */
    uint64_t excused_ns;        /* the part of that pause which does not count as a stall */
    double schedule_backlog;    /* of an offered load, before that pause */
    uint64_t recovery_deadline_ns;
};

enum {
    REPORT_FLUSH_BYTES = 32 << 10, /* half the capacity of a pipe */
    /* Two histograms, with two numbers of at most 21 characters per bucket. */
    MAX_SAMPLE_BYTES = 2 * 2 * 21 * HISTOGRAM_BUCKETS + 1024
};

/* Only the pages in use become resident. */
struct report {
    char *cursor;
    uint64_t due_ns;
    uint64_t pairs[2 * HISTOGRAM_BUCKETS];
    char text[REPORT_FLUSH_BYTES + MAX_SAMPLE_BYTES];
};

struct overdue_ping {
    uint32_t sequence;
    uint64_t sent_ns; /* 0: unused entry */
};

struct ping_state {
    uint64_t started, limit;
    bool is_pausing;        /* `limit` is lowered until ping_resume */
    uint64_t mean_round_ns; /* in the last sample */
    uint64_t posted_ticks;
    uint64_t posted_ns; /* set only if pings can be lost */
    uint32_t sequence;  /* not reset between repeats */
    bool is_round_open; /* the last ping's latency is not yet recorded */
    struct link *link;
    struct overdue_ping overdue[PING_HISTORY];
};

/* Performs the available work without blocking. Returns the number of messages processed. */
typedef uint32_t step_fn(struct endpoint *);
/* Like ibv_poll_cq for POLL_BATCH entries. */
typedef int poll_fn(struct endpoint *, struct ibv_cq *, struct ibv_wc *);

struct endpoint {
    step_fn *initiator_step, *responder_step; /* NULL unless that role is running */
    struct endpoint_spec spec;
    struct repeat_spec repeat;
    struct link *links, *awaited_link;
    uint32_t ring_length, deferred_count;
    struct receive_queue *queues;
    uint32_t queue_count;
    struct receive *receives;
    uint8_t *filled_slots;
    poll_fn *poll_override;        /* NULL: ibv_poll_cq */
    struct mlx5_path *mlx5_path;   /* NULL: the data path is verbs */
    bool *completion_flags;        /* SRD: tx_depth per link, indexed by message modulo tx_depth */
    struct vc_mlx5_qp_ex **dc_qps; /* DC: one per link */
    struct endpoint **send_group;  /* the endpoints that share the send QPs; NULL if unshared */
    uint64_t wr_id_tag;
    bool has_send_group_failed; /* set in send_group[0] */

    enum { STAGE_HANDSHAKE, STAGE_RUNNING, STAGE_FINISHED } stage;
    bool is_stopping;
    _Atomic bool is_stop_requested;
    uint64_t expected_count; /* messages that the peer sends; NEVER until known */
    uint64_t started_ns, stop_ns, progress_ns, progress, wake_ns;
    uint64_t seen_receive_count;
    uint64_t idle_ns; /* polling time since the last receive */
    uint64_t last_timestamp;
    bool uses_events; /* blocks on completion events */
    struct ibv_cq *armed_cqs[3];
    struct control control;
    struct ping_state ping;
    struct timer timer;
    struct repeat_result result;
    struct sampler sampler;
    struct report *report;
    struct histogram latency; /* of the current sample, in nanoseconds */
    struct histogram gaps;    /* of the current sample, in device ticks between completions */
};

INLINE bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

INLINE bool is_fetch(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

INLINE bool uses_receives(enum ibv_wr_opcode opcode)
{
    return opcode != IBV_WR_RDMA_WRITE && !is_fetch(opcode);
}

/* Returns the ring-wide slot number of message `index` of link `link_index`. */
INLINE uint64_t get_slot(const struct slot_ring *ring, uint32_t link_index, uint64_t index)
{
    return (uint64_t)link_index * ring->slot_count + index % ring->slot_count;
}

INLINE uint8_t *get_payload(const struct endpoint *e, const struct slot_ring *ring, uint64_t slot)
{
    return ring->memory + slot * e->spec.stride;
}

/* endpoint.c */
__attribute__((cold)) void record_error(struct endpoint *e, enum error_code code, uint64_t detail);
__attribute__((cold)) void record_completion_error(struct endpoint *e, enum error_code code,
                                                   const struct ibv_wc *wc);
/* Runs the timers. Returns whether the steps have new work that no completion event will signal. */
bool endpoint_tick(struct endpoint *e, const struct tick *tick);

/* requests.c */
bool build_requests(struct endpoint *e);
bool build_receives(struct endpoint *e);
void set_request_destination(struct ibv_send_wr *wr, const struct link_spec *link, uint32_t qkey);

/* control.c */
void control_post_receives(struct endpoint *e);
void control_begin_repeat(struct endpoint *e);
void control_poll_messages(struct endpoint *e);
void control_send_message(struct endpoint *e, bool needs_reply);
void control_retransmit(struct endpoint *e, uint64_t now);

/* sampler.c, report.c, histogram.c */
void sampler_start(struct endpoint *e, const struct tick *tick);
void sampler_tick(struct endpoint *e, const struct tick *tick);
void sampler_finish(struct endpoint *e);
void report_begin(struct endpoint *e);
void report_append_sample(struct endpoint *e, const struct sample *sample);
/* Returns whether another sample fits. Never blocks. */
bool report_make_room(struct endpoint *e, uint64_t now);
void report_finish(struct endpoint *e);
/* Skips the heartbeat if writing it could block. */
void write_heartbeat(int fd);
void histogram_clear(struct histogram *histogram);

/* send.c, receive.c, pingpong.c, copy.c */
step_fn *send_start(struct endpoint *e);
void send_stop(struct endpoint *e);
void send_tick(struct endpoint *e, uint64_t now);
step_fn receive_step;
void receive_tick(struct endpoint *e);
step_fn *ping_start(struct endpoint *e);
void post_initial_pings(struct endpoint *e);
void ping_pause(struct endpoint *e);
void ping_resume(struct endpoint *e);
void ping_stop(struct endpoint *e);
void ping_tick(struct endpoint *e, uint64_t now);
step_fn *echo_start(struct endpoint *e);
void echo_tick(struct endpoint *e);
bool are_sends_complete(struct endpoint *e);
step_fn copy_step;

/* verify.c */
void verify_message(struct endpoint *e, uint64_t slot);
void verify_fetched(struct endpoint *e, const struct link *link, uint32_t count);

/* timestamps.c */
poll_fn poll_with_timestamps;

/* mlx5_path.c */
bool mlx5_path_open(struct endpoint *e);
void mlx5_path_close(struct endpoint *e);
