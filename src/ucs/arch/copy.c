#include <ucs/arch/copy_profile.h>

static const ucs_copy_profile_t generic_profile = {};

const ucs_copy_profile_t *ucs_copy_profile = &generic_profile;

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

constexpr size_t STEP = 2 * UCS_CACHE_LINE;
constexpr size_t STREAM_COUNT = 3;

/* When one Zen 3 core fills a buffer with `rep movsb` and another empties it with the same
 * instruction, both run at a third of the speed of a vector loop. */
static const ucs_copy_profile_t zen3_profile = {.use_vector_loops = true,
                                                .max_vector_length = 256UL * UCS_KIB,
                                                .l2_cache_size = 512UL * UCS_KIB};

__attribute__((constructor)) static void select_copy_profile(void)
{
    __builtin_cpu_init();
    if (__builtin_cpu_is("znver3") && __builtin_cpu_supports("avx2"))
        ucs_copy_profile = &zen3_profile;
}

/* The distances are measured: some others, such as 6 KiB for a buffer, cost more than they gain. */
static UCS_F_ALWAYS_INLINE void prefetch_target(const char *target, ucs_copy_mode_t mode)
{
    size_t distance = mode == UCS_COPY_TO_RING ? 3 * UCS_KIB : UCS_COPY_AHEAD;

    if (mode != UCS_COPY_TO_RING && mode != UCS_COPY_TO_BUFFER)
        return;
    if (mode == UCS_COPY_TO_RING) /* a read prefetch is faster for a line in no other cache */
        ucs_prefetch_range(target + 6 * UCS_KIB, STEP);
    ucs_prefetch_to_write(target + distance);
    ucs_prefetch_to_write(target + distance + UCS_CACHE_LINE);
}

static AVX2 UCS_F_ALWAYS_INLINE void copy_line(char *target, const char *source,
                                               ucs_copy_mode_t mode)
{
#pragma GCC unroll 2
    for (size_t offset = 0; offset < UCS_CACHE_LINE; offset += sizeof(__m256i)) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)(source + offset));
        if (mode == UCS_COPY_NON_TEMPORAL)
            _mm256_stream_si256((__m256i *)(target + offset), bytes);
        else
            _mm256_store_si256((__m256i *)(target + offset), bytes);
    }
}

/* Interleaves STREAM_COUNT sequential streams, each of which the CPU prefetches separately. Returns
 * the number of bytes copied. */
static AVX2 UCS_F_ALWAYS_INLINE size_t copy_interleaved(char *target, const char *source,
                                                        size_t length)
{
    size_t stream_length = ucs_align_down(length / STREAM_COUNT, UCS_CACHE_LINE);

    for (size_t offset = 0; offset < stream_length; offset += UCS_CACHE_LINE) {
#pragma GCC unroll 4
        for (size_t i = 0; i < STREAM_COUNT; i++)
            copy_line(target + i * stream_length + offset, source + i * stream_length + offset,
                      UCS_COPY_PLAIN);
    }
    return STREAM_COUNT * stream_length;
}

/* The unaligned head and tail are copied separately, so that the loop writes whole cache lines. */
static AVX2 UCS_F_ALWAYS_INLINE void copy_lines(char *target, const char *source, size_t length,
                                                ucs_copy_mode_t mode)
{
    size_t offset = -(uintptr_t)target % UCS_CACHE_LINE;

    ucs_copy_fragment(target, source, offset);
    if (mode == UCS_COPY_UNCACHED)
        offset += copy_interleaved(target + offset, source + offset, length - offset);
    for (; offset + STEP <= length; offset += STEP) {
        prefetch_target(target + offset, mode);
        copy_line(target + offset, source + offset, mode);
        copy_line(target + offset + UCS_CACHE_LINE, source + offset + UCS_CACHE_LINE, mode);
    }
    ucs_copy_fragment(target + offset, source + offset, length - offset);
    if (mode == UCS_COPY_NON_TEMPORAL)
        _mm_sfence(); /* orders non-temporal stores before the release store that publishes them */
}

/* Specialises copy_lines for each `mode`. */
static AVX2 void copy_by_vector(void *target, const void *source, size_t length,
                                ucs_copy_mode_t mode)
{
    switch (mode) {
    case UCS_COPY_PLAIN:
        copy_lines(target, source, length, UCS_COPY_PLAIN);
        break;
    case UCS_COPY_UNCACHED:
        copy_lines(target, source, length, UCS_COPY_UNCACHED);
        break;
    case UCS_COPY_TO_RING:
        copy_lines(target, source, length, UCS_COPY_TO_RING);
        break;
    case UCS_COPY_TO_BUFFER:
        copy_lines(target, source, length, UCS_COPY_TO_BUFFER);
        break;
    case UCS_COPY_NON_TEMPORAL:
        copy_lines(target, source, length, UCS_COPY_NON_TEMPORAL);
        break;
    }
}

#endif

void ucs_copy_long(void *target, const void *source, size_t length,
                   [[maybe_unused]] ucs_copy_mode_t mode)
{
#ifdef __x86_64__
    if (length <= ucs_copy_profile->max_vector_length) {
        copy_by_vector(target, source, length, mode);
        return;
    }
#endif
    memcpy(target, source, length);
}

void ucs_copy_bulk(void *target, const void *source, size_t length)
{
    ucs_copy_long(target, source, length, UCS_COPY_PLAIN);
}

/* A vector loop waits for each line of the target, just as short stores do. */
bool ucs_copy_should_gather(void)
{
    return !ucs_copy_profile->use_vector_loops;
}

void ucs_copy_in_blocks(char *target, const char *source, size_t length, bool backwards)
{
    constexpr size_t BLOCK = 64 * UCS_KIB;

    while (ucs_copy_profile->use_vector_loops && length >= BLOCK + UCS_COPY_LONG) {
        length -= BLOCK;
        if (backwards) {
            ucs_copy_long(target + length, source + length, BLOCK, UCS_COPY_UNCACHED);
        } else {
            ucs_copy_long(target, source, BLOCK, UCS_COPY_UNCACHED);
            target += BLOCK;
            source += BLOCK;
        }
    }
    memcpy(target, source, length);
}
