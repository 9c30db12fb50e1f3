/* Delivery tracking and closing. Any byte that reaches a closed socket makes the kernel drop the
 * socket's output, so a connection lingers until the peer's host has acknowledged all output. */
#include <ucs/debug/log.h>
#include <uct/cm/drain.h>
#include <uct/tcp/tcp_private.h>

#include <errno.h>
#include <poll.h>

constexpr uint64_t MIN_CHECK_DELAY = 50 * UCS_USEC;
constexpr uint64_t MAX_CHECK_DELAY = 10 * UCS_MSEC;
constexpr uint64_t CHECKS_PER_KEEPALIVE = 8;

/* How long a closing interface flushes to a peer that reads nothing, before the drain starts. */
constexpr uint64_t FLUSH_TIMEOUT = 2 * UCS_SEC;

/* Updates conn->delivered, and returns whether the peer's host has the first `mark` bytes. */
static bool check_delivered(tcp_conn_t *conn, uint64_t mark)
{
    if (conn->delivered < mark && conn->written > 0) {
        size_t in_flight = ucs_socket_get_undelivered_bytes(conn->socket.fd, conn->same_host);
        uint64_t delivered = conn->written - ucs_min(in_flight, conn->written);
        if (delivered > conn->delivered) {
            conn->delivered = delivered;
            conn->delivered_at = ucs_now();
        }
    }
    return conn->delivered >= mark;
}

static void await_delivery(tcp_conn_t *conn)
{
    conn->awaited = conn->super.tx_posted;
    conn->delivered_at = ucs_now();
    conn->check_delay = MIN_CHECK_DELAY;
    ucs_timer_start(tcp_conn_get_loop(conn), &conn->timer, conn->check_delay);
}

ucs_status_t tcp_confirm_delivery(uct_conn_t *super)
{
    tcp_conn_t *conn = tcp_get_conn(super);

    if (check_delivered(conn, super->tx_posted))
        return UCS_OK;
    conn->awaited = UINT64_MAX; /* keeps the ACK request from advancing tx_completed */
    tcp_request_ack(conn);
    await_delivery(conn);
    return super->tx_completed < super->tx_posted ? UCS_INPROGRESS : UCS_OK;
}

/* Returns false after discarding `conn`. */
static bool poll_lingering(tcp_conn_t *conn)
{
    tcp_flush_output(conn);
    if (uct_drain_discard_input(conn->socket.fd) && !conn->error &&
        !check_delivered(conn, conn->awaited) &&
        !ucs_socket_is_silent(conn->socket.fd, &conn->unacked_since))
        return true;

    if (!conn->blocked)
        send(conn->socket.fd, &(uint8_t){TCP_RECORD_DISCONNECT}, 1, MSG_NOSIGNAL);
    tcp_conn_discard(conn);
    return false;
}

void tcp_conn_close(uct_conn_t *super)
{
    tcp_conn_t *conn = tcp_get_conn(super);

    if (conn->state != TCP_OPEN) {
        tcp_conn_discard(conn);
        return;
    }
    tcp_conn_stop(conn, TCP_LINGERING);
    await_delivery(conn);
    poll_lingering(conn);
}

unsigned tcp_check_delivery(ucs_timer_t *timer)
{
    tcp_conn_t *conn = ucs_container_of(timer, tcp_conn_t, timer);
    uint64_t old_completed = conn->super.tx_completed;

    if (conn->state == TCP_LINGERING) {
        if (!poll_lingering(conn))
            return 0;
    } else if (check_delivered(conn, conn->awaited)) {
        conn->awaited = 0;
        conn->super.tx_completed = conn->written;
        return 1;
    }
    conn->super.tx_completed = ucs_max(old_completed, conn->delivered);
    conn->check_delay = ucs_min(2 * conn->check_delay, MAX_CHECK_DELAY);
    ucs_timer_start(tcp_conn_get_loop(conn), timer, conn->check_delay);
    return conn->super.tx_completed != old_completed;
}

/* A peer in this process may be waiting for this thread. */
static bool is_flush_stalled(const tcp_conn_t *conn)
{
    return ucs_now() - conn->delivered_at >= FLUSH_TIMEOUT ||
           (conn->same_host && !strcmp(conn->super.peer.name, conn->super.iface->params.self.name));
}

void tcp_finish_lingering(tcp_iface_t *iface)
{
    for (;;) {
        ucs_list_for_each(tcp_conn_t, conn, &iface->conns, iface_link) {
            if (conn->state != TCP_LINGERING) {
                tcp_conn_close(&conn->super);
            } else if (poll_lingering(conn) && is_flush_stalled(conn)) {
                uct_drain_add_socket(conn->socket.fd, conn->blocked ? 0 : TCP_RECORD_DISCONNECT);
                conn->socket.fd = -1;
                tcp_conn_discard(conn);
            }
        }
        if (ucs_list_is_empty(&iface->conns))
            return;
        poll(nullptr, 0, 1);
    }
}

void tcp_conn_disconnect(tcp_conn_t *conn, ucs_status_t status)
{
    tcp_conn_stop(conn, TCP_CLOSED);
    /* The upper layer must see any other connection from this peer before on_disconnect. */
    if (conn->is_initiator)
        uct_acceptor_poll(&tcp_conn_get_iface(conn)->acceptor);
    if (!ucs_list_is_empty(&conn->iface_link)) /* on_accept may have closed `conn` */
        conn->super.iface->params.callbacks->on_disconnect(&conn->super, status,
                                                           conn->is_disconnect_received);
}

/* The kernel's keepalive covers only connections with no unacknowledged output. */
void tcp_start_keepalive(tcp_conn_t *conn)
{
    tcp_iface_t *iface = tcp_conn_get_iface(conn);

    conn->unconfirmed = true;
    if (!conn->same_host && !iface->keepalive_timer.deadline)
        ucs_timer_start(tcp_conn_get_loop(conn), &iface->keepalive_timer,
                        tcp_get_keepalive_timeout(iface) / CHECKS_PER_KEEPALIVE);
}

unsigned tcp_check_keepalive(ucs_timer_t *timer)
{
    tcp_iface_t *iface = ucs_container_of(timer, tcp_iface_t, keepalive_timer);

    ucs_list_for_each(tcp_conn_t, conn, &iface->conns, iface_link) {
        if (conn->state != TCP_OPEN || !conn->unconfirmed || conn->same_host || conn->error)
            continue;
        if (check_delivered(conn, conn->written)) {
            conn->unconfirmed = false;
            conn->unacked_since = 0;
        } else if (ucs_socket_is_silent(conn->socket.fd, &conn->unacked_since)) {
            conn->error = ETIMEDOUT;
            shutdown(conn->socket.fd, SHUT_RDWR); /* input ends after the bytes already received */
        } else {
            tcp_start_keepalive(conn);
        }
    }
    return 0;
}
