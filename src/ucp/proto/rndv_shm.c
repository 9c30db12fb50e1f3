/* The rendezvous scheme for a send buffer that the receiver can map, which needs only one copy. If
 * the sender can map the receive buffer too, each side copies the half that stays in its cache. */
#include <ucp/core/memh.h>
#include <ucp/proto/rndv_scheme.h>
#include <ucp/proto/shm_cache.h>
#include <ucp/proto/stall.h>
#include <ucs/profile/profile.h>

/* Programs reuse their buffers, and the end that was copied last is still cached. So successive
 * copies alternate in direction. */
static void copy_half(ucp_lane_t *lane, char *dest, const char *source, size_t length,
                      bool is_second)
{
    uint64_t start_time = ucs_profile_begin();
    size_t middle = ucs_align_down(length / 2, UCS_CACHE_PAIR), offset = is_second ? middle : 0;

    length = is_second ? length - middle : middle;
    lane->peer->rndv.copied_backwards = !lane->peer->rndv.copied_backwards;
    ucs_copy_in_blocks(dest + offset, source + offset, length, lane->peer->rndv.copied_backwards);
    ucs_profile_end("mapped_copy", start_time, length);
}

static bool get_shm_ref(const ucp_request_t *request, size_t length, ucp_shm_ref_t *shm_ref)
{
    return ucp_dt_iter_is_host_contig(&request->dt_iter) &&
           ucp_region_get_shm_ref(request->worker->context, request->dt_iter.buffer, length,
                                  shm_ref);
}

static bool pack_rts(ucp_request_t *request, void *descriptor)
{
    return ucp_claim_has_word(request->lane->conn->claim_words_out, request->id) &&
           get_shm_ref(request, request->dt_iter.length, descriptor);
}

static bool claim_second_half(const ucp_request_t *request)
{
    const uct_conn_t *conn = request->lane->conn;

    return conn &&
           ucp_claim_try_stage(conn->claim_words_in, request->remote_id, UCP_CLAIM_SECOND_HALF);
}

static void cleanup_recv(ucp_request_t *request)
{
    if (request->recv.mapped_source) /* keeps the sender from writing the returned buffer */
        claim_second_half(request);
    ucp_recv_data_cleanup(request);
}

static void handle_ack(ucp_request_t *request, ucs_status_t status)
{
    if (status != UCS_OK) {
        ucp_transfer_complete(request, status);
        return;
    }
    request->recv.mapped_source = nullptr;
    ucp_rndv_complete_mapped(request, UCS_OK);
}

static void copy_second_half(ucp_request_t *request)
{
    if (!claim_second_half(request)) {
        ucp_stall_remove(request);
        return;
    }
    copy_half(request->lane, request->dt_iter.buffer, request->recv.mapped_source,
              request->info.length, true);
    handle_ack(request, UCS_OK);
}

/* No `abort`: the sender may be writing its half, and otherwise the receiver finishes alone. */
static const ucp_proto_t recv_proto = {
    .name = "recv/rndv/shm", .cleanup = cleanup_recv, .on_ack = handle_ack};

static const ucp_proto_t send_proto = {.name = "send/rndv/shm",
                                       .abort = ucp_transfer_abort_remote,
                                       .cleanup = ucp_rndv_cleanup_send,
                                       .on_ack = ucp_transfer_complete};

static bool is_usable(const ucp_request_t *request)
{
    return ucp_claim_has_word(request->lane->conn->claim_words_in, request->remote_id);
}

static bool start_recv(ucp_request_t *request, const ucp_msg_info_t *rts)
{
    size_t length = request->info.length;
    const char *source = ucp_shm_cache_get(request->lane, &rts->shm_ref, length);
    ucp_rtr_t rtr = {.scheme = UCP_RNDV_SHM};

    if (!source)
        return false;
    if (!get_shm_ref(request, length, &rtr.shm_ref)) {
        ucp_rndv_complete_mapped(request, ucp_dt_iter_unpack(&request->dt_iter, source, length));
    } else if (ucp_rndv_send_rtr(request, &rtr)) {
        copy_half(request->lane, request->dt_iter.buffer, source, length, false);
        request->proto = &recv_proto;
        request->recv.mapped_source = source;
        request->lane->peer->rndv.is_sender_stalled = false;
        ucp_stall_add(request, copy_second_half);
    }
    return true;
}

/* If the receive buffer cannot be mapped, the receiver detects a stall and copies this half too. */
static uct_rx_status_t handle_rtr(ucp_request_t *request, const ucp_rtr_t *rtr)
{
    ucp_lane_t *lane = request->lane;
    size_t length = request->dt_iter.length;
    char *dest = ucp_shm_cache_get(lane, &rtr->shm_ref, length);

    request->proto = &send_proto;
    if (dest &&
        ucp_claim_try_stage(lane->conn->claim_words_out, request->id, UCP_CLAIM_SECOND_HALF)) {
        copy_half(lane, dest, request->dt_iter.buffer, length, true);
        ucp_lane_send_ack(lane, rtr->id, UCS_OK);
    }
    return UCT_RX_OK;
}

const ucp_rndv_scheme_t ucp_rndv_shm = {.pack_rts = pack_rts,
                                        .descriptor_size = sizeof(ucp_shm_ref_t),
                                        .descriptor_offset = offsetof(ucp_msg_info_t, shm_ref),
                                        .is_usable = is_usable,
                                        .start_recv = start_recv,
                                        .on_rtr = handle_rtr,
                                        .rtr_size = sizeof(ucp_rtr_t)};
