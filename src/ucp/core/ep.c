#include <ucp/core/ep.h>
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>

#include <stdlib.h>

constexpr uint32_t NUMBER_MASK = UCS_MASK(UCP_EP_RANGE_SHIFT);

/* A reply handle has no documented lifetime, so its memory stays valid until the user closes it.
 * When a peer has more retired reply endpoints than this, a new one reuses the oldest handle. A
 * late reply through that handle still reaches the same worker. */
constexpr size_t MAX_RETIRED_EPS = 64;

static ucp_ep_range_t get_range(uint32_t id)
{
    return id >> UCP_EP_RANGE_SHIFT;
}

static uint32_t get_paired_id(uint32_t id)
{
    return get_range(id) == UCP_EP_RANGE_LOOPBACK_PAIR ? ((id - 1) ^ 1) + 1 : id;
}

static void free_ep_memory(ucs_deferred_free_t *deferred_free)
{
    free(ucs_container_of(deferred_free, ucp_ep_t, deferred_free));
}

ucp_ep_t *ucp_ep_new(ucp_peer_t *peer, uint32_t id)
{
    ucp_ep_t *ep = calloc(1, sizeof(*ep));
    if (!ep || ucs_map_put(&peer->eps_by_id, id, ep) != UCS_OK) {
        ucs_fail_errno("creating an endpoint");
        free(ep);
        return nullptr;
    }

    ep->lane = peer->lanes[0];
    ep->peer = peer;
    ep->worker = peer->worker;
    ep->id = id;
    ep->remote_id = get_paired_id(id);
    ep->deferred_free.destroy = free_ep_memory;
    ucp_set_name(ep->name, nullptr, "endpoint", ep);
    ucs_list_init(&ep->directed);
    ucs_list_init(&ep->retired_link);
    ucs_list_init(&ep->stream.receives);
    ucs_list_init(&ep->stream.rdescs);
    ucs_list_init(&ep->stream.readable_link);
    ucs_list_append(&peer->eps, &ep->link);
    return ep;
}

static void remove_from_retired(ucp_ep_t *ep)
{
    ep->peer->retired_ep_count -= !ucs_list_is_empty(&ep->retired_link);
    ucs_list_detach(&ep->retired_link);
}

static void unmap_id(ucp_ep_t *ep)
{
    ucs_map_t *eps = &ep->peer->eps_by_id;

    remove_from_retired(ep);
    if (ucs_map_get(eps, ep->id) == ep)
        ucs_map_remove(eps, ep->id);
}

static bool has_stream_feature(const ucp_ep_t *ep)
{
    return ep->worker->context->features & UCP_FEATURE_STREAM;
}

/* Sends nothing if the peer can have no state for `ep`. A sockaddr endpoint closes its
 * connection instead. */
static void send_closed_frame(ucp_ep_t *ep)
{
    if (get_range(ep->id) < UCP_EP_RANGE_LISTENER && ep->lane->status == UCS_OK &&
        (ep->has_reply_ep || (ep->is_user_created && has_stream_feature(ep))))
        ucp_lane_send_ctrl(ep->lane, UCP_FRAME_EP_CLOSED, ep->remote_id, nullptr, 0);
}

/* Returns nullptr if out of memory. */
static ucp_ep_t *reuse_retired_ep(ucp_peer_t *peer, uint32_t id)
{
    ucp_ep_t *ep = ucs_list_first(&peer->retired_eps, ucp_ep_t, retired_link);

    if (ucs_map_put(&peer->eps_by_id, id, ep) != UCS_OK)
        return nullptr;
    unmap_id(ep);
    send_closed_frame(ep);
    ep->id = id;
    ep->remote_id = get_paired_id(id);
    ep->stream.status = UCS_OK;
    ep->has_reply_ep = false;
    ep->reuse_count++;
    return ep;
}

ucp_ep_t *ucp_ep_resolve(ucp_peer_t *peer, uint32_t id, bool reopen, bool *no_memory)
{
    ucp_ep_range_t range = get_range(id);
    ucp_ep_t *ep = ucs_map_get(&peer->eps_by_id, id);

    *no_memory = false;
    if (ep || (!reopen &&
               (range >= UCP_EP_RANGE_LISTENER || (id & NUMBER_MASK) <= peer->ep_counts[range])))
        return ep;
    ep = reopen && peer->retired_ep_count > MAX_RETIRED_EPS ? reuse_retired_ep(peer, id)
                                                            : ucp_ep_new(peer, id);
    *no_memory = !ep;
    return ep;
}

uct_rx_status_t ucp_ep_handle_closed_frame(ucp_lane_t *lane, uint64_t id, void *, size_t)
{
    ucp_peer_t *peer = lane->peer;

    if (id > UINT32_MAX || get_range(id) >= UCP_EP_RANGE_LISTENER)
        return UCT_RX_PROTO_ERROR;

    uint32_t *max_closed_number = &peer->max_closed_number[get_range(id)];
    *max_closed_number = ucs_max(*max_closed_number, id & NUMBER_MASK);
    ucp_ep_t *ep = ucs_map_get(&peer->eps_by_id, id);
    if (!ep)
        return UCT_RX_OK;

    if (!ep->is_user_created && ep->stream.bytes == 0 && ucs_list_is_empty(&ep->retired_link)) {
        ucs_list_append(&peer->retired_eps, &ep->retired_link);
        peer->retired_ep_count++;
    }
    ep->refcount++; /* a callback may close the endpoint */
    UCP_CALL_SERVICES(ep->worker, on_ep_remote_close, ep);
    ucp_ep_put(ep);
    return UCT_RX_OK;
}

uct_rx_status_t ucp_ep_handle_query_frame(ucp_lane_t *lane, uint64_t id, void *, size_t)
{
    ucp_peer_t *peer = lane->peer;

    if (id > UINT32_MAX || get_range(id) >= UCP_EP_RANGE_LISTENER)
        return UCT_RX_PROTO_ERROR;
    if ((id & NUMBER_MASK) > peer->ep_counts[get_range(id)])
        return UCT_RX_OK;

    /* eps_by_id omits closing endpoints, whose stream data may still be queued. */
    ucs_list_for_each(ucp_ep_t, ep, &peer->eps, link) {
        if (ep->id == id && ep->is_user_created)
            return UCT_RX_OK;
    }
    ucp_lane_send_ctrl(peer->lanes[0], UCP_FRAME_EP_CLOSED, get_paired_id(id), nullptr, 0);
    return UCT_RX_OK;
}

void ucp_ep_free(ucp_ep_t *ep)
{
    ucp_peer_t *peer = ep->peer;

    unmap_id(ep);
    UCP_CALL_SERVICES(ep->worker, on_ep_close, ep, UCS_ERR_CANCELED, true);
    ucs_stats_report(&ep->stats, ep->name);
    ucs_list_remove(&ep->link);
    ucp_worker_defer_free(ep->worker, &ep->deferred_free);
    ucp_peer_release_if_unused(peer);
}

void ucp_ep_fail(ucp_ep_t *ep, ucs_status_t status)
{
    ucp_peer_t *peer = ep->peer;

    if (!ep->is_user_visible) { /* kept for its stream data until ucp_ep_create or a reconnect */
        if (ep->stream.bytes == 0 || ucp_peer_find(ep->worker, peer->id) != peer)
            ucp_ep_free(ep);
        return;
    }
    if (ep->is_closing && ep->refcount == 0) { /* the close was waiting for the disconnect */
        ucp_ep_finish_closing(ep);
        return;
    }
    if (ep->status != UCS_OK)
        return;

    ep->status = status;
    UCP_CALL_SERVICES(ep->worker, on_ep_close, ep, status, false);
    if (ep->error_handler && !ep->is_closing) {
        uint64_t start = ucs_profile_begin();
        ep->error_handler(ep->user_data, ep, status);
        ucs_profile_end("error_handler", start, 0);
    }
}

static uint32_t get_next_id(const ucp_peer_t *peer, ucp_ep_range_t range)
{
    return (uint32_t)range << UCP_EP_RANGE_SHIFT | (peer->ep_counts[range] % NUMBER_MASK + 1);
}

static ucs_status_t connect_peer(ucp_peer_t *peer, ucp_address_view_t *address)
{
    uct_conn_t *conn;

    ucs_status_t status = ucp_peer_connect(peer, address, &conn);
    if (status == UCS_OK && (status = ucp_peer_add_conn(peer, conn)) != UCS_OK)
        conn->ops.close(conn);
    return status;
}

ucs_status_t ucp_ep_create_by_address(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                      ucp_ep_range_t range, ucp_ep_t **ep_p)
{
    ucp_address_view_t address;
    ucs_status_t status = ucp_address_unpack(params->address, &address);
    if (status != UCS_OK)
        return status;

    bool no_loopback =
        UCS_FIELD_OR(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
    if (no_loopback && address.identity.id == worker->identity.id)
        range = UCP_EP_RANGE_LOOPBACK_PAIR;

    ucp_peer_t *peer = ucp_peer_find(worker, address.identity.id);
    ucp_ep_t *ep = peer ? ucs_map_get(&peer->eps_by_id, get_next_id(peer, range)) : nullptr;

    if (!ep || (peer->status != UCS_OK && ep->stream.bytes == 0)) {
        if (!(peer = ucp_peer_get(worker, &address.identity)))
            return UCS_ERR_NO_MEMORY;
        if (!peer->lanes[0])
            status = connect_peer(peer, &address);
        if (status != UCS_OK || !(ep = ucp_ep_new(peer, get_next_id(peer, range)))) {
            ucp_peer_release_if_unused(peer);
            return status != UCS_OK ? status : UCS_ERR_NO_MEMORY;
        }
        /* The peer's close notification for this id, if any, was not stored. */
        if ((ep->id & NUMBER_MASK) <= peer->max_closed_number[range] && has_stream_feature(ep))
            ucp_lane_send_ctrl(ep->lane, UCP_FRAME_EP_QUERY, ep->remote_id, nullptr, 0);
    } else if (peer->is_disconnected) {
        /* The stream data remains readable, and the next progress call runs the error handler. */
        ep->status = UCS_OK;
        ucs_timer_start(&worker->loop, &peer->disconnect_timer, 0);
    }
    remove_from_retired(ep);
    peer->ep_counts[range] = ep->id & NUMBER_MASK;
    *ep_p = ep;
    return UCS_OK;
}

void ucp_ep_apply_params(ucp_ep_t *ep, const ucp_ep_params_t *params)
{
    ucp_err_handler_t handler =
        UCS_FIELD_OR(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler, (ucp_err_handler_t){});

    ep->is_user_visible = true;
    ep->is_user_created = get_range(ep->id) != UCP_EP_RANGE_PRIVATE;
    ep->error_handler = handler.cb;
    ep->user_data = UCS_FIELD_OR(params, UCP_EP_PARAM_FIELD_USER_DATA, user_data, handler.arg);
    if (params->field_mask & UCP_EP_PARAM_FIELD_NAME)
        ucp_set_name(ep->name, params->name, "endpoint", ep);
    if (ep->stream.bytes > 0 && ucs_list_is_empty(&ep->stream.readable_link))
        ucs_list_append(&ep->worker->readable_streams, &ep->stream.readable_link);
    if (ep->lane->conn)
        ucs_info("%s to %s uses %s/%s", ep->name, ep->peer->name, ep->lane->transport,
                 ep->lane->device);
    ucs_loop_boost_fd_polling(&ep->worker->loop);
}

ucs_status_t ucp_ep_create_private(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                   ucp_ep_t **ep_p)
{
    uct_gpu_load_drivers();
    UCP_WORKER_LOCK_SCOPE(worker);
    ucs_status_t status = ucp_ep_create_by_address(worker, params, UCP_EP_RANGE_PRIVATE, ep_p);
    if (status == UCS_OK)
        ucp_ep_apply_params(*ep_p, params);
    return status;
}

/* The process may exit as soon as the close completes. Returns whether a transfer now waits until
 * the peer's host has the frames of `ep`. */
static bool start_delivery_confirmation(ucp_ep_t *ep)
{
    uct_conn_t *conn = ep->lane->conn;

    ep->needs_confirmation = false;
    if (!conn || !conn->ops.confirm_delivery || conn->ops.confirm_delivery(conn) == UCS_OK)
        return false;

    ucp_request_t *request = ucp_request_new_internal(ep->worker);
    if (request)
        ucp_transfer_start_wait_tx(request, ep);
    return request;
}

/* Returns whether a transfer of `ep` now waits for the flush. */
static bool start_flush(ucp_ep_t *ep)
{
    ep->needs_flush = false;
    ep->refcount++; /* the flush may complete inside the call */
    UCP_CALL_SERVICES(ep->worker, on_ep_flush, ep);
    return --ep->refcount > 0;
}

void ucp_ep_finish_closing(ucp_ep_t *ep)
{
    ucp_request_t *request = ep->close_request;
    ucp_lane_t *lane = ep->lane;

    ucs_assert(ep->is_closing && ep->refcount == 0);
    if (ep->needs_flush && start_flush(ep))
        return;
    if (lane->status == UCS_OK && ep->needs_confirmation && start_delivery_confirmation(ep))
        return;
    if (lane->status == UCS_OK && lane->peer->cm_conn) {
        ucp_lane_set_pending_error(lane, UCS_ERR_CANCELED);
        return;
    }

    ucs_status_t status = ep->is_forced ? UCS_OK : request->final_status;
    send_closed_frame(ep);
    ucp_ep_free(ep);
    ucp_request_complete(request, status);
}

/* Counts the endpoints that the user has created or received, except retired reply endpoints. */
static bool has_open_ep(const ucp_peer_t *peer)
{
    ucs_list_for_each(ucp_ep_t, ep, &peer->eps, link) {
        if (ep->is_user_visible && !ep->is_closing && get_range(ep->id) != UCP_EP_RANGE_PRIVATE &&
            ucs_list_is_empty(&ep->retired_link))
            return true;
    }
    return false;
}

void ucp_ep_start_close(ucp_ep_t *ep, ucp_request_t *request, bool is_forced)
{
    ucp_peer_t *peer = ep->peer;

    ep->is_closing = true;
    ep->close_request = request;
    ep->refcount++; /* keeps `ep` alive through the callbacks that follow */
    ep->is_forced = is_forced;
    ep->needs_flush = ep->needs_confirmation = !is_forced;
    if (!peer->cm_conn) /* a sockaddr connection never reuses the id */
        unmap_id(ep);
    UCP_CALL_SERVICES(ep->worker, on_ep_close, ep, UCS_ERR_CANCELED, true);
    if (is_forced)
        ucp_lane_cancel_ep_requests(ep->lane, ep);
    /* A message names its source worker and no endpoint, so the last endpoint owns the receives. */
    if (is_forced && get_range(ep->id) < UCP_EP_RANGE_LISTENER && !has_open_ep(peer)) {
        ucp_peer_for_each_lane(lane, peer)
            ucp_lane_cancel_ep_requests(lane, nullptr);
    }
    ucp_ep_put(ep);
}
