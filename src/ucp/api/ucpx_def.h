/** @file
 * The plain data of symmetric windows, which host code (ucpx.h) and kernels (ucpx_device.h) share.
 * It compiles as C, C++, CUDA and HIP. */
#ifndef UCPX_DEF_H_
#define UCPX_DEF_H_

#include <ucs/type/status.h>

#include <stddef.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define UCPX_INLINE static inline __attribute__((host)) __attribute__((device))
#else
#define UCPX_INLINE static inline
#endif

/** Each rank of a group has one window of each kind. The kinds differ only in what programs
 * customarily keep there. */
typedef enum {
    UCPX_WINDOW_DATA,
    UCPX_WINDOW_STATUS, /**< Signals. */
    UCPX_WINDOW_DEBUG,
    UCPX_WINDOW_COUNT
} ucpx_window_t;

typedef enum {
    UCPX_SIGNAL_SET,
    UCPX_SIGNAL_ADD
} ucpx_signal_op_t;

/** How a signal, on the left, compares with a value. Both are unsigned. */
typedef enum {
    UCPX_CMP_LT = 1,
    UCPX_CMP_EQ = 2,
    UCPX_CMP_GT = 4,
    UCPX_CMP_LE = UCPX_CMP_LT | UCPX_CMP_EQ,
    UCPX_CMP_NE = UCPX_CMP_LT | UCPX_CMP_GT,
    UCPX_CMP_GE = UCPX_CMP_GT | UCPX_CMP_EQ
} ucpx_cmp_t;

enum ucpx_wait_flags {
    /** Set the signal to 0 in the atomic operation that reads it, so that no add is lost. */
    UCPX_WAIT_RESET = 1
};

/** A symmetric address: a window offset that is valid on every rank. Adding bytes advances it. */
typedef uint64_t ucpx_addr_t;

/** The first bit of each field of a ::ucpx_addr_t above the offset. */
enum {
    UCPX_ADDR_TILES_SHIFT = 42,
    UCPX_ADDR_GROUP_SHIFT = 54,
    UCPX_ADDR_WINDOW_SHIFT = 56,
    UCPX_ADDR_MARKER_SHIFT = 58 /**< Always set, and the bits above it are clear. */
};

typedef struct {
    uint64_t offset; /**< Below 2^42. */
    unsigned tiles;  /**< Below 4096. For the program's own use, such as to size its signals. */
    unsigned group;  /**< The group's number, below 4. */
    ucpx_window_t window;
} ucpx_addr_fields_t;

/** Decodes an address. @param address From ucpx_addr_encode(). @return Its fields. */
UCPX_INLINE ucpx_addr_fields_t ucpx_addr_decode(ucpx_addr_t address)
{
    ucpx_addr_fields_t fields = {address & UCS_MASK(UCPX_ADDR_TILES_SHIFT),
                                 (unsigned)(address >> UCPX_ADDR_TILES_SHIFT) & 0xfff,
                                 (unsigned)(address >> UCPX_ADDR_GROUP_SHIFT) & 3,
                                 (ucpx_window_t)(address >> UCPX_ADDR_WINDOW_SHIFT & 3)};
    return fields;
}

/** One rank's windows, as this rank accesses them. */
typedef struct {
    /** Local mappings; NULL if not mapped. */
    char *base[UCPX_WINDOW_COUNT];
    /** For ucpx_device.h: a NIC send queue or NULL, and the addresses and keys for it. */
    struct uct_mlx5_queue *queue;
    uint64_t remote_base[UCPX_WINDOW_COUNT];
    uint32_t remote_key[UCPX_WINDOW_COUNT];
} ucpx_rank_t;

/** A group's state for kernels: this header, and then a ::ucpx_rank_t for each rank. It is
 * immutable and has no internal pointers, so a bytewise copy is valid. */
typedef struct {
    uint64_t bytes; /**< Total size, including the rank entries. */
    uint32_t rank, ranks;
    uint32_t group; /**< Group id. */
    uint32_t local_key[UCPX_WINDOW_COUNT];
    ucpx_addr_t origin; /**< The start of the data window. */
    uint64_t window_size[UCPX_WINDOW_COUNT];
    /** Changes from 0 to a ::ucs_status_t when the worker's progress detects a failed rank. */
    const uint64_t *failure;
} ucpx_group_context_t;

/** Looks up a rank. @param context Group. @param rank Below `ranks`. @return Its entry in
 * `context`. */
UCPX_INLINE const ucpx_rank_t *ucpx_context_rank(const ucpx_group_context_t *context, unsigned rank)
{
    return (const ucpx_rank_t *)(context + 1) + rank;
}

/** Locates a window. @param context Group. @param window Kind. @return Its first address. */
UCPX_INLINE ucpx_addr_t ucpx_context_start(const ucpx_group_context_t *context,
                                           ucpx_window_t window)
{
    return context->origin | (ucpx_addr_t)window << UCPX_ADDR_WINDOW_SHIFT;
}

/** Extracts an offset. @param context Group. @param address Symmetric address. @return The offset,
 * or a value above any window size if the marker or the group is wrong. */
UCPX_INLINE uint64_t ucpx_context_offset(const ucpx_group_context_t *context, ucpx_addr_t address)
{
    return (address ^ context->origin) &
           ~(0xfffUL << UCPX_ADDR_TILES_SHIFT | 3UL << UCPX_ADDR_WINDOW_SHIFT);
}

/** Checks a range. @param context Group. @param rank,address,length Target bytes. @return Nonzero
 * if `rank` exists and its window contains them. */
UCPX_INLINE int ucpx_context_holds(const ucpx_group_context_t *context, unsigned rank,
                                   ucpx_addr_t address, size_t length)
{
    ucpx_window_t window = ucpx_addr_decode(address).window;
    uint64_t end = ucpx_context_offset(context, address) + length;

    return rank < context->ranks && window < UCPX_WINDOW_COUNT && end >= length &&
           end <= context->window_size[window];
}

/** Translates a range. @param context,rank,address,length As for ucpx_context_holds(). @return A
 * local pointer, valid as long as the group, or NULL if the range is invalid or not mapped. */
UCPX_INLINE void *ucpx_context_pointer(const ucpx_group_context_t *context, unsigned rank,
                                       ucpx_addr_t address, size_t length)
{
    char *base = ucpx_context_holds(context, rank, address, length)
                     ? ucpx_context_rank(context, rank)->base[ucpx_addr_decode(address).window]
                     : NULL;

    return base ? base + ucpx_context_offset(context, address) : NULL;
}

/** Checks a comparison. @param cmp Any value. @return Nonzero if it is a ::ucpx_cmp_t. */
UCPX_INLINE int ucpx_cmp_is_valid(ucpx_cmp_t cmp)
{
    return cmp >= UCPX_CMP_LT && cmp <= UCPX_CMP_GE;
}

/** Compares. @param signal,value Operands. @param cmp Operator. @return 1 if true, or else 0. */
UCPX_INLINE int ucpx_compare(uint64_t signal, ucpx_cmp_t cmp, uint64_t value)
{
    return cmp >> ((signal >= value) + (signal > value)) & 1;
}

#endif
