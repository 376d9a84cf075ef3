/*
 * Rings that the device allocates. The mmap key of a page is its address in the mock's mapping.
 * libefa gets a second mapping, because it unmaps a queue before it destroys it.
 */
#include "efa.h"

#include <sys/mman.h>

static size_t get_mapping_size(const struct ring *ring)
{
    return PAGE_BYTES + (size_t)ring->entries * ring->entry_size;
}

struct ring create_ring(uint32_t entries, uint32_t entry_size)
{
    struct ring ring = {.entries = entries, .entry_size = entry_size};
    void *memory = mmap(NULL, get_mapping_size(&ring), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    ring.address = (uintptr_t)memory;
    return ring;
}

void destroy_ring(const struct ring *ring)
{
    munmap(POINTER(ring->address), get_mapping_size(ring));
}

void *map_device_memory(void *address __attribute__((unused)), size_t length, int protection,
                        int fd __attribute__((unused)), off_t offset)
{
    void *memory = mremap(POINTER(offset), 0, length, MREMAP_MAYMOVE);
    return memory == MAP_FAILED || mprotect(memory, length, protection) ? MAP_FAILED : memory;
}

uint64_t get_entry_address(const struct ring *ring, uint16_t index)
{
    return ring->address + PAGE_BYTES + (uint64_t)(index & (ring->entries - 1)) * ring->entry_size;
}

/* Returns the producer index of a work queue, or the consumer index of a CQ. */
uint16_t read_doorbell(const struct process *owner, const struct ring *ring)
{
    uint32_t doorbell = ring->index;
    read_memory(owner, ring->address, &doorbell, sizeof doorbell);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return doorbell;
}
