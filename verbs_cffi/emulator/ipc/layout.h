/* Layout of the memory that a process shares with its peers. The requester emulates both NICs: it
 * validates a request against the responder's tables, copies the data and writes the responder's
 * completion. */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define CACHE_ALIGNED _Alignas(64)

enum {
    LAYOUT_VERSION = 3,
    NUMBER_BITS = 13, /* low bits of a QP or SRQ number; the high bits are the node id */
    MAX_NODES = 1 << (24 - NUMBER_BITS),
    MAX_ENDPOINTS = 1 << NUMBER_BITS,
    MAX_QPS = MAX_ENDPOINTS / 2, /* the other slots are for SRQs */
    MAX_SRQS = MAX_ENDPOINTS - MAX_QPS,
    MAX_REGIONS = 1 << 14,
    MAX_PORTS = 256,
    MAX_GIDS = 16,
    MAX_SGE = 16,
    INBOX_BYTES = 1 << 20,
    REPLY_SLOTS = 16,
    REPLY_BYTES = 128 << 10,
    ARENA_BYTES = 1 << 30, /* sparse: only touched pages use memory */
};

/* Contains the holder's pid, so that a killed holder can be detected. 0: unlocked. */
typedef _Atomic uint32_t shared_lock;

/* A file descriptor that peers reopen through /proc. `inode` detects reuse of the fd number. */
struct descriptor {
    int fd;
    uint64_t inode; /* 0: none */
};

enum gid_type { GID_NONE, GID_IB, GID_ROCE_V1, GID_ROCE_V2 };

struct gid_entry {
    union ibv_gid gid;
    enum gid_type type;
};

/* For the first `length_ns` of every `period_ns` of CLOCK_MONOTONIC, `rate_percent` of the port's
 * rate remains. length_ns=0: no disturbance. */
struct disturbance {
    uint64_t period_ns, length_ns, rate_percent;
};

/* Each context has a separate port and link. */
struct port {
    bool is_used, is_active, is_ethernet;
    double ns_per_byte; /* 0: unpaced */
    uint64_t delay_ns, loss_ppb;
    struct disturbance disturbance;
    uint64_t link_down_ns;              /* time at which the link goes down */
    _Atomic bool is_link_down_reported; /* IBV_EVENT_PORT_ERR was raised */
    struct descriptor async_events;
    struct gid_entry gids[MAX_GIDS];
    CACHE_ALIGNED _Atomic uint64_t tx_free_ns;
    CACHE_ALIGNED _Atomic uint64_t rx_free_ns;
};

struct region {
    _Atomic uint32_t key; /* 0: free; the low bits are its index */
    uint32_t pd, access;
    bool is_private; /* peers access it only through the inbox */
    uint64_t iova, length;
    char *host_address;     /* valid in the owner only */
    struct descriptor file; /* the backing memfd, if any */
    uint64_t file_offset;
    int application_fd; /* outlives the MR; peers cache their mapping while it is open */
};

struct cqe {
    _Atomic uint64_t sequence;
    struct completion {
        uint64_t wr_id, timestamp;
        uint64_t position;             /* send: queue index; receive: inbox end position */
        _Atomic uint32_t *freed_count; /* the owner's freed slot count; NULL: removed */
        uint32_t byte_len, imm_data, qp_num, src_qp;
        uint16_t slid;
        uint8_t status, opcode, flags, sl;
    } completion;
};

enum arm_state { UNARMED, ARMED_SOLICITED, ARMED };

/* The receive completions of a CQ. Send completions are process-local. */
struct shared_cq {
    uint32_t handle, capacity, mask, port;
    bool has_timestamps;
    _Atomic bool overrun;
    struct descriptor channel;
    CACHE_ALIGNED shared_lock lock;
    _Atomic enum arm_state armed;
    uint64_t tail, cached_head;
    CACHE_ALIGNED _Atomic uint64_t head;
    CACHE_ALIGNED struct cqe entries[];
};

struct receive {
    uint64_t wr_id, num_sge;
    struct ibv_sge sges[];
};

enum { ENDPOINT_SRQ = 0 }; /* distinct from every enum ibv_qp_type value */

/* The receive side of a QP, or an SRQ. Slots are type-stable, so a peer may lock a stale slot and
 * then detect that `number` has changed. */
struct endpoint {
    _Atomic uint32_t number, reference_count;
    _Atomic enum ibv_qp_state state;
    uint32_t type, handle, port, pd, srq, cq;
    uint32_t dest_qpn, rq_psn, access, mtu_bytes;
    uint64_t qkey; /* or the access key of a DCT */
    uint8_t max_dest_rd_atomic, min_rnr_timer, pkey_index;
    _Atomic bool has_received_request; /* since creation or the last reset */
    bool is_flushed;                   /* since it entered the error state */
    uint64_t xrcd;
    uint32_t ring, ring_mask, ring_stride;
    _Atomic uint32_t *freed_count;
    struct qp *local_qp; /* valid in the owner only */
    CACHE_ALIGNED shared_lock lock;
    uint32_t head, cached_tail;
    _Atomic uint32_t srq_limit;
    CACHE_ALIGNED _Atomic uint32_t tail;
    _Atomic uint32_t abandoned_count; /* dequeued SRQ receives that will never complete */
};

enum thread_state { THREAD_RUNNING, THREAD_SHORT_SLEEP, THREAD_LONG_SLEEP };

/* Queue of accesses to memory that peers cannot map. The owning process executes them. */
struct inbox {
    CACHE_ALIGNED shared_lock lock;
    uint64_t cached_head;
    CACHE_ALIGNED _Atomic uint64_t tail;
    CACHE_ALIGNED _Atomic uint64_t head;
    CACHE_ALIGNED _Atomic uint32_t doorbell; /* enum thread_state; also the thread's futex */
    CACHE_ALIGNED shared_lock reply_locks[REPLY_SLOTS];
    CACHE_ALIGNED char ring[INBOX_BYTES];
    char replies[REPLY_SLOTS][REPLY_BYTES];
};

enum counter_index {
    COUNTER_LOCAL_ACK_TIMEOUT_ERR,
    COUNTER_PACKET_SEQ_ERR,
    COUNTER_OUT_OF_SEQUENCE,
    COUNTER_RNR_NAK_RETRY_ERR,
    COUNTER_OUT_OF_BUFFER,
    COUNTER_COUNT,
};

struct counter {
    char name[24];
    _Atomic uint64_t value;
};

/* Header of a process's arena. The rings follow it and are addressed by offset. */
struct node {
    uint32_t pid, counter_count; /* counters.py reads these and `counters` */
    struct counter counters[COUNTER_COUNT];
    CACHE_ALIGNED uint32_t id;
    CACHE_ALIGNED _Atomic int polling_cpu; /* 1 + the CPU of the last empty poll */
    CACHE_ALIGNED
    uint16_t endpoint_slots[MAX_ENDPOINTS]; /* by number; numbers rotate, slots stay dense */
    struct port ports[MAX_PORTS];
    struct region regions[MAX_REGIONS];
    struct endpoint endpoints[MAX_ENDPOINTS];
    struct inbox inbox;
};

static inline void *get_arena_pointer(struct node *node, uint32_t offset)
{
    return (char *)node + offset;
}

static inline struct endpoint *find_endpoint(struct node *node, uint32_t number)
{
    struct endpoint *endpoint = &node->endpoints[node->endpoint_slots[number % MAX_ENDPOINTS]];
    return number && endpoint->number == number ? endpoint : NULL;
}

/* Returns the region in `pd` that contains `range` and grants `access`, or NULL. */
static inline struct region *find_region(struct node *node, uint32_t pd,
                                         const struct ibv_sge *range, uint32_t access)
{
    struct region *region = &node->regions[range->lkey % MAX_REGIONS];
    if (!range->lkey || region->key != range->lkey || region->pd != pd ||
        (region->access & access) != access)
        return NULL;
    bool is_in_range = range->addr >= region->iova && range->length <= region->length &&
                       range->addr - region->iova <= region->length - range->length;
    return is_in_range ? region : NULL;
}

/* Integer arithmetic, because an implicit ODP region starts at NULL. */
static inline char *get_host_address(const struct region *region, uint64_t address)
{
    return (char *)((uintptr_t)region->host_address + (address - region->iova));
}
