/** @file
 * The few compiler helpers that the public headers need. */
#ifndef UCS_COMPILER_DEF_H
#define UCS_COMPILER_DEF_H

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

/** The 64-bit word with only bit @a index set. */
#define UCS_BIT(index) (1UL << (index))

/** The 64-bit word with the lowest @a count bits set, for a count of 0 to 64. */
#define UCS_MASK(count) ((count) < 64 ? UCS_BIT((count) % 64) - 1 : ~0UL)

#define UCS_S_PACKED __attribute__((packed))
#define UCS_F_ALWAYS_INLINE __attribute__((always_inline)) inline
#define UCS_F_NOINLINE __attribute__((noinline))
#define UCS_F_PRINTF(format_index, first_arg) \
    __attribute__((format(printf, format_index, first_arg)))

#define ucs_likely(condition) __builtin_expect(!!(condition), 1)
#define ucs_unlikely(condition) __builtin_expect(!!(condition), 0)

#endif
