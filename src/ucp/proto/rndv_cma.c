#include <ucp/proto/rndv_cma.h>
#include <ucp/proto/rndv_scheme.h>
#include <ucp/proto/stall.h>
#include <ucs/profile/profile.h>

/* CMA is slower than the pipeline, so the reads start short, in case the peer resumes. */
constexpr size_t MIN_READ = 128 * UCS_KIB;
constexpr size_t MAX_READ = 2 * UCS_MIB;

static bool read_range(const ucp_request_t *request, size_t offset, size_t length)
{
    uct_conn_t *conn = request->lane->conn;
    uct_remote_buffer_t source = request->recv.source;
    uint64_t start_time = ucs_profile_begin();

    source.address += offset;
    bool is_success = conn->can_cma_read &&
                      conn->ops.cma_read(conn, request->dt_iter.buffer + offset, &source, length);
    ucs_profile_end("cma_read", start_time, length);
    return is_success;
}

bool ucp_cma_read_all(const ucp_request_t *request)
{
    for (size_t offset = 0; offset < request->recv.end; offset += MAX_READ) {
        if (!read_range(request, offset, ucs_min(request->recv.end - offset, MAX_READ)))
            return false;
    }
    return true;
}

void ucp_cma_read_tail(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;
    size_t read_length = request->info.length - request->recv.end,
           received_length = request->dt_iter.offset;
    size_t max_length = lane->peer->rndv.is_sender_stalled
                            ? MAX_READ
                            : ucs_min(ucs_max(MIN_READ, read_length), MAX_READ);
    size_t length = ucs_min(request->recv.end - received_length, max_length);

    if (!read_range(request, request->recv.end - length, length)) {
        ucp_stall_remove(request); /* the pipeline delivers the data, or an error */
        return;
    }
    request->recv.end -= length;
    if (request->recv.end == received_length) {
        lane->peer->rndv.is_sender_stalled = received_length == 0;
        request->proto->complete_recv(request, UCS_OK);
    }
}

static bool pack_rts(ucp_request_t *request, void *descriptor)
{
    if (!request->lane->conn->can_cma_read || !ucp_dt_iter_is_host_contig(&request->dt_iter))
        return false;
    request->send.cma_guard = (request->worker->identity.id ^ request->id << 1) | 1;
    *(uct_remote_buffer_t *)descriptor =
        (uct_remote_buffer_t){.address = (uintptr_t)request->dt_iter.buffer,
                              .guard_address = (uintptr_t)&request->send.cma_guard,
                              .guard = request->send.cma_guard};
    return true;
}

/* The guard is in the sender's request, which in the same worker may have been freed. */
static bool is_usable(const ucp_request_t *request)
{
    const uct_conn_t *conn = request->lane->conn;

    return conn->can_cma_read && ucp_dt_iter_is_host_contig(&request->dt_iter) &&
           (!conn->same_worker || ucp_transfer_find(request->lane, request->remote_id));
}

static bool start_recv(ucp_request_t *request, const ucp_msg_info_t *rts)
{
    request->recv.source = rts->cma_source;
    if (request->lane->conn->same_worker && ucp_cma_read_all(request))
        ucp_transfer_ack_and_complete(request, UCS_OK);
    else if (ucp_rndv_send_rtr(request, &(ucp_rtr_t){.scheme = UCP_RNDV_PIPELINE}))
        ucp_stall_add(request, ucp_cma_read_tail);
    return true;
}

const ucp_rndv_scheme_t ucp_rndv_cma = {.pack_rts = pack_rts,
                                        .descriptor_size = sizeof(uct_remote_buffer_t),
                                        .descriptor_offset = offsetof(ucp_msg_info_t, cma_source),
                                        .is_usable = is_usable,
                                        .start_recv = start_recv};
