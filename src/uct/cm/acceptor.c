#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <uct/cm/acceptor.h>
#include <uct/cm/backlog_probe.h>
#include <uct/cm/hello.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

constexpr uint64_t RETRY_DELAY = 20 * UCS_MSEC;
constexpr size_t MAX_PENDING_CONNS = 4096;

/* A connection that ops->accept_conn has not taken yet. */
typedef struct {
    ucs_fd_handler_t socket;
    ucs_timer_t timer;
    uct_acceptor_t *acceptor;
    ucs_list_t link;
    size_t length;
    uint64_t hello[];
} pending_conn_t;

static void attach_conn(pending_conn_t *conn, uint64_t timeout)
{
    conn->acceptor->pending_conn_count++;
    ucs_list_append(&conn->acceptor->pending_conns, &conn->link);
    ucs_timer_start(conn->acceptor->loop, &conn->timer, timeout);
}

static void detach_conn(pending_conn_t *conn)
{
    ucs_fd_handler_set(conn->acceptor->loop, &conn->socket, 0);
    ucs_timer_stop(&conn->timer);
    ucs_list_remove(&conn->link);
    conn->acceptor->pending_conn_count--;
}

static void drop_conn(pending_conn_t *conn)
{
    detach_conn(conn);
    ucs_fd_close(conn->socket.fd);
    free(conn);
}

static void report_exhaustion(uct_acceptor_t *acceptor)
{
    if (!acceptor->is_resource_exhausted)
        ucs_fail_errno("postponing an incoming connection");
    acceptor->is_resource_exhausted = true;
}

static unsigned deliver_conn(pending_conn_t *conn)
{
    uct_acceptor_t *acceptor = conn->acceptor;

    detach_conn(conn);
    int work = acceptor->ops->accept_conn(acceptor, conn->socket.fd, conn->hello, conn->length);
    if (work == UCT_ACCEPT_RETRY) {
        report_exhaustion(acceptor);
        attach_conn(conn, RETRY_DELAY);
        return 0;
    }
    acceptor->is_resource_exhausted = false;
    free(conn);
    return work;
}

static unsigned read_hello(pending_conn_t *conn, bool is_timed_out)
{
    const uct_acceptor_ops_t *ops = conn->acceptor->ops;

    for (;;) {
        size_t expected_length = ops->get_hello_length
                                     ? ops->get_hello_length(conn->hello, conn->length)
                                     : ops->max_hello_length;
        if (expected_length > 0 && expected_length == conn->length)
            return deliver_conn(conn);
        if (expected_length <= conn->length || expected_length > ops->max_hello_length ||
            ((ops->recv_flags & MSG_PEEK) && conn->length > 0))
            break;

        ssize_t count = recv(conn->socket.fd, (char *)conn->hello + conn->length,
                             expected_length - conn->length, ops->recv_flags);
        if (count < 0 && errno == EAGAIN && !is_timed_out &&
            ucs_fd_handler_set(conn->acceptor->loop, &conn->socket, EPOLLIN) == UCS_OK) {
            ucs_loop_boost_fd_polling(conn->acceptor->loop);
            return 0;
        }
        if (count <= 0)
            break;
        conn->length += count;
    }
    ucs_diag("dropped a connection with no valid hello in its first %zu bytes", conn->length);
    drop_conn(conn);
    return 0;
}

static unsigned handle_conn_input(ucs_fd_handler_t *socket, uint32_t)
{
    return read_hello(ucs_container_of(socket, pending_conn_t, socket), false);
}

static unsigned handle_conn_timeout(ucs_timer_t *timer)
{
    return read_hello(ucs_container_of(timer, pending_conn_t, timer), true);
}

/* New connections wait in the kernel's backlog meanwhile. */
static void pause_accepting(uct_acceptor_t *acceptor)
{
    ucs_fd_handler_set(acceptor->loop, &acceptor->socket, 0);
    ucs_timer_start(acceptor->loop, &acceptor->resume_timer, RETRY_DELAY);
}

static unsigned resume_accepting(ucs_timer_t *timer)
{
    uct_acceptor_t *acceptor = ucs_container_of(timer, uct_acceptor_t, resume_timer);

    if (ucs_fd_handler_set(acceptor->loop, &acceptor->socket, EPOLLIN) != UCS_OK)
        pause_accepting(acceptor);
    return 0;
}

static pending_conn_t *accept_socket(uct_acceptor_t *acceptor)
{
    struct rlimit limit;

    /* Unauthenticated connections may use a quarter of the process's descriptors. */
    if (acceptor->pending_conn_count > 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        acceptor->pending_conn_count >= ucs_min(limit.rlim_cur / 4, MAX_PENDING_CONNS)) {
        pause_accepting(acceptor);
        return nullptr;
    }

    pending_conn_t *conn = calloc(1, sizeof(*conn) + acceptor->ops->max_hello_length);
    int fd = conn ? ucs_fd_own(accept4(acceptor->socket.fd, nullptr, nullptr,
                                       SOCK_NONBLOCK | SOCK_CLOEXEC))
                  : -1;
    if (fd < 0) {
        if (ucs_errno_is_resource_exhaustion()) {
            report_exhaustion(acceptor);
            pause_accepting(acceptor);
        }
        free(conn);
        return nullptr;
    }

    conn->socket = (ucs_fd_handler_t){.ready = handle_conn_input, .fd = fd};
    conn->timer.expired = handle_conn_timeout;
    conn->acceptor = acceptor;
    attach_conn(conn, UCT_HELLO_TIMEOUT);
    return conn;
}

static unsigned accept_sockets(ucs_fd_handler_t *socket, uint32_t)
{
    uct_acceptor_t *acceptor = ucs_container_of(socket, uct_acceptor_t, socket);
    unsigned work = 0;
    pending_conn_t *conn;

    /* Probes for another id accumulate in the responder's backlog. */
    for (int fd; acceptor->responder_fd >= 0 &&
                 (fd = accept4(acceptor->responder_fd, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;)
        close(fd);
    for (int i = 0; i < SOMAXCONN && socket->fd >= 0 && (conn = accept_socket(acceptor)); i++)
        work += read_hello(conn, false);
    return work;
}

unsigned uct_acceptor_poll(uct_acceptor_t *acceptor)
{
    unsigned work = 0;

    /* The list is rotated, not iterated, because read_hello may remove any element. */
    for (size_t i = acceptor->pending_conn_count; i > 0 && acceptor->pending_conn_count > 0; i--) {
        pending_conn_t *conn = ucs_list_first(&acceptor->pending_conns, pending_conn_t, link);
        ucs_list_remove(&conn->link);
        ucs_list_append(&acceptor->pending_conns, &conn->link);
        work += read_hello(conn, false);
    }
    return acceptor->socket.events ? work + accept_sockets(&acceptor->socket, EPOLLIN) : work;
}

ucs_status_t uct_acceptor_start(uct_acceptor_t *acceptor, const uct_acceptor_ops_t *ops,
                                ucs_loop_t *loop, int fd)
{
    *acceptor = (uct_acceptor_t){.ops = ops,
                                 .loop = loop,
                                 .socket = {.ready = accept_sockets, .fd = fd},
                                 .resume_timer.expired = resume_accepting,
                                 .responder_fd = -1};
    ucs_list_init(&acceptor->pending_conns);
    ucs_status_t status = ucs_fd_handler_set(loop, &acceptor->socket, EPOLLIN);
    if (status != UCS_OK)
        uct_acceptor_close(acceptor);
    return status;
}

ucs_status_t uct_acceptor_open(uct_acceptor_t *acceptor, const uct_acceptor_ops_t *ops,
                               ucs_loop_t *loop, const ucs_sockaddr_t *address, uint64_t id)
{
    int fd = ucs_socket_new(address->any.sa_family);
    if (fd < 0 || !ucs_socket_listen(fd, address)) {
        ucs_fd_close(fd);
        if (errno == EADDRNOTAVAIL || errno == EACCES)
            return ucs_fail(UCS_ERR_INVALID_ADDR,
                            "cannot listen on %s (%m); use an address of this host, and a port "
                            "above 1023",
                            ucs_sockaddr_format(address).text);
        return errno == EADDRINUSE ? UCS_ERR_BUSY : ucs_fail_errno("listening on a TCP port");
    }

    ucs_status_t status = uct_acceptor_start(acceptor, ops, loop, fd);
    if (status == UCS_OK && (acceptor->responder_fd = uct_backlog_open_responder(fd, id)) < 0)
        ucs_diag("cannot reply to backlog probes (%m), so peers time out if the backlog is full");
    return status;
}

void uct_acceptor_close(uct_acceptor_t *acceptor)
{
    ucs_list_for_each(pending_conn_t, conn, &acceptor->pending_conns, link)
        drop_conn(conn);
    ucs_timer_stop(&acceptor->resume_timer);
    ucs_fd_close(acceptor->responder_fd);
    acceptor->responder_fd = -1;
    ucs_fd_handler_close(acceptor->loop, &acceptor->socket);
}
