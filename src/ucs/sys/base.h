/* Small helpers that every internal file uses. */
#pragma once

#include <ucs/sys/compiler_def.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef UCS_DEBUG_BUILD
#define UCS_DEBUG_BUILD 0
#endif

#define ucs_container_of(pointer, type, member) \
    ((type *)((char *)(pointer) - offsetof(type, member)))
#define ucs_array_size(array) (sizeof(array) / sizeof((array)[0]))

/* A masked field of a parameter struct, or a fallback when the mask does not name it. */
#define UCS_FIELD_OR(params, bit, field, fallback) \
    (((params)->field_mask & (bit)) ? (params)->field : (fallback))

/* On globals that hot paths read: it spares a load through the global offset table. */
#define UCS_HIDDEN __attribute__((visibility("hidden")))

constexpr int UCS_CACHE_LINE = 64;
constexpr int UCS_CACHE_PAIR = 128; /* CPUs fetch pairs of lines, so writers stay this far apart */
constexpr int UCS_KIB = 1024;
constexpr int UCS_MIB = 1024 * 1024;

static inline ucs_status_t ucs_first_error(ucs_status_t earlier, ucs_status_t later)
{
    return earlier != UCS_OK ? earlier : later;
}

static inline size_t ucs_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t ucs_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t ucs_align_up(size_t value, size_t power_of_two)
{
    return (value + power_of_two - 1) & ~(power_of_two - 1);
}

static inline size_t ucs_align_down(size_t value, size_t power_of_two)
{
    return value & ~(power_of_two - 1);
}

/* Whether [start, start + length) lies inside [base, base + size), with no overflow. */
static inline bool ucs_range_contains(uint64_t base, uint64_t size, uint64_t start, uint64_t length)
{
    return start - base <= size && length <= size - (start - base);
}

/* The slot of a key in a table of 2^bits slots, for 1 to 63 bits. */
static inline size_t ucs_hash_slot(uint64_t key, unsigned bits)
{
    return ((key ^ key >> 32) * 0x9e3779b97f4a7c15UL) >> (64 - bits);
}
