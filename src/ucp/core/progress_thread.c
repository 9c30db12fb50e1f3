/* The thread of UCPX_WORKER_FLAG_AUTO_PROGRESS, which waits on the worker's loop. */
#include <ucp/core/lane.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>

/* The next fragment of a transfer usually arrives sooner than a blocked thread can wake. */
constexpr uint64_t SPIN_TIME = 30 * UCS_USEC;

/* While the user makes progress calls, the thread leaves the lock free, and only checks
 * worker->has_user_progress at this interval. */
constexpr int POLL_INTERVAL_MSEC = 1;

static void wait_for_event(const ucp_worker_t *worker, bool is_armed)
{
    struct pollfd events[] = {{.fd = worker->progress_thread.event_fd, .events = POLLIN},
                              {.fd = worker->loop.epoll_fd, .events = POLLIN}};
    eventfd_t event_count;

    if (poll(events, is_armed ? 2 : 1, is_armed ? -1 : POLL_INTERVAL_MSEC) > 0 && events[0].revents)
        eventfd_read(events[0].fd, &event_count);
}

/* Returns whether there was work. With no work and `may_block`, tries to arm the loop. */
static bool progress_or_arm(ucp_worker_t *worker, bool may_block, bool *is_armed)
{
    auto thread = &worker->progress_thread;

    ucs_lock_yield_to_waiters(&worker->lock);
    ucp_worker_lock(worker);
    thread->is_blocked = *is_armed = false;
    if (ucp_worker_progress_locked(worker)) {
        thread->has_progressed = true;
        ucp_worker_unlock(worker);
        return true;
    }
    if (may_block && ucp_worker_arm_loop(worker) == UCS_OK) {
        thread->is_blocked = *is_armed = true;
        if (!worker->armed_by)
            worker->armed_by = thread;
    }
    ucs_lock_release(&worker->lock); /* not ucp_worker_unlock: no waiter has anything to do */
    return false;
}

static void *run_progress_loop(void *arg)
{
    ucp_worker_t *worker = arg;
    uint64_t last_work_time = 0;
    bool is_armed;

    while (!ucs_load_relaxed(&worker->progress_thread.stop_requested)) {
        if (ucs_exchange(&worker->has_user_progress, false))
            wait_for_event(worker, false);
        else if (progress_or_arm(worker, ucs_now() - last_work_time >= SPIN_TIME, &is_armed))
            last_work_time = ucs_now();
        else if (is_armed)
            wait_for_event(worker, true);
        else
            sched_yield();
    }
    return nullptr;
}

ucs_status_t ucp_progress_thread_start(ucp_worker_t *worker)
{
    auto thread = &worker->progress_thread;
    sigset_t all_signals, saved_signals;

    if ((thread->event_fd = ucs_fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) < 0)
        return ucs_fail_errno("starting a progress thread");
    worker->loop.lock = &worker->lock;
    thread->is_running = true;
    sigfillset(&all_signals); /* the application's signals are not for this thread */
    pthread_sigmask(SIG_SETMASK, &all_signals, &saved_signals);
    int error = pthread_create(&thread->pthread, nullptr, run_progress_loop, worker);
    pthread_sigmask(SIG_SETMASK, &saved_signals, nullptr);
    if (error) {
        thread->is_running = false;
        ucs_fd_close(thread->event_fd);
        errno = error;
        return ucs_fail_errno("starting a progress thread");
    }
    pthread_setname_np(thread->pthread, "ferrule-auto");
    return UCS_OK;
}

void ucp_progress_thread_stop(ucp_worker_t *worker)
{
    auto thread = &worker->progress_thread;

    if (!thread->is_running)
        return;
    ucs_store_relaxed(&thread->stop_requested, true);
    eventfd_write(thread->event_fd, 1);
    pthread_join(thread->pthread, nullptr);
    ucs_fd_close(thread->event_fd);
    thread->is_running = thread->is_blocked = false;
    worker->armed_by = nullptr;
}

ucs_status_t ucp_progress_thread_arm(ucp_worker_t *worker)
{
    auto thread = &worker->progress_thread;

    if (thread->has_progressed) {
        thread->has_progressed = false;
        return UCS_ERR_BUSY;
    }
    ucs_store_relaxed(&worker->has_user_progress, false);
    if (!thread->is_blocked)
        eventfd_write(thread->event_fd, 1);
    return UCS_OK;
}
