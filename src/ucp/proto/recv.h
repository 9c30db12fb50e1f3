/* Receives the messages of every service: from one frame, or from UCT_FRAME_DATA fragments. */
#pragma once

#include <ucp/core/lane.h>
#include <ucs/arch/copy.h>

/* Unpacks a whole message into the buffer of `request`. */
static UCS_F_ALWAYS_INLINE ucs_status_t ucp_recv_unpack(ucp_request_t *request, const void *data,
                                                        size_t length)
{
    if (ucs_unlikely(length > request->dt_iter.length))
        return UCS_ERR_MESSAGE_TRUNCATED;
    if (ucs_unlikely(request->flags & UCP_REQUEST_NEEDS_PACK))
        return ucp_dt_iter_unpack(&request->dt_iter, data, length);
    ucs_copy(request->dt_iter.buffer, data, length);
    return UCS_OK;
}

/* Makes the transfer `request` receive `length` bytes with `proto`, whose cleanup must call
 * ucp_recv_data_cleanup. `length` is not 0 and fits the buffer. */
void ucp_recv_data_init(ucp_request_t *request, const ucp_proto_t *proto, size_t length);
void ucp_recv_data_cleanup(ucp_request_t *request);

/* Like ucp_transfer_alloc_id, for a request that receives `length` bytes of UCT_FRAME_DATA. */
[[nodiscard]] bool ucp_recv_alloc_id(ucp_request_t *request, size_t length);

/* Makes `request` receive the message of the UCP_FRAME_BEGIN that has just arrived on `lane`. */
void ucp_recv_start_eager(ucp_request_t *request, ucp_lane_t *lane, size_t length);

uct_rx_status_t ucp_recv_on_data(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length);
bool ucp_recv_on_data_readable(uct_conn_t *conn, uint64_t imm, size_t length);
