/* Atomic access to plain words, which may lie in memory that other processes share. */
#pragma once

#include <ucs/sys/base.h>

#define ucs_load_relaxed(word) __atomic_load_n(word, __ATOMIC_RELAXED)
#define ucs_load_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define ucs_store_relaxed(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)
#define ucs_store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define ucs_exchange(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
#define ucs_fetch_add(word, value) __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST)

/* Orders earlier stores before later loads, which acquire and release do not. */
#define ucs_full_fence() UCS_FENCE(__ATOMIC_SEQ_CST)
#define ucs_acquire_fence() UCS_FENCE(__ATOMIC_ACQUIRE)
#define ucs_release_fence() UCS_FENCE(__ATOMIC_RELEASE)

#ifdef __SANITIZE_THREAD__
#define UCS_FENCE(order) __sync_synchronize() /* the only form that ThreadSanitizer accepts */
#else
#define UCS_FENCE(order) __atomic_thread_fence(order)
#endif

/* Stores `value` if it exceeds `*word`. Returns whether this call stored it. */
static inline bool ucs_atomic_store_max(uint64_t *word, uint64_t value)
{
    uint64_t current = ucs_load_relaxed(word);
    while (current < value) {
        if (__atomic_compare_exchange_n(word, &current, value, true, __ATOMIC_SEQ_CST,
                                        __ATOMIC_RELAXED))
            return true;
    }
    return false;
}

/* In the order of uct_atomic_op_t. */
typedef enum : unsigned {
    UCS_ATOMIC_ADD,
    UCS_ATOMIC_AND,
    UCS_ATOMIC_OR,
    UCS_ATOMIC_XOR,
    UCS_ATOMIC_SWAP,
    UCS_ATOMIC_CSWAP,
    UCS_ATOMIC_OP_COUNT
} ucs_atomic_op_t;

#define UCS_ATOMIC_OF_WIDTH(builtin, word, width, ...)                      \
    ((width) == sizeof(uint64_t) ? builtin((uint64_t *)(word), __VA_ARGS__) \
                                 : builtin((uint32_t *)(word), __VA_ARGS__))

/* Applies an operation to an aligned word of 4 or 8 bytes and returns its old value. A
 * compare-and-swap stores `operand` if the word equals `compare`. */
static UCS_F_ALWAYS_INLINE uint64_t ucs_atomic_apply(ucs_atomic_op_t op, void *word, size_t width,
                                                     uint64_t operand, uint64_t compare)
{
    if (ucs_likely(op == UCS_ATOMIC_ADD))
        return UCS_ATOMIC_OF_WIDTH(__atomic_fetch_add, word, width, operand, __ATOMIC_SEQ_CST);
    if (op == UCS_ATOMIC_CSWAP)
        return UCS_ATOMIC_OF_WIDTH(__sync_val_compare_and_swap, word, width, compare, operand);
    if (op == UCS_ATOMIC_SWAP)
        return UCS_ATOMIC_OF_WIDTH(__atomic_exchange_n, word, width, operand, __ATOMIC_SEQ_CST);
    if (op == UCS_ATOMIC_AND)
        return UCS_ATOMIC_OF_WIDTH(__atomic_fetch_and, word, width, operand, __ATOMIC_SEQ_CST);
    if (op == UCS_ATOMIC_OR)
        return UCS_ATOMIC_OF_WIDTH(__atomic_fetch_or, word, width, operand, __ATOMIC_SEQ_CST);
    return UCS_ATOMIC_OF_WIDTH(__atomic_fetch_xor, word, width, operand, __ATOMIC_SEQ_CST);
}

/* An operand or a result of 4 or 8 bytes, at any alignment. */
static inline uint64_t ucs_word_read(const void *source, size_t width)
{
    uint64_t wide;
    uint32_t narrow;

    if (width == sizeof(wide)) {
        memcpy(&wide, source, sizeof(wide));
        return wide;
    }
    memcpy(&narrow, source, sizeof(narrow));
    return narrow;
}

static inline void ucs_word_write(void *target, size_t width, uint64_t value)
{
    uint32_t narrow = (uint32_t)value;

    if (width == sizeof(value))
        memcpy(target, &value, sizeof(value));
    else
        memcpy(target, &narrow, sizeof(narrow));
}
