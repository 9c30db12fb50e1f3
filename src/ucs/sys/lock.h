/* A re-entrant lock that needs no atomic operation while only one thread uses it.
 *
 * Many programs request full thread safety and then call from one thread, so the lock is biased to
 * the creating thread. The first other thread revokes the bias permanently, with a membarrier call
 * that stands for the fence that the bias owner omits. */
#pragma once

#include <ucs/arch/atomic.h>

#include <pthread.h>

typedef struct {
    void *active_bias_owner; /* `bias_owner`, or nullptr once the bias is revoked */
    void *bias_owner;        /* the creating thread */
    unsigned biased_depth;   /* the recursion depth of `bias_owner` without the mutex */
    unsigned depth;          /* the recursion depth of `holder` with the mutex */
    void *holder;
    unsigned waiters;
    pthread_mutex_t mutex;
} ucs_lock_t;

void ucs_lock_init(ucs_lock_t *lock);
void ucs_lock_cleanup(ucs_lock_t *lock);
void ucs_lock_acquire_shared(ucs_lock_t *lock);
void ucs_lock_release_shared(ucs_lock_t *lock);

/* As ucs_lock_acquire, but returns false if another thread holds the mutex for `timeout` ns. */
bool ucs_lock_acquire_with_timeout(ucs_lock_t *lock, uint64_t timeout);

/* Lets waiting threads acquire `lock` first. For a thread that acquires it in a loop. */
void ucs_lock_yield_to_waiters(ucs_lock_t *lock);

/* Acquires `lock` if it is biased to this thread. Either release call undoes that. */
static inline bool ucs_lock_try_biased(ucs_lock_t *lock)
{
    void *self = __builtin_thread_pointer();
    if (ucs_unlikely(ucs_load_relaxed(&lock->active_bias_owner) != self))
        return false;

    unsigned depth = lock->biased_depth;
    ucs_store_relaxed(&lock->biased_depth, depth + 1);
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with the membarrier in revoke_bias */
    if (ucs_likely(ucs_load_relaxed(&lock->active_bias_owner) == self))
        return true;
    ucs_store_release(&lock->biased_depth, depth);
    return false;
}

static inline void ucs_lock_release_biased(ucs_lock_t *lock)
{
    ucs_store_release(&lock->biased_depth,
                      lock->biased_depth - 1); /* pairs with the acquire in revoke_bias */
}

static inline void ucs_lock_acquire(ucs_lock_t *lock)
{
    if (!ucs_lock_try_biased(lock))
        ucs_lock_acquire_shared(lock);
}

static inline void ucs_lock_release(ucs_lock_t *lock)
{
    if (ucs_likely(lock->depth == 0))
        ucs_lock_release_biased(lock);
    else
        ucs_lock_release_shared(lock);
}
