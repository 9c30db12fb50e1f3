/* Put and get, at the initiator. */
#include <ucp/dt/dt_staging.h>
#include <ucp/dt/strided.h>
#include <ucp/proto/recv.h>
#include <ucp/proto/rndv_cma.h>
#include <ucp/proto/send.h>
#include <ucp/proto/stall.h>
#include <ucp/proto/zcopy.h>
#include <ucp/rma/rma.h>
#include <ucs/debug/log.h>

/* UCP_RMA_ORDER_ATOMICS blocks only atomics. */
static inline bool is_direct_blocked(const ucp_peer_t *peer, unsigned ignored_flags)
{
    return ucp_rma_get_order_flags(peer) & ~(UCP_RMA_ORDER_ATOMICS | ignored_flags);
}

static ucs_status_t copy_mapped(ucp_request_t *request, bool is_put)
{
    const ucp_rkey_t *rkey = request->direct.rkey;
    ucp_dt_iter_t remote;

    ucp_dt_iter_init_strided(&remote, rkey->local + request->op.rma.offset, request->dt_iter.length,
                             request->op.rma.remote_datatype);
    ucs_status_t status = rkey->gpu ? ucp_gpu_adopt(&remote, rkey->gpu, true) : UCS_OK;
    if (status != UCS_OK)
        return status;
    status = is_put ? ucp_dt_iter_copy(&remote, &request->dt_iter)
                    : ucp_dt_iter_copy(&request->dt_iter, &remote);
    return ucs_first_error(status, ucp_dt_iter_finish(&remote));
}

static ucs_status_t put_mapped(ucp_request_t *request)
{
    return copy_mapped(request, true);
}

static ucs_status_t get_mapped(ucp_request_t *request)
{
    ucs_status_t status = copy_mapped(request, false);
    return uct_key_is_live(request->direct.rkey) ? status : UCT_ERR_STALE_KEY;
}

static ucs_status_ptr_t start_direct(ucp_request_t *request, ucp_ep_t *ep, ucp_rkey_t *rkey,
                                     ucs_status_t (*access)(ucp_request_t *),
                                     const ucp_request_param_t *param)
{
    if (!is_direct_blocked(ep->peer, UCP_RMA_ORDER_ALWAYS)) {
        request->direct.rkey = rkey;
        ucp_request_complete(request, access(request));
    } else if (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return ucp_request_abort_unstarted(request, param, UCS_ERR_NO_RESOURCE);
    } else {
        ucp_rma_defer(request, ep, rkey, access);
    }
    return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
}

static void cleanup_get(ucp_request_t *request)
{
    request->lane->peer->rma.get_count--;
    ucp_recv_data_cleanup(request);
}

static void fail_get(ucp_request_t *request, ucs_status_t status)
{
    ucp_lane_record_rma_error(request->lane, status);
    ucp_transfer_complete(request, status);
}

/* Stops the target from sending the rest of a get that has failed, or was read by CMA. */
static void complete_get(ucp_request_t *request, ucs_status_t status)
{
    if (request->dt_iter.offset < request->info.length) {
        request->lane->peer->rndv.is_target_stalled = true;
        ucp_lane_send_ctrl(request->lane, UCP_FRAME_GET_CANCEL, request->id, nullptr, 0);
    }
    ucp_transfer_complete(request, status);
}

static const ucp_proto_t get_data_proto = {.name = "get/sw/data",
                                           .cleanup = cleanup_get,
                                           .on_ack = fail_get,
                                           .complete_recv = complete_get};

static ucs_status_t progress_sw_get(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;
    uct_conn_t *conn = lane->conn;
    size_t length = request->dt_iter.length;
    /* A CMA read would overtake the writes that the target has yet to execute. */
    bool can_use_cma = conn->can_cma_read && request->recv.source.guard_address &&
                       ucp_dt_iter_is_host_contig(&request->dt_iter) &&
                       !request->op.rma.remote_datatype && !ucp_rma_has_pending_sw(lane->peer);

    request->recv.end = length;
    /* The target has made no progress since the last CMA read, so a GET frame would only fill its
     * ring. Only a progress call can detect that it has resumed. */
    if (can_use_cma && lane->peer->rndv.is_target_stalled && !request->worker->in_progress)
        return UCS_ERR_NO_RESOURCE;
    if (can_use_cma && lane->peer->rndv.is_target_stalled && ucp_cma_read_all(request)) {
        ucp_transfer_complete(request, UCS_OK);
        return UCS_OK;
    }
    if (!ucp_recv_alloc_id(request, length))
        return UCS_OK;

    uct_rma_get_t get = {.key = request->op.rma.key,
                         .offset = request->op.rma.offset,
                         .length = length,
                         .datatype = request->op.rma.remote_datatype};
    if (uct_conn_send(conn, UCP_FRAME_GET, request->id, &get,
                      uct_rma_get_request_size(get.datatype)) == UCS_ERR_NO_RESOURCE)
        return UCS_ERR_NO_RESOURCE;

    ucp_recv_data_init(request, &get_data_proto, length);
    lane->peer->rma.get_count++;
    ucp_transfer_move(request, UCP_QUEUE_WAIT_REMOTE);
    if (can_use_cma)
        ucp_stall_add(request, ucp_cma_read_tail);
    return UCS_OK;
}

/* A flush that was queued ahead of the put has cleared has_sw_writes. */
static ucs_status_t progress_sw_put(ucp_request_t *request)
{
    request->lane->peer->rma.has_sw_writes = true;
    return ucp_send_progress(request);
}

static const ucp_proto_t sw_put_proto = {
    .name = "put/sw", .progress = progress_sw_put, .cleanup = ucp_send_cleanup};
static const ucp_message_type_t put_message = {
    .frame_type = UCP_FRAME_PUT, .stats_op = UCS_OP_PUT, .proto = &sw_put_proto};
static const ucp_proto_t sw_get_proto = {.name = "get/sw", .progress = progress_sw_get};

/* For a put or get that was queued before its lane fell back to a transport without RDMA. */
static ucs_status_t convert_to_software(ucp_request_t *request)
{
    if (request->zcopy.chunker.is_get) {
        request->recv.source = (uct_remote_buffer_t){};
        request->proto = &sw_get_proto;
    } else {
        ucp_rma_record_sw_write(request->lane);
        ucp_send_convert_request(request,
                                 &(ucp_message_t){.type = &put_message,
                                                  .imm = request->op.rma.offset,
                                                  .header = &request->op.rma.key,
                                                  .header_length = sizeof(request->op.rma.key),
                                                  .flags = UCP_REQUEST_EAGER});
    }
    return request->proto->progress(request);
}

static ucs_status_t progress_rdma(ucp_request_t *request)
{
    if (ucs_unlikely(request->lane->conn->can_fall_back))
        return UCS_ERR_NO_RESOURCE;
    if (ucs_unlikely(!request->lane->conn->rma_ops))
        return convert_to_software(request);
    if (!ucp_rma_can_post_rdma(request->lane))
        return UCS_ERR_NO_RESOURCE;
    if (request->zcopy.chunker.is_get)
        request->lane->peer->rma.get_count += !request->zcopy.is_started;
    else
        request->lane->peer->rma.has_rdma_writes = true;
    return ucp_zcopy_progress(request);
}

static void cleanup_rdma(ucp_request_t *request)
{
    /* As on the software path, only its request reports a put that failed while packing. */
    if (request->final_status != UCS_OK &&
        (request->zcopy.chunker.is_get || request->zcopy.chunker.remaining == 0))
        ucp_lane_record_rma_error(request->lane, request->final_status);
    ucp_zcopy_cleanup(request);
    if (request->zcopy.chunker.is_get && request->zcopy.is_started)
        request->lane->peer->rma.get_count--;
}

static const ucp_proto_t rdma_proto = {
    .name = "rma/rdma", .progress = progress_rdma, .cleanup = cleanup_rdma};

/* Returns false if the operation needs the software path. */
static bool try_start_rdma(ucp_request_t *request, ucp_ep_t *ep, const ucp_rkey_t *rkey,
                           bool is_get, const ucp_request_param_t *param)
{
    const uct_key_registration_t *registration = uct_key_find_registration(rkey, ep->lane->conn);

    if (!registration || request->op.rma.remote_datatype ||
        (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        return false;
    ucp_zcopy_init(request, rkey->address + request->op.rma.offset, registration->remote_key,
                   is_get);
    ucp_transfer_start(request, ep, &rdma_proto);
    return true;
}

static ucs_status_ptr_t start_remote_put(ucp_request_t *request, ucp_ep_t *ep,
                                         const ucp_rkey_t *rkey, const ucp_request_param_t *param)
{
    if (ucp_rma_order_write(ep->lane) != UCS_OK)
        return ucp_request_abort_unstarted(request, param, UCS_ERR_NO_MEMORY);
    if (try_start_rdma(request, ep, rkey, false, param))
        return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);

    uct_rma_strided_put_t header = {.datatype = request->op.rma.remote_datatype, .key = rkey->key};
    uint64_t imm = request->op.rma.offset | (header.datatype ? UCT_RMA_PUT_STRIDED : 0);
    ucp_message_t message = {.type = &put_message,
                             .imm = imm,
                             .header = header.datatype ? (void *)&header : &header.key,
                             .header_length = ucp_rma_get_put_header_length(imm),
                             .flags = UCP_REQUEST_EAGER};
    ucp_rma_record_sw_write(ep->lane);
    return ucp_send_request(request, ep, &message, param);
}

static ucs_status_ptr_t start_remote_get(ucp_request_t *request, ucp_ep_t *ep,
                                         const ucp_rkey_t *rkey, const ucp_request_param_t *param)
{
    ep->peer->rma.has_unordered_get = true;
    if (try_start_rdma(request, ep, rkey, true, param))
        return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
    if (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
        return ucp_request_abort_unstarted(request, param, UCS_ERR_NO_RESOURCE);

    request->recv.source = (uct_remote_buffer_t){
        .address = rkey->address + request->op.rma.offset,
        .guard_address = (rkey->access & UCT_ACCESS_CPU) ? rkey->key_address : 0,
        .guard = rkey->key};
    ucp_transfer_start(request, ep, &sw_get_proto);
    return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
}

/* Stores the remote buffer in request->op.rma, and checks it against `rkey`. */
static ucs_status_t init_remote_buffer(ucp_request_t *request, bool is_put, uint64_t address,
                                       const ucp_rkey_t *rkey, const ucp_request_param_t *param)
{
    const char *function = is_put ? "ucp_put_nbx" : "ucp_get_nbx";
    bool is_strided = (param->op_attr_mask & UCP_OP_ATTR_FIELD_REMOTE_DATATYPE) &&
                      !ucp_dt_is_contig(param->remote_datatype);
    size_t span = request->dt_iter.length;

    if (is_strided && (span = ucp_strided_get_span(param->remote_datatype, span)) == SIZE_MAX)
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "%s: `remote_datatype` must be contiguous, or strided so that %zu bytes are whole rows",
            function, request->dt_iter.length);
    ucs_status_t status = uct_key_check(rkey, function, address, span,
                                        is_put ? UCT_ACCESS_REMOTE_WRITE : UCT_ACCESS_REMOTE_READ);
    if (status == UCS_OK) {
        request->op.rma.key = rkey->key;
        request->op.rma.offset = address - rkey->address;
        request->op.rma.remote_datatype = is_strided ? param->remote_datatype : 0;
    }
    return status;
}

/* Creates the request of a put or a get, and selects its path. */
static UCS_F_NOINLINE ucs_status_ptr_t start_rma(ucp_ep_t *ep, bool is_put, const void *buffer,
                                                 size_t count, uint64_t address, ucp_rkey_t *rkey,
                                                 const ucp_request_param_t *param)
{
    ucp_request_t *request;

    ucs_status_t status = ucp_request_new_typed(ep->worker, param, is_put ? UCP_PACK : UCP_UNPACK,
                                                buffer, count, &request);
    if (status != UCS_OK)
        return ucp_request_reject(param, status);

    size_t length = request->dt_iter.length;
    if (length > 0 &&
        ((status = init_remote_buffer(request, is_put, address, rkey, param)) != UCS_OK ||
         (status = ep->lane->status) != UCS_OK))
        return ucp_request_abort_unstarted(request, param, status);

    ucp_ep_update_stats(ep, is_put ? UCS_OP_PUT : UCS_OP_GET, length);
    if (length == 0) {
        ucp_request_complete(request, UCS_OK);
        return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
    }
    if (rkey->local)
        return start_direct(request, ep, rkey, is_put ? put_mapped : get_mapped, param);
    return is_put ? start_remote_put(request, ep, rkey, param)
                  : start_remote_get(request, ep, rkey, param);
}

/* Posts one frame or one RDMA write, with no request. The caller has checked ucp_send_is_short. */
static inline ucs_status_t put_short(ucp_lane_t *lane, const void *buffer, size_t length,
                                     uint64_t address, const ucp_rkey_t *rkey)
{
    const uct_key_registration_t *registration = uct_key_find_registration(rkey, lane->conn);

    if (!registration) {
        ucp_rma_record_sw_write(lane);
        return ucp_send_frame(lane->conn, UCP_FRAME_PUT, address - rkey->address, buffer, length,
                              &rkey->key, sizeof(rkey->key));
    }
    if (lane->peer->rma.order_flags & UCP_RMA_ORDER_FENCE)
        return UCS_ERR_NO_RESOURCE;
    lane->peer->rma.has_rdma_writes = true;
    ucp_lane_mark_unflushed(lane);
    return lane->conn->rma_ops->put(lane->conn,
                                    &(uct_rma_op_t){.address = address,
                                                    .remote_key = registration->remote_key,
                                                    .buffer = (void *)buffer,
                                                    .length = length});
}

static UCS_F_NOINLINE ucs_status_ptr_t put_slow(ucp_ep_h ep, const void *buffer, size_t count,
                                                uint64_t address, ucp_rkey_h rkey,
                                                const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    ucp_lane_t *lane = ep->lane;
    size_t length = count;

    if (ucs_likely(
            rkey && !rkey->local && !lane->peer->rma.has_unordered_get &&
            ucp_send_is_short(lane, param, UCP_RMA_SLOW_PATH_ATTRS, &length, sizeof(rkey->key)) &&
            length > 0 && (rkey->access & UCT_ACCESS_REMOTE_WRITE) &&
            ucs_range_contains(rkey->address, rkey->length, address, length))) {
        ucs_status_t status = put_short(lane, buffer, length, address, rkey);
        if (ucs_likely(status == UCS_OK))
            return nullptr;
        if (status == UCS_INPROGRESS)
            return ucp_send_wait_tx(ep, param);
    }
    return start_rma(ep, true, buffer, count, address, rkey, param);
}

/* Out of line, so that short copies need no stack frame. */
static UCS_F_NOINLINE ucs_status_ptr_t copy_long(void *target, const void *source, size_t length)
{
    memmove(target, source, length);
    return nullptr;
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t copy_direct(void *target, const void *source,
                                                        size_t length)
{
    if (ucs_unlikely(length > UCS_COPY_TINY))
        return copy_long(target, source, length);
    ucs_copy_tiny(target, source, length);
    return nullptr;
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    size_t length = count;

    if (ucs_likely(
            rkey &&
            ucp_dt_is_contig_host(param, param->op_attr_mask, UCP_RMA_SLOW_PATH_ATTRS, &length) &&
            uct_key_is_direct(rkey, UCT_ACCESS_REMOTE_WRITE, remote_addr, length) &&
            !is_direct_blocked(ep->peer, 0)))
        return copy_direct(uct_key_translate(rkey, remote_addr), buffer, length);
    return put_slow(ep, buffer, count, remote_addr, rkey, param);
}

static UCS_F_NOINLINE ucs_status_ptr_t get_slow(ucp_ep_h ep, void *buffer, size_t count,
                                                uint64_t address, ucp_rkey_h rkey,
                                                const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    return start_rma(ep, false, buffer, count, address, rkey, param);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    size_t length = count;

    if (ucs_likely(
            rkey &&
            ucp_dt_is_contig_host(param, param->op_attr_mask, UCP_RMA_SLOW_PATH_ATTRS, &length) &&
            uct_key_is_direct(rkey, UCT_ACCESS_REMOTE_READ, remote_addr, length) &&
            !is_direct_blocked(ep->peer, 0)))
        return copy_direct(buffer, uct_key_translate(rkey, remote_addr), length);
    return get_slow(ep, buffer, count, remote_addr, rkey, param);
}
