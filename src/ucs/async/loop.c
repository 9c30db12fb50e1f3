#include <ucs/async/loop.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>

#include <sched.h>
#include <sys/timerfd.h>
#include <unistd.h>

constexpr uint64_t FD_POLL_INTERVAL = UCS_MSEC;
constexpr uint64_t BOOST_DURATION = UCS_MSEC;

/* The spin time before a yield doubles while yields return at once, and shrinks when another task
 * runs, since that task may be the peer. After a long yield it is 1/YIELD_COST_SHARE of the time
 * lost, so that yielding to a compute-bound task stays rare. */
constexpr uint64_t INITIAL_SPIN_TIME = 10 * UCS_USEC;
constexpr uint64_t MIN_SPIN_TIME = UCS_USEC;
constexpr uint64_t MAX_SPIN_TIME = 200 * UCS_USEC;
constexpr uint64_t CONTENDED_YIELD_NS = 1500;
constexpr uint64_t YIELD_COST_SHARE = 64;

/* A clock reading costs more than an idle call, so a tight loop reads it every `stride` calls. */
constexpr uint64_t TIGHT_LOOP = 50 * UCS_USEC;
constexpr int MAX_STRIDE = 64;
constexpr int MAX_EVENTS = 64;

/* A thread may poll several loops, and yields only when all of them are idle. */
static thread_local struct {
    uint64_t idle_since, spin_time;
    unsigned yields;
} thread = {.spin_time = INITIAL_SPIN_TIME};

static unsigned on_timer_fd_readable(ucs_fd_handler_t *handler, uint32_t)
{
    uint64_t expirations;
    ucs_loop_t *loop = ucs_container_of(handler, ucs_loop_t, timer_fd);

    if (read(handler->fd, &expirations, sizeof(expirations)) > 0)
        loop->now = ucs_now();
    return 0;
}

ucs_status_t ucs_loop_init(ucs_loop_t *loop)
{
    *loop = (ucs_loop_t){.stride = 1, .timer_fd = {.ready = on_timer_fd_readable, .fd = -1}};
    loop->now = thread.idle_since = ucs_now();
    loop->epoll_fd = ucs_fd_own(epoll_create1(EPOLL_CLOEXEC));
    return loop->epoll_fd < 0 ? ucs_fail_errno("creating an event queue") : UCS_OK;
}

static void run_deferred_frees(ucs_loop_t *loop)
{
    while (loop->deferred_free) {
        ucs_deferred_free_t *deferred_free = loop->deferred_free;
        loop->deferred_free = deferred_free->next;
        deferred_free->destroy(deferred_free);
    }
}

void ucs_loop_cleanup(ucs_loop_t *loop)
{
    run_deferred_frees(loop);
    ucs_fd_close(loop->timer_fd.fd);
    ucs_fd_close(loop->epoll_fd);
}

void ucs_loop_defer_free(ucs_loop_t *loop, ucs_deferred_free_t *deferred_free)
{
    deferred_free->next = loop->deferred_free;
    loop->deferred_free = deferred_free;
    loop->countdown = 0;
}

void ucs_poller_start(ucs_loop_t *loop, ucs_poller_t *poller)
{
    if (poller->started)
        return;
    poller->started = true;
    poller->next = loop->pollers;
    loop->pollers = poller;
}

/* poller->next is kept, since ucs_loop_progress may be iterating at `poller`. */
void ucs_poller_stop(ucs_loop_t *loop, ucs_poller_t *poller)
{
    if (!poller->started)
        return;
    ucs_poller_t **link = &loop->pollers;
    while (*link != poller)
        link = &(*link)->next;
    *link = poller->next;
    poller->started = false;
}

ucs_status_t ucs_fd_handler_set(ucs_loop_t *loop, ucs_fd_handler_t *fd_handler, uint32_t events)
{
    if (events == fd_handler->events)
        return UCS_OK;

    struct epoll_event event = {.events = events, .data.ptr = fd_handler};
    int op = !events ? EPOLL_CTL_DEL : fd_handler->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(loop->epoll_fd, op, fd_handler->fd, &event) != 0 && events)
        return ucs_fail_errno("watching a descriptor");
    fd_handler->events = events;
    for (int i = 0; !events && i < loop->batch_size; i++) {
        if (loop->batch[i].data.ptr == fd_handler)
            loop->batch[i].data.ptr = nullptr;
    }
    return UCS_OK;
}

void ucs_fd_handler_close(ucs_loop_t *loop, ucs_fd_handler_t *fd_handler)
{
    ucs_fd_handler_set(loop, fd_handler, 0);
    ucs_fd_close(fd_handler->fd);
    fd_handler->fd = -1;
}

unsigned ucs_loop_poll_fds(ucs_loop_t *loop)
{
    struct epoll_event events[MAX_EVENTS];
    unsigned work = 0;

    loop->was_armed = false;
    loop->batch = events;
    loop->batch_size = epoll_wait(loop->epoll_fd, events, MAX_EVENTS, 0);
    loop->next_fd_poll_time = loop->batch_size == MAX_EVENTS ? 0 : loop->now + FD_POLL_INTERVAL;
    for (int i = 0; i < loop->batch_size; i++) {
        ucs_fd_handler_t *fd_handler = events[i].data.ptr;
        if (fd_handler)
            work += fd_handler->ready(fd_handler, events[i].events);
    }
    loop->batch = nullptr;
    loop->batch_size = 0;
    return work;
}

/* Inserts `timer` into a list of siblings, at `link`. */
static void link_timer(ucs_timer_t **link, ucs_timer_t *timer)
{
    timer->sibling = *link;
    if (timer->sibling)
        timer->sibling->link = &timer->sibling;
    timer->link = link;
    *link = timer;
}

/* Removes `timer`, with its children, from its list of siblings. Returns `timer`, which may be
 * nullptr. */
static ucs_timer_t *unlink_timer(ucs_timer_t *timer)
{
    if (timer) {
        *timer->link = timer->sibling;
        if (timer->sibling)
            timer->sibling->link = timer->link;
    }
    return timer;
}

/* Returns the root of the union of two unlinked heaps. `second` may be nullptr. */
static ucs_timer_t *merge_heaps(ucs_timer_t *first, ucs_timer_t *second)
{
    if (!second)
        return first;

    ucs_timer_t *root = first->deadline < second->deadline ? first : second;
    link_timer(&root->child, root == first ? second : first);
    return root;
}

/* Merges the children in pairs, then the pairs in reverse order: O(log n) amortized. No child's
 * deadline is earlier than that of `timer`, so the merged heap can take the position of `timer`. */
void ucs_timer_stop(ucs_timer_t *timer)
{
    ucs_timer_t *pairs = nullptr, *root = nullptr;

    if (!timer->deadline)
        return;
    while (timer->child) {
        ucs_timer_t *first = unlink_timer(timer->child);
        link_timer(&pairs, merge_heaps(first, unlink_timer(timer->child)));
    }
    while (pairs)
        root = merge_heaps(unlink_timer(pairs), root);
    unlink_timer(timer);
    if (root)
        link_timer(timer->link, root);
    timer->deadline = 0;
}

void ucs_timer_start(ucs_loop_t *loop, ucs_timer_t *timer, uint64_t delay)
{
    ucs_timer_t **heap = timer->lazy ? &loop->lazy_timers : &loop->timers;

    ucs_timer_stop(timer);
    timer->deadline = ucs_now() + ucs_min(delay, UCS_TIME_NEVER / 2);
    link_timer(heap, merge_heaps(timer, unlink_timer(*heap)));
}

/* A timer that a callback starts has a deadline of at least `now`, so this call does not run it. */
static unsigned run_timers(ucs_timer_t **heap, uint64_t now)
{
    unsigned work = 0;

    while (*heap && (*heap)->deadline < now) {
        ucs_timer_t *timer = *heap;
        ucs_timer_stop(timer);
        work += timer->expired(timer);
    }
    return work;
}

void ucs_loop_boost_fd_polling(ucs_loop_t *loop)
{
    loop->boost_end_time = ucs_now() + BOOST_DURATION;
    loop->countdown = 0;
    loop->stride = 1;
}

unsigned ucs_loop_check(ucs_loop_t *loop)
{
    uint64_t now = ucs_now();
    bool tight = now - loop->now < TIGHT_LOOP, idle = !loop->work;
    unsigned work = 0;

    /* A caller with long gaps between its calls is not spinning, and must not yield. */
    if (!idle || !tight)
        thread.idle_since = now;
    loop->now = now;
    loop->work = 0;
    loop->countdown = loop->stride = tight ? (int)ucs_min(2UL * loop->stride, MAX_STRIDE) : 1;

    bool spin_expired = now - thread.idle_since >= thread.spin_time;
    bool is_boosted =
        loop->was_armed || now < loop->boost_end_time || loop->yields_seen != thread.yields;
    loop->yields_seen = thread.yields + spin_expired;
    if (now >= loop->next_fd_poll_time || spin_expired || (idle && is_boosted))
        work += ucs_loop_poll_fds(loop);
    else if (loop->was_armed)
        loop->countdown = 0;
    work += run_timers(&loop->timers, loop->now);
    work += run_timers(&loop->lazy_timers, loop->now);
    run_deferred_frees(loop);
    loop->work |= work;
    loop->yield_due = spin_expired && !work;
    return work;
}

void ucs_loop_yield(void)
{
    uint64_t start = ucs_now();

    sched_yield();
    thread.yields++;
    thread.idle_since = ucs_now();

    uint64_t yield_time = thread.idle_since - start;
    uint64_t spin_time =
        yield_time < CONTENDED_YIELD_NS ? 2 * thread.spin_time : yield_time / YIELD_COST_SHARE;
    thread.spin_time = ucs_min(ucs_max(spin_time, MIN_SPIN_TIME), MAX_SPIN_TIME);
}

static ucs_status_t arm_timer_fd(ucs_loop_t *loop)
{
    if (!loop->timers)
        return UCS_OK;

    uint64_t deadline = loop->timers->deadline;
    if (loop->timer_fd.fd < 0)
        loop->timer_fd.fd = ucs_fd_own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    struct itimerspec expiry = {.it_value.tv_sec = (time_t)(deadline / UCS_SEC),
                                .it_value.tv_nsec = (long)(deadline % UCS_SEC)};
    /* If no descriptor is available, the caller keeps polling. */
    if (loop->timer_fd.fd < 0 ||
        timerfd_settime(loop->timer_fd.fd, TFD_TIMER_ABSTIME, &expiry, nullptr) != 0)
        return UCS_ERR_BUSY;
    return ucs_fd_handler_set(loop, &loop->timer_fd, EPOLLIN);
}

ucs_status_t ucs_loop_arm(ucs_loop_t *loop)
{
    struct epoll_event event;

    /* The next idle call must poll descriptors, whether or not the caller sleeps. */
    loop->was_armed = true;
    loop->countdown = 0;
    loop->work = 0;
    for (ucs_poller_t *poller = loop->pollers; poller; poller = poller->next) {
        if (!poller->arm || poller->arm(poller) != UCS_OK)
            return UCS_ERR_BUSY;
    }
    return epoll_wait(loop->epoll_fd, &event, 1, 0) > 0 ? UCS_ERR_BUSY : arm_timer_fd(loop);
}
