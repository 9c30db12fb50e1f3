/* Connecting to a worker. One of several candidate addresses may drop packets or belong to another
 * host, so each first gets an identity query, which holds no token. The initiator then connects to
 * the address that replied with the peer's id. With one candidate there is no query, and the
 * connection opens with no progress call of the peer's. */
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <uct/cm/connector.h>
#include <uct/cm/hello.h>
#include <uct/tcp/tcp_private.h>

#include <errno.h>
#include <stdlib.h>

constexpr uint64_t ATTEMPT_INTERVAL = 20 * UCS_MSEC;

/* Once one address has refused the connection, the others get time for two lost packets. */
constexpr uint64_t TIMEOUT_AFTER_REFUSAL = 3500 * UCS_MSEC;

typedef struct {
    uct_connector_t connector;
    struct tcp_setup *setup;
    uct_inet_route_t route;
} attempt_t;

typedef struct tcp_setup {
    tcp_conn_t *conn;
    ucs_timer_t timer; /* starts the next attempt */
    uint64_t timeout;
    bool has_responder; /* the peer replies to backlog probes */
    size_t count, started, failed;
    attempt_t attempts[];
} tcp_setup_t;

static void stop_attempts(tcp_setup_t *setup)
{
    for (size_t i = 0; i < setup->started; i++)
        ucs_fd_close(uct_connector_take_socket(&setup->attempts[i].connector));
    ucs_timer_stop(&setup->timer);
    setup->started = setup->failed = 0;
}

void tcp_connect_cleanup(tcp_conn_t *conn)
{
    if (conn->setup)
        stop_attempts(conn->setup);
    free(conn->setup);
    conn->setup = nullptr;
}

static void fail_attempt(attempt_t *attempt, int error)
{
    tcp_setup_t *setup = attempt->setup;

    attempt->connector.error = error;
    setup->failed++;
    if (error == ECONNREFUSED)
        setup->timeout = ucs_min(setup->timeout, TIMEOUT_AFTER_REFUSAL);
    for (size_t i = 0; i < setup->started; i++)
        setup->attempts[i].connector.timeout = setup->timeout;
}

static int send_hello(uct_connector_t *connector, int fd)
{
    const tcp_setup_t *setup = ucs_container_of(connector, attempt_t, connector)->setup;
    const uct_conn_t *conn = &setup->conn->super;
    uct_hello_t hello = setup->count == 1 ? uct_hello_make(conn->iface, &conn->peer)
                                          : (uct_hello_t){.magic = TCP_IDENTITY_QUERY};

    ssize_t sent = send(fd, &hello, sizeof(hello), MSG_NOSIGNAL);
    return sent == sizeof(hello) ? 0 : sent < 0 ? errno : EIO;
}

/* Reads the reply to the identity query. If it is the peer's id, only this route is tried again. */
static void check_identity(attempt_t *attempt, int fd)
{
    tcp_setup_t *setup = attempt->setup;
    uint64_t id;

    ssize_t length = recv(fd, &id, sizeof(id), 0);
    if (length != sizeof(id) || id != setup->conn->super.peer.id) {
        fail_attempt(attempt, length < 0 ? errno : ECONNRESET);
        return;
    }
    stop_attempts(setup);
    setup->attempts[0].route = attempt->route;
    setup->count = 1;
    setup->timeout = tcp_get_keepalive_timeout(tcp_conn_get_iface(setup->conn));
}

/* Frees conn->setup if the connection opens. */
static void finish_attempt(attempt_t *attempt)
{
    tcp_conn_t *conn = attempt->setup->conn;
    int fd = uct_connector_take_socket(&attempt->connector);

    conn->same_host = attempt->route.same_host;
    if (attempt->connector.error) {
        fail_attempt(attempt, attempt->connector.error);
    } else if (attempt->setup->count > 1) {
        check_identity(attempt, fd);
    } else if (tcp_conn_start(conn, fd) != UCS_OK) {
        fail_attempt(attempt, ENOMEM);
    } else {
        conn->super.device = attempt->route.device;
        tcp_connect_cleanup(conn);
        tcp_flush_output(conn);
        return;
    }
    ucs_fd_close(fd);
}

static unsigned handle_connector_result(uct_connector_t *connector);

static void start_next_attempt(tcp_setup_t *setup)
{
    attempt_t *attempt = &setup->attempts[setup->started++];

    attempt->connector = (uct_connector_t){.loop = tcp_conn_get_loop(setup->conn),
                                           .remote = attempt->route.address,
                                           .timeout = setup->timeout,
                                           .send_hello = send_hello,
                                           .complete = handle_connector_result};
    if (setup->count > 1) {
        attempt->connector.reply_timeout =
            tcp_get_keepalive_timeout(tcp_conn_get_iface(setup->conn));
        attempt->connector.peer_id = setup->has_responder ? setup->conn->super.peer.id : 0;
        ucs_loop_boost_fd_polling(tcp_conn_get_loop(setup->conn));
    }
    if (setup->started < setup->count)
        ucs_timer_start(tcp_conn_get_loop(setup->conn), &setup->timer, ATTEMPT_INTERVAL);
    else
        ucs_timer_stop(&setup->timer);
    uct_connector_start(&attempt->connector);
    if (attempt->connector.error != EINPROGRESS)
        finish_attempt(attempt);
}

/* Starts attempts until one is in progress. Returns false if all have failed. */
static bool ensure_attempt(tcp_conn_t *conn)
{
    for (tcp_setup_t *setup; (setup = conn->setup) && setup->failed == setup->started;) {
        if (setup->failed == setup->count)
            return false;
        start_next_attempt(setup);
    }
    return true;
}

/* Local resource exhaustion takes precedence over the errors of the other attempts. */
static ucs_status_t report_failure(const tcp_conn_t *conn)
{
    const tcp_setup_t *setup = conn->setup;
    char causes[512] = "";

    for (size_t i = 0; i < setup->count; i++) {
        const attempt_t *attempt = &setup->attempts[i];
        errno = attempt->connector.error;
        if (ucs_errno_is_resource_exhaustion())
            return ucs_fail_errno("tcp: connecting");
        snprintf(causes + strlen(causes), sizeof(causes) - strlen(causes), "%s%s: %m",
                 i ? ", " : "", ucs_sockaddr_format(&attempt->route.address).text);
    }
    return ucs_fail(UCS_ERR_UNREACHABLE,
                    "cannot connect to %s over tcp (%s): its worker no longer exists, or has no "
                    "route; check UCX_NET_DEVICES (here %s), UCX_TCP_PORT_RANGE and the firewall",
                    conn->super.peer.name, causes,
                    uct_get_settings(conn->super.iface->params.config)->net_devices);
}

static unsigned continue_setup(tcp_conn_t *conn)
{
    if (!ensure_attempt(conn))
        tcp_conn_disconnect(conn, report_failure(conn));
    return !conn->setup;
}

static unsigned handle_connector_result(uct_connector_t *connector)
{
    attempt_t *attempt = ucs_container_of(connector, attempt_t, connector);
    tcp_conn_t *conn = attempt->setup->conn;

    finish_attempt(attempt);
    return continue_setup(conn);
}

static unsigned handle_timer(ucs_timer_t *timer)
{
    tcp_setup_t *setup = ucs_container_of(timer, tcp_setup_t, timer);
    tcp_conn_t *conn = setup->conn;

    start_next_attempt(setup);
    return continue_setup(conn);
}

ucs_status_t tcp_start_connect(tcp_conn_t *conn, const void *address, size_t length)
{
    uct_inet_address_t peer_address;
    uct_inet_route_t routes[UCT_INET_MAX_IPS];
    size_t count = uct_inet_get_routes(&tcp_conn_get_iface(conn)->inet, address, length, routes);

    tcp_setup_t *setup = conn->setup = calloc(1, sizeof(*setup) + count * sizeof(attempt_t));
    if (!setup)
        return ucs_fail_errno("tcp: connecting");
    memcpy(&peer_address, address, offsetof(uct_inet_address_t, ips));
    *setup = (tcp_setup_t){.conn = conn,
                           .timer.expired = handle_timer,
                           .timeout = tcp_get_keepalive_timeout(tcp_conn_get_iface(conn)),
                           .has_responder = peer_address.probe_port != 0,
                           .count = count};
    for (size_t i = 0; i < count; i++)
        setup->attempts[i] = (attempt_t){.setup = setup, .route = routes[i]};
    conn->is_initiator = true;
    conn->super.device = routes[0].device;
    if (ensure_attempt(conn))
        return UCS_OK;

    errno = setup->attempts[0].connector.error;
    if (ucs_errno_is_resource_exhaustion())
        return report_failure(conn);
    return errno == ECONNREFUSED ? UCS_ERR_NOT_CONNECTED : UCS_ERR_UNREACHABLE;
}
