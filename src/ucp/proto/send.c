#include <ucp/proto/rndv.h>
#include <ucp/proto/send.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

constexpr size_t MIN_GENERIC_FRAGMENT = 8 * UCS_KIB;
constexpr size_t GENERIC_FRAGMENT_COUNT = 16;

/* Sends up to `length` bytes of `iter`, followed by `header`, as one frame. */
static UCS_F_ALWAYS_INLINE ucs_status_t send_packed(uct_conn_t *conn, unsigned type, uint64_t imm,
                                                    ucp_dt_iter_t *iter, size_t length,
                                                    const void *header, size_t header_length)
{
    char *payload = conn->ops.reserve(conn, length + header_length);
    if (!payload)
        return UCS_ERR_NO_RESOURCE;

    ucs_status_t status = ucp_dt_iter_pack(iter, payload, length, &length);
    if (status != UCS_OK)
        return status;
    ucs_copy(payload + length, header, header_length);
    return conn->ops.commit(conn, type, imm, length + header_length);
}

/* Sends up to `max_length` bytes of the buffer, and `header_length` of the header, as one frame. */
static UCS_F_ALWAYS_INLINE ucs_status_t send_fragment(ucp_request_t *request, unsigned type,
                                                      uint64_t imm, size_t max_length,
                                                      size_t header_length)
{
    uct_conn_t *conn = request->lane->conn;
    ucp_dt_iter_t *iter = &request->dt_iter;
    size_t offset = iter->offset, length = ucs_min(ucp_dt_iter_get_remaining(iter), max_length);
    ucs_status_t status;

    if (request->flags & UCP_REQUEST_NEEDS_PACK) {
        status = send_packed(conn, type, imm, iter, length, request->send.header, header_length);
    } else {
        status = ucp_send_frame(conn, type, imm, iter->buffer + offset, length,
                                request->send.header, header_length);
        if (status != UCS_ERR_NO_RESOURCE)
            iter->offset = offset + length;
    }
    request->lane->batch_bytes += iter->offset - offset;
    return status;
}

static inline ucs_status_t send_single_frame(ucp_request_t *request)
{
    return send_fragment(request, request->send.type->frame_type, request->send.imm, SIZE_MAX,
                         request->send.header_length);
}

/* Converts the `status` of send_fragment to the result of a progress function. */
static UCS_F_ALWAYS_INLINE ucs_status_t finish_fragment(ucp_request_t *request, ucs_status_t status)
{
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    if (ucs_unlikely(UCS_STATUS_IS_ERR(status))) {
        ucp_transfer_complete(request, status);
    } else if (ucp_dt_iter_get_remaining(&request->dt_iter) == 0) {
        if (ucs_unlikely(request->flags & UCP_REQUEST_DELIVERY_ACK))
            ucp_transfer_move(request, UCP_QUEUE_WAIT_REMOTE);
        else
            ucp_transfer_complete_on_tx(request, status);
    }
    return UCS_OK;
}

/* Generic callbacks are far slower than a copy. So within a host, where frames are cheap, such a
 * message has many fragments, and the peer unpacks one while the next is packed. */
static inline size_t get_fragment_size(const ucp_request_t *request, const uct_conn_t *conn)
{
    if (request->dt_iter.kind != UCP_DT_ITER_GENERIC || conn->iface->tl->reach != UCT_REACH_HOST)
        return conn->sizes.fragment;

    size_t size =
        ucs_align_down(request->dt_iter.length / GENERIC_FRAGMENT_COUNT, MIN_GENERIC_FRAGMENT);
    return ucs_min(ucs_max(size, MIN_GENERIC_FRAGMENT), conn->sizes.fragment);
}

static inline size_t get_data_size(const ucp_request_t *request, uct_conn_t *conn)
{
    const ucp_dt_iter_t *iter = &request->dt_iter;

    if (request->flags & UCP_REQUEST_NEEDS_PACK)
        return get_fragment_size(request, conn);
    return conn->ops.get_data_size && ucp_transfer_is_only_queued(request)
               ? conn->ops.get_data_size(conn, iter->offset, ucp_dt_iter_get_remaining(iter))
               : conn->sizes.max_data;
}

ucs_status_t ucp_send_progress_data(ucp_request_t *request)
{
    uct_region_reader_t *reader = &request->worker->region_reader;
    bool is_in_region = request->flags & UCP_REQUEST_IN_REGION;
    ucs_status_t status = UCT_ERR_STALE_KEY;

    if (!is_in_region || uct_region_enter(reader, request->op.region_key)) {
        status = send_fragment(request, UCT_FRAME_DATA,
                               uct_data_imm_advance(request->remote_id, request->dt_iter.offset),
                               get_data_size(request, request->lane->conn), 0);
        if (is_in_region)
            uct_region_leave(reader);
    }
    if (ucs_unlikely(UCS_STATUS_IS_ERR(status)) && status != UCS_ERR_NO_RESOURCE)
        ucp_lane_send_ack(request->lane, request->remote_id, status);
    return finish_fragment(request, status);
}

void ucp_send_cleanup(ucp_request_t *request)
{
    if (ucs_unlikely(request->send.heap_header))
        free(request->send.heap_header);
}

const ucp_proto_t ucp_get_reply_proto = {.name = "send/reply", .progress = ucp_send_progress_data};

static const ucp_proto_t eager_data_proto = {.name = "send/eager",
                                             .progress = ucp_send_progress_data,
                                             .abort = ucp_transfer_abort_remote,
                                             .cleanup = ucp_send_cleanup,
                                             .is_mid_message = true};

static ucs_status_t send_begin(ucp_request_t *request)
{
    ucp_msg_hdr_t hdr = {.length = request->dt_iter.length,
                         .service = request->send.type->frame_type};
    uct_conn_t *conn = request->lane->conn;

    conn->more_follows = true;
    ucs_status_t status =
        ucp_send_frame(conn, UCP_FRAME_BEGIN, request->send.imm, &hdr, sizeof(hdr),
                       request->send.header, request->send.header_length);
    conn->more_follows = false;
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    request->proto = &eager_data_proto;
    return UCS_OK;
}

static inline bool is_paused(const ucp_request_t *request)
{
    return ucs_unlikely(request->lane->is_paused) && request->send.type->is_flow_controlled;
}

static inline bool needs_rndv(const ucp_request_t *request)
{
    const ucp_lane_t *lane = request->lane;
    size_t thresh =
        request->send.type->is_read_in_place ? lane->in_place_rndv_thresh : lane->rndv_thresh;

    return (request->flags & (UCP_REQUEST_SYNC | UCP_REQUEST_RNDV)) ||
           (!(request->flags & UCP_REQUEST_EAGER) && request->dt_iter.length >= thresh);
}

static inline bool fits_single_frame(const ucp_request_t *request)
{
    const uct_conn_t *conn = request->lane->conn;
    size_t length = request->dt_iter.length;

    return length + request->send.header_length <= conn->sizes.max_frame &&
           (length <= get_fragment_size(request, conn) || request->send.type->is_read_in_place);
}

static ucs_status_t move_to_paused(ucp_request_t *request)
{
    ucp_transfer_move(request, UCP_QUEUE_PAUSED);
    return UCS_OK;
}

ucs_status_t ucp_send_progress(ucp_request_t *request)
{
    if (is_paused(request))
        return move_to_paused(request);
    if (needs_rndv(request))
        return ucp_rndv_send_rts(request);
    return fits_single_frame(request) ? finish_fragment(request, send_single_frame(request))
                                      : send_begin(request);
}

static void cancel_unsent(ucp_request_t *request)
{
    ucp_transfer_complete(request, UCS_ERR_CANCELED);
}

const ucp_proto_t ucp_send_proto = {.name = "send/queued",
                                    .progress = ucp_send_progress,
                                    .cancel = cancel_unsent,
                                    .cleanup = ucp_send_cleanup};

static ucs_status_t progress_stream(ucp_request_t *request)
{
    if (is_paused(request))
        return move_to_paused(request);
    return finish_fragment(request,
                           send_fragment(request, request->send.type->frame_type, request->send.imm,
                                         request->lane->conn->sizes.fragment, 0));
}

const ucp_proto_t ucp_send_stream_proto = {.name = "send/stream", .progress = progress_stream};

/* The caller's header is valid only during its call. */
static void copy_header(ucp_request_t *request)
{
    auto send = &request->send;
    void *copy = &send->inline_header;

    if (send->header_length > sizeof(send->inline_header))
        copy = send->heap_header = malloc(send->header_length);
    if (copy)
        send->header = memcpy(copy, send->header, send->header_length);
    else
        ucp_transfer_complete(request, ucs_fail_errno("copying the header of a queued message"));
}

/* With FORCE_IMM_CMPL the user gets no request, but a flush or a close must wait for the frame. */
static void track_tx_completion(ucp_ep_t *ep)
{
    ucp_request_t *request = ucp_request_new_internal(ep->worker);
    if (request)
        ucp_transfer_start_wait_tx(request, ep);
}

static inline void set_message(ucp_request_t *request, const ucp_message_t *message)
{
    request->flags |= message->flags;
    request->send.type = message->type;
    request->send.imm = message->imm;
    request->send.header = message->header;
    request->send.header_length = message->header_length;
    request->send.heap_header = nullptr;
}

void ucp_send_convert_request(ucp_request_t *request, const ucp_message_t *message)
{
    set_message(request, message);
    request->proto = message->type->proto;
}

ucs_status_ptr_t ucp_send_request(ucp_request_t *request, ucp_ep_t *ep,
                                  const ucp_message_t *message, const ucp_request_param_t *param)
{
    ucp_lane_t *lane = request->lane = ep->lane;
    bool is_force_imm_cmpl = param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    if (ucs_unlikely(request->dt_iter.length > UCP_MAX_LENGTH))
        return ucp_request_abort_unstarted(
            request, param,
            ucs_fail(UCS_ERR_EXCEEDS_LIMIT, "message length %zu is not below 2^48; check the count",
                     request->dt_iter.length));
    set_message(request, message);
    if (ucs_unlikely(is_force_imm_cmpl) && request->dt_iter.length < lane->rndv_thresh)
        request->flags |= UCP_REQUEST_EAGER; /* in_place_rndv_thresh only serves speed */

    /* A single frame that the connection accepts now bypasses the queues. */
    if (lane->max_frame_short && !is_paused(request) && !needs_rndv(request) &&
        fits_single_frame(request))
        status = send_single_frame(request);
    else if (lane->status != UCS_OK)
        status = lane->status;

    if (status == UCS_INPROGRESS && !is_force_imm_cmpl) {
        ucp_transfer_start_wait_tx(request, ep);
    } else if (status == UCS_INPROGRESS) {
        track_tx_completion(ep);
        ucp_request_complete(request, UCS_OK);
    } else if (status != UCS_ERR_NO_RESOURCE || is_force_imm_cmpl) {
        ucp_request_complete(request, status);
    } else {
        ucp_transfer_start(request, ep, message->type->proto);
        if (request->proto == message->type->proto && message->header_length > 0)
            copy_header(request);
    }
    return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
}

/* Whether to pack `iter` straight into a frame, with no request. A contiguous buffer that was known
 * to be host memory has failed ucp_send_is_short already. */
static inline bool can_pack_short(const ucp_lane_t *lane, const ucp_message_t *message,
                                  const ucp_dt_iter_t *iter, const ucp_request_param_t *param)
{
    uint32_t attrs = param->op_attr_mask;

    return !(ucp_dt_iter_is_host_contig(iter) && ucp_dt_is_known_host(param, attrs)) &&
           ucp_send_fits_short(lane, iter->length, message->header_length) &&
           iter->length <= MIN_GENERIC_FRAGMENT && !(message->flags & ~UCP_REQUEST_EAGER) &&
           !(attrs & UCP_SEND_SLOW_PATH_ATTRS);
}

ucs_status_ptr_t ucp_send(ucp_ep_t *ep, const ucp_message_t *message,
                          const ucp_request_param_t *param)
{
    ucp_dt_iter_t iter;

    ucs_status_t status = ucp_dt_iter_start(&iter, UCP_PACK, message->buffer, message->count, param,
                                            ep->worker->context->unknown_mem_type);
    if (status != UCS_OK)
        return ucp_request_reject(param, status);

    status = can_pack_short(ep->lane, message, &iter, param)
                 ? send_packed(ep->lane->conn, message->type->frame_type, message->imm, &iter,
                               iter.length, message->header, message->header_length)
                 : UCS_ERR_NO_RESOURCE;
    if (status != UCS_ERR_NO_RESOURCE) {
        ucp_dt_iter_finish(&iter);
        return status == UCS_INPROGRESS ? ucp_send_wait_tx(ep, param)
                                        : ucp_request_return_status(ep->worker, param, status);
    }

    ucp_request_t *request = ucp_request_new(ep->worker, param, param->op_attr_mask);
    if (!request) {
        ucp_dt_iter_finish(&iter);
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    request->dt_iter = iter;
    ucp_request_set_dt_flags(request, param);
    ucp_ep_update_stats(ep, message->type->stats_op, iter.length);
    return ucp_send_request(request, ep, message, param);
}

ucs_status_ptr_t ucp_send_wait_tx(ucp_ep_t *ep, const ucp_request_param_t *param)
{
    if (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        track_tx_completion(ep);
        return nullptr;
    }

    ucp_request_t *request = ucp_request_new(ep->worker, param, param->op_attr_mask);
    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_transfer_start_wait_tx(request, ep);
    return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
}
