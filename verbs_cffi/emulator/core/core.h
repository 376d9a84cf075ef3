/* The device core: profiles, settings, contexts and the object registry. */
#pragma once

#include "../ipc/ipc.h"

#pragma GCC visibility push(hidden)

enum {
    PORT_NUMBER = 1,
    MAX_QUEUE_DEPTH = 1 << 15,
    MAX_CQ_DEPTH = (1 << 22) - 1,
    MAX_RD_ATOMIC = 16,
    NS_PER_TICK = 4, /* of the completion timestamps */
    GRH_BYTES = 40,
    MAX_SRD_SEND_BYTES = 8928,
    MAX_SRD_RDMA_BYTES = 1 << 30,
};
#define MAX_MESSAGE_BYTES (UINT64_C(1) << 31)
#define TIMESTAMP_MASK ((UINT64_C(1) << 48) - 1)

enum feature {
    HAS_UC = 1 << 0,
    HAS_UD = 1 << 1,
    HAS_XRC = 1 << 2,
    HAS_SRQ = 1 << 3,
    HAS_ATOMICS = 1 << 4,
    HAS_IMMEDIATES = 1 << 5,
    HAS_WR_API = 1 << 6,
    HAS_ODP = 1 << 7,
    HAS_TIMESTAMPS = 1 << 8,
    HAS_DATA_IN_ORDER = 1 << 9,
    HAS_DC = 1 << 10,
    HAS_SRD = 1 << 11, /* instead of RC; every request must be signalled */
};

enum link_type { LINK_INFINIBAND, LINK_ROCE, LINK_IWARP, LINK_EFA };

/* The types of IBV_QPT_DRIVER. */
enum { QPT_SRD = IBV_QPT_DRIVER + 1, QPT_DCI, QPT_DCT };

struct profile {
    const char *name;
    enum link_type link_type;
    unsigned features;
    uint32_t max_inline, max_sge, max_sge_rd, device_memory;
    enum ibv_mtu mtu;
    const char *gids;             /* as in EMU0_GIDS */
    bool models_hardware;         /* enforces RLIMIT_MEMLOCK; reports data in order only in RTS */
    bool notifies_on_arm;         /* arming a non-empty CQ raises its event */
    bool discards_data;           /* transfers no payload */
    bool models_libmlx5;          /* its send queue size limit and its errno values */
    uint32_t ece_options;         /* 0: no enhanced connection establishment */
    uint32_t socket_buffer_bytes; /* a write or send completes once it fits in this buffer */
};

struct settings {
    const struct profile *profile;
    uint64_t rate_bps, delay_ns, loss_ppb, seed, link_lifetime_ns, part_id;
    struct disturbance disturbance;
    enum ibv_mtu mtu;
    enum ibv_port_state port_state;
    struct gid_entry gids[MAX_GIDS];
};

/* Common header of every object that is created on a context. */
struct object {
    struct object *previous, *next;
    struct context *context;
    void (*release)(struct object *);
    void *verbs;     /* the public libibverbs struct */
    uint32_t handle; /* never reused, so a stale event matches no object */
    unsigned use_count, unacknowledged_events;
    size_t pinned_bytes;
};

struct context {
    struct settings settings;
    struct port *port;
    uint32_t port_index;
    struct event_pipe async_events;
    struct object *last_object;
    uint64_t created_qp_count, device_memory_used;
    struct ibv_device device;
    struct verbs_context verbs;
};

/* profile.c, settings.c */
const struct profile *find_profile(const char *name);
int read_settings(struct settings *settings);

/* faults.c */
bool configure_fault(const char *text);
int inject_fault(const char *verb);

/* registry.c: control_mutex guards the registry and all other control-path state. */
extern pthread_mutex_t control_mutex;
#define CONTROL_SECTION LOCKED(&control_mutex)
void registry_reset_after_fork(void);
void *object_create(size_t bytes, struct ibv_context *context, void (*release)(struct object *));
void *object_fail(struct object *object, int error);
int object_destroy(struct object *object);
void release_all_objects(struct context *context);
struct object *object_find(struct context *context, uint32_t handle);
void object_acknowledge_events(struct object *object, unsigned event_count);
int object_pin_memory(struct object *object, size_t bytes);

/* query.c */
void copy_attributes(void *destination, size_t capacity, const void *source, size_t bytes);
void install_query_ops(struct verbs_context *verbs);
const struct gid_entry *get_gid_entry(struct ibv_context *context, uint32_t port, uint32_t index);
unsigned get_pkey_count(const struct context *context);
__be64 get_node_guid(void);

#pragma GCC visibility pop

static inline struct context *get_context(struct ibv_context *context)
{
    return CONTAINER_OF(context, struct context, verbs.context);
}

static inline bool has_feature(const struct context *context, enum feature feature)
{
    return context->settings.profile->features & feature;
}

static inline enum link_type get_link_type(const struct context *context)
{
    return context->settings.profile->link_type;
}

static inline bool gid_is_ipv4(const union ibv_gid *gid)
{
    static const uint8_t prefix[12] = {[10] = 0xff, [11] = 0xff};
    return !memcmp(gid->raw, prefix, sizeof prefix);
}

static inline uint32_t get_mtu_bytes(enum ibv_mtu mtu)
{
    return 128u << mtu;
}
