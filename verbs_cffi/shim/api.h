/* The Python-visible interface of the timed loops. Declarations only: cffi parses this file. */
#pragma once
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

/* A bidirectional stream is ROLE_SEND | ROLE_RECEIVE; the other roles cannot be combined. */
enum role { ROLE_SEND = 1, ROLE_RECEIVE = 2, ROLE_PING = 4, ROLE_ECHO = 8, ROLE_COPY = 16 };

enum {
    CONTROL_DEPTH = 32,   /* send and receive queue depth of the control QP */
    CONTROL_BYTES = 8192, /* size of its registered buffer */
    HISTOGRAM_BUCKETS = 7424,
    MAX_SEND_GROUP_MEMBERS = 2048
};

/* Message slots: `slot_count` consecutive slots per link, in link order. */
struct slot_ring {
    uint8_t *memory;  /* CPU address of the first payload */
    uint64_t address; /* device address of the first payload */
    uint32_t key;
    uint32_t slot_count;
};

/* One QP-level connection to the peer. XRC and DC have separate send and receive QPs. */
struct link_spec {
    struct ibv_qp *send_qp;
    struct ibv_qp *receive_qp;
    struct ibv_ah *ah;
    uint32_t remote_qpn;
    uint32_t remote_srqn;
};

/* The control channel, which carries the start barrier, credits and the final message count. */
struct control_spec {
    struct link_spec link; /* NULL QPs: no control channel */
    struct ibv_cq *cq;
    struct slot_ring buffer;
    bool is_initiator;
};

/* See ConfirmationPlan in model/confirmation.py. */
struct confirmation_spec {
    uint32_t interval, depth;
    uint64_t address; /* of the local buffer for the responses */
    uint32_t key;
};

struct endpoint_spec {
    unsigned roles;
    int qp_type;           /* of the sending QPs: an IBV_QPT_* or VC_QPT_* value */
    bool is_reliable;      /* false: messages, including control messages, can be lost */
    uint32_t header_bytes; /* before the payload of each receive, including control messages */
    enum ibv_wr_opcode opcode;
    uint32_t size, stride;
    uint32_t qkey; /* also the access key of a DCT */
    uint32_t tx_depth, rx_depth, post_list, cq_mod;
    uint32_t in_flight;      /* concurrent pings: 1, or one per link */
    uint32_t credit_window;  /* maximum uncredited messages per link; 0: unlimited */
    uint32_t sequence_bytes; /* size of a ping's sequence number; 0 if pings cannot be lost */
    bool new_send, is_inline, verify_every;
    bool uses_mlx5dv;     /* requires is_mlx5_path_supported, and a thread domain */
    bool polls_last_byte; /* a write pingpong polls memory instead of the CQ */
    double interval_ns;   /* between messages under an offered load; 0: no pacing */
    uint64_t timeout_ns;

    struct slot_ring source, sink, remote;
    uint32_t link_count;
    struct link_spec *links;
    struct ibv_cq *send_cq, *receive_cq;
    struct ibv_srq *srq;
    struct ibv_cq_ex *timestamp_cq; /* send_cq or receive_cq, to record its timestamps */
    uint64_t timestamp_mask;
    struct control_spec control;
    struct confirmation_spec confirmation;
};

struct repeat_spec {
    uint64_t run_number;    /* distinguishes this repeat's control messages from stale ones */
    uint64_t seed;          /* of the expected pattern, for verify_every */
    uint64_t message_count; /* over all links; 0: unlimited */
    uint64_t duration_ns;   /* 0: unlimited */
    uint64_t sample_ns;     /* minimum length of a sample; 0: no samples */
    uint64_t report_ns;     /* period at which samples are written to report_fd */
    int report_fd;
    uint32_t endpoint_index, thread_index; /* identify the reports */
};

/* Messages (or rounds) over time, at one endpoint of one flow. */
struct meter {
    uint64_t count;
    uint64_t first_ns, last_ns;
    uint64_t first_count; /* pings that an echo role received before first_ns */
};

struct histogram {
    uint64_t count, sum, min, max;
    double sum_squares;
    uint64_t buckets[HISTOGRAM_BUCKETS];
};

enum error_code {
    ERROR_NONE,
    ERROR_HANDSHAKE_TIMEOUT,
    ERROR_PROGRESS_TIMEOUT,
    ERROR_POST_SEND,    /* detail: errno */
    ERROR_POST_RECEIVE, /* detail: errno */
    ERROR_POLL,         /* detail: errno */
    ERROR_EVENT,        /* detail: errno */
    ERROR_SEND_STATUS,  /* detail: completion status */
    ERROR_RECEIVE_STATUS,
    ERROR_LENGTH,        /* detail: received length */
    ERROR_IMMEDIATE,     /* detail: received immediate value */
    ERROR_DATA,          /* detail: offset of the first mismatch */
    ERROR_ATOMIC,        /* detail: returned value */
    ERROR_EXTRA_MESSAGES /* detail: number of messages sent */
};

struct repeat_result {
    struct meter sent, received;
    uint64_t lost_rounds;
    enum error_code error;
    uint64_t error_detail;
    uint32_t vendor_error;
};

bool is_mlx5_path_supported(struct ibv_context *context);

struct endpoint;
struct endpoint *endpoint_create(const struct endpoint_spec *spec);
void endpoint_destroy(struct endpoint *endpoint);
/* Declares that these streams have the same send QPs and CQ. `members` must outlive them. */
void endpoint_share_send_queues(struct endpoint **members, uint32_t member_count);
struct repeat_result *endpoint_get_result(struct endpoint *endpoint);
void endpoint_post_receives(struct endpoint *endpoint);
void endpoint_begin_repeat(struct endpoint *endpoint, const struct repeat_spec *repeat);
/* Ends the traffic as if duration_ns had elapsed, also in later repeats. Any thread may call it. */
void endpoint_request_stop(struct endpoint *endpoint);
struct histogram *endpoint_get_gaps(struct endpoint *endpoint);
uint64_t endpoint_get_posted_count(const struct endpoint *endpoint, uint32_t link_index);
/* One flag per sink slot, set if a receive completed there in this repeat. */
uint8_t *endpoint_get_filled_slots(struct endpoint *endpoint);

/* The endpoints of one thread, and the descriptors that it monitors. */
struct run {
    struct endpoint **endpoints;
    uint32_t endpoint_count;
    /* If set, block on these instead of spinning. A loopback has one per device context. */
    struct ibv_comp_channel *channels[2];
    int watched_fds[4]; /* negative ones are ignored */
    int heartbeat_fd;
    uint64_t heartbeat_ns;
};

/* RUN_FD_READABLE: one of watched_fds is readable; calling again resumes the run. */
enum run_status { RUN_DONE, RUN_ERROR, RUN_FD_READABLE };
enum run_status run_endpoints(const struct run *run);

/* Writes all of `data`, never interleaved with another thread's. Returns 0 or an errno. */
int write_output(int fd, const char *data, uint64_t length);
int get_current_cpu(void);

/* A pattern has no zero byte, so zero is the poison value. Offsets are relative to `message`. */
void pattern_fill(uint8_t *message, uint64_t offset, uint64_t end, uint64_t seed);
void pattern_poison(uint8_t *memory, uint64_t length);
/* Returns the offset of the first mismatch, or `end`. `allow_unwritten` accepts poison bytes. */
uint64_t pattern_find_mismatch(const uint8_t *message, uint64_t offset, uint64_t end, uint64_t seed,
                               bool allow_unwritten);

/* Writes a (midpoint, count) pair per non-empty bucket. Returns the number of values written. */
uint32_t histogram_export(const struct histogram *histogram, uint64_t *pairs);
void histogram_record(struct histogram *histogram, uint64_t value);
