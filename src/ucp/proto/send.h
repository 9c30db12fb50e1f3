/* Sends the messages of every service. The protocol is selected when a message reaches the head of
 * the queue: one eager frame, several eager frames, or rendezvous (rndv.h). */
#pragma once

#include <ucp/core/ep.h>
#include <ucs/arch/copy.h>

/* The properties that all messages of a service share. */
typedef struct ucp_message_type {
    ucp_frame_type_t frame_type;
    ucs_op_t stats_op;
    const ucp_proto_t *proto; /* of a queued message that has sent nothing */
    bool is_flow_controlled;  /* waits while the lane is paused */
    bool is_bufferable;       /* the receiver may fetch a rendezvous that has no receive */
    bool is_read_in_place; /* the receiver uses the frame itself, so one frame beats a pipeline */
} ucp_message_type_t;

typedef struct {
    const ucp_message_type_t *type;
    uint64_t imm;
    const void *buffer;
    size_t count;
    const void *header; /* read only during the call */
    size_t header_length;
    uint32_t flags; /* UCP_REQUEST_SYNC, with or without _DELIVERY_ACK; _RNDV; or _EAGER */
} ucp_message_t;

/* The operation attributes that need a request even for the shortest message. */
constexpr uint32_t UCP_SEND_SLOW_PATH_ATTRS = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;

extern const ucp_proto_t ucp_send_proto;        /* can be cancelled until its first frame */
extern const ucp_proto_t ucp_send_stream_proto; /* sends each fragment as a separate message */
/* Sends the data of the peer's get `remote_id`, and does not use request->send. */
extern const ucp_proto_t ucp_get_reply_proto;

/* The functions of the protocols above, for other protocols to extend. */
ucs_status_t ucp_send_progress(ucp_request_t *request);
ucs_status_t ucp_send_progress_data(ucp_request_t *request);
void ucp_send_cleanup(ucp_request_t *request);

/* Sends a message of any length and datatype. Returns the result of the user's call. */
ucs_status_ptr_t ucp_send(ucp_ep_t *ep, const ucp_message_t *message,
                          const ucp_request_param_t *param);

/* Like ucp_send, with the buffer in request->dt_iter. */
ucs_status_ptr_t ucp_send_request(ucp_request_t *request, ucp_ep_t *ep,
                                  const ucp_message_t *message, const ucp_request_param_t *param);

/* Makes the queued transfer `request`, which has sent nothing, send `message`. The header must
 * remain valid until `request` completes. */
void ucp_send_convert_request(ucp_request_t *request, const ucp_message_t *message);

/* Returns the result of a call whose only frame the connection accepted with UCS_INPROGRESS. */
ucs_status_ptr_t ucp_send_wait_tx(ucp_ep_t *ep, const ucp_request_param_t *param);

/* Whether `length` bytes and a header may be sent now as one frame, with no request. */
static UCS_F_ALWAYS_INLINE bool ucp_send_fits_short(const ucp_lane_t *lane, size_t length,
                                                    size_t header_length)
{
    return length < lane->max_eager_short &&
           (header_length == 0 || length + header_length < lane->max_frame_short);
}

/* The test of every short send path: `param` has none of `slow_path_attrs`, and the buffer is
 * contiguous host memory that passes ucp_send_fits_short. Converts *count to bytes if so. */
static UCS_F_ALWAYS_INLINE bool ucp_send_is_short(const ucp_lane_t *lane,
                                                  const ucp_request_param_t *param,
                                                  uint32_t slow_path_attrs, size_t *count,
                                                  size_t header_length)
{
    return ucp_dt_is_contig_host(param, param->op_attr_mask, slow_path_attrs, count) &&
           ucp_send_fits_short(lane, *count, header_length);
}

/* Sends `data` followed by `header` as one frame. */
static UCS_F_ALWAYS_INLINE ucs_status_t ucp_send_frame(uct_conn_t *conn, unsigned type,
                                                       uint64_t imm, const void *data,
                                                       size_t length, const void *header,
                                                       size_t header_length)
{
    if (header_length == 0)
        return uct_conn_send(conn, type, imm, data, length);

    char *payload = (char *)conn->ops.reserve(conn, length + header_length);
    if (ucs_unlikely(!payload))
        return UCS_ERR_NO_RESOURCE;
    ucs_copy(payload, data, length);
    ucs_copy(payload + length, header, header_length);
    return conn->ops.commit(conn, type, imm, length + header_length);
}

/* ucp_send, with the short path inlined. */
static UCS_F_ALWAYS_INLINE ucs_status_ptr_t ucp_send_inline(ucp_ep_t *ep, ucp_message_t message,
                                                            const ucp_request_param_t *param)
{
    /* Only the slow path needs these after the transport's call. `volatile` keeps the compiler
     * from restoring them on the short path. */
    ucp_ep_t *volatile saved_ep = ep;
    const ucp_request_param_t *volatile saved_param = param;
    const void *volatile saved_buffer = message.buffer;
    volatile uint64_t saved_imm = message.imm, saved_count = message.count;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;
    const ucp_lane_t *lane = ep->lane;
    size_t length = message.count;

    if (ucs_likely(!(message.flags & ~UCP_REQUEST_EAGER) &&
                   ucp_send_is_short(lane, param, UCP_SEND_SLOW_PATH_ATTRS, &length,
                                     message.header_length)))
        status = ucp_send_frame(lane->conn, message.type->frame_type, message.imm, message.buffer,
                                length, message.header, message.header_length);
    if (ucs_likely(status == UCS_OK))
        return nullptr;
    if (status == UCS_INPROGRESS)
        return ucp_send_wait_tx(saved_ep, saved_param);

    ucp_message_t stored = message;
    stored.imm = saved_imm;
    stored.buffer = saved_buffer;
    stored.count = saved_count;
    return ucp_send(saved_ep, &stored, saved_param);
}
