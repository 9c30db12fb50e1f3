/* Sends active messages. */
#include <ucp/proto/send.h>
#include <ucs/debug/log.h>

static const ucp_message_type_t am_message = {.frame_type = UCP_FRAME_AM,
                                              .stats_op = UCS_OP_AM_SEND,
                                              .proto = &ucp_send_proto,
                                              .is_read_in_place = true};

static inline uint32_t get_flags(const ucp_request_param_t *param)
{
    return (param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS) ? param->flags : 0;
}

static inline uint64_t make_imm(ucp_ep_t *ep, unsigned id, size_t header_length, uint32_t flags)
{
    ucp_am_imm_t imm = {.id = (uint16_t)id, .header_length = (uint16_t)header_length};

    if (flags & UCP_AM_SEND_FLAG_REPLY) {
        imm.reply_ep = ep->remote_id;
        ep->has_reply_ep = true;
    }
    return imm.raw;
}

static UCS_F_NOINLINE ucs_status_ptr_t send_slow(ucp_ep_h ep, unsigned id, const void *header,
                                                 size_t header_length, const void *buffer,
                                                 size_t count, const ucp_request_param_t *param)
{
    uint32_t flags = get_flags(param);
    uint32_t protocol = ((flags & UCP_AM_SEND_FLAG_EAGER) ? UCP_REQUEST_EAGER : 0) |
                        ((flags & UCP_AM_SEND_FLAG_RNDV) ? UCP_REQUEST_RNDV : 0);

    if (id > UINT16_MAX)
        ucs_error("ucp_am_send_nbx: `id` %u is outside 0 to 65535", id);
    else if (header_length > UCP_MAX_HEADER)
        ucs_error("ucp_am_send_nbx: `header_length` %zu is above %d; send the rest as data",
                  header_length, UCP_MAX_HEADER);
    else if (protocol == (UCP_REQUEST_EAGER | UCP_REQUEST_RNDV))
        ucs_error("ucp_am_send_nbx: UCP_AM_SEND_FLAG_EAGER and _RNDV contradict each other");
    else
        return ucp_send(ep,
                        &(ucp_message_t){.type = &am_message,
                                         .imm = make_imm(ep, id, header_length, flags),
                                         .buffer = buffer,
                                         .count = count,
                                         .header = header,
                                         .header_length = header_length,
                                         .flags = protocol},
                        param);
    return ucp_request_reject(param, UCS_ERR_INVALID_PARAM);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    uint32_t flags = get_flags(param);
    size_t length = count;

    if (ucs_likely(
            header_length <= UCP_MAX_HEADER && id <= UINT16_MAX &&
            !(flags & UCP_AM_SEND_FLAG_RNDV) &&
            ucp_send_is_short(ep->lane, param, UCP_SEND_SLOW_PATH_ATTRS, &length, header_length))) {
        ucs_status_t status =
            ucp_send_frame(ep->lane->conn, UCP_FRAME_AM, make_imm(ep, id, header_length, flags),
                           buffer, length, header, header_length);
        if (ucs_likely(status == UCS_OK))
            return nullptr;
        if (status == UCS_INPROGRESS)
            return ucp_send_wait_tx(ep, param);
    }
    return send_slow(ep, id, header, header_length, buffer, count, param);
}
