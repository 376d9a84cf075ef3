/* This process's node: an id, reserved by binding an abstract socket, and a memfd arena. The kernel
 * releases both on any process exit. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "ipc.h"

enum { PREFAULT_BYTES = 256 << 10 };

struct peer self;

static int id_socket = -1;
static struct {
    size_t top;
    uint32_t free_lists[32]; /* indexed by log2(size); a block starts with the next offset */
} heap;

socklen_t build_socket_address(struct sockaddr_un *address, const char *prefix, unsigned number)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "emu0/%d/%u/%s/%u",
                          LAYOUT_VERSION, geteuid(), prefix, number);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

/* Returns the pid of the socket's peer, or 0 if the peer's uid differs from the euid. */
pid_t get_same_user_peer_pid(int socket_fd)
{
    struct ucred credentials;
    socklen_t length = sizeof credentials;
    if (getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &credentials, &length))
        return 0;
    return credentials.uid == geteuid() ? credentials.pid : 0;
}

/* The search starts at the pid, so the id of an exited process is not reused immediately. */
static uint32_t allocate_node_id(void)
{
    id_socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    for (unsigned attempt = 0; id_socket >= 0 && attempt < MAX_NODES; attempt++) {
        uint32_t id = 1 + (self.pid + attempt) % (MAX_NODES - 2);
        struct sockaddr_un address;
        socklen_t length = build_socket_address(&address, "node", id);
        if (!bind(id_socket, (struct sockaddr *)&address, length))
            return listen(id_socket, MAX_NODES) ? 0 : id;
    }
    return 0;
}

/* The names are those of mlx5's hw_counters. */
static void initialize_counters(struct node *node)
{
    static const char names[COUNTER_COUNT][sizeof node->counters->name] = {
        [COUNTER_LOCAL_ACK_TIMEOUT_ERR] = "local_ack_timeout_err",
        [COUNTER_PACKET_SEQ_ERR] = "packet_seq_err",
        [COUNTER_OUT_OF_SEQUENCE] = "out_of_sequence",
        [COUNTER_RNR_NAK_RETRY_ERR] = "rnr_nak_retry_err",
        [COUNTER_OUT_OF_BUFFER] = "out_of_buffer",
    };
    node->pid = self.pid;
    node->counter_count = COUNTER_COUNT;
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        memcpy(node->counters[i].name, names[i], sizeof names[i]);
}

static int create_arena(uint32_t id)
{
    char name[32];
    snprintf(name, sizeof name, "emu0-node-%u", id);
    int fd = memfd_create(name, MFD_CLOEXEC);
    if (fd < 0)
        return -1;
    self.arena = make_descriptor(fd);
    if (ftruncate(fd, ARENA_BYTES))
        return -1;
    void *arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (arena == MAP_FAILED)
        return -1;
    madvise(arena, ARENA_BYTES, MADV_DONTDUMP);
    self.node = arena;
    self.node->id = id;
    initialize_counters(self.node);
    heap.top = sizeof *self.node;
    return 0;
}

int node_start(void)
{
    if (self.node)
        return 0;
    self.pid = getpid();
    uint32_t id = allocate_node_id();
    if (id && !create_arena(id))
        return 0;
    int error = errno;
    node_reset();
    return error;
}

/* Releases the id and the arena. A forked child must not use those of its parent. */
void node_reset(void)
{
    if (id_socket >= 0)
        close(id_socket);
    if (self.arena.inode)
        close(self.arena.fd);
    id_socket = -1;
    memset(&self, 0, sizeof self);
    memset(&heap, 0, sizeof heap);
}

static unsigned get_size_class(size_t bytes)
{
    return __builtin_ctz(round_up_to_power_of_two(MAX(bytes, 64)));
}

/* Returns the offset of an uninitialised block, or 0. */
uint32_t arena_allocate(size_t bytes)
{
    if (bytes > ARENA_BYTES)
        return 0;
    unsigned size_class = get_size_class(bytes);
    uint32_t offset = heap.free_lists[size_class];
    if (offset) {
        heap.free_lists[size_class] = *(uint32_t *)get_arena_pointer(self.node, offset);
    } else if (heap.top + (1u << size_class) <= ARENA_BYTES) {
        offset = heap.top;
        heap.top += 1u << size_class;
        /* Prefault: a NIC takes no page faults on the first pass through a queue. */
        memset(get_arena_pointer(self.node, offset), 0, MIN(bytes, PREFAULT_BYTES));
    }
    return offset;
}

void arena_free(uint32_t offset, size_t bytes)
{
    if (!offset)
        return;
    uint32_t *list = &heap.free_lists[get_size_class(bytes)];
    *(uint32_t *)get_arena_pointer(self.node, offset) = *list;
    *list = offset;
}

/* Peers connect only to read SO_PEERCRED, but each connection stays queued until accepted. */
static void drain_backlog(void)
{
    for (int fd; (fd = accept4(id_socket, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
        close(fd);
}

/* Returns a cleared endpoint. Storing `*number` in it makes it visible to peers. */
struct endpoint *endpoint_allocate(bool is_srq, uint32_t *number)
{
    static uint32_t last_number;
    struct node *node = self.node;
    drain_backlog();
    unsigned slot = is_srq ? MAX_QPS : 0, end_slot = is_srq ? MAX_ENDPOINTS : MAX_QPS;
    while (node->endpoints[slot].reference_count)
        if (++slot == end_slot)
            return NULL;
    do
        *number = node->id << NUMBER_BITS | ++last_number % MAX_ENDPOINTS;
    while (find_endpoint(node, *number));
    node->endpoint_slots[*number % MAX_ENDPOINTS] = slot;

    struct endpoint *endpoint = &node->endpoints[slot];
    memset(endpoint, 0, offsetof(struct endpoint, lock));
    endpoint->head = endpoint->cached_tail = endpoint->tail = 0;
    endpoint->srq_limit = endpoint->abandoned_count = 0;
    endpoint->reference_count = 1;
    return endpoint;
}
