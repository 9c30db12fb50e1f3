#include <ucp/proto/rdesc.h>
#include <ucp/proto/recv.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <stdlib.h>

ucp_rdesc_t *ucp_rdesc_new(ucp_worker_t *worker, size_t length, size_t alignment)
{
    alignment = ucs_max(alignment, alignof(max_align_t));
    size_t header_size = sizeof(ucp_rdesc_t) + sizeof(void *),
           size = header_size + alignment + length;
    ucp_rdesc_t *rdesc = malloc(size);

    if (!rdesc) {
        ucp_worker_report_no_memory(worker);
        return nullptr;
    }
    rdesc->worker = worker;
    rdesc->size = size;
    rdesc->state = UCP_RDESC_COMPLETE;
    rdesc->status = UCS_OK;
    rdesc->refcount = 1;
    rdesc->data = (char *)ucs_align_up((uintptr_t)rdesc + header_size, alignment);
    rdesc->length = length;
    rdesc->waiter = rdesc->entry = nullptr;
    ucs_list_append(&worker->rdescs, &rdesc->link);
    worker->unexpected_bytes += size;
    return rdesc;
}

void ucp_rdesc_release(ucp_rdesc_t *rdesc)
{
    if (--rdesc->refcount > 0)
        return;
    rdesc->worker->unexpected_bytes -= rdesc->size;
    ucs_list_remove(&rdesc->link);
    free(rdesc);
}

static ucp_rdesc_t *new_from_msg_info(ucp_lane_t *lane, const ucp_msg_info_t *msg_info,
                                      size_t data_length, size_t alignment)
{
    ucp_rdesc_t *rdesc =
        ucp_rdesc_new(lane->worker, data_length + msg_info->header_length, alignment);
    if (!rdesc)
        return nullptr;

    rdesc->lane = lane;
    rdesc->length = msg_info->hdr.length;
    rdesc->msg_info = *msg_info;
    rdesc->msg_info.data = rdesc->data;
    rdesc->msg_info.header = rdesc->data + data_length;
    ucs_copy(rdesc->data + data_length, msg_info->header, msg_info->header_length);
    return rdesc;
}

ucp_rdesc_t *ucp_rdesc_new_rts(ucp_lane_t *lane, const ucp_msg_info_t *rts)
{
    size_t data_length = (rts->hdr.flags & UCP_RTS_INLINE) ? rts->hdr.length : 0;
    ucp_rdesc_t *rdesc = new_from_msg_info(lane, rts, data_length, 1);
    if (!rdesc)
        return nullptr;

    if (ucs_map_put(&lane->peer->rndv.rts_rdescs, rts->hdr.id, rdesc) != UCS_OK) {
        ucp_rdesc_release(rdesc);
        return nullptr;
    }
    ucs_copy(rdesc->data, rts->data, data_length);
    rdesc->state = UCP_RDESC_RTS;
    ucs_list_init(&rdesc->buffering_link);
    return rdesc;
}

static void complete_from_rdesc(ucp_rdesc_t *rdesc, ucp_request_t *request)
{
    ucs_status_t status = rdesc->status != UCS_OK
                              ? rdesc->status
                              : ucp_recv_unpack(request, rdesc->data, rdesc->length);

    ucp_rdesc_release(rdesc);
    ucp_request_complete(request, status);
}

static void handle_data_received(ucp_request_t *recv_request, ucs_status_t status)
{
    ucp_rdesc_t *rdesc = recv_request->user_data;

    rdesc->state = UCP_RDESC_COMPLETE;
    rdesc->status = status;
    if (rdesc->waiter)
        complete_from_rdesc(rdesc, rdesc->waiter);
}

uct_rx_status_t
ucp_rdesc_start_recv(ucp_lane_t *lane, const ucp_msg_info_t *msg_info, size_t alignment,
                     void (*callback)(ucp_request_t *recv_request, ucs_status_t status),
                     ucp_rdesc_t **rdesc_p)
{
    size_t length = msg_info->hdr.length;

    if (length > 64UL * UCS_MIB && length > ucs_get_memory_size()) {
        ucs_error("an unexpected message of %zu bytes is more than there is memory; "
                  "set UCX_RNDV_THRESH=auto, so that it waits for its receive",
                  length);
        return UCT_RX_PROTO_ERROR;
    }
    ucp_rdesc_t *rdesc = new_from_msg_info(lane, msg_info, length, alignment);
    ucp_request_t *recv_request = rdesc ? ucp_request_new_internal(lane->worker) : nullptr;
    if (!recv_request) {
        if (rdesc)
            ucp_rdesc_release(rdesc);
        return UCT_RX_AGAIN;
    }

    *rdesc_p = rdesc;
    rdesc->state = UCP_RDESC_RECEIVING;
    rdesc->transfer = recv_request;
    recv_request->flags |= UCP_REQUEST_UNMATCHED;
    ucp_dt_iter_init_contig(&recv_request->dt_iter, rdesc->data, length);
    ucp_request_set_internal_callback(recv_request, callback ? callback : handle_data_received,
                                      rdesc);
    if (msg_info->hdr.id)
        ucp_rndv_start_recv(recv_request, lane, msg_info);
    else
        ucp_recv_start_eager(recv_request, lane, length);
    return UCT_RX_OK;
}

bool ucp_rdesc_claim(ucp_rdesc_t *rdesc)
{
    if (rdesc->state != UCP_RDESC_RTS)
        return rdesc->state != UCP_RDESC_CANCELLED;
    if (!ucp_rndv_claim(rdesc->lane, rdesc->msg_info.hdr.id))
        return false;
    rdesc->state = UCP_RDESC_CLAIMED;
    return true;
}

bool ucp_rdesc_remove_rts(ucp_rdesc_t *rdesc)
{
    if (rdesc->state != UCP_RDESC_RTS && rdesc->state != UCP_RDESC_CLAIMED)
        return false;
    ucs_map_remove(&rdesc->lane->peer->rndv.rts_rdescs, rdesc->msg_info.hdr.id);
    ucs_list_detach(&rdesc->buffering_link);
    rdesc->state = UCP_RDESC_COMPLETE;
    return true;
}

void ucp_rdesc_receive(ucp_rdesc_t *rdesc, ucp_request_t *request)
{
    request->info.length = rdesc->length;
    if (ucp_rdesc_remove_rts(rdesc)) {
        ucp_rndv_start_recv(request, rdesc->lane, &rdesc->msg_info);
        ucp_rdesc_release(rdesc);
    } else if (rdesc->state == UCP_RDESC_RECEIVING) {
        rdesc->waiter = request;
        rdesc->transfer->flags &= ~UCP_REQUEST_UNMATCHED;
    } else {
        complete_from_rdesc(rdesc, request);
    }
}

void ucp_rdesc_reject(ucp_rdesc_t *rdesc, ucs_status_t status)
{
    if (ucp_rdesc_remove_rts(rdesc))
        ucp_lane_send_ack(rdesc->lane, rdesc->msg_info.hdr.id, status);
    ucp_rdesc_release(rdesc);
}

void ucp_rdescs_fail_pending(ucp_peer_t *peer, ucs_status_t status)
{
    ucp_rdesc_t *rdesc;
    ucs_map_t *rts_rdescs = &peer->rndv.rts_rdescs;

    for (size_t index = 0; (rdesc = ucs_map_get_next(rts_rdescs, &index));) {
        rdesc->state = ucp_rdesc_is_cancelled(rdesc) ? UCP_RDESC_CANCELLED : UCP_RDESC_COMPLETE;
        ucs_list_detach(&rdesc->buffering_link);
        if (!(rdesc->msg_info.hdr.flags & UCP_RTS_INLINE))
            rdesc->status = status;
    }
    ucs_map_cleanup(rts_rdescs);
}

void ucp_rdescs_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each(ucp_rdesc_t, rdesc, &worker->rdescs, link)
        free(rdesc);
}
