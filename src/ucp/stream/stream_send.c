/* Sends stream data. A send fails once the paired endpoint is known to be closed, because the peer
 * would discard the data. */
#include <ucp/proto/send.h>

static ucs_status_t progress_send(ucp_request_t *request)
{
    if (request->ep->stream.status != UCS_ERR_CONNECTION_RESET)
        return ucp_send_stream_proto.progress(request);
    ucp_transfer_complete(request, UCS_ERR_CONNECTION_RESET);
    return UCS_OK;
}

static const ucp_proto_t send_proto = {.name = "send/stream", .progress = progress_send};
static const ucp_message_type_t stream_message = {.frame_type = UCP_FRAME_STREAM,
                                                  .stats_op = UCS_OP_STREAM_SEND,
                                                  .proto = &send_proto,
                                                  .is_flow_controlled = true};

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    if (ucs_unlikely(ep->stream.status != UCS_OK))
        return ucp_request_reject(param, ep->stream.status);

    ucp_message_t message = {.type = &stream_message,
                             .imm = ep->remote_id,
                             .buffer = buffer,
                             .count = count,
                             .flags = UCP_REQUEST_EAGER};
    return ucp_send_inline(ep, message, param);
}
