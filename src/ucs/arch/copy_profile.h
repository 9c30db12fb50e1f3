/* Copy tuning for each CPU family. Only ucs/arch and uct/sm include this header. */
#pragma once

#include <ucs/arch/copy.h>

constexpr size_t UCS_COPY_AHEAD = 8 * UCS_KIB;  /* the longest prefetch distance */
constexpr size_t UCS_COPY_CACHED = 2 * UCS_MIB; /* a longer buffer is assumed to be uncached */

typedef struct {
    /* Long copies use AVX2 loops, because `rep movsb` is slow on lines from another core. */
    bool use_vector_loops;
    size_t max_vector_length; /* a longer copy uses memcpy */
    size_t l2_cache_size;     /* per core; set only with use_vector_loops */
} ucs_copy_profile_t;

/* The profile of this CPU, selected at load time. */
extern UCS_HIDDEN const ucs_copy_profile_t *ucs_copy_profile;

/* Hardware prefetching stops at each page boundary, so TO_RING and TO_BUFFER prefetch the target up
 * to UCS_COPY_AHEAD bytes ahead, also beyond `length`. */
typedef enum : unsigned {
    UCS_COPY_PLAIN,
    UCS_COPY_UNCACHED,  /* the source or the target is in no cache */
    UCS_COPY_TO_RING,   /* the target has left its reader's L2 cache; else half as fast as PLAIN */
    UCS_COPY_TO_BUFFER, /* the target is private, and continues beyond `length` */
    UCS_COPY_NON_TEMPORAL /* non-temporal stores, for a reader that shares no cache with the writer
                           */
} ucs_copy_mode_t;

/* For UCS_COPY_LONG bytes or more. Without use_vector_loops it is memcpy. */
void ucs_copy_long(void *target, const void *source, size_t length, ucs_copy_mode_t mode);
