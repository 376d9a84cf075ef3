/* The inbox: a ring buffer through which peers access private memory. The owner drains it in order,
 * on each CQ poll or from its progress thread. */
#include <linux/futex.h>
#include <sys/syscall.h>

#include "ipc.h"

enum { HEADER_BYTES = 64 };

static _Atomic bool drain_lock;

void inbox_reset_after_fork(void)
{
    drain_lock = false;
}

static size_t get_entry_bytes(const struct access *access)
{
    bool has_payload = access->type == ACCESS_WRITE || access->type == ACCESS_SKIP;
    return HEADER_BYTES + (has_payload ? roundup(access->range.length, HEADER_BYTES) : 0);
}

static struct access *get_entry(struct inbox *inbox, uint64_t position)
{
    return (struct access *)&inbox->ring[position % INBOX_BYTES];
}

/* Returns the value of `head` after the access has executed, or 0 if the ring is full. */
uint64_t inbox_push(struct inbox *inbox, const struct access *access, const void *payload)
{
    acquire_shared_lock(&inbox->lock);
    uint64_t tail = LOAD(inbox->tail);
    size_t bytes = get_entry_bytes(access), bytes_until_wrap = INBOX_BYTES - tail % INBOX_BYTES;
    size_t padding_bytes = bytes > bytes_until_wrap ? bytes_until_wrap : 0;
    uint64_t new_tail = tail + padding_bytes + bytes;
    if (new_tail - inbox->cached_head > INBOX_BYTES)
        inbox->cached_head = LOAD(inbox->head);
    bool fits = new_tail - inbox->cached_head <= INBOX_BYTES;
    if (fits) {
        if (padding_bytes)
            *get_entry(inbox, tail) =
                (struct access){.type = ACCESS_SKIP, .range.length = padding_bytes - HEADER_BYTES};
        struct access *entry = get_entry(inbox, tail + padding_bytes);
        *entry = *access;
        if (access->type == ACCESS_WRITE)
            memcpy((char *)entry + HEADER_BYTES, payload, access->range.length);
        STORE(inbox->tail, new_tail);
    }
    release_shared_lock(&inbox->lock);
    return fits ? new_tail : 0;
}

/* Returns a slot for the result of a read or an atomic, or -1. A slot may be released while its
 * access is still queued, because the next holder's access executes later. */
int inbox_acquire_reply_slot(struct inbox *inbox)
{
    static _Atomic unsigned failure_count;
    for (int slot = 0; slot < REPLY_SLOTS; slot++)
        if (!LOAD(inbox->reply_locks[slot]) && try_shared_lock(&inbox->reply_locks[slot]))
            return slot;
    int candidate_slot = failure_count++ % REPLY_SLOTS;
    return recover_shared_lock(&inbox->reply_locks[candidate_slot]) ? candidate_slot : -1;
}

/* Wakes the owner's progress thread if its state is `minimum` or a longer sleep. */
void inbox_ring_doorbell(struct inbox *inbox, enum thread_state minimum)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (inbox->doorbell >= minimum &&
        atomic_exchange(&inbox->doorbell, THREAD_RUNNING) != THREAD_RUNNING)
        syscall(SYS_futex, &inbox->doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* `data` is the payload of a write, or the result buffer of a read or an atomic. */
void perform_access(const struct access *access, char *memory, void *data)
{
    uint32_t last_offset = access->range.length - 1;
    uint64_t old_value = access->operand;
    switch (access->type) {
    case ACCESS_WRITE: /* the last byte is stored last, so the application can poll it */
        memmove(memory, data, last_offset);
        __atomic_store_n(memory + last_offset, ((char *)data)[last_offset], __ATOMIC_RELEASE);
        return;
    case ACCESS_READ:
        memmove(data, memory, access->range.length);
        return;
    case ACCESS_FETCH_ADD:
        old_value = __atomic_fetch_add((uint64_t *)memory, access->operand, __ATOMIC_SEQ_CST);
        break;
    default:
        __atomic_compare_exchange_n((uint64_t *)memory, &old_value, access->swap, false,
                                    __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }
    memcpy(data, &old_value, sizeof old_value);
}

static void drain_locked(void)
{
    struct inbox *inbox = &self.node->inbox;
    for (uint64_t head = LOAD(inbox->head), tail = LOAD(inbox->tail); head < tail;) {
        struct access *access = get_entry(inbox, head);
        struct region *region = &self.node->regions[access->range.lkey % MAX_REGIONS];
        if (access->type != ACCESS_SKIP && region->key == access->range.lkey)
            perform_access(access, get_host_address(region, access->range.addr),
                           access->type == ACCESS_WRITE ? (char *)access + HEADER_BYTES
                                                        : inbox->replies[access->reply_slot]);
        head += get_entry_bytes(access);
        STORE(inbox->head, head);
    }
}

bool inbox_drain(void)
{
    if (!inbox_has_entries() || !try_local_lock(&drain_lock))
        return false;
    drain_locked();
    release_local_lock(&drain_lock);
    return true;
}

void inbox_drain_to(uint64_t position)
{
    if (LOAD(self.node->inbox.head) >= position)
        return;
    acquire_local_lock(&drain_lock);
    drain_locked();
    release_local_lock(&drain_lock);
}

/* Executes the queued accesses, then clears the key so that `region` is not accessed again. */
void inbox_invalidate_region(struct region *region)
{
    acquire_local_lock(&drain_lock);
    drain_locked();
    region->key = 0;
    release_local_lock(&drain_lock);
}
