/* A fixed-size histogram: 128 buckets per power of two, so a midpoint's error is at most 0.4%. */
#include "endpoint.h"

#include <stddef.h>
#include <string.h>

enum { SUB_BUCKET_BITS = 7, SUB_BUCKETS = 1 << SUB_BUCKET_BITS };

_Static_assert(HISTOGRAM_BUCKETS == (64 - SUB_BUCKET_BITS + 1) * SUB_BUCKETS,
               "every 64-bit value has a bucket");

static uint32_t get_bucket_index(uint64_t value)
{
    uint32_t shift = (uint32_t)(63 - SUB_BUCKET_BITS - __builtin_clzll(value | SUB_BUCKETS));
    return shift * SUB_BUCKETS + (uint32_t)(value >> shift);
}

static uint64_t get_bucket_midpoint(uint32_t bucket)
{
    uint32_t shift = bucket < SUB_BUCKETS ? 0 : bucket / SUB_BUCKETS - 1;
    return ((uint64_t)(bucket - shift * SUB_BUCKETS) << shift) + (1ull << shift) / 2;
}

void histogram_record(struct histogram *histogram, uint64_t value)
{
    histogram->min = histogram->count++ ? MIN(histogram->min, value) : value;
    histogram->max = MAX(histogram->max, value);
    histogram->sum += value;
    histogram->sum_squares += (double)value * (double)value;
    histogram->buckets[get_bucket_index(value)]++;
}

void histogram_clear(struct histogram *histogram)
{
    uint32_t first = get_bucket_index(histogram->min), last = get_bucket_index(histogram->max);
    memset(&histogram->buckets[first], 0, (last - first + 1) * sizeof *histogram->buckets);
    memset(histogram, 0, offsetof(struct histogram, buckets));
}

uint32_t histogram_export(const struct histogram *histogram, uint64_t *pairs)
{
    uint32_t length = 0;
    for (uint32_t i = get_bucket_index(histogram->min); i <= get_bucket_index(histogram->max);
         i++) {
        if (histogram->buckets[i]) {
            pairs[length++] = get_bucket_midpoint(i);
            pairs[length++] = histogram->buckets[i];
        }
    }
    return length;
}
