/* The data pattern, and the per-message verification that `verify: every` runs in the loop. */
#include "endpoint.h"

#include <byteswap.h>
#include <endian.h>
#include <string.h>

enum { WORD_BYTES = sizeof(uint64_t), BLOCK_WORDS = 64 };

#define PATTERN_INCREMENT 0x9e3779b97f4a7c15ull
#define NO_ZERO_BYTE 0x0101010101010101ull

/* Depends on `index`, so shifted or reordered data fails verification. */
INLINE uint64_t get_pattern_word(uint64_t seed, uint64_t index)
{
    return (seed + index * PATTERN_INCREMENT) | NO_ZERO_BYTE;
}

INLINE uint8_t get_pattern_byte(uint64_t seed, uint64_t offset)
{
    return (uint8_t)(get_pattern_word(seed, offset / WORD_BYTES) >> offset % WORD_BYTES * 8);
}

void pattern_fill(uint8_t *message, uint64_t offset, uint64_t end, uint64_t seed)
{
    for (; offset < end && offset % WORD_BYTES; offset++)
        message[offset] = get_pattern_byte(seed, offset);
    for (uint64_t index = offset / WORD_BYTES; offset + WORD_BYTES <= end;
         offset += WORD_BYTES, index++)
        memcpy(message + offset, &(uint64_t){htole64(get_pattern_word(seed, index))}, WORD_BYTES);
    for (; offset < end; offset++)
        message[offset] = get_pattern_byte(seed, offset);
}

void pattern_poison(uint8_t *memory, uint64_t length)
{
    memset(memory, 0, length);
}

/* A fixed iteration count and no branches, so that the compiler vectorizes the loop. */
static bool matches_block(const uint8_t *message, uint64_t offset, uint64_t seed)
{
    uint64_t difference = 0, block_seed = seed + offset / WORD_BYTES * PATTERN_INCREMENT;
    for (uint64_t i = 0; i < BLOCK_WORDS; i++) {
        uint64_t word;
        memcpy(&word, message + offset + i * WORD_BYTES, WORD_BYTES);
        difference |= le64toh(word) ^ get_pattern_word(block_seed, i);
    }
    return !difference;
}

static bool matches_word(const uint8_t *message, uint64_t offset, uint64_t seed)
{
    return !memcmp(message + offset,
                   &(uint64_t){htole64(get_pattern_word(seed, offset / WORD_BYTES))}, WORD_BYTES);
}

uint64_t pattern_find_mismatch(const uint8_t *message, uint64_t offset, uint64_t end, uint64_t seed,
                               bool allow_unwritten)
{
    while (offset < end) {
        uint64_t word_count = offset % WORD_BYTES ? 0 : (end - offset) / WORD_BYTES;
        if (word_count >= BLOCK_WORDS && matches_block(message, offset, seed))
            offset += BLOCK_WORDS * WORD_BYTES;
        else if (word_count && matches_word(message, offset, seed))
            offset += WORD_BYTES;
        else if (message[offset] == get_pattern_byte(seed, offset) ||
                 (allow_unwritten && !message[offset]))
            offset++;
        else
            break;
    }
    return offset;
}

/* Poisons the slot afterwards, so that stale data cannot pass as the next message. */
void verify_message(struct endpoint *e, uint64_t slot)
{
    const struct endpoint_spec *spec = &e->spec;
    uint8_t *message = get_payload(e, &spec->sink, slot);
    uint64_t end = spec->size - spec->polls_last_byte;
    uint64_t mismatch_offset =
        pattern_find_mismatch(message, spec->sequence_bytes, end, e->repeat.seed, false);
    if (mismatch_offset < end)
        record_error(e, ERROR_DATA, mismatch_offset);
    pattern_poison(message, spec->size);
}

/* Devices differ in the byte order in which they return the old value. */
static void verify_atomic(struct endpoint *e, uint64_t slot, uint64_t expected)
{
    uint64_t *result = (uint64_t *)get_payload(e, &e->spec.sink, slot);
    if (*result != expected && *result != bswap_64(expected))
        record_error(e, ERROR_ATOMIC, *result);
    *result = UINT64_MAX;
}

void verify_fetched(struct endpoint *e, const struct link *link, uint32_t count)
{
    for (uint64_t index = (uint64_t)link->completed; count; count--, index++) {
        uint64_t slot = get_slot(&e->spec.sink, link->index, index);
        if (is_atomic(e->spec.opcode))
            verify_atomic(e, slot, index / e->spec.sink.slot_count);
        else
            verify_message(e, slot);
    }
}
