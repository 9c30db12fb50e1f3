/* Connection establishment and teardown. CONN_REQ is retried until a CONN_REP arrives; both carry a
 * queue pair number. The initiator then sends a credit message, after which the acceptor may send.
 *
 *   initiator:  CONNECTING --CONN_REP--> OPEN --+
 *   acceptor:   REPLY_SENT --credit----> OPEN --+-- DISCONNECT, or a failed WR --> DOWN
 *
 * The acceptor does not probe the initiator, so a CONN_REP is valid only for a lease. An initiator
 * that reads the reply too late retries, and requests a longer lease. */
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/ib/rc/rc_private.h>

#include <stdlib.h>

constexpr uint64_t FIRST_RETRY_DELAY = 10 * UCS_MSEC;
constexpr uint64_t WARNING_DELAY = 60 * UCS_SEC;
constexpr uint32_t FIRST_LEASE = 8; /* seconds */

static ucs_loop_t *get_loop(const rc_conn_t *conn)
{
    return conn->super.iface->params.loop;
}

static void send_cm_message(rc_iface_t *iface, rc_cm_msg_type_t type, const rc_conn_t *conn)
{
    rc_cm_msg_t cm_msg = {.hello = uct_hello_make(&iface->super, &conn->super.peer),
                          .conn_id = conn->conn_id ^ 1,
                          .sender = iface->conn_info.address,
                          .qpn = conn->qp->qp_num,
                          .window = iface->window,
                          .type = type,
                          .read_depth = uct_ib_get_read_depth(iface->port.device),
                          .lease = conn->lease,
                          .netns_id = iface->conn_info.netns_id,
                          .probe_qpn = iface->conn_info.probe_qpn};
    uct_ib_control_qp_send(&iface->cm_qp, &conn->peer.port, conn->peer.cm_qpn, &cm_msg);
}

static void send_reject(rc_iface_t *iface, const rc_cm_msg_t *cm_msg)
{
    rc_cm_msg_t reply = {.conn_id = cm_msg->conn_id ^ 1,
                         .type = iface->drain.start_time ? RC_CM_DISCONNECT : RC_CM_CONN_REJ};
    uct_ib_control_qp_send(&iface->cm_qp, &cm_msg->sender.port, cm_msg->sender.cm_qpn, &reply);
}

static unsigned retry_connect(ucs_timer_t *timer)
{
    rc_conn_t *conn = ucs_container_of(timer, rc_conn_t, connect_timer);
    rc_iface_t *iface = rc_conn_get_iface(conn);
    uint64_t now = ucs_now();

    rc_cm_qp_poll(iface); /* a reply may be waiting if this worker made no progress calls */
    if (conn->state != RC_CONNECTING)
        return 0;

    uint64_t elapsed = now - conn->connect_time, timeout = iface->port.settings.connect_timeout;
    uct_liveness_t *liveness = &iface->probe_qp.liveness;
    uct_liveness_result_t result = uct_liveness_check(liveness, &conn->monitor, &conn->super);
    bool has_expired = elapsed >= timeout || result == UCT_LIVENESS_CLOSED;
    if (has_expired || result == UCT_LIVENESS_TIMED_OUT) {
        rc_conn_set_down(conn, has_expired ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE);
        return 0;
    }
    if (result == UCT_LIVENESS_PROBE_DUE)
        uct_liveness_send_probe(liveness, &conn->monitor, &conn->super);
    if (elapsed >= WARNING_DELAY && !conn->has_warned) {
        conn->has_warned = true;
        ucs_warn("%s: %s has not replied on %s for 60 s, because it makes no progress calls; "
                 "UCX_RC_CONNECT_TIMEOUT sets a timeout",
                 iface->super.tl->name, conn->super.peer.name, iface->port.name);
    }
    conn->retry_time = now;
    conn->lease = FIRST_LEASE + 4 * (elapsed / UCS_SEC);
    send_cm_message(iface, RC_CM_CONN_REQ, conn);
    uint64_t delay = ucs_min(FIRST_RETRY_DELAY + elapsed, uct_liveness_get_interval(liveness));
    ucs_timer_start(get_loop(conn), timer, ucs_min(delay, timeout - elapsed));
    return 0;
}

/* Counts timer expiries, so that time without progress calls does not consume the lease. */
static unsigned expire_lease(ucs_timer_t *timer)
{
    rc_conn_t *conn = ucs_container_of(timer, rc_conn_t, connect_timer);

    if (conn->state == RC_REPLY_SENT && conn->lease-- == 0)
        rc_conn_destroy(conn); /* RC_DOWN would reject the next CONN_REQ */
    else if (conn->state == RC_REPLY_SENT)
        ucs_timer_start(get_loop(conn), timer, UCS_SEC);
    return 0;
}

static void free_conn(ucs_deferred_free_t *deferred_free)
{
    free(ucs_container_of(deferred_free, rc_conn_t, deferred_free));
}

void rc_conn_destroy(rc_conn_t *conn)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);

    rc_conn_set_down(conn, UCS_ERR_CANCELED);
    if (conn->qp) {
        ucs_map_remove(&iface->conns_by_qpn, conn->qp->qp_num);
        uct_ibv.destroy_qp(conn->qp);
        rc_poll_tx(iface); /* a later queue pair may reuse the number in these completions */
    }
    iface->cq_space += (int)(conn->head - conn->tail);
    rc_on_resources_released(iface);
    ucs_list_for_each(rc_op_t, op, &conn->completed, link)
        rc_free_op(conn, op);
    if (conn->reservation)
        rc_free_buffer(iface, conn->reservation);
    rc_drop_backlog(conn);
    ucs_map_remove(&iface->conns_by_id, conn->conn_id);
    ucs_list_remove(&conn->pending_link);
    ucs_list_remove(&conn->iface_link);
    if (iface->drain.start_time) {
        free(conn);
        return;
    }
    if (ucs_list_is_empty(&iface->conns))
        ucs_poller_stop(get_loop(conn), &iface->poller);
    ucs_loop_defer_free(get_loop(conn), &conn->deferred_free);
}

/* The verbs have no query for the inline limit, so max_inline is halved until it is accepted. */
static bool create_qp(rc_conn_t *conn)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);

    for (unsigned max_inline = iface->max_inline;; max_inline /= 2) {
        struct ibv_qp_init_attr init = {.send_cq = iface->send_cq,
                                        .recv_cq = iface->recv_cq,
                                        .srq = iface->srq,
                                        .cap = {.max_send_wr = iface->driver->max_send_wr,
                                                .max_send_sge = 2,
                                                .max_inline_data = max_inline},
                                        .qp_type = IBV_QPT_RC};
        if ((conn->qp = uct_ibv.create_qp(iface->pd, &init))) {
            iface->max_inline = max_inline;
            return iface->driver->init_qp(conn);
        }
        if (errno != EINVAL || max_inline == 0 || iface->conns_by_qpn.count > 0)
            return false;
    }
}

static rc_conn_t *create_conn(rc_iface_t *iface, const uct_identity_t *peer,
                              const rc_address_t *address, uint64_t conn_id)
{
    if (iface->drain.start_time || !rc_create_queues(iface))
        return nullptr;

    rc_conn_t *conn = calloc(1, iface->driver->conn_size);
    if (!conn) {
        ucs_fail_errno("creating a connection");
        return nullptr;
    }
    conn->super = (uct_conn_t){.ops = {.send = rc_send,
                                       .reserve = rc_reserve,
                                       .commit = rc_commit,
                                       .close = rc_conn_close,
                                       .confirm_delivery = rc_confirm_delivery},
                               .iface = &iface->super,
                               .sizes = {.max_frame = RC_MAX_FRAME,
                                         .fragment = 8UL * UCS_KIB,
                                         .max_data = 8UL * UCS_KIB,
                                         .eager_size = 32UL * UCS_KIB},
                               .rma_ops = &iface->rma_ops,
                               .peer_domain = address->domain,
                               .device = iface->port.name,
                               .peer = *peer};
    conn->conn_id = conn_id;
    conn->peer = *address;
    conn->connect_timer.expired = retry_connect;
    conn->deferred_free.destroy = free_conn;
    ucs_list_init(&conn->in_flight);
    ucs_list_init(&conn->completed);
    ucs_list_init(&conn->backlog);
    ucs_list_init(&conn->pending_link);
    ucs_list_append(&iface->conns, &conn->iface_link);

    if (!create_qp(conn) || ucs_map_put(&iface->conns_by_qpn, conn->qp->qp_num, conn) != UCS_OK ||
        ucs_map_put(&iface->conns_by_id, conn_id, conn) != UCS_OK) {
        uct_ib_log_errno(iface->port.device, UCS_LOG_LEVEL_WARN, "creating a queue pair");
        rc_conn_destroy(conn);
        return nullptr;
    }
    rc_start_polling(iface);
    return conn;
}

static bool connect_qp(rc_conn_t *conn, const rc_cm_msg_t *cm_msg)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);

    /* A random first PSN excludes stale packets for a reused queue pair number. */
    if (!uct_ib_connect_rc_qp(&iface->port, conn->qp, &conn->peer.port, cm_msg->qpn,
                              conn->conn_id >> 40, cm_msg->read_depth)) {
        rc_conn_set_down(conn, uct_ib_log_errno(iface->port.device, UCS_LOG_LEVEL_ERROR,
                                                "connecting a queue pair"));
        return false;
    }
    conn->credits = cm_msg->window;
    conn->monitor.address = uct_ib_make_probe_address(&conn->peer.port, cm_msg->probe_qpn);
    conn->monitor.netns_id = cm_msg->netns_id;
    uct_liveness_reset_monitor(&iface->probe_qp.liveness, &conn->monitor);
    return true;
}

static void on_conn_request(rc_iface_t *iface, rc_conn_t *conn, const rc_cm_msg_t *cm_msg)
{
    uct_identity_t peer;

    if (!conn && uct_hello_check(&iface->super, &cm_msg->hello, &peer) &&
        (conn = create_conn(iface, &peer, &cm_msg->sender, cm_msg->conn_id)) &&
        connect_qp(conn, cm_msg))
        conn->state = RC_REPLY_SENT;
    if (!conn || conn->state == RC_DOWN) {
        send_reject(iface, cm_msg);
    } else if (conn->state == RC_REPLY_SENT) {
        conn->lease = ucs_max(conn->lease, cm_msg->lease);
        conn->connect_timer.expired = expire_lease;
        ucs_timer_start(get_loop(conn), &conn->connect_timer, UCS_SEC);
        send_cm_message(iface, RC_CM_CONN_REP, conn);
    }
}

static void on_conn_reply(rc_iface_t *iface, rc_conn_t *conn, const rc_cm_msg_t *cm_msg)
{
    /* The reply arrived after retry_time, when retry_connect emptied the CM queue. */
    if (conn && conn->state == RC_CONNECTING &&
        ucs_now() - conn->retry_time < cm_msg->lease * UCS_SEC / 2 && connect_qp(conn, cm_msg)) {
        ucs_timer_stop(&conn->connect_timer);
        conn->state = RC_OPEN;
        conn->super.can_fall_back = false;
        conn->is_credit_pending = true;
        rc_send_ctrl(conn);
        rc_conn_schedule(conn);
        rc_on_resources_released(iface);
    } else if (!conn || conn->state == RC_DOWN) {
        send_reject(iface, cm_msg);
    }
}

static void on_cm_message(void *arg, const void *message)
{
    rc_iface_t *iface = arg;
    const rc_cm_msg_t *cm_msg = message;
    rc_conn_t *conn = ucs_map_get(&iface->conns_by_id, cm_msg->conn_id);

    if (cm_msg->type == RC_CM_DISCONNECT) {
        if (conn)
            rc_conn_on_peer_disconnect(conn);
    } else if (cm_msg->type == RC_CM_CONN_REJ) {
        if (conn && conn->state < RC_OPEN)
            rc_conn_set_down(conn, UCS_ERR_UNREACHABLE);
    } else if (uct_ib_is_reachable(&iface->port, &cm_msg->sender.port)) {
        (cm_msg->type == RC_CM_CONN_REQ ? on_conn_request : on_conn_reply)(iface, conn, cm_msg);
    }
}

void rc_cm_qp_poll(rc_iface_t *iface)
{
    uct_ib_control_qp_receive(&iface->cm_qp, on_cm_message, iface);
}

bool rc_is_reachable(const uct_tl_iface_t *super, const uct_identity_t *, const void *address,
                     size_t length)
{
    rc_address_t peer;

    if (length < offsetof(rc_conn_info_t, netns_id))
        return false;
    memcpy(&peer, address, sizeof(peer));
    return uct_ib_is_reachable(&ucs_container_of(super, rc_iface_t, super)->port, &peer.port);
}

ucs_status_t rc_connect(uct_tl_iface_t *super, const uct_identity_t *peer, const void *address,
                        size_t length, uct_conn_t **conn_p)
{
    rc_iface_t *iface = ucs_container_of(super, rc_iface_t, super);
    rc_conn_info_t conn_info = {};

    memcpy(&conn_info, address,
           length < sizeof(conn_info) ? offsetof(rc_conn_info_t, netns_id) : sizeof(conn_info));
    if (uct_liveness_is_closed(&iface->probe_qp.liveness, peer, conn_info.netns_id))
        return UCS_ERR_NOT_CONNECTED;

    rc_conn_t *conn = create_conn(iface, peer, &conn_info.address, ucs_random());
    if (!conn)
        return UCS_ERR_UNREACHABLE;

    conn->has_user = true;
    conn->connect_time = conn->retry_time = ucs_now();
    conn->lease = FIRST_LEASE;
    conn->monitor =
        (uct_monitor_t){.address = uct_ib_make_probe_address(&conn->peer.port, conn_info.probe_qpn),
                        .netns_id = conn_info.netns_id,
                        .checked_at = conn->connect_time};
    send_cm_message(iface, RC_CM_CONN_REQ, conn);
    ucs_timer_start(get_loop(conn), &conn->connect_timer, FIRST_RETRY_DELAY);
    ucs_loop_boost_fd_polling(get_loop(conn));
    *conn_p = &conn->super;
    return UCS_OK;
}

void rc_conn_set_down(rc_conn_t *conn, ucs_status_t status)
{
    if (conn->state == RC_DOWN)
        return;
    if (conn->qp)
        uct_ibv.modify_qp(conn->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    conn->state = RC_DOWN;
    conn->status = status;
    conn->is_rx_direct = false;
    conn->down_at = rc_conn_get_iface(conn)->rx_clock;
    ucs_timer_stop(&conn->connect_timer);
    uct_liveness_reset_monitor(&rc_conn_get_iface(conn)->probe_qp.liveness, &conn->monitor);
    rc_abort_ops(conn);
    rc_conn_schedule(conn);
}

void rc_conn_on_peer_disconnect(rc_conn_t *conn)
{
    conn->is_disconnect_received = true;
    conn->super.tx_completed = conn->super.tx_posted; /* the peer needs no further data */
    rc_poll_tx(rc_conn_get_iface(conn));              /* so that completed operations do not fail */
    rc_conn_set_down(conn, UCS_ERR_CONNECTION_RESET);
}

/* Stopping the queue pair may drop an ACK, for which the peer would wait until its timeout. */
void rc_send_cm_disconnect(rc_conn_t *conn)
{
    if (conn->state != RC_DOWN)
        send_cm_message(rc_conn_get_iface(conn), RC_CM_DISCONNECT, conn);
}

void rc_conn_close_gracefully(rc_conn_t *conn)
{
    if (conn->state == RC_REPLY_SENT)
        rc_send_cm_disconnect(conn);
    if (conn->state != RC_OPEN) {
        rc_conn_set_down(conn, UCS_ERR_CANCELED);
    } else if (!conn->is_disconnecting) {
        conn->is_disconnecting = conn->is_disconnect_pending = true;
        /* Unlike DISCONNECT, a confirmation needs no receive buffer at the peer. */
        conn->is_confirmation_pending |= rc_has_unacked_data(conn);
        rc_send_ctrl(conn);
    }
    rc_conn_schedule(conn);
}

void rc_conn_close(uct_conn_t *super)
{
    rc_conn_t *conn = rc_get_conn(super);

    conn->is_closed = conn->is_rx_disabled = true;
    conn->is_rx_direct = conn->is_accept_pending = false;
    rc_drop_backlog(conn);
    rc_drain_rma(super, nullptr);
    rc_conn_close_gracefully(conn);
}
