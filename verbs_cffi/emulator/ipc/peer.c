/* Maps the arenas and buffers of other processes. Their fds are reopened through /proc, which needs
 * no cooperation from the owner and, unlike process_vm_writev, is allowed under Yama. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "ipc.h"

enum { COLLECTION_INTERVAL_NS = 100000000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct peer *peers;

static void *map_file(pid_t pid, struct descriptor file, size_t *length)
{
    int fd = reopen_descriptor(pid, file, O_RDWR);
    if (fd < 0)
        return NULL;
    *length = lseek(fd, 0, SEEK_END);
    void *base = mmap(NULL, *length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (base == MAP_FAILED)
        return NULL;
    madvise(base, *length, MADV_DONTDUMP);
    return base;
}

static pid_t get_node_pid(uint32_t id)
{
    struct sockaddr_un address;
    socklen_t length = build_socket_address(&address, "node", id);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return 0;
    pid_t pid = connect(fd, (struct sockaddr *)&address, length) ? 0 : get_same_user_peer_pid(fd);
    close(fd);
    return pid;
}

static bool is_link_to(const char *path, const void *expected)
{
    char target[PATH_BYTES] = "";
    return readlink(path, target, sizeof target - 1) > 0 && !strcmp(target, expected);
}

static struct peer *attach_peer(uint32_t id)
{
    char text[PATH_BYTES];
    snprintf(text, sizeof text, "/memfd:emu0-node-%u (deleted)", id);
    pid_t pid = get_node_pid(id);
    int fd = pid ? find_descriptor(pid, is_link_to, text) : -1;
    struct peer *peer = fd < 0 ? NULL : calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    size_t length;
    peer->pid = pid;
    peer->arena = (struct descriptor){fd, get_fd_inode(pid, fd, text)};
    peer->node = map_file(pid, peer->arena, &length);
    if (!peer->node) {
        free(peer);
        return NULL;
    }
    peer->next = peers;
    return peers = peer;
}

bool peer_check_alive(struct peer *peer)
{
    if (!peer->has_exited && !is_descriptor_open(peer->pid, peer->arena))
        peer->has_exited = true;
    peer->last_check_ns = read_clock_ns(CLOCK_MONOTONIC_COARSE);
    return !peer->has_exited;
}

/* Returns the process that owns a QP or SRQ number, or NULL. */
struct peer *peer_get(uint32_t number)
{
    uint32_t id = number >> NUMBER_BITS;
    if (id == self.node->id)
        return &self;
    pthread_mutex_lock(&mutex);
    struct peer *peer = peers;
    while (peer && !(peer->node->id == id && is_peer_alive(peer)))
        peer = peer->next;
    if (peer || (peer = attach_peer(id)))
        peer->reference_count++;
    pthread_mutex_unlock(&mutex);
    return peer;
}

void peer_put(struct peer *peer)
{
    if (!peer || peer == &self)
        return;
    pthread_mutex_lock(&mutex);
    peer->reference_count--;
    pthread_mutex_unlock(&mutex);
}

/* Publishes this process's CPU in `polling_cpu`. Returns whether a peer polls on the same CPU. */
bool check_cpu_contention(void)
{
    int current_cpu = 1 + sched_getcpu();
    if (self.node->polling_cpu != current_cpu)
        self.node->polling_cpu = current_cpu;
    pthread_mutex_lock(&mutex);
    struct peer *peer = peers;
    while (peer && !(peer->reference_count && peer->node->polling_cpu == current_cpu))
        peer = peer->next;
    pthread_mutex_unlock(&mutex);
    return peer;
}

static void free_stale_mappings(struct peer *peer)
{
    for (struct mapping **link = &peer->mappings, *mapping; (mapping = *link);) {
        if (mapping->reference_count ||
            (!peer->has_exited && is_descriptor_open(peer->pid, mapping->file))) {
            link = &mapping->next;
            continue;
        }
        *link = mapping->next;
        munmap(mapping->base, mapping->length);
        free(mapping);
    }
}

/* Unmaps files that their owner has closed. Others stay cached: a remap faults on every page. */
void peers_collect_garbage(void)
{
    static uint64_t next_collection_ns;
    if (get_time_ns() < next_collection_ns)
        return;
    next_collection_ns = get_time_ns() + COLLECTION_INTERVAL_NS;
    pthread_mutex_lock(&mutex);
    for (struct peer **link = &peers, *peer; (peer = *link);) {
        bool alive = peer_check_alive(peer);
        free_stale_mappings(peer);
        if (alive || peer->reference_count || peer->mappings) {
            link = &peer->next;
            continue;
        }
        *link = peer->next;
        munmap(peer->node, ARENA_BYTES);
        free(peer);
    }
    pthread_mutex_unlock(&mutex);
}

void peers_reset_after_fork(void)
{
    pthread_mutex_init(&mutex, NULL);
    peers = NULL;
}

static struct mapping *create_mapping(struct peer *peer, const struct region *region)
{
    free_stale_mappings(peer);
    struct mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping || !(mapping->base = map_file(peer->pid, region->file, &mapping->length))) {
        free(mapping);
        return NULL;
    }
    mapping->file = (struct descriptor){region->application_fd, region->file.inode};
    mapping->next = peer->mappings;
    return peer->mappings = mapping;
}

struct mapping *mapping_get(struct peer *peer, const struct region *region)
{
    pthread_mutex_lock(&mutex);
    struct mapping *mapping = peer->mappings;
    while (mapping && (mapping->file.inode != region->file.inode ||
                       mapping->length < region->file_offset + region->length))
        mapping = mapping->next;
    if (mapping || (mapping = create_mapping(peer, region)))
        mapping->reference_count++;
    pthread_mutex_unlock(&mutex);
    return mapping;
}

void mapping_put(struct mapping *mapping)
{
    if (!mapping)
        return;
    pthread_mutex_lock(&mutex);
    mapping->reference_count--;
    pthread_mutex_unlock(&mutex);
}
