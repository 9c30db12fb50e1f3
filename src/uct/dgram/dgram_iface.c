/* The progress, wakeup and drain of an interface. */
#include <ucs/debug/log.h>
#include <uct/dgram/dgram_private.h>

#include <stdlib.h>

constexpr unsigned TIME_WAIT_SWEEPS = 10;
constexpr unsigned MAX_ERROR_DELAY = 1024; /* progress calls, if other peers keep the medium busy */
constexpr size_t PROBES_PER_SWEEP = 256;   /* of idle connections, roughly */
constexpr unsigned EARLY_CHECKS = 10;      /* retransmission timeouts that also check liveness */
constexpr unsigned MIN_PROBES = 3; /* before UD_TIMEOUT applies: we may have made no progress */

static const ucs_setting_t settings[] = {
    {.name = "UD_TIMEOUT",
     .type = &ucs_type_time,
     .default_text = "inf",
     .help = "On udp and ud_verbs, a peer that makes no progress calls for this long is considered "
             "dead, even if its process is alive."},
    {}};

const ucs_setting_group_t dgram_settings = {.settings = settings, .size = sizeof(uint64_t)};

dgram_packet_t *dgram_alloc_packet(dgram_iface_t *iface, size_t capacity)
{
    bool is_large = capacity > DGRAM_SMALL_PACKET;
    dgram_packet_t *packet = dgram_get_first_packet(&iface->free_packets[is_large]);

    if (packet)
        ucs_list_remove(&packet->link);
    else
        packet = malloc(offsetof(dgram_packet_t, header) +
                        (is_large ? iface->max_size : DGRAM_SMALL_PACKET));
    if (packet)
        packet->capacity = capacity;
    return packet;
}

void dgram_free_packet(dgram_iface_t *iface, dgram_packet_t *packet)
{
    ucs_list_remove(&packet->link);
    ucs_list_prepend(&iface->free_packets[packet->capacity > DGRAM_SMALL_PACKET], &packet->link);
}

void dgram_free_packets(dgram_iface_t *iface, ucs_list_t *packets)
{
    ucs_list_for_each(dgram_packet_t, packet, packets, link)
        dgram_free_packet(iface, packet);
}

static void release_free_packets(dgram_iface_t *iface)
{
    for (size_t i = 0; i < ucs_array_size(iface->free_packets); i++) {
        ucs_list_for_each(dgram_packet_t, packet, &iface->free_packets[i], link)
            free(packet);
        ucs_list_init(&iface->free_packets[i]);
    }
}

static void destroy_conn(dgram_iface_t *iface, dgram_conn_t *conn)
{
    if (conn->state != DGRAM_TIME_WAIT)
        dgram_set_time_wait(conn);
    dgram_free_packets(iface, &conn->rx.reorder_queue);
    ucs_map_remove(&iface->conns_by_id, conn->conn_id);
    uct_liveness_publish_counter(iface->liveness, conn->conn_id, nullptr);
    ucs_list_remove(&conn->iface_link);
    ucs_list_remove(&conn->active_link);
    free(conn->rx.frame);
    free(conn);
}

static bool is_live(const dgram_conn_t *conn)
{
    return conn->state == DGRAM_OPEN || conn->state == DGRAM_CLOSING;
}

static void on_deadline(dgram_conn_t *conn, uint64_t now, bool is_rx_empty)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    const dgram_tx_state_t *tx = &conn->tx;

    if (is_rx_empty && tx->probe_count >= MIN_PROBES && tx->unacked_since &&
        now - tx->unacked_since > iface->timeout) {
        dgram_set_pending_error(conn, UCS_ERR_ENDPOINT_TIMEOUT);
        return;
    }
    /* Finds a working path, or a closed local interface, sooner than the next sweep would. */
    if (conn->super.can_fall_back || (iface->drain.start_time && conn->tx.confirm_mark) ||
        (tx->probe_count > 0 && tx->probe_count <= EARLY_CHECKS &&
         !iface->ops->has_source_addresses))
        dgram_check_liveness(conn);
    dgram_send_ack_request(conn);
}

/* A timeout or pending_error takes effect only with `is_rx_empty`, after all input is read. */
static void progress_conn(dgram_conn_t *conn, uint64_t now, bool is_rx_empty)
{
    if (ucs_unlikely(conn->super.can_fall_back) && conn->pending_error == UCS_OK &&
        uct_monitor_is_reachable(&conn->monitor)) {
        conn->super.can_fall_back = false;
        dgram_conn_get_iface(conn)->work_count++;
    }
    if (ucs_unlikely(conn->candidates || conn->tx.confirm_mark))
        dgram_read_liveness_report(conn);
    dgram_read_reorder_queue(conn);
    if (conn->pending_error != UCS_OK && (is_rx_empty || ++conn->error_delay > MAX_ERROR_DELAY) &&
        !dgram_is_stalled(conn))
        dgram_disconnect(conn, conn->pending_error, false);
    if (conn->state == DGRAM_CLOSING && !dgram_has_output(conn))
        dgram_set_time_wait(conn);
    if (!is_live(conn)) {
        ucs_list_detach(&conn->active_link);
        return;
    }

    dgram_transmit(conn);
    if (conn->tx.deadline && conn->tx.deadline <= now)
        on_deadline(conn, now, is_rx_empty);
    if (conn->rx.ack_due && conn->rx.ack_due <= now)
        dgram_send_ack(conn, 0);
    if (!conn->tx.deadline && !conn->rx.ack_due && !dgram_is_stalled(conn) &&
        conn->pending_error == UCS_OK)
        ucs_list_detach(&conn->active_link);
}

static ucs_status_t arm_medium(dgram_iface_t *iface)
{
    return iface->ops->arm ? iface->ops->arm(iface) : UCS_OK;
}

/* Returns whether any connection was active. */
static bool progress_conns(dgram_iface_t *iface)
{
    iface->progress_count++;
    iface->work_count = 0;
    bool is_rx_empty = !iface->ops->receive(iface);
    if (ucs_list_is_empty(&iface->active))
        return false;

    uint64_t now = ucs_now();
    ucs_list_for_each(dgram_conn_t, conn, &iface->active, active_link)
        progress_conn(conn, now, is_rx_empty);
    return true;
}

static unsigned poll_iface(ucs_poller_t *poller)
{
    dgram_iface_t *iface = ucs_container_of(poller, dgram_iface_t, poller);

    iface->drain.thread = __builtin_thread_pointer();
    if (!progress_conns(iface) && iface->live_count == 0 && arm_medium(iface) == UCS_OK)
        ucs_poller_stop(iface->super.params.loop, poller);
    return iface->work_count;
}

static ucs_status_t arm_iface(ucs_poller_t *poller)
{
    dgram_iface_t *iface = ucs_container_of(poller, dgram_iface_t, poller);
    uint64_t deadline = UCS_TIME_NEVER;

    iface->work_count = 0;
    ucs_list_for_each(dgram_conn_t, conn, &iface->active, active_link) {
        if (!is_live(conn))
            continue;
        if (conn->pending_error != UCS_OK || dgram_is_stalled(conn))
            return UCS_ERR_BUSY;
        dgram_transmit(conn);
        if (conn->rx.ack_due)
            dgram_send_ack(conn, 0);
        if (conn->tx.deadline)
            deadline = ucs_min(deadline, conn->tx.deadline);
    }
    if (iface->work_count > 0) /* sends have completed, so more may be possible */
        return UCS_ERR_BUSY;

    uint64_t now = ucs_now();
    if (deadline == UCS_TIME_NEVER)
        ucs_timer_stop(&iface->wakeup_timer);
    else
        ucs_timer_start(iface->super.params.loop, &iface->wakeup_timer,
                        ucs_max(deadline, now) - now);
    return arm_medium(iface);
}

/* Only wakes a sleeping thread, because progress_conn checks the deadlines. */
static unsigned on_wakeup_timer(ucs_timer_t *)
{
    return 0;
}

static unsigned on_readable(ucs_fd_handler_t *fd_handler, uint32_t)
{
    dgram_iface_t *iface = ucs_container_of(fd_handler, dgram_iface_t, fd_handler);

    if (iface->ops->disarm)
        iface->ops->disarm(iface);
    ucs_poller_start(iface->super.params.loop, &iface->poller);
    return poll_iface(&iface->poller);
}

static void start_sweep_timer(dgram_iface_t *iface)
{
    iface->sweep_timer.lazy = iface->live_count == 0;
    ucs_timer_start(iface->super.params.loop, &iface->sweep_timer,
                    uct_liveness_get_interval(iface->liveness));
}

static unsigned sweep_conns(ucs_timer_t *timer)
{
    dgram_iface_t *iface = ucs_container_of(timer, dgram_iface_t, sweep_timer);

    ucs_list_for_each(dgram_conn_t, conn, &iface->conns, iface_link) {
        if (conn->idle_sweeps++ == 0 && conn->has_reply)
            uct_liveness_reset_monitor(iface->liveness, &conn->monitor);
        else if (is_live(conn) && conn->tx.deadline)
            dgram_check_liveness(conn);

        if (conn->state == DGRAM_TIME_WAIT && conn->idle_sweeps > TIME_WAIT_SWEEPS) {
            destroy_conn(iface, conn);
        } else if (conn->state == DGRAM_OPEN && !conn->tx.deadline &&
                   conn->idle_sweeps > iface->live_count / PROBES_PER_SWEEP) {
            conn->tx.probe_count = 8; /* starts with a long backoff */
            dgram_send_ack_request(conn);
            dgram_activate(conn);
        }
    }
    release_free_packets(iface);
    if (!ucs_list_is_empty(&iface->conns))
        start_sweep_timer(iface);
    return 0;
}

void dgram_iface_set_failed(dgram_iface_t *iface, const char *cause)
{
    if (!iface->is_failed)
        ucs_error("%s has failed (%s); create another worker", iface->super.tl->name, cause);
    iface->is_failed = true;
    ucs_list_for_each(dgram_conn_t, conn, &iface->conns, iface_link)
        dgram_set_pending_error(conn, UCS_ERR_IO_ERROR);
}

void dgram_wake_iface(dgram_iface_t *iface)
{
    ucs_poller_start(iface->super.params.loop, &iface->poller);
    if (!iface->sweep_timer.deadline || iface->live_count == 1)
        start_sweep_timer(iface);
}

static void start_drain(uct_drain_t *drain)
{
    dgram_iface_t *iface = ucs_container_of(drain, dgram_iface_t, drain);

    ucs_poller_stop(drain->loop, &iface->poller);
    ucs_fd_handler_set(drain->loop, &iface->fd_handler, 0);
    ucs_timer_stop(&iface->wakeup_timer);
    ucs_timer_stop(&iface->sweep_timer);
    ucs_list_for_each(dgram_conn_t, conn, &iface->conns, iface_link) {
        dgram_conn_close(&conn->super);
        if (is_live(conn))
            dgram_confirm_delivery(&conn->super);
    }
}

static bool progress_drain(uct_drain_t *drain)
{
    dgram_iface_t *iface = ucs_container_of(drain, dgram_iface_t, drain);

    progress_conns(iface);
    ucs_list_for_each(dgram_conn_t, conn, &iface->active, active_link) {
        if (is_live(conn) && conn->tx.confirm_mark)
            return true;
    }
    return iface->ops->is_sending && iface->ops->is_sending(iface);
}

static void destroy_iface(uct_drain_t *drain)
{
    dgram_iface_t *iface = ucs_container_of(drain, dgram_iface_t, drain);

    ucs_list_for_each(dgram_conn_t, conn, &iface->conns, iface_link)
        destroy_conn(iface, conn);
    release_free_packets(iface);
    ucs_map_cleanup(&iface->conns_by_id);
    iface->ops->destroy(iface);
}

static const uct_drain_ops_t drain_ops = {
    .start = start_drain, .progress = progress_drain, .destroy = destroy_iface};

ucs_status_t dgram_iface_init(dgram_iface_t *iface, const dgram_ops_t *ops, int fd,
                              uct_liveness_t *liveness)
{
    const uint64_t *timeout = ucs_config_get_values(iface->super.params.config, &dgram_settings);

    iface->timeout = *timeout == 0 || *timeout == UCS_SETTING_AUTO ? UCS_TIME_NEVER : *timeout;
    iface->ops = ops;
    iface->liveness = liveness;
    iface->poller = (ucs_poller_t){.poll = poll_iface, .arm = arm_iface};
    iface->fd_handler = (ucs_fd_handler_t){.ready = on_readable, .fd = fd};
    iface->wakeup_timer.expired = on_wakeup_timer;
    iface->sweep_timer.expired = sweep_conns;
    ucs_list_init(&iface->conns);
    ucs_list_init(&iface->active);
    ucs_list_init(&iface->free_packets[0]);
    ucs_list_init(&iface->free_packets[1]);

    ucs_status_t status = uct_liveness_start(iface->liveness, &iface->super);
    if (status == UCS_OK)
        status = ucs_fd_handler_set(iface->super.params.loop, &iface->fd_handler, EPOLLIN);
    if (status == UCS_OK)
        uct_drain_register_iface(&iface->drain, &drain_ops, &iface->super.params);
    return status;
}

void dgram_close(uct_tl_iface_t *super)
{
    uct_drain_close_iface(&ucs_container_of(super, dgram_iface_t, super)->drain);
}
