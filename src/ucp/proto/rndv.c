#include <ucp/proto/rndv_scheme.h>
#include <ucp/proto/stall.h>

constexpr size_t MAX_INLINE = 4 * UCS_KIB; /* of a synchronous message, in its RTS */

static const ucp_rndv_scheme_t *const schemes[UCP_RNDV_SCHEME_COUNT] = {
    [UCP_RNDV_GPU_IPC] = &ucp_rndv_gpu_ipc,
    [UCP_RNDV_SHM] = &ucp_rndv_shm,
    [UCP_RNDV_RDMA] = &ucp_rndv_rdma,
    [UCP_RNDV_CMA] = &ucp_rndv_cma,
    [UCP_RNDV_PIPELINE] = &ucp_rndv_pipeline};

bool ucp_msg_info_parse(unsigned type, uint64_t imm, const void *payload, size_t length,
                        ucp_msg_info_t *msg_info)
{
    const ucp_msg_hdr_t *hdr = payload;
    size_t offset = sizeof(*hdr);

    if (length < offset ||
        (type == UCP_FRAME_RTS ? !hdr->id : hdr->id || hdr->flags || !hdr->length))
        return false;
    hdr = memcpy(&msg_info->hdr, hdr, sizeof(*hdr));
    for (unsigned mask = hdr->flags & UCP_RTS_SCHEME_MASK; mask; mask &= mask - 1) {
        const ucp_rndv_scheme_t *scheme = schemes[__builtin_ctz(mask)];
        if (scheme->descriptor_size > length - offset)
            return false;
        memcpy((char *)msg_info + scheme->descriptor_offset, (const char *)payload + offset,
               scheme->descriptor_size);
        offset += scheme->descriptor_size;
    }

    size_t data_length = (hdr->flags & UCP_RTS_INLINE) ? hdr->length : 0;
    if (data_length > length - offset || length - offset - data_length > UCP_MAX_HEADER)
        return false;
    msg_info->imm = imm;
    msg_info->header = (const char *)payload + offset;
    msg_info->header_length = length - offset - data_length;
    msg_info->data = (const char *)payload + length - data_length;
    return true;
}

static void cancel_rts(ucp_request_t *request)
{
    if (request->lane->status != UCS_OK || (request->flags & UCP_REQUEST_DELIVERY_ACK))
        return;

    uint64_t *words = request->lane->conn->claim_words_out;
    bool has_word = ucp_claim_has_word(words, request->id);
    if (has_word && !ucp_claim_try_stage(words, request->id, UCP_CLAIM_DECIDED))
        return;
    ucp_lane_send_ctrl(request->lane, UCP_FRAME_RNDV_CANCEL, request->id, nullptr, 0);
    if (has_word) /* otherwise the receiver decides, and sends an ACK or an RTR */
        ucp_transfer_complete(request, UCS_ERR_CANCELED);
}

static bool abort_rts(ucp_request_t *request)
{
    ucp_lane_send_ctrl(request->lane, UCP_FRAME_RNDV_CANCEL, request->id, nullptr, 0);
    return true;
}

/* The buffer returns to the user, so the peer must discard whatever it reads from now on. */
void ucp_rndv_cleanup_send(ucp_request_t *request)
{
    const uct_conn_t *conn = request->lane->conn;

    ucs_store_relaxed(&request->send.cma_guard, 0);
    if ((request->send.rts_flags & (UCS_BIT(UCP_RNDV_SHM) | UCS_BIT(UCP_RNDV_GPU_IPC))) && conn)
        ucp_claim_try_stage(conn->claim_words_out, request->id, UCP_CLAIM_REVOKED);
    /* Orders both stores before the user's next store to the buffer. Pairs with the peer's check
     * after it reads: in the transport's cma_read, or in ucp_rndv_complete_mapped. */
    ucs_release_fence();
    ucp_send_cleanup(request);
}

static const ucp_proto_t rts_proto = {.name = "send/rndv/rts",
                                      .cancel = cancel_rts,
                                      .abort = abort_rts,
                                      .cleanup = ucp_rndv_cleanup_send,
                                      .on_ack = ucp_transfer_complete};

ucs_status_t ucp_rndv_send_rts(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;
    ucp_dt_iter_t *iter = &request->dt_iter;
    auto send = &request->send;
    bool is_sync = request->flags & UCP_REQUEST_SYNC;
    bool is_inline = is_sync && iter->length <= MAX_INLINE && iter->length < lane->rndv_thresh;
    size_t max_descriptors_size = ucp_dt_iter_is_on_gpu(iter)
                                      ? sizeof(uct_gpu_ref_t)
                                      : sizeof(uct_remote_buffer_t) + sizeof(ucp_shm_ref_t);
    size_t length = sizeof(ucp_msg_hdr_t), packed_length = 0;

    char *payload =
        lane->conn->ops.reserve(lane->conn, length + send->header_length +
                                                (is_inline ? iter->length : max_descriptors_size));
    if (!payload)
        return UCS_ERR_NO_RESOURCE;
    if (!ucp_transfer_alloc_id(request))
        return UCS_OK;

    send->rts_flags = is_inline ? UCP_RTS_INLINE : 0;
    if (request->flags & UCP_REQUEST_DELIVERY_ACK)
        send->rts_flags |= UCP_RTS_DELIVERY_ACK;
    if (send->type->is_bufferable && !is_sync && iter->length < lane->buffered_thresh)
        send->rts_flags |= UCP_RTS_BUFFERABLE;
    for (unsigned i = 0; i < UCP_RNDV_SCHEME_COUNT && !is_inline; i++) {
        if (schemes[i]->pack_rts && schemes[i]->pack_rts(request, payload + length)) {
            send->rts_flags |= UCS_BIT(i);
            length += schemes[i]->descriptor_size;
        }
    }
    *(ucp_msg_hdr_t *)payload = (ucp_msg_hdr_t){.length = iter->length,
                                                .service = send->type->frame_type,
                                                .flags = send->rts_flags,
                                                .id = request->id};
    ucs_copy(payload + length, send->header, send->header_length);
    length += send->header_length;

    ucs_status_t status =
        is_inline ? ucp_dt_iter_pack(iter, payload + length, iter->length, &packed_length) : UCS_OK;
    if (status != UCS_OK) {
        ucp_transfer_complete(request, status);
        return UCS_OK;
    }
    lane->conn->ops.commit(lane->conn, UCP_FRAME_RTS, send->imm, length + packed_length);
    request->proto = &rts_proto;
    ucp_transfer_move(request, UCP_QUEUE_WAIT_REMOTE);
    return UCS_OK;
}

static inline bool is_announced(unsigned scheme, unsigned rts_flags)
{
    return !schemes[scheme]->pack_rts || (rts_flags & UCS_BIT(scheme));
}

uct_rx_status_t ucp_rndv_on_rtr(ucp_lane_t *lane, uint64_t id, void *payload, size_t length)
{
    ucp_rtr_t rtr;

    if (length < UCP_RTR_MIN_SIZE || length > sizeof(rtr))
        return UCT_RX_PROTO_ERROR;
    ucs_copy(&rtr, payload, length);
    if (!rtr.id || rtr.scheme >= UCP_RNDV_SCHEME_COUNT || length != schemes[rtr.scheme]->rtr_size)
        return UCT_RX_PROTO_ERROR;

    ucp_request_t *request = ucp_transfer_find(lane, id);
    if (!request) { /* its endpoint was closed by force */
        ucp_lane_send_ack(lane, rtr.id, UCS_ERR_CANCELED);
        return UCT_RX_OK;
    }
    if (request->proto != &rts_proto || ucp_dt_iter_get_remaining(&request->dt_iter) == 0 ||
        !is_announced(rtr.scheme, request->send.rts_flags))
        return UCT_RX_PROTO_ERROR;
    request->remote_id = rtr.id;
    return schemes[rtr.scheme]->on_rtr(request, &rtr);
}

bool ucp_rndv_claim(const ucp_lane_t *lane, uint64_t id)
{
    uint64_t *words = lane->conn->claim_words_in;
    return !ucp_claim_has_word(words, id) || ucp_claim_try_stage(words, id, UCP_CLAIM_DECIDED);
}

bool ucp_rndv_is_cancelled(const ucp_lane_t *lane, uint64_t id)
{
    const uint64_t *words = lane->conn->claim_words_in;
    return ucp_claim_has_word(words, id) && ucp_claim_has_stage(words, id, UCP_CLAIM_DECIDED);
}

/* The sender waits for an ACK if it has data left to send, or has asked for one. */
static void complete_recv(ucp_request_t *request, ucs_status_t status)
{
    if (request->dt_iter.offset < request->info.length ||
        (request->flags & UCP_REQUEST_DELIVERY_ACK))
        ucp_transfer_ack_and_complete(request, status);
    else
        ucp_transfer_complete(request, status);
}

static const ucp_proto_t recv_proto = {.name = "recv/rndv",
                                       .abort = ucp_transfer_abort_remote,
                                       .cleanup = ucp_recv_data_cleanup,
                                       .complete_recv = complete_recv};

void ucp_rndv_start_recv(ucp_request_t *request, ucp_lane_t *lane, const ucp_msg_info_t *rts)
{
    size_t length = rts->hdr.length;

    ucp_transfer_init(request, lane, nullptr);
    request->remote_id = rts->hdr.id;
    if ((rts->hdr.flags & UCP_RTS_INLINE) || length == 0 || length > request->dt_iter.length) {
        ucp_transfer_ack_and_complete(request, ucp_recv_unpack(request, rts->data, length));
        return;
    }

    ucp_recv_data_init(request, &recv_proto, length);
    if (rts->hdr.flags & UCP_RTS_DELIVERY_ACK)
        request->flags |= UCP_REQUEST_DELIVERY_ACK;
    /* The last scheme accepts every receive. */
    for (unsigned i = 0; i < UCP_RNDV_SCHEME_COUNT; i++) {
        if (is_announced(i, rts->hdr.flags) &&
            (!schemes[i]->is_usable || schemes[i]->is_usable(request)) &&
            schemes[i]->start_recv(request, rts))
            return;
    }
}

bool ucp_rndv_send_rtr(ucp_request_t *request, ucp_rtr_t *rtr)
{
    if (!ucp_recv_alloc_id(request, request->info.length))
        return false;
    rtr->id = request->id;
    ucp_lane_send_ctrl(request->lane, UCP_FRAME_RTR, request->remote_id, rtr,
                       schemes[rtr->scheme]->rtr_size);
    return true;
}

void ucp_rndv_complete_mapped(ucp_request_t *request, ucs_status_t status)
{
    ucs_acquire_fence(); /* pairs with ucp_rndv_cleanup_send: reads the buffer before the word */
    bool is_revoked = ucp_claim_has_stage(request->lane->conn->claim_words_in, request->remote_id,
                                          UCP_CLAIM_REVOKED);
    ucp_transfer_ack_and_complete(request, is_revoked ? UCS_ERR_CANCELED : status);
}

uct_rx_status_t ucp_rndv_on_ack(ucp_lane_t *lane, uint64_t id, void *payload, size_t length)
{
    if (length != sizeof(ucs_status_t))
        return UCT_RX_PROTO_ERROR;

    ucp_request_t *request = id ? ucp_transfer_find(lane, id) : lane->eager_recv;
    ucs_status_t status = ucp_wire_read_status(payload);
    ucp_stall_record_activity(lane);
    if (!request)
        return UCT_RX_OK;
    if (status == UCS_OK && request->proto->complete_recv) /* data is still missing */
        return UCT_RX_PROTO_ERROR;
    if (request->proto->on_ack)
        request->proto->on_ack(request, status);
    else if (status == UCS_OK)
        return UCT_RX_PROTO_ERROR;
    else
        ucp_transfer_complete(request, status);
    return UCT_RX_OK;
}
