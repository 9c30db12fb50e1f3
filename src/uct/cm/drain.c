#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>
#include <uct/cm/drain.h>
#include <uct/cm/liveness.h>

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* How long the final drain waits before it logs why. */
constexpr uint64_t WARNING_DELAY = 10 * UCS_SEC;
/* How long closing an interface waits while the process has other interfaces. */
constexpr uint64_t FOREGROUND_TIMEOUT = 500 * UCS_MSEC;
constexpr int BUSY_INTERVAL_MSEC = 2;
constexpr int IDLE_INTERVAL_MSEC = 1000;
constexpr int MAX_DISCARD_CALLS = 4096;

typedef struct {
    uct_drain_t super;
    int fd;                 /* -1 once drained */
    uint64_t unacked_since; /* for ucs_socket_is_silent */
} drain_socket_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t open_drains = {&open_drains, &open_drains};
static ucs_list_t pending_drains = {&pending_drains, &pending_drains};
static size_t iface_count;

/* fd.c closes the child's descriptors. Another thread of the parent may have held `lock`. */
static void reset_in_child(void)
{
    pthread_mutex_init(&lock, nullptr);
    ucs_list_init(&open_drains);
    ucs_list_init(&pending_drains);
    iface_count = 0;
}

[[gnu::constructor]] static void register_fork_handler(void)
{
    pthread_atfork(nullptr, nullptr, reset_in_child);
}

bool uct_drain_discard_input(int fd)
{
    char buffer[16 * UCS_KIB];
    ssize_t count = sizeof(buffer);

    for (int i = 0; i < MAX_DISCARD_CALLS && count == sizeof(buffer); i++)
        count = recv(fd, buffer, sizeof(buffer), MSG_TRUNC);
    return count > 0 || (count < 0 && errno == EAGAIN);
}

/* The kernel counts a FIN as one byte. */
static bool has_undelivered_output(int fd)
{
    return ucs_socket_get_undelivered_bytes(fd, ucs_socket_is_local(fd)) > 1;
}

static bool progress_socket(uct_drain_t *drain)
{
    drain_socket_t *socket = ucs_container_of(drain, drain_socket_t, super);

    if (socket->fd >= 0 && uct_drain_discard_input(socket->fd) &&
        has_undelivered_output(socket->fd) &&
        !ucs_socket_is_silent(socket->fd, &socket->unacked_since))
        return true;
    ucs_fd_close(socket->fd);
    socket->fd = -1;
    return false;
}

static void destroy_socket(uct_drain_t *drain)
{
    free(ucs_container_of(drain, drain_socket_t, super));
}

static const uct_drain_ops_t socket_ops = {.progress = progress_socket, .destroy = destroy_socket};

/* Takes `fd`. The caller holds `lock`. */
static void append_socket(int fd, uint8_t disconnect_byte)
{
    if (disconnect_byte)
        send(fd, &disconnect_byte, 1, MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);

    drain_socket_t *socket = malloc(sizeof(*socket));
    if (!socket) {
        ucs_fail_errno("tcp: closing a connection, so completed sends may be lost");
        ucs_fd_close(fd);
        return;
    }
    *socket = (drain_socket_t){.super.ops = &socket_ops, .fd = fd};
    ucs_list_append(&pending_drains, &socket->super.link);
}

void uct_drain_add_socket(int fd, uint8_t disconnect_byte)
{
    pthread_mutex_lock(&lock);
    append_socket(fd, disconnect_byte);
    pthread_mutex_unlock(&lock);
}

static void move_drain(uct_drain_t *drain, ucs_list_t *destination)
{
    ucs_list_remove(&drain->link);
    ucs_list_append(destination, &drain->link);
}

/* Returns whether any of `drains` has undelivered output. */
static bool progress_drains(ucs_list_t *drains)
{
    bool has_output = false;

    ucs_list_for_each(uct_drain_t, drain, drains, link)
        has_output |= drain->ops->progress(drain);
    return has_output;
}

/* Returns false if `timeout` expires first. */
static bool wait_with_timeout(ucs_list_t *drains, uint64_t timeout)
{
    for (uint64_t start_time = ucs_now(); progress_drains(drains);) {
        uint64_t elapsed = ucs_now() - start_time;
        if (elapsed > timeout)
            return false;
        if (elapsed < UCS_MSEC)
            ucs_loop_yield();
        else
            poll(nullptr, 0, 1);
    }
    return true;
}

/* Waits for as long as the peers are alive. With `has_open_ifaces` the wait ends after
 * WARNING_DELAY, since a peer's drain may be waiting for an interface that another thread still
 * uses. */
static void wait_until_drained(ucs_list_t *drains, bool has_open_ifaces)
{
    if (wait_with_timeout(drains, WARNING_DELAY))
        return;
    if (has_open_ifaces) {
        ucs_warn("exiting although a peer has not received all completed sends; destroy the "
                 "workers of other threads before exit");
        return;
    }
    ucs_warn("waiting for a peer to call ucp_worker_progress: its receive buffer is full, and "
             "closing would lose completed sends");
    wait_with_timeout(drains, UCS_TIME_NEVER);
}

int uct_drain_progress_background(void)
{
    int interval = BUSY_INTERVAL_MSEC;

    /* drain_at_exit holds `lock` while it waits, and probes need replies meanwhile. */
    if (pthread_mutex_trylock(&lock) != 0)
        return interval;
    if (!progress_drains(&pending_drains))
        interval = ucs_list_is_empty(&pending_drains) ? -1 : IDLE_INTERVAL_MSEC;
    pthread_mutex_unlock(&lock);
    return interval;
}

void uct_drain_count_iface(void)
{
    pthread_mutex_lock(&lock);
    iface_count++;
    pthread_mutex_unlock(&lock);
}

void uct_drain_release_iface(void)
{
    ucs_list_t drains;

    ucs_list_init(&drains);
    pthread_mutex_lock(&lock);
    iface_count--;
    ucs_list_for_each(uct_drain_t, drain, &pending_drains, link) {
        if (iface_count == 0 || !drain->ops->progress(drain))
            move_drain(drain, &drains);
    }
    bool is_last = iface_count == 0, has_pending = !ucs_list_is_empty(&pending_drains);
    pthread_mutex_unlock(&lock);
    if (has_pending)
        uct_liveness_wake_thread();
    if (is_last)
        wait_until_drained(&drains, false);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the list head is never dereferenced */
    ucs_list_for_each(uct_drain_t, drain, &drains, link)
        drain->ops->destroy(drain);
}

void uct_drain_register_iface(uct_drain_t *drain, const uct_drain_ops_t *ops,
                              const uct_tl_iface_params_t *params)
{
    *drain = (uct_drain_t){.ops = ops, .loop = params->loop, .thread = __builtin_thread_pointer()};
    pthread_mutex_lock(&lock);
    ucs_list_append(&open_drains, &drain->link);
    iface_count++;
    pthread_mutex_unlock(&lock);
}

static void start_drain(uct_drain_t *drain)
{
    if (drain->start_time)
        return;
    drain->start_time = ucs_now();
    drain->ops->start(drain);
}

void uct_drain_close_iface(uct_drain_t *drain)
{
    ucs_list_t drains;

    ucs_list_init(&drains);
    pthread_mutex_lock(&lock);
    move_drain(drain, &drains);
    pthread_mutex_unlock(&lock);
    start_drain(drain);
    drain->loop = nullptr;
    wait_with_timeout(&drains, FOREGROUND_TIMEOUT);
    pthread_mutex_lock(&lock);
    move_drain(drain, &pending_drains);
    pthread_mutex_unlock(&lock);
    uct_drain_release_iface();
}

static bool is_tcp_socket(int fd)
{
    int protocol = 0;
    getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof(protocol)});
    return protocol == IPPROTO_TCP;
}

static void check_for_output(int fd, uint8_t, void *has_output)
{
    *(bool *)has_output |= is_tcp_socket(fd) && ucs_socket_get_remote_address(fd).any.sa_family &&
                           has_undelivered_output(fd);
}

/* Another thread may still read `fd`, and must not see a stream with discarded bytes. So the socket
 * moves to a new descriptor, and `fd` becomes a socket that never has input. */
static void take_socket(int fd, uint8_t disconnect_byte, void *placeholder_fd)
{
    if (!is_tcp_socket(fd))
        return;
    int new_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (new_fd >= 0)
        dup3(*(int *)placeholder_fd, fd, O_CLOEXEC);
    append_socket(new_fd >= 0 ? new_fd : fd, disconnect_byte);
}

/* An interface that another thread of the application uses without a lock cannot be drained. */
static bool acquire_iface(const uct_drain_t *drain)
{
    return drain->loop->lock ? ucs_lock_acquire_with_timeout(drain->loop->lock, UCS_SEC)
                             : drain->thread == __builtin_thread_pointer();
}

[[gnu::destructor]] static void drain_at_exit(void)
{
    bool has_output = false;

    pthread_mutex_lock(&lock);
    ucs_list_for_each(uct_drain_t, drain, &open_drains, link) {
        if (acquire_iface(drain)) {
            move_drain(drain, &pending_drains);
            start_drain(drain);
        }
    }
    ucs_fd_for_each(check_for_output, &has_output);
    if (has_output || !wait_with_timeout(&pending_drains, FOREGROUND_TIMEOUT)) {
        /* Listening and idle sockets close too, because a peer's drain may be waiting on them. */
        int placeholder_fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        ucs_fd_for_each(take_socket, &placeholder_fd);
        wait_until_drained(&pending_drains, !ucs_list_is_empty(&open_drains));
    }
    ucs_list_for_each(uct_drain_t, drain, &pending_drains, link) {
        if (drain->loop)
            move_drain(drain, &open_drains);
        if (drain->loop && drain->loop->lock)
            ucs_lock_release(drain->loop->lock);
    }
    pthread_mutex_unlock(&lock);
}
