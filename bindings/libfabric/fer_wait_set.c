/* Progress and blocking waits for completion queues and counters. */
#include "fer_provider.h"

#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr uint64_t SPIN_TIME = 50 * UCS_USEC; /* before a wait blocks */

uint64_t fer_compute_deadline(int timeout_ms)
{
    return timeout_ms < 0 ? UCS_TIME_NEVER : ucs_now() + (uint64_t)timeout_ms * UCS_MSEC;
}

int fer_get_remaining_ms(uint64_t deadline)
{
    uint64_t now = ucs_now();
    return deadline == UCS_TIME_NEVER ? -1
           : deadline <= now          ? 0
                                      : (int)((deadline - now + UCS_MSEC - 1) / UCS_MSEC);
}

static int add_to_epoll(const fer_wait_set_t *wait_set, int fd)
{
    return epoll_ctl(wait_set->epoll_fd, EPOLL_CTL_ADD, fd,
                     &(struct epoll_event){.events = EPOLLIN}) == 0 ||
                   errno == EEXIST
               ? 0
               : -errno;
}

int fer_check_wait_object(enum fi_wait_obj wait_obj)
{
    return wait_obj == FI_WAIT_NONE || wait_obj == FI_WAIT_YIELD || wait_obj == FI_WAIT_UNSPEC ||
                   wait_obj == FI_WAIT_FD
               ? 0
               : fer_fail(FI_ENOSYS, "wait object %d is not supported; use FI_WAIT_FD\n", wait_obj);
}

int fer_wait_set_init(fer_wait_set_t *wait_set, fer_domain_t *domain, enum fi_wait_obj wait_obj)
{
    *wait_set = (fer_wait_set_t){
        .domain = domain, .wait_lock = PTHREAD_MUTEX_INITIALIZER, .epoll_fd = -1, .event_fd = -1};
    int error = fer_check_wait_object(wait_obj);
    if (error)
        return error;

    ucs_lock_init(&wait_set->eps_lock);
    domain->refcount++;
    if (wait_obj == FI_WAIT_NONE || wait_obj == FI_WAIT_YIELD)
        return 0;
    error = (wait_set->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
                    (wait_set->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0
                ? -errno
                : add_to_epoll(wait_set, wait_set->event_fd);
    if (error)
        fer_wait_set_cleanup(wait_set);
    return error;
}

int fer_wait_set_cleanup(fer_wait_set_t *wait_set)
{
    if (wait_set->ep_count > 0)
        return fer_fail(FI_EBUSY,
                        "%zu endpoints are still bound to the queue or counter; close them first\n",
                        wait_set->ep_count);
    if (wait_set->epoll_fd >= 0)
        close(wait_set->epoll_fd);
    if (wait_set->event_fd >= 0)
        close(wait_set->event_fd);
    free(wait_set->eps);
    ucs_lock_cleanup(&wait_set->eps_lock);
    wait_set->domain->refcount--;
    return 0;
}

int fer_report_wait_object(int fd, int command, void *arg)
{
    if (command != FI_GETWAIT && command != FI_GETWAITOBJ)
        return -FI_ENOSYS;
    if (fd < 0)
        return -FI_ENODATA;
    if (command == FI_GETWAIT)
        *(int *)arg = fd;
    else
        *(enum fi_wait_obj *)arg = FI_WAIT_FD;
    return 0;
}

static size_t find_ep_index(const fer_wait_set_t *wait_set, const fer_ep_t *ep)
{
    size_t index = 0;
    while (index < wait_set->ep_count && wait_set->eps[index] != ep)
        index++;
    return index;
}

int fer_wait_set_add(fer_wait_set_t *wait_set, fer_ep_t *ep)
{
    if (find_ep_index(wait_set, ep) < wait_set->ep_count)
        return 0;

    ucs_lock_acquire(&wait_set->eps_lock);
    fer_ep_t **eps = realloc(wait_set->eps, (wait_set->ep_count + 1) * sizeof(fer_ep_t *));
    if (eps) {
        eps[wait_set->ep_count++] = ep;
        wait_set->eps = eps;
    }
    ucs_lock_release(&wait_set->eps_lock);
    return eps ? 0 : -FI_ENOMEM;
}

int fer_wait_set_watch(fer_wait_set_t *wait_set, fer_ep_t *ep)
{
    int fd;

    if (wait_set->epoll_fd < 0)
        return 0;
    ucs_status_t status = ucp_worker_get_efd(ep->worker, &fd);
    if (status != UCS_OK)
        return fer_convert_status(status);
    ucp_worker_signal(ep->worker); /* wakes a blocked thread, which must arm the new worker */
    return add_to_epoll(wait_set, fd);
}

/* Needs no EPOLL_CTL_DEL: closing the worker's descriptor removes it from the epoll set. */
void fer_wait_set_remove(fer_wait_set_t *wait_set, fer_ep_t *ep)
{
    size_t index = find_ep_index(wait_set, ep);

    ucs_lock_acquire(&wait_set->eps_lock);
    if (index < wait_set->ep_count)
        wait_set->eps[index] = wait_set->eps[--wait_set->ep_count];
    ucs_lock_release(&wait_set->eps_lock);
}

static bool for_each_worker(fer_wait_set_t *wait_set, ucs_status_t (*call)(ucp_worker_h))
{
    bool all_succeeded = true;

    ucs_lock_acquire(&wait_set->eps_lock);
    for (size_t i = 0; i < wait_set->ep_count; i++) {
        if (fer_ep_is_enabled(wait_set->eps[i]))
            all_succeeded &= call(wait_set->eps[i]->worker) == UCS_OK;
    }
    ucs_lock_release(&wait_set->eps_lock);
    return all_succeeded;
}

void fer_wait_set_signal(fer_wait_set_t *wait_set)
{
    wait_set->armed = false;
    eventfd_write(wait_set->event_fd, 1);
}

bool fer_wait_set_arm(fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg)
{
    eventfd_t event_count;

    if (wait_set->epoll_fd < 0)
        return false;
    fer_lock_domain(wait_set->domain);
    bool ready = is_ready(arg);
    if (!ready && !wait_set->armed) {
        eventfd_read(wait_set->event_fd, &event_count);
        wait_set->armed = true;
    }
    fer_unlock_domain(wait_set->domain);
    return !ready && for_each_worker(wait_set, ucp_worker_arm);
}

static bool test_predicate(const fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg)
{
    fer_lock_domain(wait_set->domain);
    bool ready = is_ready(arg);
    fer_unlock_domain(wait_set->domain);
    return ready;
}

static struct timespec make_timespec(uint64_t nanoseconds)
{
    return (struct timespec){.tv_sec = (time_t)(nanoseconds / UCS_SEC),
                             .tv_nsec = (long)(nanoseconds % UCS_SEC)};
}

/* Blocks asynchronous signals, so that one that arrives during progress interrupts the next ppoll.
 * A blocked fault would bypass the application's handler and terminate the process. */
static void block_signals(sigset_t *user_mask)
{
    static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    sigset_t mask;

    sigfillset(&mask);
    for (size_t i = 0; i < sizeof(faults) / sizeof(*faults); i++)
        sigdelset(&mask, faults[i]);
    pthread_sigmask(SIG_BLOCK, &mask, user_mask);
}

/* Waits until `fd` is readable, which -1 never is. Returns false if a signal handler ran. */
static bool poll_descriptor(int fd, uint64_t deadline, const sigset_t *user_mask)
{
    struct timespec timeout = make_timespec(deadline - ucs_min(deadline, ucs_now()));

    return ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1,
                 deadline == UCS_TIME_NEVER ? nullptr : &timeout, user_mask) >= 0 ||
           errno != EINTR;
}

/* Waits while *futex equals `value`. Returns false if a signal handler ran, which a condition
 * variable would not report. With a timeout argument, the wait ends even under SA_RESTART. */
static bool wait_on_futex(uint32_t *futex, uint32_t value, uint64_t deadline,
                          const sigset_t *user_mask)
{
    struct timespec timeout = make_timespec(deadline);
    sigset_t wait_mask;

    pthread_sigmask(SIG_SETMASK, user_mask, &wait_mask);
    bool is_interrupted = syscall(SYS_futex, futex, FUTEX_WAIT_BITSET_PRIVATE, value, &timeout,
                                  nullptr, FUTEX_BITSET_MATCH_ANY) < 0 &&
                          errno == EINTR;
    pthread_sigmask(SIG_SETMASK, &wait_mask, nullptr);
    return !is_interrupted;
}

/* Only one thread polls `epoll_fd`, because a second thread's arm call would clear the first
 * thread's event. The other threads test `is_ready` after the polling thread has armed, so any
 * later event wakes that thread, which wakes the others. Returns false if a signal handler ran. */
static bool block_once(fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg,
                       uint64_t deadline, const sigset_t *user_mask)
{
    bool may_continue = true;

    pthread_mutex_lock(&wait_set->wait_lock);
    if (wait_set->has_blocked_thread) {
        uint32_t wakeup_count = wait_set->wakeup_count;
        bool ready = test_predicate(wait_set, is_ready, arg);
        wait_set->has_futex_waiters |= !ready;
        pthread_mutex_unlock(&wait_set->wait_lock);
        return ready || wait_on_futex(&wait_set->wakeup_count, wakeup_count, deadline, user_mask);
    }
    if (fer_wait_set_arm(wait_set, is_ready, arg)) {
        wait_set->has_blocked_thread = true;
        pthread_mutex_unlock(&wait_set->wait_lock);
        may_continue = poll_descriptor(wait_set->epoll_fd, deadline, user_mask);
        pthread_mutex_lock(&wait_set->wait_lock);
        wait_set->wakeup_count++;
        if (wait_set->has_futex_waiters)
            syscall(SYS_futex, &wait_set->wakeup_count, FUTEX_WAKE_PRIVATE, INT_MAX);
        wait_set->has_blocked_thread = wait_set->has_futex_waiters = false;
    }
    pthread_mutex_unlock(&wait_set->wait_lock);
    return may_continue;
}

/* Makes progress until `is_ready` returns true, for at most SPIN_TIME. ucp_worker_progress yields
 * the CPU when idle. */
static bool spin_until_ready(fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg,
                             uint64_t deadline)
{
    uint64_t spin_deadline = ucs_min(deadline, ucs_now() + SPIN_TIME);

    do {
        fer_wait_set_progress(wait_set);
        if (test_predicate(wait_set, is_ready, arg))
            return true;
    } while (ucs_now() < spin_deadline);
    return false;
}

bool fer_wait_set_wait(fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg,
                       uint64_t deadline)
{
    bool ready = spin_until_ready(wait_set, is_ready, arg, deadline);
    bool can_block = wait_set->epoll_fd >= 0;
    sigset_t user_mask;

    if (ready || ucs_now() >= deadline)
        return ready;
    block_signals(&user_mask);
    wait_set->domain->waiter_count += can_block;
    /* A ppoll that finds `epoll_fd` readable delivers no signal, so each iteration first calls
     * ppoll with no descriptor. */
    while (!ready && ucs_now() < deadline && poll_descriptor(-1, 0, &user_mask) &&
           (!can_block || block_once(wait_set, is_ready, arg, deadline, &user_mask)))
        ready = spin_until_ready(wait_set, is_ready, arg, can_block ? 0 : deadline);

    /* A thread blocked on another queue of these endpoints may depend on this thread having armed
     * their workers, so wake that thread to arm them again. */
    if (can_block && --wait_set->domain->waiter_count > 0)
        for_each_worker(wait_set, ucp_worker_signal);
    pthread_sigmask(SIG_SETMASK, &user_mask, nullptr);
    return ready;
}
