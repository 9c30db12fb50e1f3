/* Delivers each arriving tagged message to a posted receive, or to the unexpected queue. */
#include <ucp/tag/tag_recv.h>
#include <uct/tl/ring.h>

void ucp_tag_init(ucp_worker_t *worker)
{
    ucp_matcher_t *matcher = ucp_worker_get_matcher(worker);

    *matcher = (ucp_matcher_t){};
    ucp_expected_init(&matcher->expected);
    ucp_unexpected_init(&matcher->unexpected, worker);
}

static void finish_gpu_iters(ucs_list_t *receives)
{
    ucs_list_for_each(ucp_request_t, request, receives, link) {
        if (ucp_dt_iter_is_on_gpu(&request->dt_iter))
            ucp_dt_iter_finish(&request->dt_iter);
    }
}

void ucp_tag_cleanup(ucp_worker_t *worker)
{
    ucp_matcher_t *matcher = ucp_worker_get_matcher(worker);

    if (uct_gpu_has_driver()) {
        finish_gpu_iters(&matcher->expected.unindexed);
        finish_gpu_iters(&matcher->expected.indexed);
    }
    ucp_expected_cleanup(&matcher->expected);
    ucp_unexpected_cleanup(&matcher->unexpected);
    ucp_sources_cleanup(&matcher->sources);
}

/* Appends an unexpected entry with `length` bytes of payload before the `immediate` data.
 * `eager_length` is the number of bytes that the peer sends for this message without waiting for a
 * reply. */
static UCS_F_ALWAYS_INLINE ucp_unexpected_entry_t *append_entry(ucp_lane_t *lane, ucp_tag_t tag,
                                                                size_t length, size_t eager_length,
                                                                const void *immediate)
{
    ucp_worker_t *worker = lane->worker;
    ucp_matcher_t *matcher = ucp_worker_get_matcher(worker);
    bool is_excess =
        ucs_unlikely(worker->unexpected_bytes > 0) && !ucp_worker_can_buffer_unexpected(worker);

    if ((is_excess && !ucp_flow_admit_excess(lane, eager_length)) ||
        (ucs_unlikely(!lane->peer->tag_source) &&
         !(lane->peer->tag_source =
               ucp_sources_add(&matcher->sources, &matcher->unexpected, lane->peer))))
        return nullptr;

    ucp_unexpected_entry_t *entry =
        ucp_unexpected_append(&matcher->unexpected, tag, lane->peer->tag_source,
                              length + (immediate ? UCP_IMMEDIATE_SIZE : 0));
    if (ucs_unlikely(!entry)) {
        ucp_worker_report_no_memory(worker);
        return nullptr;
    }
    if (is_excess) {
        entry->is_excess = true;
        lane->peer->excess_count++;
    }
    if (immediate) {
        entry->has_immediate = true;
        memcpy(entry->payload + length, immediate, UCP_IMMEDIATE_SIZE);
    }
    return entry;
}

static void discard_entry(ucp_worker_t *worker, ucp_unexpected_entry_t *entry)
{
    ucp_unexpected_mark_matched(&ucp_worker_get_matcher(worker)->unexpected, entry);
    ucp_tag_free_entry(worker, entry);
}

/* Discards `entry` if `rdesc` is nullptr because its allocation failed. */
static uct_rx_status_t attach_rdesc(ucp_worker_t *worker, ucp_unexpected_entry_t *entry,
                                    ucp_rdesc_t *rdesc)
{
    if (!rdesc) {
        discard_entry(worker, entry);
        return UCT_RX_AGAIN;
    }
    entry->is_rdesc = true;
    *(ucp_rdesc_t **)entry->payload = rdesc;
    rdesc->entry = entry;
    return UCT_RX_OK;
}

static UCS_F_ALWAYS_INLINE uct_rx_status_t store_unexpected_frame(ucp_lane_t *lane, ucp_tag_t tag,
                                                                  const void *data, size_t length,
                                                                  const void *immediate)
{
    bool is_inline = length <= UCP_UNEXPECTED_MAX_INLINE;
    ucp_unexpected_entry_t *entry =
        append_entry(lane, tag, is_inline ? length : sizeof(void *), length, immediate);

    if (!entry)
        return UCT_RX_AGAIN;
    if (is_inline) {
        ucs_copy(entry->payload, data, length);
        return UCT_RX_OK;
    }
    ucp_rdesc_t *rdesc = ucp_rdesc_new(lane->worker, length, UCS_CACHE_LINE);
    if (rdesc)
        memcpy(rdesc->data, data, length);
    return attach_rdesc(lane->worker, entry, rdesc);
}

/* Returns the receive that accepts the message, without unposting it, or nullptr. */
static UCS_F_ALWAYS_INLINE ucp_request_t *find_expected(const ucp_lane_t *lane, ucp_tag_t tag,
                                                        size_t length)
{
    ucp_expected_t *expected = &ucp_worker_get_matcher(lane->worker)->expected;
    ucp_request_t *request = ucp_expected_get_first(expected);

    if (request ? !(request->flags & UCP_REQUEST_MULTI) &&
                      ucp_expected_matches(request, tag, lane->peer->id)
                : ucp_expected_is_empty(expected))
        return request;
    do
        request = ucp_expected_find(expected, tag, lane->peer->id);
    while (request && ucs_unlikely(request->flags & UCP_REQUEST_MULTI) &&
           !ucp_multi_can_accept(request, length));
    return request;
}

/* Assigns the message to `request` from find_expected. Returns the request that gets the data. */
static UCS_F_ALWAYS_INLINE ucp_request_t *match_expected(const ucp_lane_t *lane,
                                                         ucp_request_t *request, ucp_tag_t tag,
                                                         size_t length, const void *immediate)
{
    ucp_sender_t sender = {.worker_id = lane->peer->id, .immediate = immediate};

    if (ucs_unlikely(request->flags & UCP_REQUEST_MULTI)) {
        request = ucp_multi_match(request, sender);
    } else {
        if (ucs_unlikely(request->flags & UCP_REQUEST_DIRECTED) && request->posted.origin)
            ucp_tag_fill_origin(lane->worker, sender, request->posted.origin);
        ucp_tag_unpost(request);
    }
    ucp_tag_set_match(request, tag, length);
    return request;
}

static UCS_F_ALWAYS_INLINE uct_rx_status_t deliver_frame(ucp_lane_t *lane, ucp_tag_t tag,
                                                         const void *data, size_t length,
                                                         const void *immediate)
{
    ucp_expected_t *expected = &ucp_worker_get_matcher(lane->worker)->expected;
    ucp_request_t *request = find_expected(lane, tag, length);

    if (!request)
        return store_unexpected_frame(lane, tag, data, length, immediate);
    request = match_expected(lane, request, tag, length, immediate);
    ucp_request_complete(request, ucp_recv_unpack(request, data, length));
    return ucp_expected_is_empty(expected) ? UCT_RX_OK_LAST : UCT_RX_OK;
}

uct_rx_status_t ucp_tag_on_frame(ucp_lane_t *lane, uint64_t tag, void *data, size_t length)
{
    return deliver_frame(lane, tag, data, length, nullptr);
}

uct_rx_status_t ucp_tag_on_short_frames(uct_conn_t *conn, uct_ring_reader_t *reader)
{
    ucp_expected_t *expected = &ucp_worker_get_matcher(conn->iface_user)->expected;
    ucs_list_t *next = expected->unindexed.next;
    uct_ring_batch_t batch = uct_ring_batch_begin(reader);

    if (!ucp_expected_get_first(expected))
        return UCT_RX_OK;
    do {
        ucp_request_t *request = ucs_container_of(next, ucp_request_t, link);
        ucs_list_t *following = next->next;
        size_t length = uct_ring_batch_peek(&batch, UCP_FRAME_TAG);

        if (!ucp_tag_deliver_short(request, batch.imm, batch.payload, length))
            break;
        next = following;
    } while (uct_ring_batch_advance(&batch) && next != &expected->unindexed);
    uct_ring_batch_end(&batch, reader);
    return ucp_tag_pop_expected(expected, next);
}

uct_rx_status_t ucp_tag_on_immediate(ucp_lane_t *lane, uint64_t tag, void *payload, size_t length)
{
    if (ucs_unlikely(length < UCP_IMMEDIATE_SIZE))
        return UCT_RX_PROTO_ERROR;
    length -= UCP_IMMEDIATE_SIZE;
    return deliver_frame(lane, tag, payload, length, (char *)payload + length);
}

static uct_rx_status_t store_unexpected_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info,
                                              const void *immediate)
{
    const ucp_msg_hdr_t *hdr = &msg_info->hdr;
    bool waits_for_receive = hdr->id && !(hdr->flags & UCP_RTS_DELIVERY_ACK);
    bool has_data = !waits_for_receive || (hdr->flags & UCP_RTS_INLINE);
    ucp_unexpected_entry_t *entry = append_entry(
        lane, msg_info->imm, sizeof(void *), has_data ? hdr->length : sizeof(*msg_info), immediate);
    ucp_rdesc_t *rdesc = nullptr;

    if (!entry)
        return UCT_RX_AGAIN;
    if (waits_for_receive) {
        rdesc = ucp_rdesc_new_rts(lane, msg_info);
        if (rdesc && (hdr->flags & UCP_RTS_BUFFERABLE))
            ucp_tag_schedule_buffering(rdesc);
        return attach_rdesc(lane->worker, entry, rdesc);
    }

    uct_rx_status_t rx_status =
        ucp_rdesc_start_recv(lane, msg_info, UCS_CACHE_LINE, nullptr, &rdesc);
    attach_rdesc(lane->worker, entry, rdesc);
    return rx_status;
}

uct_rx_status_t ucp_tag_on_msg_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info)
{
    const void *immediate =
        msg_info->header_length == UCP_IMMEDIATE_SIZE ? msg_info->header : nullptr;
    uint64_t rts_id = msg_info->hdr.id;
    size_t length = msg_info->hdr.length;
    ucp_request_t *request = find_expected(lane, msg_info->imm, length);

    if (!request)
        return store_unexpected_start(lane, msg_info, immediate);
    if (rts_id && !ucp_rndv_claim(lane, rts_id))
        return UCT_RX_OK;

    request = match_expected(lane, request, msg_info->imm, length, immediate);
    if (rts_id)
        ucp_rndv_start_recv(request, lane, msg_info);
    else
        ucp_recv_start_eager(request, lane, length);
    return UCT_RX_OK;
}

void ucp_tag_drop_cancelled(ucp_worker_t *worker, ucp_unexpected_entry_t *entry)
{
    ucp_rdesc_reject(ucp_unexpected_entry_get_rdesc(entry), UCS_ERR_CANCELED);
    discard_entry(worker, entry);
}

/* Only a tagged RTS can be unclaimed: an active message is claimed before its handler runs. */
uct_rx_status_t ucp_tag_on_rndv_cancel(ucp_lane_t *lane, uint64_t id, void *, size_t)
{
    ucp_rdesc_t *rdesc = ucs_map_get(&lane->peer->rndv.rts_rdescs, id);

    if (rdesc && rdesc->state == UCP_RDESC_RTS)
        ucp_tag_drop_cancelled(lane->worker, rdesc->entry);
    return UCT_RX_OK;
}

void ucp_tag_complete_posted(ucp_request_t *request, ucs_status_t status)
{
    ucp_tag_unpost(request);
    request->info = (ucp_tag_recv_info_t){.sender_tag = request->op.tag.tag};
    request->final_status = status;
    if (request->flags & UCP_REQUEST_MULTI)
        ucp_multi_release(request->posted.multi);
    else
        ucp_request_complete(request, status);
}

void ucp_tag_on_ep_close(ucp_ep_t *ep, ucs_status_t status, bool)
{
    while (!ucs_list_is_empty(&ep->directed))
        ucp_tag_complete_posted(ucs_list_first(&ep->directed, ucp_request_t, posted.ep_link),
                                status);
}

static void cancel_recv(ucp_request_t *request)
{
    ucp_tag_complete_posted(request, UCS_ERR_CANCELED);
}

const ucp_proto_t ucp_expected_proto = {.name = "recv/tag/posted", .cancel = cancel_recv};
