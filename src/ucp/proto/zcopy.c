#include <ucp/proto/zcopy.h>

void ucp_zcopy_mem_reg(const ucp_request_t *request, size_t length, unsigned access, uct_mr_t *mr)
{
    const uct_rma_ops_t *rma_ops = request->lane->conn->rma_ops;
    const ucp_dt_iter_t *iter = &request->dt_iter;

    mr->domain = nullptr;
    if (!ucp_dt_iter_is_host_contig(iter))
        return;

    /* In any other region, the user may have replaced the registered pages by new ones. */
    const uct_region_t *region =
        (request->flags & UCP_REQUEST_HAS_MEMH)
            ? iter->memh
            : uct_region_find_allocated(&request->worker->context->region_table, iter->buffer);
    const uct_mr_t *registration =
        uct_region_find_registration(region, rma_ops->domain, iter->buffer, length, access);
    if (registration) {
        *mr = *registration;
        mr->handle = nullptr; /* borrowed */
    } else if (length >= rma_ops->min_reg_length) {
        rma_ops->domain->mem_reg(rma_ops->domain, iter->buffer, length, access, UCS_LOG_LEVEL_DIAG,
                                 mr);
    }
}

void ucp_zcopy_mem_dereg(uct_mr_t *mr)
{
    if (mr->domain && mr->handle)
        mr->domain->mem_dereg(mr);
}

void ucp_zcopy_init(ucp_request_t *request, uint64_t address, uint32_t remote_key, bool is_get)
{
    request->zcopy = (typeof(request->zcopy)){.chunker = {.remote_address = address,
                                                          .remaining = request->dt_iter.length,
                                                          .remote_key = remote_key,
                                                          .is_get = is_get}};
}

void ucp_zcopy_cleanup(ucp_request_t *request)
{
    uct_conn_t *conn = request->lane->conn;

    if (request->zcopy.chunker.in_flight > 0)
        conn->rma_ops->drain(conn, request);
    ucp_zcopy_mem_dereg(&request->zcopy.mr);
}

static void handle_completion(void *arg, ucs_status_t status, const void *data)
{
    ucp_request_t *request = arg;
    ucp_lane_t *lane = request->lane;
    ucp_dt_iter_t *iter = &request->dt_iter;

    if (status == UCS_OK && data && request->final_status == UCS_OK)
        status = ucp_dt_iter_unpack(
            iter, data, ucs_min(ucp_dt_iter_get_remaining(iter), lane->conn->sizes.fragment));
    if (request->final_status == UCS_OK)
        request->final_status = status;
    if (--request->zcopy.chunker.in_flight == 0 && request->zcopy.is_fully_posted)
        ucp_transfer_complete(request, request->final_status);
}

/* Packs the next fragment of a put straight into the transport's buffer. */
static ucs_status_t pack_fragment(ucp_request_t *request, uct_rma_op_t *fragment)
{
    uct_conn_t *conn = request->lane->conn;

    if (!(fragment->buffer = conn->ops.reserve(conn, fragment->length)))
        return UCS_ERR_NO_RESOURCE;
    return ucp_dt_iter_pack(&request->dt_iter, fragment->buffer, fragment->length,
                            &fragment->length);
}

static ucs_status_t post_fragment(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;
    uct_zcopy_t *zcopy = &request->zcopy.chunker;
    const uct_mr_t *mr = request->zcopy.mr.domain ? &request->zcopy.mr : nullptr;
    uct_rma_op_t fragment = {.length = uct_zcopy_get_fragment_length(zcopy, lane->conn, mr),
                             .mr = mr};
    ucs_status_t status = UCS_OK;

    if (ucp_dt_iter_is_host_contig(&request->dt_iter))
        fragment.buffer = request->dt_iter.buffer + (request->dt_iter.length - zcopy->remaining);
    else if (!zcopy->is_get)
        status = pack_fragment(request, &fragment);
    if (status == UCS_OK)
        status = uct_zcopy_post(zcopy, lane->conn, &fragment,
                                mr || zcopy->is_get ? handle_completion : nullptr, request);
    if (status == UCS_OK && !mr)
        lane->batch_bytes += fragment.length;
    return status;
}

/* The ACK follows the data on the connection, and so arrives after the data. */
static ucs_status_t finish_posting(ucp_request_t *request)
{
    if (request->remote_id &&
        uct_conn_send(request->lane->conn, UCP_FRAME_ACK, request->remote_id,
                      &request->final_status, sizeof(request->final_status)) == UCS_ERR_NO_RESOURCE)
        return UCS_ERR_NO_RESOURCE;

    if ((request->flags & UCP_REQUEST_DELIVERY_ACK) && request->final_status == UCS_OK) {
        ucp_transfer_move(request, UCP_QUEUE_WAIT_REMOTE);
        return UCS_OK;
    }
    request->zcopy.is_fully_posted = true;
    if (request->zcopy.chunker.in_flight > 0)
        ucp_transfer_move(request, UCP_QUEUE_WAIT_REMOTE);
    else
        ucp_transfer_complete(request, request->final_status);
    return UCS_OK;
}

static bool has_unposted_data(const ucp_request_t *request)
{
    return request->final_status == UCS_OK && request->zcopy.chunker.remaining > 0;
}

ucs_status_t ucp_zcopy_progress(ucp_request_t *request)
{
    if (!request->zcopy.is_started) {
        request->zcopy.is_started = true;
        ucp_zcopy_mem_reg(request, request->dt_iter.length,
                          request->zcopy.chunker.is_get ? UCT_ACCESS_LOCAL_WRITE : 0,
                          &request->zcopy.mr);
    }
    if (has_unposted_data(request)) {
        ucs_status_t status = post_fragment(request);
        if (status == UCS_ERR_NO_RESOURCE)
            return status;
        request->final_status = status;
    }
    return has_unposted_data(request) ? UCS_OK : finish_posting(request);
}
