#include <ucs/sys/lock.h>
#include <ucs/time/time.h>

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

static long call_membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0);
}

void ucs_lock_init(ucs_lock_t *lock)
{
    long commands = call_membarrier(MEMBARRIER_CMD_QUERY);
    void *self = commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED)
                     ? __builtin_thread_pointer()
                     : nullptr;
    *lock = (ucs_lock_t){.active_bias_owner = self,
                         .bias_owner = self,
                         .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
}

void ucs_lock_cleanup(ucs_lock_t *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

static bool is_held_by_bias(const ucs_lock_t *lock, void *self)
{
    return lock->bias_owner == self && lock->biased_depth > 0;
}

/* The barrier pairs with the signal fence in ucs_lock_try_biased: afterwards the bias owner either
 * shows in `biased_depth` or sees that the bias is revoked. */
static void revoke_bias(ucs_lock_t *lock)
{
    call_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    ucs_store_relaxed(&lock->active_bias_owner, nullptr);
    call_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    while (ucs_load_acquire(&lock->biased_depth) > 0)
        sched_yield();
}

static void set_holder(ucs_lock_t *lock, void *self)
{
    if (ucs_load_relaxed(&lock->active_bias_owner))
        revoke_bias(lock);
    ucs_store_relaxed(&lock->holder, self);
}

void ucs_lock_acquire_shared(ucs_lock_t *lock)
{
    void *self = __builtin_thread_pointer();

    if (is_held_by_bias(lock, self)) {
        ucs_store_relaxed(&lock->biased_depth, lock->biased_depth + 1);
        return;
    }
    if (ucs_load_relaxed(&lock->holder) != self) {
        if (pthread_mutex_trylock(&lock->mutex) != 0) {
            ucs_fetch_add(&lock->waiters, 1);
            pthread_mutex_lock(&lock->mutex);
            ucs_fetch_add(&lock->waiters, -1);
        }
        set_holder(lock, self);
    }
    lock->depth++;
}

bool ucs_lock_acquire_with_timeout(ucs_lock_t *lock, uint64_t timeout)
{
    void *self = __builtin_thread_pointer();

    if (is_held_by_bias(lock, self) || ucs_load_relaxed(&lock->holder) == self) {
        ucs_lock_acquire_shared(lock);
        return true;
    }
    for (uint64_t start = ucs_now(); pthread_mutex_trylock(&lock->mutex) != 0; sched_yield()) {
        if (ucs_now() - start > timeout)
            return false;
    }
    set_holder(lock, self);
    lock->depth++;
    return true;
}

void ucs_lock_release_shared(ucs_lock_t *lock)
{
    if (--lock->depth == 0) {
        ucs_store_relaxed(&lock->holder, nullptr);
        pthread_mutex_unlock(&lock->mutex);
    }
}

void ucs_lock_yield_to_waiters(ucs_lock_t *lock)
{
    constexpr int MAX_YIELDS = 8; /* so that a stream of waiters cannot starve the caller */
    void *self = __builtin_thread_pointer();

    if (ucs_load_relaxed(&lock->holder) == self || is_held_by_bias(lock, self))
        return;
    for (int i = 0; i < MAX_YIELDS && ucs_load_relaxed(&lock->waiters) > 0; i++)
        sched_yield();
}
