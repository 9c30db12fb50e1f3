#include <ucp/core/ep.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <stdlib.h>

/* After one of two lanes closes, the other is closed once it has been idle for this long. A peer
 * that disconnects gracefully closes both, but may still be sending on the second. */
constexpr uint64_t LINGER_TIME = 20 * UCS_MSEC;
constexpr uint64_t GRACEFUL_LINGER_TIME = 3 * UCS_SEC;

static bool has_live_lane(const ucp_peer_t *peer)
{
    ucp_peer_for_each_lane(lane, peer) {
        if (lane->conn)
            return true;
    }
    return false;
}

static void close_lanes(ucp_peer_t *peer, ucs_status_t status)
{
    ucp_peer_for_each_lane(lane, peer)
        ucp_lane_close(lane, status);
    UCP_CALL_SERVICES(peer->worker, on_peer_error, peer);
}

static void log_disconnect(const ucp_peer_t *peer)
{
    bool is_unhandled = ucs_list_is_empty(&peer->eps);
    ucs_list_for_each(ucp_ep_t, ep, &peer->eps, link)
        is_unhandled |= !ep->error_handler && !ep->is_closing;

    /* With no endpoint, no error handler runs, and a receive may wait for this peer forever. */
    ucs_log(peer->is_graceful || !is_unhandled ? UCS_LOG_LEVEL_DEBUG : UCS_LOG_LEVEL_WARN,
            "lost peer %s over %s: %s", peer->name, peer->lanes[0]->transport,
            ucs_status_string(peer->status));
}

static void finish_disconnect(ucp_peer_t *peer)
{
    ucs_list_t unnotified_eps;

    ucs_timer_stop(&peer->disconnect_timer);
    if (!peer->is_disconnect_logged)
        log_disconnect(peer);
    peer->is_disconnect_logged = peer->is_disconnected = peer->is_notifying = true;
    close_lanes(peer, peer->status);

    ucs_list_init(&unnotified_eps);
    ucs_list_splice(&unnotified_eps, &peer->eps);
    while (!ucs_list_is_empty(&unnotified_eps)) { /* an error handler may close any endpoint */
        ucp_ep_t *ep = ucs_list_first(&unnotified_eps, ucp_ep_t, link);
        ucs_list_remove(&ep->link);
        ucs_list_append(&peer->eps, &ep->link);
        ucp_ep_fail(ep, peer->status);
    }
    peer->is_notifying = false;
    ucp_peer_release_if_unused(peer);
}

static void start_linger_timer(ucp_peer_t *peer)
{
    ucs_timer_start(&peer->worker->loop, &peer->disconnect_timer,
                    peer->is_graceful ? GRACEFUL_LINGER_TIME : LINGER_TIME);
}

static unsigned handle_disconnect_timer(ucs_timer_t *timer)
{
    ucp_peer_t *peer = ucs_container_of(timer, ucp_peer_t, disconnect_timer);

    ucp_peer_for_each_lane(lane, peer) {
        uct_conn_t *conn = lane->conn;
        if (conn && conn->ops.is_receiving && conn->ops.is_receiving(conn)) {
            start_linger_timer(peer);
            return 0;
        }
    }
    finish_disconnect(peer);
    return 1;
}

static void mark_failed(ucp_peer_t *peer, ucs_status_t status)
{
    if (peer->status != UCS_OK)
        return;
    peer->status = status;
    /* A graceful close proves only that the remote worker knows of that one connection's end. */
    if (peer->is_graceful ? peer->epoch && peer->remote_epoch : peer->epoch || peer->remote_epoch)
        ucp_peer_record_failed_epochs(peer);
}

void ucp_peer_abort(ucp_peer_t *peer)
{
    mark_failed(peer, UCS_ERR_CANCELED);
    ucp_peer_for_each_lane(lane, peer) {
        if (lane->status == UCS_OK)
            ucp_lane_set_pending_error(lane, UCS_ERR_CANCELED);
    }
}

void ucp_peer_on_lane_error(ucp_lane_t *lane, ucs_status_t status, bool is_graceful)
{
    ucp_peer_t *peer = lane->peer;

    peer->is_graceful |= is_graceful;
    mark_failed(peer, status);
    peer->is_notifying = true;
    ucp_lane_close(lane, status);
    peer->is_notifying = false;
    if (has_live_lane(peer))
        start_linger_timer(peer);
    else
        finish_disconnect(peer);
}

static void free_peer(ucs_deferred_free_t *deferred_free)
{
    ucp_peer_t *peer = ucs_container_of(deferred_free, ucp_peer_t, deferred_free);

    ucp_peer_for_each_lane(lane, peer)
        free(lane);
    ucs_map_cleanup(&peer->eps_by_id);
    ucs_map_cleanup(&peer->rndv.rts_rdescs);
    free(peer->cm_conn);
    free(peer->fallback);
    free(peer);
}

void ucp_peer_destroy(ucp_peer_t *peer)
{
    ucp_worker_t *worker = peer->worker;

    peer->is_notifying = true;
    close_lanes(peer, UCS_ERR_CANCELED);
    while (!ucs_list_is_empty(&peer->eps))
        ucp_ep_free(ucs_list_first(&peer->eps, ucp_ep_t, link));
    ucp_peer_for_each_lane(lane, peer) {
        ucs_list_detach(&lane->schedule_link);
        ucs_list_detach(&lane->unflushed_link);
    }
    if (ucp_peer_find(worker, peer->id) == peer)
        ucs_map_remove(&worker->peers_by_id, peer->id);
    ucs_timer_stop(&peer->disconnect_timer);
    ucs_list_remove(&peer->link);
    ucp_worker_defer_free(worker, &peer->deferred_free);
}

void ucp_peer_release_if_unused(ucp_peer_t *peer)
{
    if (!peer->is_notifying && ucs_list_is_empty(&peer->eps) && !has_live_lane(peer))
        ucp_peer_destroy(peer);
}

ucp_peer_t *ucp_peer_get(ucp_worker_t *worker, const uct_identity_t *identity)
{
    ucp_peer_t *peer = ucp_peer_find(worker, identity->id);
    if (peer && peer->status == UCS_OK)
        return peer;
    if (peer && peer->is_disconnected) /* releases stream data that no new endpoint can read */
        ucs_timer_start(&worker->loop, &peer->disconnect_timer, 0);

    peer = malloc(sizeof(*peer));
    if (!peer || ucs_map_put(&worker->peers_by_id, identity->id, peer) != UCS_OK) {
        ucs_fail_errno("adding a peer");
        free(peer);
        return nullptr;
    }
    *peer = (ucp_peer_t){.worker = worker,
                         .id = identity->id,
                         .rma.order_flags = worker->is_instrumented ? UCP_RMA_ORDER_ALWAYS : 0,
                         .disconnect_timer.expired = handle_disconnect_timer,
                         .deferred_free.destroy = free_peer};
    memcpy(peer->name, identity->name, sizeof(peer->name));
    ucs_make_printable(peer->name);
    ucs_list_init(&peer->rndv.stall_recvs);
    ucs_list_init(&peer->rndv.buffering.rts_rdescs);
    ucs_list_init(&peer->eps);
    ucs_list_init(&peer->retired_eps);
    ucs_list_append(&worker->peers, &peer->link);
    return peer;
}

ucs_status_t ucp_peer_add_conn(ucp_peer_t *peer, uct_conn_t *conn)
{
    if (peer->lanes[UCP_MAX_LANES - 1])
        return UCS_ERR_EXCEEDS_LIMIT;

    ucp_lane_t *lane = ucp_lane_new(peer);
    if (lane)
        ucp_lane_attach(lane, conn);
    return lane ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void ucp_peer_reset(ucp_peer_t *peer)
{
    ucs_map_remove(&peer->worker->peers_by_id, peer->id);
    mark_failed(peer, UCS_ERR_CONNECTION_RESET);
    finish_disconnect(peer);
}
