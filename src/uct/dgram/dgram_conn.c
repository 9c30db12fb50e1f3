/* Opening and closing connections. There is no handshake: frames follow the HELLO at once. */
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/dgram/dgram_private.h>

#include <stdlib.h>

static size_t get_max_size(dgram_conn_t *conn, const dgram_path_t *path, bool has_reply)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    size_t size = iface->ops->get_mtu(iface, path, has_reply, &conn->super.device);
    return ucs_align_down(ucs_max(ucs_min(size, iface->max_size), DGRAM_MIN_SIZE), UCT_DATA_UNIT);
}

static void stop_probing(dgram_conn_t *conn)
{
    free(conn->candidates);
    conn->candidates = nullptr;
    conn->candidate_count = 1;
    uct_liveness_reset_monitor(dgram_conn_get_iface(conn)->liveness, &conn->monitor);
}

static void drop_output(dgram_conn_t *conn)
{
    dgram_tx_state_t *tx = &conn->tx;

    ucs_list_splice(&tx->unsent, &tx->in_flight);
    ucs_list_splice(&tx->unsent, &tx->lost);
    dgram_free_packets(dgram_conn_get_iface(conn), &tx->unsent);
    tx->unsent_bytes = tx->in_flight_cost = tx->deadline = 0;
    stop_probing(conn);
}

/* conn->rx stays until sweep_conns, because on_frame may be running further up the stack. */
void dgram_set_time_wait(dgram_conn_t *conn)
{
    ucs_assert(conn->state != DGRAM_TIME_WAIT);
    drop_output(conn);
    conn->state = DGRAM_TIME_WAIT;
    conn->idle_sweeps = 0;
    dgram_conn_get_iface(conn)->live_count--;
}

void dgram_disconnect(dgram_conn_t *conn, ucs_status_t status, bool orderly)
{
    if (conn->state == DGRAM_CLOSING) {
        dgram_set_time_wait(conn);
    } else if (conn->state == DGRAM_OPEN) {
        drop_output(conn);
        conn->state = DGRAM_DISCONNECTED;
        dgram_conn_get_iface(conn)->work_count++;
        conn->super.iface->params.callbacks->on_disconnect(&conn->super, status, orderly);
    }
}

void dgram_set_pending_error(dgram_conn_t *conn, ucs_status_t status)
{
    if (conn->pending_error == UCS_OK)
        conn->pending_error = status;
    dgram_activate(conn);
}

void dgram_conn_close(uct_conn_t *super)
{
    dgram_conn_t *conn = dgram_get_conn(super);

    if (conn->state >= DGRAM_CLOSING) /* the drain has closed `conn` */
        return;
    if (conn->state == DGRAM_DISCONNECTED || conn->pending_error != UCS_OK ||
        !dgram_append_packet(conn, DGRAM_FIN, DGRAM_MIN_SIZE)) {
        dgram_set_time_wait(conn);
        return;
    }
    conn->state = DGRAM_CLOSING;
    dgram_transmit(conn);
}

static bool is_receiving(uct_conn_t *super)
{
    dgram_rx_state_t *rx = &dgram_get_conn(super)->rx;
    bool has_read = rx->has_read;

    rx->has_read = false;
    return has_read || dgram_is_stalled(dgram_get_conn(super));
}

static dgram_conn_t *create_conn(dgram_iface_t *iface, uint64_t conn_id, const uct_identity_t *peer,
                                 const dgram_path_t *path)
{
    dgram_conn_t *conn = malloc(sizeof(*conn));

    if (!conn || ucs_map_put(&iface->conns_by_id, conn_id, conn) != UCS_OK) {
        ucs_fail_errno("creating a datagram connection");
        free(conn);
        return nullptr;
    }
    *conn = (dgram_conn_t){.super = {.ops = {.send = dgram_send,
                                             .reserve = dgram_reserve,
                                             .commit = dgram_commit,
                                             .close = dgram_conn_close,
                                             .confirm_delivery = dgram_confirm_delivery,
                                             .is_receiving = is_receiving},
                                     .iface = &iface->super,
                                     .sizes = {.max_frame = DGRAM_MAX_FRAME,
                                               .fragment = 63UL * UCS_KIB,
                                               .max_data = 256UL * UCS_KIB,
                                               .eager_size = 64UL * UCS_KIB},
                                     .peer = *peer},
                           .conn_id = conn_id,
                           .path = *path,
                           .candidate_count = 1,
                           .tx = {.peer_rwnd = ucs_min(iface->rx_capacity, DGRAM_INITIAL_RWND),
                                  .window = DGRAM_INITIAL_RWND}};
    ucs_list_init(&conn->tx.unsent);
    ucs_list_init(&conn->tx.in_flight);
    ucs_list_init(&conn->tx.lost);
    ucs_list_init(&conn->rx.reorder_queue);
    ucs_list_init(&conn->active_link);
    ucs_list_append(&iface->conns, &conn->iface_link);
    iface->live_count++;
    iface->drain.thread = __builtin_thread_pointer();
    dgram_wake_iface(iface);
    if (uct_liveness_publish_counter(iface->liveness, conn_id, &conn->rx.next) != UCS_OK)
        dgram_set_pending_error(conn, UCS_ERR_NO_MEMORY);
    return conn;
}

void dgram_on_first_reply(dgram_conn_t *conn, const dgram_header_t *header,
                          const dgram_path_t *source)
{
    if (source)
        conn->path = *source;
    stop_probing(conn);
    conn->has_reply = true;
    dgram_conn_get_iface(conn)->work_count += conn->super.can_fall_back;
    conn->super.can_fall_back = false;
    conn->max_size = get_max_size(conn, &conn->path, true);
    conn->tx.size = ucs_align_down(
        ucs_min(conn->max_size, ucs_max(header->max_size, DGRAM_MIN_SIZE)), UCT_DATA_UNIT);
}

dgram_conn_t *dgram_accept(dgram_iface_t *iface, const dgram_header_t *header, size_t length,
                           const dgram_path_t *source)
{
    const uct_hello_t *hello = (const uct_hello_t *)(header + 1);
    const size_t address_offset = sizeof(*header) + sizeof(*hello);
    dgram_path_t paths[DGRAM_MAX_PATHS];
    uct_identity_t peer;

    if (length < address_offset || iface->drain.start_time || !(header->conn_id & 1) ||
        !uct_hello_check(&iface->super, hello, &peer) ||
        (!source && !iface->ops->get_paths(iface, hello + 1, length - address_offset, paths)))
        return nullptr;

    dgram_conn_t *conn = create_conn(iface, header->conn_id, &peer, source ? source : paths);
    if (!conn)
        return nullptr;
    iface->ops->init_monitor(iface, hello + 1, length - address_offset, &conn->monitor);
    dgram_on_first_reply(conn, header, source);
    conn->rx.ack_due = 1;
    iface->work_count++;
    if (iface->super.params.callbacks->on_accept(&conn->super) != UCS_OK &&
        conn->state != DGRAM_TIME_WAIT)
        dgram_set_time_wait(conn);
    return conn;
}

ucs_status_t dgram_connect(uct_tl_iface_t *super, const uct_identity_t *peer, const void *address,
                           size_t length, uct_conn_t **conn_p)
{
    dgram_iface_t *iface = ucs_container_of(super, dgram_iface_t, super);
    dgram_path_t paths[DGRAM_MAX_PATHS];

    size_t count = iface->ops->get_paths(iface, address, length, paths);
    if (count == 0 || iface->is_failed || iface->drain.start_time)
        return UCS_ERR_UNREACHABLE;

    dgram_conn_t *conn = create_conn(iface, ucs_random() << 1, peer, paths);
    if (!conn)
        return UCS_ERR_NO_MEMORY;
    iface->ops->init_monitor(iface, address, length, &conn->monitor);
    conn->monitor.checked_at = ucs_now();
    conn->tx.size = iface->max_size;
    for (size_t i = 0; i < count; i++)
        conn->tx.size = ucs_min(conn->tx.size, get_max_size(conn, &paths[i], false));
    conn->max_size = get_max_size(conn, paths, true);

    dgram_packet_t *packet = dgram_append_packet(conn, DGRAM_HELLO, DGRAM_MIN_SIZE);
    if (!packet || (count > 1 && !(conn->candidates = calloc(count, sizeof(*paths))))) {
        dgram_set_time_wait(conn);
        return ucs_fail_errno("creating a datagram connection");
    }

    uct_hello_t hello = uct_hello_make(super, peer);
    size_t return_length = ucs_min(super->address_length, DGRAM_MAX_RETURN_ADDRESS);
    memcpy(mempcpy((char *)packet + sizeof(*packet), &hello, sizeof(hello)), super->address,
           return_length);
    packet->length += sizeof(hello) + return_length;
    conn->tx.unsent_bytes = packet->length;
    if (conn->candidates) { /* a candidate may be another host, which must not get the token */
        memcpy(conn->candidates, paths, count * sizeof(*paths));
        conn->candidate_count = count;
        conn->tx.window = 0;
        dgram_send_liveness_probes(conn);
    }
    dgram_transmit(conn);
    *conn_p = &conn->super;
    return UCS_OK;
}

void dgram_send_liveness_probes(dgram_conn_t *conn)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    uct_monitor_t *monitor = &conn->monitor;

    for (size_t i = 0; i < conn->candidate_count; i++) {
        if (iface->ops->has_source_addresses)
            memcpy(monitor->address.host, conn->candidates ? &conn->candidates[i] : &conn->path,
                   sizeof(ucs_sockaddr_t));
        monitor->path_index = i;
        monitor->counter_key = conn->tx.confirm_mark ? conn->conn_id ^ 1 : 0;
        uct_liveness_send_probe(iface->liveness, monitor, &conn->super);
    }
}

void dgram_read_liveness_report(dgram_conn_t *conn)
{
    uct_probe_report_t report =
        uct_liveness_take_report(dgram_conn_get_iface(conn)->liveness, &conn->monitor);

    if (!report.is_valid || report.path_index >= conn->candidate_count)
        return;
    if (conn->candidates) {
        conn->path = conn->candidates[report.path_index];
        conn->max_size = get_max_size(conn, &conn->path, true);
        stop_probing(conn);
        conn->tx.window = DGRAM_INITIAL_RWND;
        conn->tx.probe_count = 0;
    }
    if (report.has_counter)
        dgram_update_confirmation(conn, report.counter);
}

void dgram_check_liveness(dgram_conn_t *conn)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    uct_liveness_result_t result =
        uct_liveness_check(iface->liveness, &conn->monitor, &conn->super);

    if (result == UCT_LIVENESS_PROBE_DUE)
        dgram_send_liveness_probes(conn);
    else if (result == UCT_LIVENESS_CLOSED)
        dgram_set_pending_error(conn, UCS_ERR_CONNECTION_RESET);
    else if (result == UCT_LIVENESS_TIMED_OUT)
        dgram_set_pending_error(conn,
                                conn->has_reply ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE);
}

void dgram_on_unreachable(dgram_iface_t *iface, const dgram_header_t *header, bool is_refused)
{
    dgram_conn_t *conn = ucs_map_get(&iface->conns_by_id, header->conn_id ^ 1);

    /* A route that has worked may recover, so only a refusal ends an established connection. */
    if (conn && (is_refused || !conn->has_reply))
        dgram_set_pending_error(conn, is_refused ? UCS_ERR_CONNECTION_RESET : UCS_ERR_UNREACHABLE);
}
