#include <ucs/sys/fd.h>
#include <uct/cm/backlog_probe.h>
#include <uct/cm/connector.h>
#include <uct/cm/hello.h>

#include <errno.h>
#include <poll.h>

constexpr uint64_t MIN_CHECK_INTERVAL = 100 * UCS_USEC;
constexpr uint64_t MAX_CHECK_INTERVAL = 250 * UCS_MSEC;
constexpr uint64_t MIN_TIMEOUT = 6 * MAX_CHECK_INTERVAL; /* enough for one backlog probe */
constexpr int RECONNECT_WAIT_MS = 50;

int uct_connector_take_socket(uct_connector_t *connector)
{
    if (!connector->socket.ready) /* never started */
        return -1;

    int fd = connector->socket.fd;
    ucs_fd_handler_set(connector->loop, &connector->socket, 0);
    ucs_timer_stop(&connector->timer);
    ucs_fd_close(connector->probe_fd);
    connector->socket.fd = connector->probe_fd = -1;
    return fd;
}

static int watch_socket(uct_connector_t *connector, uint32_t events)
{
    return ucs_fd_handler_set(connector->loop, &connector->socket, events) == UCS_OK ? EINPROGRESS
                                                                                     : ENOMEM;
}

static bool check_hello_acked(uct_connector_t *connector)
{
    if (connector->is_hello_sent && !connector->is_hello_acked)
        connector->is_hello_acked = !ucs_socket_get_undelivered_bytes(connector->socket.fd, false);
    return connector->is_hello_acked;
}

/* This and the other static functions that return an int return a value for connector->error. */
static int send_hello(uct_connector_t *connector)
{
    int error = connector->send_hello(connector, connector->socket.fd);
    if (error)
        return error == EAGAIN ? watch_socket(connector, EPOLLOUT) : error;

    connector->is_hello_sent = true;
    connector->check_interval = MIN_CHECK_INTERVAL;
    return check_hello_acked(connector) && !connector->reply_timeout
               ? 0
               : watch_socket(connector, EPOLLIN);
}

static int open_connection(uct_connector_t *connector, int wait_ms)
{
    const ucs_sockaddr_t *source = &connector->source;

    ucs_fd_handler_close(connector->loop, &connector->socket);
    connector->is_hello_sent = false;
    connector->started_at = ucs_now();
    int fd = connector->socket.fd = ucs_socket_new(connector->remote.any.sa_family);
    if (fd < 0)
        return errno;
    if (source->any.sa_family) {
        ucs_socket_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        if ((connector->is_bind_error =
                 bind(fd, &source->any, ucs_sockaddr_get_length(source)) != 0))
            return errno;
    }
    ucs_socket_keep_alive(fd, ucs_max(connector->timeout, connector->reply_timeout));
    if (!ucs_socket_connect(fd, &connector->remote))
        return errno;
    if (wait_ms > 0)
        poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, wait_ms);
    return send_hello(connector);
}

/* Returns whether the connector has finished. */
static bool set_result(uct_connector_t *connector, int error)
{
    connector->error = error;
    if (error == EINPROGRESS) {
        ucs_timer_start(connector->loop, &connector->timer, connector->check_interval);
        return false;
    }
    int fd = uct_connector_take_socket(connector);
    if (error)
        ucs_fd_close(fd);
    else
        connector->socket.fd = fd;
    return true;
}

static int check_socket(uct_connector_t *connector)
{
    int fd = connector->socket.fd, error = 0;

    if (check_hello_acked(connector))
        return 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)});

    /* An acceptor drops a connection that is silent for UCT_HELLO_TIMEOUT, and a kernel drops one
     * that does not fit the backlog. The next progress call may be late again, hence the wait. */
    if (ucs_now() - connector->started_at > UCT_HELLO_TIMEOUT / 2 &&
        (error == ETIMEDOUT || error == ECONNRESET || error == EPIPE ||
         (!error && !connector->is_hello_sent)))
        return open_connection(connector, RECONNECT_WAIT_MS);
    if (error)
        return error;
    return connector->is_hello_sent ? 0 : send_hello(connector); /* the acceptor has responded */
}

static unsigned handle_socket_event(ucs_fd_handler_t *socket, uint32_t)
{
    uct_connector_t *connector = ucs_container_of(socket, uct_connector_t, socket);

    return set_result(connector, check_socket(connector)) ? connector->complete(connector) : 0;
}

/* Performs the next step of a backlog probe. Returns true if the probe has succeeded. */
static bool poll_backlog_probe(uct_connector_t *connector)
{
    int fd = connector->probe_fd;

    if (fd < 0) {
        connector->probe_fd = uct_backlog_send_probe(&connector->remote);
        connector->is_probe_id_sent = false;
        return false;
    }
    if (connector->peer_id && !connector->is_probe_id_sent) {
        connector->is_probe_id_sent = uct_backlog_send_id(fd, connector->peer_id);
        return false;
    }
    if (!ucs_socket_get_remote_address(fd).any.sa_family ||
        (connector->peer_id && ucs_socket_get_undelivered_bytes(fd, false) == 0))
        return false;
    ucs_fd_close(fd);
    connector->probe_fd = -1;
    return true;
}

/* silent_time sums the timer's intervals, so time outside progress calls does not count. */
static int check_timeout(uct_connector_t *connector)
{
    bool is_acked = check_hello_acked(connector);
    uint64_t timeout =
        ucs_max(is_acked ? connector->reply_timeout : connector->timeout, MIN_TIMEOUT);

    if (is_acked && !connector->reply_timeout)
        return 0;
    connector->silent_time += connector->check_interval;
    if (connector->check_interval == MAX_CHECK_INTERVAL &&
        (!is_acked || connector->silent_time >= timeout / 4) && poll_backlog_probe(connector)) {
        connector->silent_time = 0;
        /* A new SYN avoids the kernel's exponential back-off. */
        return connector->is_hello_sent ? EINPROGRESS : open_connection(connector, 0);
    }
    connector->check_interval = ucs_min(2 * connector->check_interval, MAX_CHECK_INTERVAL);
    return connector->silent_time >= timeout ? ETIMEDOUT : EINPROGRESS;
}

static unsigned handle_timer(ucs_timer_t *timer)
{
    uct_connector_t *connector = ucs_container_of(timer, uct_connector_t, timer);

    return set_result(connector, check_timeout(connector)) ? connector->complete(connector) : 0;
}

void uct_connector_start(uct_connector_t *connector)
{
    connector->socket = (ucs_fd_handler_t){.ready = handle_socket_event, .fd = -1};
    connector->timer.expired = handle_timer;
    connector->probe_fd = -1;
    connector->check_interval = MAX_CHECK_INTERVAL;
    connector->silent_time = 0;
    set_result(connector, open_connection(connector, 0));
}
