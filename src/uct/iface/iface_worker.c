/* Workers: progress, and arming for events. */
#include <ucs/arch/atomic.h>
#include <ucs/debug/log.h>
#include <uct/iface/iface_ep.h>

#include <stdlib.h>

/* The longest waits of an armed interface whose peers do not wake it: see uct_iface_event_arm. */
constexpr uint64_t RECV_POLL_INTERVAL = 50 * UCS_MSEC;
constexpr uint64_t SEND_POLL_INTERVAL = UCS_MSEC;

static UCS_F_NOINLINE void yield_cpu(uct_base_iface_t *iface)
{
    iface->loop.yield_due = false;
    if (iface->worker->is_shared)
        iface->worker->yield_due = true;
    else
        ucs_loop_yield();
}

static UCS_F_ALWAYS_INLINE unsigned progress_iface(uct_iface_h super)
{
    uct_base_iface_t *iface = uct_get_base_iface(super);

    if (ucs_unlikely(iface->in_progress))
        return 0;

    iface->in_progress = true;
    unsigned work_count = ucs_loop_progress(&iface->loop);
    if (ucs_unlikely(!ucs_list_is_empty(&iface->scheduled_eps)))
        work_count += uct_iface_progress_eps(iface);
    iface->in_progress = false;
    if (ucs_unlikely(iface->loop.yield_due) && !work_count)
        yield_cpu(iface);
    return work_count;
}

/* An interface that is disabled during the pass keeps its `next`, so the pass continues. The loads
 * pair with the release stores in change_progress_flags. */
static unsigned progress_all(void *arg)
{
    uct_base_worker_t *worker = arg;
    unsigned work_count = 0;

    for (ucs_list_t *link = ucs_load_acquire(&worker->enabled_ifaces.next);
         link != &worker->enabled_ifaces; link = ucs_load_acquire(&link->next))
        work_count += progress_iface(&ucs_container_of(link, uct_base_iface_t, worker_link)->super);
    return work_count;
}

/* Progresses `iface`, or all enabled interfaces of `worker` if `iface` is nullptr. */
static unsigned progress_locked(uct_base_worker_t *worker, uct_iface_h iface)
{
    ucs_lock_yield_to_waiters(&worker->lock);
    ucs_lock_acquire(&worker->lock);
    unsigned work_count = iface ? progress_iface(iface) : progress_all(worker);
    bool yield_due = worker->yield_due;
    worker->yield_due = false;
    ucs_lock_release(&worker->lock);
    if (yield_due)
        ucs_loop_yield();
    return work_count;
}

static unsigned progress_iface_locked(uct_iface_h iface)
{
    return progress_locked(uct_get_base_iface(iface)->worker, iface);
}

static unsigned progress_all_locked(void *worker)
{
    return progress_locked(worker, nullptr);
}

/* Safe while another thread is in progress_all, as UCT_PROGRESS_THREAD_SAFE requires in each thread
 * mode. The lock serializes writers, and the release stores pair with the loads in progress_all. */
static void change_progress_flags(uct_base_iface_t *iface, unsigned added, unsigned removed)
{
    ucs_list_t *head = &iface->worker->enabled_ifaces, *link = &iface->worker_link;

    ucs_lock_acquire(&iface->worker->lock);
    unsigned flags = (iface->progress_flags | added) & ~removed;
    if (flags && !iface->progress_flags) {
        link->prev = head->prev;
        head->prev = link;
        ucs_store_release(&link->next, head);
        ucs_store_release(&link->prev->next, link);
    } else if (!flags && iface->progress_flags) {
        link->next->prev = link->prev;
        ucs_store_release(&link->prev->next, link->next);
    }
    iface->progress_flags = flags;
    ucs_lock_release(&iface->worker->lock);
}

static void enable_progress(uct_iface_h iface, unsigned flags)
{
    change_progress_flags(uct_get_base_iface(iface),
                          flags & (UCT_PROGRESS_SEND | UCT_PROGRESS_RECV), 0);
}

static void disable_progress(uct_iface_h iface, unsigned flags)
{
    change_progress_flags(uct_get_base_iface(iface), 0, flags);
}

void uct_progress_fill_ops(uct_iface_ops_t *ops, bool is_shared)
{
    ops->iface_progress = is_shared ? progress_iface_locked : progress_iface;
    ops->iface_progress_enable = enable_progress;
    ops->iface_progress_disable = disable_progress;
}

ucs_status_t uct_worker_create(ucs_async_context_t *, ucs_thread_mode_t thread_mode,
                               uct_worker_h *worker_p)
{
    if ((unsigned)thread_mode >= UCS_THREAD_MODE_LAST)
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "uct_worker_create: thread_mode %u is unknown; use a UCS_THREAD_MODE_ value",
            thread_mode);

    uct_base_worker_t *worker = calloc(1, sizeof(*worker));
    if (!worker)
        return ucs_fail_errno("creating a worker");
    worker->is_shared = thread_mode == UCS_THREAD_MODE_MULTI;
    worker->super.progress_q.fast_elems[0] = (ucs_callbackq_elem_t){
        .cb = worker->is_shared ? progress_all_locked : progress_all, .arg = worker};
    ucs_lock_init(&worker->lock);
    ucs_list_init(&worker->enabled_ifaces);
    *worker_p = &worker->super;
    return UCS_OK;
}

void uct_worker_destroy(uct_worker_h worker)
{
    ucs_lock_cleanup(&ucs_container_of(worker, uct_base_worker_t, super)->lock);
    free(worker);
}

/* Wakeups cost a sender one fence for each message, so peers send them only with may_sleep. */
ucs_status_t uct_iface_event_fd_get(uct_iface_h iface, int *fd_p)
{
    UCT_LOCK_WORKER(iface);
    uct_base_iface_t *base = uct_get_base_iface(iface);

    if (!base->is_published)
        base->tl_iface->params.self.may_sleep = true;
    *fd_p = base->loop.epoll_fd;
    return UCS_OK;
}

static unsigned on_poll_timer(ucs_timer_t *)
{
    return 0;
}

ucs_status_t uct_iface_event_arm(uct_iface_h iface, unsigned events)
{
    UCT_LOCK_WORKER(iface);
    uct_base_iface_t *base = uct_get_base_iface(iface);

    if (base->has_new_work && !ucs_list_is_empty(&base->scheduled_eps))
        return UCS_ERR_BUSY;
    /* Without may_sleep, a local peer can miss that the interface is armed, so a timer polls. */
    if (base->tl_iface->tl->reach == UCT_REACH_HOST && !base->tl_iface->params.self.may_sleep) {
        bool needs_credit =
            (events & UCT_EVENT_SEND_COMP) || !ucs_list_is_empty(&base->scheduled_eps);
        base->poll_timer.expired = on_poll_timer;
        ucs_timer_start(&base->loop, &base->poll_timer,
                        needs_credit ? SEND_POLL_INTERVAL : RECV_POLL_INTERVAL);
    }
    return ucs_loop_arm(&base->loop);
}
