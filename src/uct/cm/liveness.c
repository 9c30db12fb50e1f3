#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>
#include <uct/cm/drain.h>
#include <uct/cm/liveness.h>
#include <uct/cm/local_socket.h>
#include <uct/tl/tl_settings.h>

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

constexpr uint64_t MIN_CHECKS_PER_TIMEOUT = 20;
constexpr int EVENT_BATCH = 16;

/* Guards `responder`. Taken before dispatch_lock. */
static pthread_mutex_t responder_lock = PTHREAD_MUTEX_INITIALIZER;
/* The internal thread holds it while it uses any uct_liveness_t. */
static pthread_mutex_t dispatch_lock = PTHREAD_MUTEX_INITIALIZER;

static struct {
    pthread_t thread;
    _Atomic bool is_running; /* cleared to stop the thread */
    int epoll_fd, wake_fd;
    size_t iface_count;
} responder;

static void accept_local_connections(const uct_liveness_t *liveness)
{
    for (int i = 0, fd; i < EVENT_BATCH; i++) {
        if ((fd = accept4(liveness->local_fd, nullptr, nullptr, SOCK_CLOEXEC)) < 0)
            return;
        close(fd);
    }
}

static void *run_responder(void *)
{
    struct pollfd fds[] = {{.fd = responder.wake_fd, .events = POLLIN},
                           {.fd = responder.epoll_fd, .events = POLLIN}};
    struct epoll_event events[EVENT_BATCH];

    for (int timeout = 0; responder.is_running;) {
        if (poll(fds, ucs_array_size(fds), timeout) > 0 && fds[0].revents)
            eventfd_read(responder.wake_fd, &(eventfd_t){});
        /* Events are fetched under the lock, so none refers to a stopped interface. */
        pthread_mutex_lock(&dispatch_lock);
        int count = epoll_wait(responder.epoll_fd, events, EVENT_BATCH, 0);
        for (int i = 0; i < count; i++) {
            uct_liveness_t *liveness = events[i].data.ptr;
            accept_local_connections(liveness);
            liveness->ops->receive(liveness);
        }
        timeout = uct_drain_progress_background();
        pthread_mutex_unlock(&dispatch_lock);
    }
    return nullptr;
}

static void close_responder_fds()
{
    ucs_fd_close(responder.epoll_fd);
    ucs_fd_close(responder.wake_fd);
}

/* Sets errno if it fails. */
static bool start_responder()
{
    responder.epoll_fd = ucs_fd_own(epoll_create1(EPOLL_CLOEXEC));
    responder.wake_fd = ucs_fd_own(eventfd(0, EFD_CLOEXEC));
    if (responder.epoll_fd >= 0 && responder.wake_fd >= 0) {
        sigset_t all_signals, old_mask;
        sigfillset(&all_signals);
        pthread_sigmask(SIG_SETMASK, &all_signals, &old_mask);
        responder.is_running = true;
        int error = pthread_create(&responder.thread, nullptr, run_responder, nullptr);
        pthread_sigmask(SIG_SETMASK, &old_mask, nullptr);
        responder.is_running = error == 0;
        errno = error;
    }
    if (responder.is_running)
        pthread_setname_np(responder.thread, "ferrule-probe");
    else
        close_responder_fds();
    return responder.is_running;
}

static void stop_responder()
{
    if (!responder.is_running)
        return;
    responder.is_running = false;
    eventfd_write(responder.wake_fd, 1);
    pthread_join(responder.thread, nullptr);
    close_responder_fds();
}

void uct_liveness_wake_thread(void)
{
    pthread_mutex_lock(&responder_lock);
    if (responder.is_running)
        eventfd_write(responder.wake_fd, 1);
    pthread_mutex_unlock(&responder_lock);
}

/* For exit and dlclose with interfaces still open. Priority 101 runs after the library's other
 * destructors, which may wait for peers. */
[[gnu::destructor(101)]] static void stop_responder_at_unload()
{
    pthread_mutex_lock(&responder_lock);
    stop_responder();
    pthread_mutex_unlock(&responder_lock);
}

/* With dispatch_lock held, the internal thread holds no lock of another library during fork. */
static void lock_before_fork()
{
    pthread_mutex_lock(&responder_lock);
    pthread_mutex_lock(&dispatch_lock);
}

static void unlock_after_fork()
{
    pthread_mutex_unlock(&dispatch_lock);
    pthread_mutex_unlock(&responder_lock);
}

/* ucs/sys/fd.c has closed the descriptors. */
static void reset_after_fork()
{
    responder = (typeof(responder)){};
    unlock_after_fork();
}

/* Registered after the handlers of ucs/sys/fd.c, so that fork takes responder_lock first. */
static void register_fork_handlers()
{
    pthread_atfork(lock_before_fork, unlock_after_fork, reset_after_fork);
}

/* Returns ECONNREFUSED if the interface of `peer` is closed, or EAGAIN if `peer` is stopped. */
static int connect_locally(const uct_liveness_t *liveness, const uct_identity_t *peer,
                           uint64_t netns_id)
{
    if (!netns_id || netns_id != liveness->netns_id)
        return 0;

    int fd = uct_local_socket_connect(liveness->iface, peer->id);
    ucs_fd_close(fd);
    return fd < 0 ? errno : 0;
}

static bool watch_fd(uct_liveness_t *liveness, int fd, uint32_t events)
{
    return epoll_ctl(responder.epoll_fd, EPOLL_CTL_ADD, fd,
                     &(struct epoll_event){.events = events, .data.ptr = liveness}) == 0;
}

ucs_status_t uct_liveness_start(uct_liveness_t *liveness, const uct_tl_iface_t *iface)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, register_fork_handlers);
    liveness->iface = iface;
    liveness->netns_id = ucs_get_netns_id();
    liveness->timeout = uct_get_keepalive_timeout(iface->params.config);
    liveness->fork_generation = ucs_get_fork_generation();
    pthread_mutex_init(&liveness->lock, nullptr);

    pthread_mutex_lock(&responder_lock);
    responder.iface_count++;
    /* The backlog of local_fd holds one connection, so it is full while the process is stopped.
     * local_fd is edge-triggered, since it stays readable if accept4 fails with EMFILE. */
    bool is_started = (liveness->local_fd = uct_local_socket_listen(iface, 0)) >= 0 &&
                      (responder.is_running || start_responder()) &&
                      watch_fd(liveness, liveness->local_fd, EPOLLIN | EPOLLET) &&
                      watch_fd(liveness, liveness->fd, EPOLLIN);
    ucs_status_t status = is_started ? UCS_OK : ucs_fail_errno("starting the liveness check");
    pthread_mutex_unlock(&responder_lock);
    if (!is_started)
        uct_liveness_stop(liveness);
    return status;
}

void uct_liveness_stop(uct_liveness_t *liveness)
{
    if (!liveness->iface || liveness->fork_generation != ucs_get_fork_generation())
        return;

    pthread_mutex_lock(&responder_lock);
    if (responder.is_running) {
        pthread_mutex_lock(&dispatch_lock);
        epoll_ctl(responder.epoll_fd, EPOLL_CTL_DEL, liveness->fd, nullptr);
        epoll_ctl(responder.epoll_fd, EPOLL_CTL_DEL, liveness->local_fd, nullptr);
        pthread_mutex_unlock(&dispatch_lock);
    }
    if (--responder.iface_count == 0)
        stop_responder();
    pthread_mutex_unlock(&responder_lock);
    ucs_fd_close(liveness->local_fd);
    ucs_map_cleanup(&liveness->monitors);
    ucs_map_cleanup(&liveness->counters);
    pthread_mutex_destroy(&liveness->lock);
    liveness->iface = nullptr;
}

static uct_probe_report_t make_report(uct_liveness_t *liveness, const uct_probe_t *probe)
{
    pthread_mutex_lock(&liveness->lock);
    const uint32_t *counter = ucs_map_get(&liveness->counters, probe->counter_key);
    uct_probe_report_t report = {.counter = counter ? ucs_load_relaxed(counter) : 0,
                                 .path_index = probe->report.path_index,
                                 .has_counter = counter != nullptr,
                                 .is_valid = true};
    pthread_mutex_unlock(&liveness->lock);
    if (probe->counter_key && liveness->ops->add_unread_input) {
        report.counter =
            liveness->ops->add_unread_input(liveness, probe->counter_key, report.counter);
        report.has_counter |= report.counter != 0;
    }
    return report;
}

uct_probe_report_t uct_liveness_take_report(uct_liveness_t *liveness, uct_monitor_t *monitor)
{
    pthread_mutex_lock(&liveness->lock);
    uct_probe_report_t report = monitor->report;
    monitor->report = (uct_probe_report_t){};
    pthread_mutex_unlock(&liveness->lock);
    return report;
}

ucs_status_t uct_liveness_publish_counter(uct_liveness_t *liveness, uint64_t key,
                                          const uint32_t *counter)
{
    ucs_status_t status = UCS_OK;

    pthread_mutex_lock(&liveness->lock);
    if (counter)
        status = ucs_map_put(&liveness->counters, key, (void *)counter);
    else
        ucs_map_remove(&liveness->counters, key);
    pthread_mutex_unlock(&liveness->lock);
    return status;
}

void uct_liveness_handle_probe(uct_liveness_t *liveness, const uct_probe_t *probe)
{
    if (probe->target_id == liveness->iface->params.self.id) {
        liveness->ops->send(liveness, &probe->source,
                            &(uct_probe_t){.monitor_id = probe->monitor_id,
                                           .report = make_report(liveness, probe)});
    } else if (probe->target_id == 0) {
        pthread_mutex_lock(&liveness->lock);
        uct_monitor_t *monitor = ucs_map_get(&liveness->monitors, probe->monitor_id);
        if (monitor && !monitor->report.is_valid)
            monitor->report = probe->report;
        if (monitor)
            ucs_store_relaxed(&monitor->has_new_reply, true);
        pthread_mutex_unlock(&liveness->lock);
    }
}

uint64_t uct_liveness_get_interval(const uct_liveness_t *liveness)
{
    return ucs_min(liveness->timeout / MIN_CHECKS_PER_TIMEOUT, UCS_SEC);
}

bool uct_liveness_is_closed(const uct_liveness_t *liveness, const uct_identity_t *peer,
                            uint64_t netns_id)
{
    return connect_locally(liveness, peer, netns_id) == ECONNREFUSED;
}

uct_liveness_result_t uct_liveness_check(uct_liveness_t *liveness, uct_monitor_t *monitor,
                                         const uct_conn_t *conn)
{
    /* The next transport needs time of its own to find that the peer's host is down. */
    uint64_t timeout = conn->can_fall_back ? liveness->timeout / 2 : liveness->timeout;
    uint64_t now = ucs_now();
    int local_error = connect_locally(liveness, &conn->peer, monitor->netns_id);

    if (local_error == ECONNREFUSED)
        return UCT_LIVENESS_CLOSED;
    /* A longer gap means that this process made no progress calls, and so sent no probes. */
    if (local_error != EAGAIN)
        monitor->silent_time +=
            ucs_min(now - monitor->checked_at, uct_liveness_get_interval(liveness) * 5 / 4);
    monitor->checked_at = now;
    if (ucs_exchange(&monitor->has_new_reply, false)) {
        monitor->was_reached = true;
        monitor->silent_time = 0;
    }
    if (monitor->was_reached && monitor->silent_time < timeout / 4)
        return UCT_LIVENESS_OK;
    return monitor->silent_time < timeout ? UCT_LIVENESS_PROBE_DUE : UCT_LIVENESS_TIMED_OUT;
}

void uct_liveness_send_probe(uct_liveness_t *liveness, uct_monitor_t *monitor,
                             const uct_conn_t *conn)
{
    if (!monitor->id) {
        uint64_t id = ucs_random() | 1;
        pthread_mutex_lock(&liveness->lock);
        monitor->id = ucs_map_put(&liveness->monitors, id, monitor) == UCS_OK ? id : 0;
        pthread_mutex_unlock(&liveness->lock);
    }
    liveness->ops->send(liveness, &monitor->address,
                        &(uct_probe_t){.target_id = conn->peer.id,
                                       .monitor_id = monitor->id,
                                       .source = liveness->address,
                                       .counter_key = monitor->counter_key,
                                       .report.path_index = monitor->path_index});
}

void uct_liveness_reset_monitor(uct_liveness_t *liveness, uct_monitor_t *monitor)
{
    if (monitor->id) {
        pthread_mutex_lock(&liveness->lock);
        ucs_map_remove(&liveness->monitors, monitor->id);
        pthread_mutex_unlock(&liveness->lock);
    }
    monitor->id = monitor->silent_time = 0;
    monitor->was_reached = true;
}
