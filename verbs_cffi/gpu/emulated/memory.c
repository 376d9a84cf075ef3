/*
 * An allocation has an inaccessible address range and two copies of its data: the NIC's, in a
 * memfd, and the GPU's. Data passes from the GPU's to the NIC's only at a synchronization, and
 * back only at a flush, so a program that omits either sees stale data.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../../emulator/core/gpu_peer.h"
#include "gpu.h"

/* The vendors guarantee only this alignment, so no allocation has a larger one. */
enum { ALIGNMENT_BYTES = 256, ANY_DEVICE = -1, LATE_FLUSH_COUNT = 2 };
#define CAPACITY_BYTES (UINT64_C(8) << 30)
#define SMALL_BAR_BYTES (1 << 20)

struct range {
    size_t start, end;
};

/* Offsets are relative to `base`. The program's memory starts at ALIGNMENT_BYTES. */
struct allocation {
    struct allocation *next;
    int device, fd;
    char *base, *gpu_copy, *nic_copy;
    size_t size;
    struct range pending_copy, last_export;
    bool is_pcie_mapping;
    unsigned flush_count; /* since the last copy from the host */
};

static struct allocation *allocations;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void unlock_mutex(pthread_mutex_t **locked)
{
    pthread_mutex_unlock(*locked);
}

#define LOCK_UNTIL_RETURN                                                                          \
    __attribute__((cleanup(unlock_mutex))) pthread_mutex_t *locked = &mutex;                       \
    pthread_mutex_lock(locked)

static struct allocation *find_allocation(int device, uint64_t address, size_t length,
                                          size_t *offset)
{
    for (struct allocation *entry = allocations; entry; entry = entry->next) {
        *offset = address - (uintptr_t)entry->base;
        if (*offset >= ALIGNMENT_BYTES && *offset < entry->size && length <= entry->size - *offset)
            return device == ANY_DEVICE || device == entry->device ? entry : NULL;
    }
    return NULL;
}

static char *map_pages(size_t size, int protection, int fd)
{
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    char *pages = mmap(NULL, size, protection, flags, fd, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static void destroy_allocation(struct allocation *entry)
{
    char *mappings[] = {entry->base, entry->gpu_copy, entry->nic_copy};
    for (size_t i = 0; i < sizeof mappings / sizeof *mappings; i++)
        if (mappings[i])
            munmap(mappings[i], entry->size);
    if (entry->fd >= 0)
        close(entry->fd);
    free(entry);
}

unsigned allocate_memory(int device, size_t length, uint64_t *address)
{
    if (!length)
        return INVALID_VALUE;
    struct allocation *entry = length <= CAPACITY_BYTES ? calloc(1, sizeof *entry) : NULL;
    if (!entry)
        return OUT_OF_MEMORY;
    entry->device = device;
    entry->size = ALIGNMENT_BYTES + length;
    if ((entry->fd = memfd_create("emu0-gpu", MFD_CLOEXEC)) < 0 ||
        ftruncate(entry->fd, entry->size) ||
        !(entry->base = map_pages(entry->size, PROT_NONE, -1)) ||
        !(entry->gpu_copy = map_pages(entry->size, PROT_READ | PROT_WRITE, -1)) ||
        !(entry->nic_copy = map_pages(entry->size, PROT_READ | PROT_WRITE, entry->fd))) {
        destroy_allocation(entry);
        return OUT_OF_MEMORY;
    }
    LOCK_UNTIL_RETURN;
    entry->next = allocations;
    allocations = entry;
    *address = (uintptr_t)entry->base + ALIGNMENT_BYTES;
    return 0;
}

unsigned free_memory(int device, uint64_t address)
{
    LOCK_UNTIL_RETURN;
    size_t offset;
    struct allocation *entry = find_allocation(device, address, 0, &offset), **link = &allocations;
    if (!entry || offset != ALIGNMENT_BYTES)
        return INVALID_VALUE;
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    destroy_allocation(entry);
    return 0;
}

unsigned check_address(int device, uint64_t address)
{
    LOCK_UNTIL_RETURN;
    return find_allocation(device, address, 0, &(size_t){0}) ? 0 : INVALID_VALUE;
}

static void complete_copy(struct allocation *entry)
{
    struct range range = entry->pending_copy;
    memcpy(entry->nic_copy + range.start, entry->gpu_copy + range.start, range.end - range.start);
    entry->pending_copy = (struct range){0};
}

unsigned copy_from_host(int device, uint64_t address, const void *source, size_t length)
{
    LOCK_UNTIL_RETURN;
    size_t offset;
    struct allocation *entry = find_allocation(device, address, length, &offset);
    if (!entry)
        return INVALID_VALUE;
    complete_copy(entry);
    memcpy(entry->gpu_copy + offset, source, length);
    entry->pending_copy = (struct range){offset, offset + length};
    entry->flush_count = 0;
    return 0;
}

unsigned copy_to_host(int device, void *destination, uint64_t address, size_t length)
{
    LOCK_UNTIL_RETURN;
    size_t offset;
    struct allocation *entry = find_allocation(device, address, length, &offset);
    if (!entry)
        return INVALID_VALUE;
    memcpy(destination, entry->gpu_copy + offset, length);
    return 0;
}

void complete_copies(int device)
{
    LOCK_UNTIL_RETURN;
    for (struct allocation *entry = allocations; entry; entry = entry->next)
        if (entry->device == device)
            complete_copy(entry);
}

void flush_writes(int device)
{
    LOCK_UNTIL_RETURN;
    unsigned ignored_count = has_quirk("late-writes") ? LATE_FLUSH_COUNT : 0;
    for (struct allocation *entry = allocations; entry; entry = entry->next)
        if (entry->device == device && ++entry->flush_count > ignored_count &&
            !has_quirk("lost-writes")) {
            complete_copy(entry);
            memcpy(entry->gpu_copy, entry->nic_copy, entry->size);
        }
}

unsigned export_dmabuf(int device, uint64_t address, size_t length, bool is_pcie_mapping, int *fd,
                       uint64_t *offset)
{
    LOCK_UNTIL_RETURN;
    size_t start;
    struct allocation *entry =
        find_allocation(offset ? ANY_DEVICE : device, address, length, &start);
    if (!entry || !length)
        return INVALID_VALUE;
    if (offset)
        *offset = start;
    entry->last_export = (struct range){offset ? 0 : start, offset ? entry->size : start + length};
    entry->is_pcie_mapping = is_pcie_mapping;
    return (*fd = fcntl(entry->fd, F_DUPFD_CLOEXEC, 0)) < 0 ? OUT_OF_MEMORY : 0;
}

static struct allocation *find_export(const struct gpu_range *range, size_t *offset)
{
    struct stat requested, found;
    struct allocation *entry = fstat(range->fd, &requested) ? NULL : allocations;
    while (entry && (fstat(entry->fd, &found) || found.st_ino != requested.st_ino))
        entry = entry->next;
    if (!entry || entry->is_pcie_mapping != range->is_data_direct)
        return NULL;
    size_t size = entry->last_export.end - entry->last_export.start;
    *offset = entry->last_export.start + range->start;
    return range->start <= size && range->length <= size - range->start ? entry : NULL;
}

__attribute__((visibility("default"))) int emu0_gpu_map(const struct gpu_range *range,
                                                        struct gpu_mapping *mapping)
{
    LOCK_UNTIL_RETURN;
    size_t offset;
    struct allocation *entry =
        range->is_dmabuf ? find_export(range, &offset)
                         : find_allocation(ANY_DEVICE, range->start, range->length, &offset);
    if (!entry || (!range->is_dmabuf && has_quirk("no-peermem")))
        return range->is_dmabuf ? EINVAL : EFAULT;
    if (range->length > SMALL_BAR_BYTES && has_quirk("small-bar"))
        return ENOMEM;
    char *base = map_pages(entry->size, PROT_READ | PROT_WRITE, entry->fd);
    *mapping = (struct gpu_mapping){base, entry->size, base ? base + offset : NULL};
    return base ? 0 : ENOMEM;
}
