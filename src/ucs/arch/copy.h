/* Copies of message data. */
#pragma once

#include <ucs/sys/base.h>

constexpr size_t UCS_COPY_TINY = 16;
constexpr size_t UCS_COPY_LONG = 2 * UCS_KIB; /* memcpy uses `rep movsb` from about this length */

/* memcpy for UCS_COPY_LONG bytes or more, by the fastest method for this CPU. */
void ucs_copy_bulk(void *target, const void *source, size_t length);

/* memcpy for any length. `backwards` is a hint that the end of the buffers is in the cache. */
void ucs_copy_in_blocks(char *target, const char *source, size_t length, bool backwards);

/* Whether to gather short fragments in a local buffer before writing lines that a peer has read. */
bool ucs_copy_should_gather(void);

/* memcpy, for data that may pass between cores. */
static UCS_F_ALWAYS_INLINE void ucs_copy_call(void *target, const void *source, size_t length)
{
    if (ucs_likely(length <= UCS_COPY_LONG))
        memcpy(target, source, length);
    else
        ucs_copy_bulk(target, source, length);
}

/* Requests exclusive ownership of the cache line at `line`. */
static inline void ucs_prefetch_to_write(const char *line)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" : : "m"(*line)); /* the builtin needs a flag to emit this */
#else
    __builtin_prefetch(line, 1);
    __asm__ volatile("");
#endif
}

static inline void ucs_prefetch_range(const char *start, size_t length)
{
    for (size_t offset = 0; offset < length; offset += UCS_CACHE_LINE) {
        __builtin_prefetch(start + offset);
        __asm__ volatile(""); /* or the compiler drops the loop, as having no effect */
    }
}

/* Up to UCS_COPY_TINY bytes with no call, as two moves that may overlap. */
static UCS_F_ALWAYS_INLINE void ucs_copy_tiny(void *target, const void *source, size_t length)
{
    char *to = (char *)target;
    const char *from = (const char *)source;

    if (ucs_likely(length >= 8)) {
        memcpy(to, from, 8);
        memcpy(to + length - 8, from + length - 8, 8);
    } else if (length >= 4) {
        memcpy(to, from, 4);
        memcpy(to + length - 4, from + length - 4, 4);
    } else if (length > 0) {
        to[0] = from[0];
        to[length / 2] = from[length / 2];
        to[length - 1] = from[length - 1];
    }
}

/* `part` to 2 * `part` bytes, as two moves that may overlap. `part` is a constant. */
static UCS_F_ALWAYS_INLINE void ucs_copy_ends(void *target, const void *source, size_t length,
                                              size_t part)
{
    memcpy(target, source, part);
    memcpy((char *)target + length - part, (const char *)source + length - part, part);
}

/* ucs_copy for loops over many fragments: it inlines lengths of up to 128 bytes. */
static UCS_F_ALWAYS_INLINE void ucs_copy_fragment(void *target, const void *source, size_t length)
{
    if (ucs_likely(length - 33 < 32))
        ucs_copy_ends(target, source, length, 32);
    else if (length > 128)
        ucs_copy_call(target, source, length);
    else if (length > 64)
        ucs_copy_ends(target, source, length, 64);
    else if (length > UCS_COPY_TINY)
        ucs_copy_ends(target, source, length, 16);
    else
        ucs_copy_tiny(target, source, length);
}

/* Like memcpy, but either pointer may be nullptr when the length is 0. */
static UCS_F_ALWAYS_INLINE void ucs_copy(void *target, const void *source, size_t length)
{
    if (ucs_likely(length <= UCS_COPY_TINY))
        ucs_copy_tiny(target, source, length);
    else
        ucs_copy_call(target, source, length);
}
