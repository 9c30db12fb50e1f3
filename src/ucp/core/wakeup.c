/* Blocking on a worker. The user waits on the loop's epoll descriptor, or only on the worker's
 * `signal` eventfd if a progress thread waits on the loop. */
#include <ucp/core/lane.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

/* A signal stays pending across progress calls, until ucp_worker_arm reports it. */
static unsigned leave_signal_pending(ucs_fd_handler_t *, uint32_t)
{
    return 0;
}

static int get_wait_fd(const ucp_worker_t *worker)
{
    return worker->signal.events ? worker->loop.epoll_fd : worker->signal.fd;
}

static ucs_status_t add_to_user_epoll(ucp_worker_t *worker, const ucp_worker_params_t *params)
{
    bool is_edge = UCS_FIELD_OR(params, UCP_WORKER_PARAM_FIELD_EVENTS, events, 0) & UCP_WAKEUP_EDGE;
    struct epoll_event event = {
        .events = EPOLLIN | (is_edge ? EPOLLET : 0),
        .data.ptr = UCS_FIELD_OR(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data, nullptr)};

    if (epoll_ctl(params->event_fd, EPOLL_CTL_ADD, get_wait_fd(worker), &event) != 0)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_worker_create: event_fd %d is unusable (%m); give an epoll descriptor",
                        params->event_fd);
    worker->user_epoll_fd = params->event_fd;
    return UCS_OK;
}

ucs_status_t ucp_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params,
                             bool has_progress_thread)
{
    if (!worker->identity.may_sleep)
        return UCS_OK;

    worker->signal = (ucs_fd_handler_t){.ready = leave_signal_pending,
                                        .fd = ucs_fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
    if (worker->signal.fd < 0)
        return ucs_fail_errno("creating a worker's eventfd");

    ucs_status_t status =
        ucs_fd_handler_set(&worker->loop, &worker->signal, has_progress_thread ? 0 : EPOLLIN);
    return status == UCS_OK && (params->field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD)
               ? add_to_user_epoll(worker, params)
               : status;
}

void ucp_wakeup_cleanup(ucp_worker_t *worker)
{
    if (worker->user_epoll_fd >= 0)
        epoll_ctl(worker->user_epoll_fd, EPOLL_CTL_DEL, get_wait_fd(worker), nullptr);
    ucs_fd_handler_close(&worker->loop, &worker->signal);
}

/* A call from another thread can disarm the worker, complete the waiter's request, or leave
 * work that no descriptor signals. The waiting thread must then make progress and arm again. */
void ucp_wakeup_signal_waiter(ucp_worker_t *worker)
{
    if (worker->progress_thread.is_blocked)
        eventfd_write(worker->progress_thread.event_fd, 1);
    worker->progress_thread.is_blocked = false;
    if (worker->armed_by != &worker->progress_thread &&
        (worker->armed_by != __builtin_thread_pointer() || worker->waiter_count > 0))
        eventfd_write(worker->signal.fd, 1);
    worker->armed_by = nullptr;
}

static ucs_status_t check_may_sleep(const ucp_worker_t *worker)
{
    if (worker->identity.may_sleep)
        return UCS_OK;
    return ucs_fail(UCS_ERR_INVALID_PARAM, "the worker's context lacks UCP_FEATURE_WAKEUP");
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd)
{
    if (worker->user_epoll_fd >= 0)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "ucp_worker_get_efd: the worker was created with event_fd %d; wait on that",
                        worker->user_epoll_fd);

    ucs_status_t status = check_may_sleep(worker);
    if (status == UCS_OK)
        *fd = get_wait_fd(worker);
    return status;
}

static ucs_status_t arm_worker(ucp_worker_t *worker, unsigned new_waiter_count)
{
    eventfd_t signal_count;
    ucs_status_t status = check_may_sleep(worker);
    if (status != UCS_OK)
        return status;

    ucp_worker_enter(worker);
    /* While a thread is in ucp_worker_wait, the signal stays pending, and the loop reports it. */
    bool is_signalled =
        worker->waiter_count == 0 && eventfd_read(worker->signal.fd, &signal_count) == 0;
    status = is_signalled || worker->in_progress  ? UCS_ERR_BUSY
             : worker->progress_thread.is_running ? ucp_progress_thread_arm(worker)
                                                  : ucp_worker_arm_loop(worker);
    if (status == UCS_OK) {
        worker->waiter_count += new_waiter_count;
        if (worker->threaded)
            worker->armed_by = __builtin_thread_pointer();
    }
    if (worker->threaded) /* not ucp_worker_unlock: arming must wake no waiter */
        ucs_lock_release(&worker->lock);
    return status;
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker)
{
    return arm_worker(worker, 0);
}

ucs_status_t ucp_worker_wait(ucp_worker_h worker)
{
    ucs_status_t status = arm_worker(worker, 1);
    if (status != UCS_OK)
        return status == UCS_ERR_BUSY ? UCS_OK : status;

    struct pollfd event = {.fd = get_wait_fd(worker), .events = POLLIN};
    if (poll(&event, 1, -1) < 0 && errno != EINTR)
        status = ucs_fail_errno("waiting on a worker");
    ucp_worker_enter(worker);
    worker->waiter_count--;
    ucp_worker_leave(worker);
    return status;
}

ucs_status_t ucp_worker_signal(ucp_worker_h worker)
{
    ucs_status_t status = check_may_sleep(worker);
    if (status == UCS_OK && eventfd_write(worker->signal.fd, 1) != 0 && errno != EAGAIN)
        return ucs_fail_errno("signalling a worker");
    return status;
}

/* The write to the address may need this worker's progress, so the call must not block. */
void ucp_worker_wait_mem(ucp_worker_h, void *)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#elifdef __aarch64__
    __asm__ volatile("yield");
#endif
}
