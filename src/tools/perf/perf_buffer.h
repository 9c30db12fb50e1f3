/* A send or receive buffer: an array of slots, each of which stores one message. */
#ifndef PERF_BUFFER_H
#define PERF_BUFFER_H

#include <tools/perf/perf_params.h>

typedef struct {
    char *base;
    size_t slot_count, extent; /* `extent` is the size of a slot in bytes */
    /* The segments of a slot, which are contiguous if `stride` is 0. */
    size_t segment_count, stride;
    const uint64_t *lengths;
} perf_buffer_t;

/* Returns `size` zeroed, page-aligned bytes, to be released with free(). Exits on failure. */
void *perf_allocate_zeroed(size_t size);

/* Initializes every field of `buffer` except `base`. */
void perf_buffer_init_layout(perf_buffer_t *buffer, const perf_params_t *params,
                             perf_direction_t direction, size_t slot_count);

/* Returns at least 1, so that an empty buffer can be mapped. */
static inline size_t perf_buffer_get_length(const perf_buffer_t *buffer)
{
    return ucs_max(buffer->slot_count * buffer->extent, 1);
}

/* Returns the distance in bytes from the start of `segment` to the start of the next segment. */
static inline size_t perf_buffer_get_segment_stride(const perf_buffer_t *buffer, size_t segment)
{
    return buffer->stride ? buffer->stride : buffer->lengths[segment];
}

/* Scatters the contiguous `message` into the segments of `slot`. */
void perf_buffer_store(const perf_buffer_t *buffer, char *slot, const char *message);

/* Fills `slot` with nonzero bytes that depend on `seed` and on their offset in the message. */
void perf_buffer_fill(const perf_buffer_t *buffer, size_t slot, uint64_t seed);

/* Returns the message offset of the first byte in `slot` that differs from what perf_buffer_fill()
 * writes for `seed`, or SIZE_MAX if none differs. */
size_t perf_buffer_compare(const perf_buffer_t *buffer, size_t slot, uint64_t seed);

#endif
