/* Runs active-message handlers, and manages the data that they keep. */
#include <ucp/am/am.h>
#include <ucp/core/ep.h>
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>

#include <stdlib.h>

constexpr size_t FRAME_ALIGNMENT = 8; /* a larger am_alignment requires a copy */

ucs_status_t ucp_am_set_handler(ucp_worker_t *worker, unsigned id, const ucp_am_handler_t *handler)
{
    UCP_WORKER_LOCK_SCOPE(worker);
    size_t count = worker->am_handler_count, new_count = ucs_align_up(id + 1, 64);
    ucp_am_handler_t *handlers = id < count
                                     ? worker->am_handlers
                                     : realloc(worker->am_handlers, new_count * sizeof(*handlers));
    if (!handlers)
        return ucs_fail_errno("setting a handler");

    for (; count < new_count; count++)
        handlers[count] = (ucp_am_handler_t){};
    handlers[id] = *handler;
    worker->am_handlers = handlers;
    worker->am_handler_count = count;
    return UCS_OK;
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param)
{
    if (!(param->field_mask & UCP_AM_HANDLER_PARAM_FIELD_ID) ||
        !(param->field_mask & UCP_AM_HANDLER_PARAM_FIELD_CB) || param->id > UINT16_MAX)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_worker_set_am_recv_handler: set `cb`, an `id` "
                                               "from 0 to 65535, and their bits in `field_mask`");

    return ucp_am_set_handler(
        worker, param->id,
        &(ucp_am_handler_t){
            .callback = param->cb,
            .arg = UCS_FIELD_OR(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg, nullptr),
            .persistent = UCS_FIELD_OR(param, UCP_AM_HANDLER_PARAM_FIELD_FLAGS, flags, 0) &
                          UCP_AM_FLAG_PERSISTENT_DATA});
}

void ucp_am_cleanup(ucp_worker_t *worker)
{
    free(worker->am_handlers);
}

static inline const ucp_am_handler_t *find_handler(const ucp_worker_t *worker, unsigned id)
{
    const ucp_am_handler_t *handler =
        id < worker->am_handler_count ? &worker->am_handlers[id] : nullptr;
    return handler && (handler->callback || handler->legacy_callback) ? handler : nullptr;
}

/* Returns the handler's status. */
static ucs_status_t call_handler(ucp_lane_t *lane, ucp_am_imm_t imm, const void *header, void *data,
                                 size_t length, uint64_t attr)
{
    const ucp_am_handler_t *handler = find_handler(lane->worker, imm.id);
    ucp_am_recv_param_t param = {.recv_attr = attr};
    bool no_memory;

    if (!handler) {
        ucs_warn("dropped an active message from %s: id %u has no handler; set handlers before the "
                 "first progress call",
                 lane->peer->name, imm.id);
        return UCS_ERR_NO_ELEM;
    }
    if (imm.reply_ep &&
        (param.reply_ep = ucp_ep_resolve(lane->peer, imm.reply_ep, true, &no_memory))) {
        param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        param.reply_ep->is_user_visible = true;
    }

    ucp_worker_update_stats(lane->worker, UCS_OP_AM_RECV, length);
    uint64_t start = ucs_profile_begin();
    ucs_status_t status =
        handler->callback
            ? handler->callback(handler->arg, header, imm.header_length, data, length, &param)
            : handler->legacy_callback(handler->arg, data, length, param.reply_ep,
                                       attr ? UCP_CB_PARAM_FLAG_DATA : 0);
    ucs_profile_end("am_handler", start, length);
    return status;
}

/* Holds an extra reference, because the handler may release `rdesc` before it returns. */
static void deliver_rdesc(ucp_lane_t *lane, ucp_am_imm_t imm, const void *header,
                          ucp_rdesc_t *rdesc, uint64_t attr)
{
    rdesc->refcount++;
    ucs_status_t status =
        call_handler(lane, imm, header, ucp_rdesc_to_user_data(rdesc), rdesc->length, attr);
    if (!rdesc->is_consumed && status != UCS_INPROGRESS)
        ucp_rdesc_reject(rdesc, status);
    ucp_rdesc_release(rdesc);
}

static UCS_F_NOINLINE uct_rx_status_t deliver_slow(ucp_lane_t *lane, ucp_am_imm_t imm, char *data,
                                                   size_t length)
{
    ucp_worker_t *worker = lane->worker;
    const ucp_am_handler_t *handler = find_handler(worker, imm.id);

    if (!handler || (!handler->persistent && (uintptr_t)data % worker->am_alignment == 0)) {
        call_handler(lane, imm, data + length, data, length, 0);
        return UCT_RX_OK;
    }
    ucp_rdesc_t *rdesc = ucp_rdesc_new(worker, length, worker->am_alignment);
    if (!rdesc)
        return UCT_RX_AGAIN;
    memcpy(rdesc->data, data, length);
    deliver_rdesc(lane, imm, data + length, rdesc, UCP_AM_RECV_ATTR_FLAG_DATA);
    return UCT_RX_OK;
}

uct_rx_status_t ucp_am_on_frame(ucp_lane_t *lane, uint64_t raw_imm, void *payload, size_t length)
{
    static const ucp_am_recv_param_t default_param = {};
    const ucp_worker_t *worker = lane->worker;
    ucp_am_imm_t imm = {.raw = raw_imm};

    if (ucs_unlikely(imm.header_length > length))
        return UCT_RX_PROTO_ERROR;
    length -= imm.header_length;

    const ucp_am_handler_t *handler = find_handler(worker, imm.id);
    if (ucs_unlikely(!handler || !handler->callback || handler->persistent || imm.reply_ep ||
                     worker->is_instrumented || worker->am_alignment > FRAME_ALIGNMENT))
        return deliver_slow(lane, imm, payload, length);
    handler->callback(handler->arg, (char *)payload + length, imm.header_length, payload, length,
                      &default_param);
    return UCT_RX_OK;
}

static void deliver_received_data(ucp_request_t *recv_request, ucs_status_t status)
{
    ucp_rdesc_t *rdesc = recv_request->user_data;

    rdesc->state = UCP_RDESC_COMPLETE;
    if (status == UCS_OK && !rdesc->worker->is_destroying)
        deliver_rdesc(rdesc->lane, (ucp_am_imm_t){.raw = rdesc->msg_info.imm},
                      rdesc->msg_info.header, rdesc, UCP_AM_RECV_ATTR_FLAG_DATA);
    else
        ucp_rdesc_release(rdesc);
}

uct_rx_status_t ucp_am_on_msg_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info)
{
    ucp_am_imm_t imm = {.raw = msg_info->imm};
    const ucp_am_handler_t *handler = find_handler(lane->worker, imm.id);
    ucp_rdesc_t *rdesc;

    if (imm.header_length != msg_info->header_length)
        return UCT_RX_PROTO_ERROR;
    if (!msg_info->hdr.id)
        return ucp_rdesc_start_recv(lane, msg_info, lane->worker->am_alignment,
                                    deliver_received_data, &rdesc);

    if (handler && handler->legacy_callback) { /* gets only complete data */
        if (ucp_rndv_claim(lane, msg_info->hdr.id) &&
            ucp_rdesc_start_recv(lane, msg_info, lane->worker->am_alignment, deliver_received_data,
                                 &rdesc) != UCT_RX_OK)
            ucp_lane_send_ack(lane, msg_info->hdr.id, UCS_ERR_NO_MEMORY);
        return UCT_RX_OK;
    }
    if (!(rdesc = ucp_rdesc_new_rts(lane, msg_info)))
        return UCT_RX_AGAIN;
    if (ucp_rdesc_claim(rdesc))
        deliver_rdesc(lane, imm, msg_info->header, rdesc, UCP_AM_RECV_ATTR_FLAG_RNDV);
    else
        ucp_rdesc_reject(rdesc, UCS_ERR_CANCELED);
    return UCT_RX_OK;
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(worker);
    ucp_rdesc_t *rdesc = ucp_rdesc_from_user_data(data_desc);
    ucp_request_t *request;

    if (rdesc->is_consumed) {
        ucs_error("ucp_am_recv_data_nbx: `data_desc` was already received or released");
        return ucp_request_reject(param, UCS_ERR_INVALID_PARAM);
    }
    if ((param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        rdesc->state != UCP_RDESC_COMPLETE)
        return ucp_request_reject(param, UCS_ERR_NO_RESOURCE);
    ucs_status_t status =
        ucp_request_new_typed(rdesc->worker, param, UCP_UNPACK, buffer, count, &request);
    if (status != UCS_OK)
        return ucp_request_reject(param, status);

    rdesc->is_consumed = true;
    ucp_rdesc_receive(rdesc, request);
    return ucp_request_return(request, param, UCP_REQUEST_CB_LENGTH);
}

void ucp_am_data_release(ucp_worker_h worker, void *data)
{
    ucp_rdesc_t *rdesc = ucp_rdesc_from_user_data(data);

    UCP_WORKER_LOCK_SCOPE(worker);
    if (!rdesc->is_consumed) {
        rdesc->is_consumed = true;
        ucp_rdesc_reject(rdesc, UCS_OK);
    }
}
