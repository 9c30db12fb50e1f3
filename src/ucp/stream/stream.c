#include <ucp/proto/flow_control.h>
#include <ucp/proto/rdesc.h>
#include <ucp/stream/stream.h>
#include <ucs/arch/copy.h>
#include <ucs/debug/log.h>

constexpr size_t MIN_RDESC_SIZE = 4 * UCS_KIB; /* short frames share an rdesc */

static inline ucp_rdesc_t *get_first_rdesc(const ucp_ep_t *ep)
{
    return ucs_list_first(&ep->stream.rdescs, ucp_rdesc_t, stream.link);
}

/* Returns how many of `available` bytes `request` accepts: without WAITALL, only whole elements. */
static inline size_t get_recv_length(const ucp_request_t *request, size_t available)
{
    size_t length = ucs_min(available, ucp_dt_iter_get_remaining(&request->dt_iter)),
           element_size = request->stream.element_size;
    return request->stream.is_waitall || element_size <= 1 ? length
                                                           : length - length % element_size;
}

static inline void unpack_data(ucp_request_t *request, const void *data, size_t length)
{
    ucp_dt_iter_t *iter = &request->dt_iter;

    if (ucs_likely(!(request->flags & UCP_REQUEST_NEEDS_PACK))) {
        ucs_copy(iter->buffer + iter->offset, data, length);
        iter->offset += length;
    } else if (request->final_status == UCS_OK) {
        request->final_status = ucp_dt_iter_unpack(iter, data, length);
    } else {
        iter->offset += length;
    }
}

static inline bool is_recv_complete(const ucp_request_t *request)
{
    return ucp_dt_iter_get_remaining(&request->dt_iter) == 0 ||
           (request->dt_iter.offset > 0 && !request->stream.is_waitall);
}

static inline void complete_recv(ucp_request_t *request, ucs_status_t status)
{
    ucs_list_remove(&request->link);
    request->proto = nullptr;
    request->info.length = request->dt_iter.offset;
    ucp_ep_update_stats(request->ep, UCS_OP_STREAM_RECV, request->info.length);
    ucp_request_complete(request, status);
}

static void consume_buffered(ucp_ep_t *ep, size_t length)
{
    ep->stream.bytes -= length;
    if (ep->stream.bytes == 0) {
        ucs_list_detach(&ep->stream.readable_link);
        ep->stream.has_excess = false;
    }
}

static void unpack_buffered(ucp_ep_t *ep, ucp_request_t *request)
{
    size_t remaining = get_recv_length(request, ep->stream.bytes);

    consume_buffered(ep, remaining);
    while (remaining > 0) {
        ucp_rdesc_t *rdesc = get_first_rdesc(ep);
        size_t length = ucs_min(remaining, rdesc->length);
        unpack_data(request, rdesc->data, length);
        rdesc->data += length;
        rdesc->length -= length;
        remaining -= length;
        if (rdesc->length == 0) {
            ucs_list_remove(&rdesc->stream.link);
            ucp_rdesc_release(rdesc);
        }
    }
}

static bool buffer_data(ucp_lane_t *lane, ucp_ep_t *ep, const void *data, size_t length)
{
    ucp_rdesc_t *rdesc = ucs_container_of(ep->stream.rdescs.prev, ucp_rdesc_t, stream.link);

    if (ep->stream.bytes == 0 || rdesc->stream.free_length < length) {
        size_t capacity = ucs_max(length, MIN_RDESC_SIZE);
        bool is_excess = ucs_list_is_empty(&ep->stream.receives) &&
                         !ucp_worker_can_buffer_unexpected(ep->worker);
        if ((is_excess && !ucp_flow_admit_excess(lane, capacity)) ||
            !(rdesc = ucp_rdesc_new(ep->worker, capacity, 1)))
            return false;
        ep->stream.has_excess |= is_excess;
        rdesc->length = 0;
        rdesc->stream.free_length = capacity;
        ucs_list_append(&ep->stream.rdescs, &rdesc->stream.link);
    }
    memcpy(rdesc->data + rdesc->length, data, length);
    rdesc->length += length;
    rdesc->stream.free_length -= length;
    ep->stream.bytes += length;
    if (ep->is_user_visible && ucs_list_is_empty(&ep->stream.readable_link))
        ucs_list_append(&ep->worker->readable_streams, &ep->stream.readable_link);
    return true;
}

static uct_rx_status_t match_buffered(ucp_ep_t *ep)
{
    uct_rx_status_t rx_status = UCT_RX_OK;

    while (!ucs_list_is_empty(&ep->stream.receives)) {
        ucp_request_t *request = ucp_request_get_first(&ep->stream.receives);
        unpack_buffered(ep, request);
        if (!is_recv_complete(request))
            return UCT_RX_OK;
        complete_recv(request, request->final_status);
        rx_status = UCT_RX_OK_LAST;
    }
    return rx_status;
}

/* Buffers all of `data` first, because a callback may post a receive or close `ep`. */
static UCS_F_NOINLINE uct_rx_status_t buffer_and_match(ucp_lane_t *lane, ucp_ep_t *ep,
                                                       const void *data, size_t length)
{
    return buffer_data(lane, ep, data, length) ? match_buffered(ep) : UCT_RX_AGAIN;
}

uct_rx_status_t ucp_stream_on_frame(ucp_lane_t *lane, uint64_t ep_id, void *data, size_t length)
{
    ucp_ep_t *ep = ucs_map_get(&lane->peer->eps_by_id, ep_id);
    bool no_memory = false;

    if (ucs_unlikely(length == 0))
        return UCT_RX_OK;
    if (ucs_unlikely(!ep) && !(ep = ucp_ep_resolve(lane->peer, ep_id, false, &no_memory))) {
        if (no_memory)
            return UCT_RX_AGAIN;
        ucs_diag("discarded %zu stream bytes from %s for a closed endpoint", length,
                 lane->peer->name);
        return UCT_RX_OK;
    }

    ucs_list_t *receives = &ep->stream.receives;
    ucp_request_t *request = ucp_request_get_first(receives);
    if (ucs_list_is_empty(receives) || ep->stream.bytes > 0 ||
        get_recv_length(request, length) != length)
        return buffer_and_match(lane, ep, data, length);

    unpack_data(request, data, length);
    if (is_recv_complete(request))
        complete_recv(request, request->final_status);
    return ucs_list_is_empty(receives) ? UCT_RX_OK_LAST : UCT_RX_OK;
}

/* Buffered data that was shorter than one element of `request` may complete the next receive. */
static void cancel_recv(ucp_request_t *request)
{
    ucp_ep_t *ep = request->ep;

    ep->refcount++;
    complete_recv(request, UCS_ERR_CANCELED);
    match_buffered(ep);
    ucp_ep_put(ep);
}

static const ucp_proto_t recv_proto = {.name = "recv/stream", .cancel = cancel_recv};

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    bool waitall = (param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS) &&
                   (param->flags & UCP_STREAM_RECV_FLAG_WAITALL);
    bool is_first = ucs_list_is_empty(&ep->stream.receives);
    ucp_request_t *request;

    ucs_status_t status =
        ucp_request_new_typed(ep->worker, param, UCP_UNPACK, buffer, count, &request);
    if (status != UCS_OK)
        return ucp_request_reject(param, status);
    request->proto = &recv_proto;
    request->stream.is_waitall = waitall;
    request->stream.element_size = ucp_dt_get_element_size(ucp_dt_from_param(param));
    request->ep = ep;

    if (ucs_unlikely(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        (!is_first ||
         get_recv_length(request, ep->stream.bytes) <
             (waitall ? request->dt_iter.length : ucs_min(request->dt_iter.length, 1))))
        return ucp_request_abort_unstarted(request, param, UCS_ERR_NO_RESOURCE);

    ucs_list_append(&ep->stream.receives, &request->link);
    if (is_first && ep->stream.bytes > 0)
        unpack_buffered(ep, request);
    if (is_recv_complete(request) || ep->stream.status != UCS_OK) {
        if (length)
            *length = request->dt_iter.offset;
        complete_recv(request,
                      is_recv_complete(request) ? request->final_status : ep->stream.status);
    }
    return ucp_request_return(request, param, UCP_REQUEST_CB_LENGTH);
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    if (ep->stream.bytes == 0)
        return UCS_STATUS_PTR(ep->stream.status);

    ucp_rdesc_t *rdesc = get_first_rdesc(ep);
    ucs_list_remove(&rdesc->stream.link);
    consume_buffered(ep, rdesc->length);
    ucp_ep_update_stats(ep, UCS_OP_STREAM_RECV, rdesc->length);
    *length = rdesc->length;
    return ucp_rdesc_to_user_data(rdesc);
}

/* Does not use the endpoint, which may already be closed. */
void ucp_stream_data_release(ucp_ep_h, void *data)
{
    ucp_rdesc_t *rdesc = ucp_rdesc_from_user_data(data);

    UCP_WORKER_LOCK_SCOPE(rdesc->worker);
    ucp_rdesc_release(rdesc);
}

ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p)
{
    ucs_status_t status = ucp_request_check_status(request);

    if (status != UCS_INPROGRESS)
        *length_p = ucp_request_from_handle(request)->info.length;
    return status;
}

ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned)
{
    size_t count = 0;

    UCP_WORKER_LOCK_SCOPE(worker);
    for (; count < max_eps && !ucs_list_is_empty(&worker->readable_streams); count++) {
        ucp_ep_t *ep = ucs_list_first(&worker->readable_streams, ucp_ep_t, stream.readable_link);
        ucs_list_detach(&ep->stream.readable_link);
        poll_eps[count] = (ucp_stream_poll_ep_t){.ep = ep, .user_data = ep->user_data};
    }
    return (ssize_t)count;
}

void ucp_stream_on_ep_close(ucp_ep_t *ep, ucs_status_t status, bool is_closed)
{
    ep->stream.status = ucs_first_error(ep->stream.status, status);
    if (is_closed) {
        consume_buffered(ep, ep->stream.bytes);
        ucs_list_for_each(ucp_rdesc_t, rdesc, &ep->stream.rdescs, stream.link)
            ucp_rdesc_release(rdesc);
        ucs_list_init(&ep->stream.rdescs);
    }
    while (!ucs_list_is_empty(&ep->stream.receives))
        complete_recv(ucp_request_get_first(&ep->stream.receives), status);
}
