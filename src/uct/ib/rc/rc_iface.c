/* Opening an RC interface, probing its peers, and draining it. */
#include <ucs/debug/log.h>
#include <uct/ib/rc/rc_private.h>

#include <stdlib.h>

constexpr uint64_t PROBE_INTERVAL = 500 * UCS_MSEC;
/* How long the drain waits for a DISCONNECT alone, which needs a receive buffer at the peer. */
constexpr uint64_t DISCONNECT_TIMEOUT = 200 * UCS_MSEC;

static uint64_t get_probe_interval(const rc_iface_t *iface)
{
    return ucs_min(PROBE_INTERVAL, uct_liveness_get_interval(&iface->probe_qp.liveness));
}

/* The peer's NIC continues to acknowledge after the process has died if a forked child holds a
 * mapping of the device. So RC_OPEN needs the liveness check as well as rc_send_probe. */
static void check_liveness(rc_iface_t *iface, rc_conn_t *conn)
{
    uct_liveness_t *liveness = &iface->probe_qp.liveness;

    if (conn->state != RC_OPEN)
        return;

    uct_liveness_result_t result = uct_liveness_check(liveness, &conn->monitor, &conn->super);
    if (result == UCT_LIVENESS_PROBE_DUE) {
        uct_liveness_send_probe(liveness, &conn->monitor, &conn->super);
    } else if (result != UCT_LIVENESS_OK) {
        rc_cm_qp_poll(iface); /* a DISCONNECT may be waiting in either queue */
        rc_poll_to_backlog(iface);
        rc_conn_set_down(conn, UCS_ERR_ENDPOINT_TIMEOUT);
    }
}

static unsigned probe_peers(ucs_timer_t *timer)
{
    rc_iface_t *iface = ucs_container_of(timer, rc_iface_t, probe_timer);

    uct_ib_log_async_events(iface->port.device);
    ucs_list_for_each(rc_conn_t, conn, &iface->conns, iface_link) {
        check_liveness(iface, conn);
        rc_send_probe(conn);
    }
    if (!ucs_list_is_empty(&iface->conns))
        rc_start_polling(iface);
    return 0;
}

void rc_start_polling(rc_iface_t *iface)
{
    ucs_poller_start(iface->super.params.loop, &iface->poller);
    if (!iface->probe_timer.deadline)
        ucs_timer_start(iface->super.params.loop, &iface->probe_timer, get_probe_interval(iface));
}

static unsigned on_cq_event(ucs_fd_handler_t *fd_handler, uint32_t)
{
    rc_iface_t *iface = ucs_container_of(fd_handler, rc_iface_t, fd_handler);

    for (struct ibv_cq *cq; (cq = uct_ib_ud_qp_get_event(&iface->cm_qp.ud));) {
        if (cq == iface->cm_qp.ud.recv_cq)
            rc_cm_qp_poll(iface);
    }
    return 0;
}

static void start_drain(uct_drain_t *drain)
{
    rc_iface_t *iface = ucs_container_of(drain, rc_iface_t, drain);

    ucs_list_for_each(rc_conn_t, conn, &iface->conns, iface_link) {
        conn->is_rx_disabled = true;
        ucs_timer_stop(&conn->connect_timer);
        rc_conn_close_gracefully(conn);
    }
    ucs_timer_stop(&iface->probe_timer);
    ucs_poller_stop(drain->loop, &iface->poller);
    ucs_fd_handler_set(drain->loop, &iface->fd_handler, 0);
}

/* The send queues empty with no call from a peer, unless the peer's receive queue is full. */
static bool progress_drain(uct_drain_t *drain)
{
    rc_iface_t *iface = ucs_container_of(drain, rc_iface_t, drain);
    uint64_t now = ucs_now();
    bool is_check_due = now - iface->checked_at >= get_probe_interval(iface), has_output = false;

    rc_cm_qp_poll(iface);
    if (iface->srq)
        rc_poll_to_backlog(iface);
    if (is_check_due)
        iface->checked_at = now;
    ucs_list_for_each(rc_conn_t, conn, &iface->conns, iface_link) {
        if (is_check_due)
            check_liveness(iface, conn);
        rc_send_ctrl(conn);
        if (now - drain->start_time >= DISCONNECT_TIMEOUT && !rc_has_unacked_data(conn)) {
            rc_send_cm_disconnect(conn);
            rc_conn_set_down(conn, UCS_ERR_CANCELED);
        }
        has_output |= conn->state == RC_OPEN;
    }
    return has_output || uct_ib_control_qp_is_sending(&iface->cm_qp);
}

static void destroy_iface(uct_drain_t *drain)
{
    rc_iface_t *iface = ucs_container_of(drain, rc_iface_t, drain);

    ucs_list_for_each(rc_conn_t, conn, &iface->conns, iface_link)
        rc_conn_destroy(conn);
    rc_destroy_queues(iface);
    uct_ib_control_qp_close(&iface->cm_qp);
    uct_ib_probe_qp_close(&iface->probe_qp);
    uct_ib_log_async_events(iface->port.device);
    uct_ib_port_close(&iface->port);
    ucs_pool_cleanup(&iface->ops);
    ucs_map_cleanup(&iface->conns_by_qpn);
    ucs_map_cleanup(&iface->conns_by_id);
    free(iface);
}

static const uct_drain_ops_t drain_ops = {
    .start = start_drain, .progress = progress_drain, .destroy = destroy_iface};

void rc_close(uct_tl_iface_t *super)
{
    uct_drain_close_iface(&ucs_container_of(super, rc_iface_t, super)->drain);
}

static bool open_control_qps(rc_iface_t *iface)
{
    uct_liveness_t *liveness = &iface->probe_qp.liveness;

    if (!uct_ib_control_qp_open(&iface->cm_qp, &iface->port, sizeof(rc_cm_msg_t)) ||
        !uct_ib_probe_qp_open(&iface->probe_qp, &iface->port) ||
        uct_liveness_start(liveness, &iface->super) != UCS_OK)
        return false;
    iface->conn_info = (rc_conn_info_t){.address = {.port = iface->port.address,
                                                    .cm_qpn = iface->cm_qp.ud.qp->qp_num,
                                                    .domain = iface->port.device->domain.id},
                                        .probe_qpn = liveness->address.number,
                                        .netns_id = liveness->netns_id};
    iface->fd_handler = (ucs_fd_handler_t){.ready = on_cq_event, .fd = iface->cm_qp.ud.channel->fd};
    return ucs_fd_handler_set(iface->super.params.loop, &iface->fd_handler, EPOLLIN) == UCS_OK;
}

ucs_status_t rc_open(const rc_driver_t *driver, const uct_tl_iface_params_t *params,
                     uct_tl_iface_t **iface_p)
{
    rc_iface_t *iface = calloc(1, driver->iface_size);
    if (!iface)
        return ucs_fail_errno("rc: allocating an interface");

    ucs_status_t status =
        uct_ib_port_open(params->config, params->device, driver->is_mlx5, &iface->port);
    if (status != UCS_OK) {
        free(iface);
        return status;
    }
    iface->super = (uct_tl_iface_t){.tl = driver->tl,
                                    .params = *params,
                                    .address = &iface->conn_info,
                                    .address_length = sizeof(iface->conn_info),
                                    .rma_ops = &iface->rma_ops,
                                    .supports_fallback = true};
    iface->driver = driver;
    iface->rma_ops = rc_make_rma_ops(iface);
    iface->poller = (ucs_poller_t){.poll = driver->poll, .arm = rc_arm};
    iface->probe_timer.expired = probe_peers;
    ucs_list_init(&iface->pending_conns);
    ucs_list_init(&iface->conns);
    ucs_pool_init(&iface->ops, &(ucs_pool_params_t){.object_size = sizeof(rc_op_t),
                                                    .scratch_size = sizeof(rc_op_t)});

    bool has_srq = iface->port.device->attr.max_srq > 0;
    if (!has_srq || !open_control_qps(iface)) {
        if (has_srq)
            uct_ib_log_errno(iface->port.device, UCS_LOG_LEVEL_WARN, "opening rc for a worker");
        destroy_iface(&iface->drain);
        return UCS_ERR_NO_DEVICE; /* another transport may be usable */
    }
    uct_drain_register_iface(&iface->drain, &drain_ops, params);
    *iface_p = &iface->super;
    return UCS_OK;
}
