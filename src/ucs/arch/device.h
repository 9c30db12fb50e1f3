/** @file
 * Internal to ucpx_device.h: atomics, fences and copies for CUDA and HIP kernels and the host. Each
 * has system scope, which covers CPUs, GPUs and NICs. CUDA needs sm_60 or later. */
#ifndef UCS_DEVICE_H_
#define UCS_DEVICE_H_

#include <stddef.h>
#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define UCS_DEVICE_FUNCTION static inline __attribute__((host)) __attribute__((device))
#else
#define UCS_DEVICE_FUNCTION static inline
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define UCS_ON_GPU 1
#else
#define UCS_ON_GPU 0
#include <sched.h>
#endif

/** Orders this thread's earlier accesses before its later ones, including MMIO. */
UCS_DEVICE_FUNCTION void ucs_device_fence(void)
{
#ifdef __CUDA_ARCH__
    __threadfence_system();
#elif !UCS_ON_GPU && defined(__x86_64__)
    __asm__ volatile("mfence" ::: "memory");
#elif !UCS_ON_GPU && defined(__aarch64__)
    __asm__ volatile("dsb sy" ::: "memory");
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

/** Loads `*word` with acquire order; pairs with the release in each of the next three. */
UCS_DEVICE_FUNCTION uint64_t ucs_device_load(const uint64_t *word)
{
#ifdef __CUDA_ARCH__
    uint64_t value = *(const volatile uint64_t *)word;
    ucs_device_fence();
    return value;
#else
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
#endif
}

UCS_DEVICE_FUNCTION void ucs_device_store(uint64_t *word, uint64_t value)
{
#ifdef __CUDA_ARCH__
    ucs_device_fence();
    *(volatile uint64_t *)word = value;
#else
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
#endif
}

/** This and the next function return the old value of `*word`. */
UCS_DEVICE_FUNCTION uint64_t ucs_device_add(uint64_t *word, uint64_t value)
{
#ifdef __CUDA_ARCH__
    ucs_device_fence();
    uint64_t old = atomicAdd_system((unsigned long long *)word, value);
    ucs_device_fence();
    return old;
#else
    return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST);
#endif
}

UCS_DEVICE_FUNCTION uint64_t ucs_device_compare_swap(uint64_t *word, uint64_t compare,
                                                     uint64_t value)
{
#ifdef __CUDA_ARCH__
    ucs_device_fence();
    compare = atomicCAS_system((unsigned long long *)word, compare, value);
    ucs_device_fence();
#else
    __atomic_compare_exchange_n(word, &compare, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
#endif
    return compare;
}

/** Yields the CPU on every 256th `iteration` of a spin loop on the host. */
UCS_DEVICE_FUNCTION void ucs_device_relax(unsigned iteration)
{
#if UCS_ON_GPU
    (void)iteration;
#else
    if (iteration % 256 == 255)
        sched_yield();
#endif
}

typedef struct __attribute__((aligned(16), may_alias)) {
    uint64_t words[2];
} ucs_device_u128_t;

typedef uint32_t __attribute__((may_alias)) ucs_device_u32_t;

/** Copies the part of thread `thread` of `threads`, interleaved so that GPU accesses coalesce. */
UCS_DEVICE_FUNCTION void ucs_device_copy(void *target, const void *source, size_t length,
                                         unsigned thread, unsigned threads)
{
    uintptr_t both = (uintptr_t)target | (uintptr_t)source;
    size_t done = 0;

    if (!UCS_ON_GPU && threads == 1 && length > 0) {
        __builtin_memcpy(target, source, done = length);
    } else if (both % sizeof(ucs_device_u128_t) == 0) {
        done = length - length % sizeof(ucs_device_u128_t);
        for (size_t i = thread; i < done / sizeof(ucs_device_u128_t); i += threads)
            ((ucs_device_u128_t *)target)[i] = ((const ucs_device_u128_t *)source)[i];
    } else if (both % sizeof(ucs_device_u32_t) == 0) {
        done = length - length % sizeof(ucs_device_u32_t);
        for (size_t i = thread; i < done / sizeof(ucs_device_u32_t); i += threads)
            ((ucs_device_u32_t *)target)[i] = ((const ucs_device_u32_t *)source)[i];
    }
    for (size_t i = done + thread; i < length; i += threads)
        ((char *)target)[i] = ((const char *)source)[i];
}

#endif
