/* The table of services, and the calls that select among them. */
#include <ucp/am/am.h>
#include <ucp/cm/cm_client.h>
#include <ucp/proto/shm_cache.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/tag.h>

static uct_rx_status_t dispatch_msg_start(ucp_lane_t *lane, unsigned type, uint64_t imm,
                                          void *payload, size_t length)
{
    ucp_msg_info_t msg_info;

    if (!ucp_msg_info_parse(type, imm, payload, length, &msg_info) ||
        (type == UCP_FRAME_BEGIN ? lane->eager_recv
                                 : ucs_map_get(&lane->peer->rndv.rts_rdescs, msg_info.hdr.id)))
        return UCT_RX_PROTO_ERROR;
    switch (msg_info.hdr.service) {
    case UCP_FRAME_TAG:
    case UCP_FRAME_TAG_IMMEDIATE:
        return ucp_tag_on_msg_start(lane, &msg_info);
    case UCP_FRAME_AM:
        return ucp_am_on_msg_start(lane, &msg_info);
    case UCP_FRAME_PUT:
        return ucp_rma_on_msg_start(lane, &msg_info);
    default:
        return UCT_RX_PROTO_ERROR;
    }
}

static uct_rx_status_t handle_begin(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length)
{
    return dispatch_msg_start(lane, UCP_FRAME_BEGIN, imm, payload, length);
}

static uct_rx_status_t handle_rts(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length)
{
    ucp_rndv_state_t *rndv = &lane->peer->rndv;

    if (rndv->rts_lane && rndv->rts_lane != lane)
        return UCT_RX_PROTO_ERROR;
    rndv->rts_lane = lane;
    return dispatch_msg_start(lane, UCP_FRAME_RTS, imm, payload, length);
}

static void init_proto(ucp_worker_t *worker)
{
    ucs_list_init(&worker->mapping_cache.lru);
}

static void close_proto_lane(ucp_lane_t *lane, ucs_status_t status)
{
    ucs_timer_stop(&lane->flow.timer);
    if (lane == lane->peer->rndv.rts_lane)
        ucp_rdescs_fail_pending(lane->peer, status);
}

static void release_rndv_state(ucp_peer_t *peer)
{
    ucs_timer_stop(&peer->rndv.buffering.timer);
    ucp_shm_cache_clear(peer);
    uct_gpu_trim_imports(0);
}

static void end_stream(ucp_ep_t *ep)
{
    ucp_stream_on_ep_close(ep, UCS_ERR_CONNECTION_RESET, false);
}

static const ucp_service_t cm_service = {
    .frame_handlers = {[UCP_FRAME_EP_CLOSED] = ucp_ep_handle_closed_frame,
                       [UCP_FRAME_EP_QUERY] = ucp_ep_handle_query_frame,
                       [UCP_FRAME_FAILED_EPOCH] = ucp_peer_handle_failed_epoch_frame},
    .cleanup = ucp_listeners_cleanup,
    .on_peer_error = ucp_cm_on_peer_error,
};

static const ucp_service_t stream_service = {
    .frame_handlers = {[UCP_FRAME_STREAM] = ucp_stream_on_frame},
    .on_ep_remote_close = end_stream,
    .on_ep_close = ucp_stream_on_ep_close,
};

static const ucp_service_t tag_service = {
    .frame_handlers = {[UCP_FRAME_TAG] = ucp_tag_on_frame,
                       [UCP_FRAME_TAG_IMMEDIATE] = ucp_tag_on_immediate,
                       [UCP_FRAME_RNDV_CANCEL] = ucp_tag_on_rndv_cancel},
    .init = ucp_tag_init,
    .cleanup = ucp_tag_cleanup,
    .on_ep_close = ucp_tag_on_ep_close,
};

static const ucp_service_t am_service = {
    .frame_handlers = {[UCP_FRAME_AM] = ucp_am_on_frame},
    .cleanup = ucp_am_cleanup,
};

static const ucp_service_t rma_service = {
    .frame_handlers = {[UCP_FRAME_PUT] = ucp_rma_on_put,
                       [UCP_FRAME_GET] = ucp_rma_on_get,
                       [UCP_FRAME_GET_CANCEL] = ucp_rma_on_get_cancel,
                       [UCP_FRAME_ATOMIC] = ucp_rma_on_atomic,
                       [UCP_FRAME_PUT_SIGNAL] = ucp_rma_on_put_signal,
                       [UCP_FRAME_FLUSH] = ucp_rma_on_flush,
                       [UCP_FRAME_RESULT] = ucp_rma_on_result},
    .on_lane_close = ucp_rma_on_lane_close,
    .on_ep_flush = ucp_rma_flush_for_close,
};

static const ucp_service_t proto_service = {
    .frame_handlers = {[UCP_FRAME_BEGIN] = handle_begin,
                       [UCP_FRAME_RTS] = handle_rts,
                       [UCP_FRAME_RTR] = ucp_rndv_on_rtr,
                       [UCP_FRAME_ACK] = ucp_rndv_on_ack,
                       [UCP_FRAME_FLOW] = ucp_flow_on_frame},
    .init = init_proto,
    .cleanup = ucp_rdescs_cleanup,
    .on_lane_close = close_proto_lane,
    .on_peer_error = release_rndv_state,
};

/* proto_service is last, because its cleanup frees the rdescs that the others refer to. */
static const ucp_service_t *const services[] = {
    &cm_service, &stream_service, &tag_service, &am_service, &rma_service, &proto_service, nullptr};

static uct_rx_status_t dispatch_frame(uct_conn_t *conn, unsigned type, uint64_t imm, void *payload,
                                      size_t length)
{
    const ucp_worker_t *worker = conn->iface_user;

    if (ucs_likely(type == UCP_FRAME_TAG))
        return ucp_tag_deliver(conn, imm, payload, length);
    if (type < UCP_FRAME_COUNT)
        return worker->frame_handlers[type](conn->user, imm, payload, length);
    return type == UCT_FRAME_DATA ? ucp_recv_on_data(conn->user, imm, payload, length)
                                  : UCT_RX_PROTO_ERROR;
}

static ucs_status_t dispatch_accept(uct_conn_t *conn)
{
    return conn->peer.cm_id ? ucp_cm_on_conn_accept(conn) : ucp_peer_on_conn_accept(conn);
}

static bool is_advisory_frame(unsigned type)
{
    return type == UCP_FRAME_EP_CLOSED || type == UCP_FRAME_EP_QUERY ||
           type == UCP_FRAME_FAILED_EPOCH;
}

static const ucp_worker_class_t worker_class = {
    .worker_size = sizeof(ucp_tag_worker_t),
    .conn_callbacks = {.on_frame = dispatch_frame,
                       .on_data_readable = ucp_recv_on_data_readable,
                       .on_accept = dispatch_accept,
                       .on_disconnect = ucp_peer_on_conn_disconnect,
                       .on_short_frames = ucp_tag_on_short_frames,
                       .is_advisory = is_advisory_frame},
    .services = services,
};

ucs_status_t ucpx_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                                const ucpx_worker_params_t *options, ucp_worker_h *worker_p)
{
    return ucp_worker_new(&worker_class, context, params, options, worker_p);
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p)
{
    return ucpx_worker_create(context, params, nullptr, worker_p);
}
