#include <ucp/proto/recv.h>
#include <ucp/proto/stall.h>

static_assert(UCS_ID_INDEX_BITS == UCT_DATA_POSITION_SHIFT, "the position follows the index");

void ucp_recv_data_init(ucp_request_t *request, const ucp_proto_t *proto, size_t length)
{
    ucs_assert(length > 0 && length <= request->dt_iter.length);
    request->lane->peer->rndv.buffering.recv_count++;
    request->proto = proto;
    request->info.length = request->recv.end = length;
    request->recv.mapped_source = nullptr;
    ucs_list_init(&request->recv.stall_link);
}

void ucp_recv_data_cleanup(ucp_request_t *request)
{
    request->lane->peer->rndv.buffering.recv_count--;
    request->lane->peer->rndv.buffering.has_recv_completed = true;
    if (request->lane->eager_recv == request)
        request->lane->eager_recv = nullptr;
    ucp_stall_remove(request);
}

/* A position numbers a byte among all that a peer sends to receives with an id. The id contains the
 * first position of its receive, so a frame's position gives its offset, or shows it is stale. */
bool ucp_recv_alloc_id(ucp_request_t *request, size_t length)
{
    uint64_t *position = &request->lane->peer->rndv.recv_position;

    if (request->id)
        return true;
    if (!ucp_transfer_alloc_id(request))
        return false;
    request->id = uct_data_imm_advance(UCP_RECV_ID_FLAG | ucs_id_get_index(request->id), *position);
    ucs_ids_replace(&request->worker->ids, request->id);
    *position += length;
    return true;
}

/* A write into a region belongs to the peer's endpoint, so a local close does not stop it. */
static bool abort_eager(ucp_request_t *request)
{
    return !(request->flags & UCP_REQUEST_IN_REGION);
}

static const ucp_proto_t eager_proto = {.name = "recv/eager",
                                        .abort = abort_eager,
                                        .cleanup = ucp_recv_data_cleanup,
                                        .complete_recv = ucp_transfer_complete};

void ucp_recv_start_eager(ucp_request_t *request, ucp_lane_t *lane, size_t length)
{
    if (length > request->dt_iter.length) { /* with no eager_recv, the fragments are dropped */
        ucp_request_complete(request, UCS_ERR_MESSAGE_TRUNCATED);
        return;
    }
    ucp_transfer_init(request, lane, nullptr);
    ucp_recv_data_init(request, &eager_proto, length);
    lane->eager_recv = request;
}

/* Returns the receive for a UCT_FRAME_DATA, or nullptr if that receive has completed early. */
static inline ucp_request_t *find_recv(ucp_lane_t *lane, uint64_t imm)
{
    ucp_stall_record_activity(lane);
    if (!(imm & UCP_RECV_ID_FLAG))
        return lane->eager_recv;

    ucp_request_t *request = ucs_ids_find_by_index(&lane->worker->ids, ucs_id_get_index(imm));
    return request && request->lane->peer == lane->peer && request->proto->complete_recv &&
                   uct_data_imm_get_offset(imm, request->id) < request->info.length
               ? request
               : nullptr;
}

/* One lane delivers the fragments in order, so a valid one starts where the previous one ended. */
static inline bool is_valid_fragment(const ucp_request_t *request, uint64_t imm, size_t length)
{
    size_t offset = request->dt_iter.offset;

    return imm == uct_data_imm_advance(request->id, offset) &&
           length <= request->info.length - offset;
}

static inline bool enter_buffer(const ucp_request_t *request)
{
    return !(request->flags & UCP_REQUEST_IN_REGION) ||
           uct_region_enter(&request->worker->region_reader, request->op.region_key);
}

/* Returns whether `request` has completed. */
static inline bool leave_buffer(ucp_request_t *request, ucs_status_t status)
{
    if (request->flags & UCP_REQUEST_IN_REGION)
        uct_region_leave(&request->worker->region_reader);
    if (status == UCS_OK && request->dt_iter.offset < request->recv.end)
        return false;
    request->proto->complete_recv(request, status);
    return true;
}

static inline ucs_status_t unpack_fragment(ucp_request_t *request, const void *payload,
                                           size_t length)
{
    ucp_dt_iter_t *iter = &request->dt_iter;
    uct_conn_t *conn = request->lane->conn;

    if (!conn->ops.copy_data || (request->flags & UCP_REQUEST_NEEDS_PACK))
        return ucp_dt_iter_unpack(iter, payload, length);
    conn->ops.copy_data(conn, iter->buffer, request->info.length, iter->offset, payload, length);
    iter->offset += length;
    return UCS_OK;
}

uct_rx_status_t ucp_recv_on_data(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length)
{
    ucp_request_t *request = find_recv(lane, imm);

    if (!request)
        return UCT_RX_OK;
    if (!is_valid_fragment(request, imm, length))
        return UCT_RX_PROTO_ERROR;

    ucs_status_t status =
        enter_buffer(request) ? unpack_fragment(request, payload, length) : UCT_ERR_STALE_KEY;
    /* A failed copy into a live region closes the connection, because later frames may tell the
     * user that the data is there. */
    bool is_lost =
        status != UCS_OK && status != UCT_ERR_STALE_KEY && (request->flags & UCP_REQUEST_IN_REGION);
    bool is_complete = leave_buffer(request, status);
    if (ucs_unlikely(is_lost))
        return UCT_RX_PROTO_ERROR;
    /* Lets the user post the next message's receive before that message is delivered. */
    return is_complete ? UCT_RX_OK_LAST : UCT_RX_OK;
}

bool ucp_recv_on_data_readable(uct_conn_t *conn, uint64_t imm, size_t length)
{
    ucp_request_t *request = find_recv(conn->user, imm);

    if (!request || (request->flags & UCP_REQUEST_NEEDS_PACK) ||
        !is_valid_fragment(request, imm, length) || !enter_buffer(request))
        return false;
    request->dt_iter.offset +=
        conn->ops.recv_into(conn, request->dt_iter.buffer + request->dt_iter.offset, length);
    leave_buffer(request, UCS_OK);
    return true;
}
