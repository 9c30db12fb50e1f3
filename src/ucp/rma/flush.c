/* Flush and fence. The target executes operations in order, so one UCP_FRAME_RESULT acknowledges
 * all earlier operations. */
#include <ucp/api/ucpx.h>
#include <ucp/rma/rma.h>

/* Whether all software operations and all gets that were sent on `lane` are complete. */
static bool is_target_done(const ucp_lane_t *lane)
{
    return !ucp_rma_has_pending_sw(lane->peer) && lane->peer->rma.get_count == 0;
}

static bool is_idle(const ucp_lane_t *lane)
{
    return is_target_done(lane) && !ucp_lane_has_queued(lane, UCP_QUEUE_ORDERED);
}

static bool is_tx_complete(const ucp_lane_t *lane)
{
    return lane->conn && lane->conn->tx_completed >= lane->conn->tx_posted;
}

static void clear_order_flags(ucp_peer_t *peer)
{
    ucs_store_release(&peer->rma.order_flags, peer->rma.order_flags & UCP_RMA_ORDER_ALWAYS);
}

static void clear_order_flags_if_idle(ucp_lane_t *lane)
{
    if (is_idle(lane))
        clear_order_flags(lane->peer);
}

static ucs_status_t consume_error(ucp_lane_t *lane)
{
    ucs_status_t status = lane->peer->rma.error;
    lane->peer->rma.error = UCS_OK;
    return status;
}

/* The flush of ucpx_put_delivered_nbx leaves other operations' errors for the user's flush. */
static ucs_status_t get_flush_status(const ucp_request_t *flush, ucs_status_t target_status)
{
    return (flush->flags & UCP_REQUEST_KEEP_ERRORS) ? target_status : consume_error(flush->lane);
}

void ucp_rma_on_lane_close(ucp_lane_t *lane, ucs_status_t status)
{
    if (ucp_lane_is_ordered(lane) && (!is_idle(lane) || lane->peer->rma.has_rdma_writes))
        ucp_lane_record_rma_error(lane, status);
}

static ucs_status_t send_flush(ucp_lane_t *lane)
{
    if (uct_conn_send(lane->conn, UCP_FRAME_FLUSH, 0, nullptr, 0) == UCS_ERR_NO_RESOURCE)
        return UCS_ERR_NO_RESOURCE;
    lane->peer->rma.has_sw_writes = lane->peer->rma.has_rdma_writes = false;
    return UCS_OK;
}

/* Returns whether all software writes and atomics are acknowledged. Sends a FLUSH if needed. */
static bool poll_sw_writes(ucp_lane_t *lane)
{
    if (lane->peer->rma.has_sw_writes && send_flush(lane) == UCS_OK)
        lane->peer->rma.results_requested++;
    return !ucp_rma_has_pending_sw(lane->peer);
}

bool ucp_rma_can_post_rdma(ucp_lane_t *lane)
{
    if (!(lane->peer->rma.order_flags & UCP_RMA_ORDER_FENCE))
        return true;
    if (!poll_sw_writes(lane))
        return false;

    const ucs_list_t *ordered = &lane->queues[UCP_QUEUE_ORDERED];
    if (ordered->next == ordered->prev) /* no later operation, so no later fence either */
        clear_order_flags(lane->peer);
    return true;
}

static void release_rkey(ucp_request_t *request)
{
    ucp_rkey_destroy(request->direct.rkey);
}

static ucs_status_t progress_deferred(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;

    if (!poll_sw_writes(lane) || !is_target_done(lane))
        return UCS_ERR_NO_RESOURCE;

    ucs_status_t status =
        uct_key_is_live(request->direct.rkey) ? request->direct.access(request) : UCT_ERR_STALE_KEY;
    ucs_full_fence(); /* the user may have called a fence after this access */
    if (status != UCS_OK)
        ucp_lane_record_rma_error(lane, status);
    lane->batch_bytes += request->dt_iter.length;
    ucp_transfer_complete(request, status);
    clear_order_flags_if_idle(lane);
    return UCS_OK;
}

static const ucp_proto_t deferred_proto = {
    .name = "rma/deferred", .progress = progress_deferred, .cleanup = release_rkey};

void ucp_rma_defer(ucp_request_t *request, ucp_ep_t *ep, ucp_rkey_t *rkey,
                   ucs_status_t (*access)(ucp_request_t *))
{
    request->direct.rkey = uct_key_retain(rkey);
    request->direct.access = access;
    ucp_transfer_start(request, ep, &deferred_proto);
}

void ucp_rma_wait_result(ucp_request_t *request)
{
    request->result_sequence = ++request->lane->peer->rma.results_requested;
    ucp_transfer_move(request, UCP_QUEUE_WAIT_RESULT);
}

static ucs_status_t progress_flush(ucp_request_t *request);

static const ucp_proto_t flush_proto = {.name = "flush", .progress = progress_flush};

uct_rx_status_t ucp_rma_on_result(ucp_lane_t *lane, uint64_t value, void *payload, size_t length)
{
    if (ucs_unlikely(lane->peer->rma.results_received == lane->peer->rma.results_requested))
        return UCT_RX_PROTO_ERROR;

    ucp_request_t *request = ucp_request_get_first(&lane->queues[UCP_QUEUE_WAIT_RESULT]);
    ucs_status_t status = length ? ucp_wire_read_status(payload) : UCS_OK;
    lane->peer->rma.results_received++;
    clear_order_flags_if_idle(lane);
    if (ucs_unlikely(status != UCS_OK))
        ucp_lane_record_rma_error(lane, status);
    if (!ucp_lane_has_queued(lane, UCP_QUEUE_WAIT_RESULT) ||
        request->result_sequence != lane->peer->rma.results_received)
        return UCT_RX_OK;

    if (request->proto == &flush_proto)
        status = get_flush_status(request, status);
    else if (status == UCS_OK)
        ucs_word_write(request->dt_iter.buffer, request->dt_iter.length, value);
    ucp_transfer_complete(request, status);
    return ucp_lane_has_queued(lane, UCP_QUEUE_WAIT_RESULT) ? UCT_RX_OK : UCT_RX_OK_LAST;
}

static void complete_rdma_flush(void *arg, ucs_status_t status, const void *)
{
    ucp_lane_t *lane = arg;

    lane->peer->rma.get_count -= status == UCS_OK; /* after an error the lane closes */
}

static ucs_status_t progress_flush(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;

    if (lane->peer->rma.get_count > 0)
        return UCS_ERR_NO_RESOURCE;
    if (lane->peer->rma.has_rdma_writes && is_target_done(lane)) {
        /* A flush by the NIC is an RDMA read, so it counts as a get. */
        if (lane->conn->rma_ops->flush(lane->conn, complete_rdma_flush, lane) == UCS_OK) {
            lane->peer->rma.has_rdma_writes = false;
            lane->peer->rma.get_count++;
        }
        return UCS_ERR_NO_RESOURCE;
    }
    if (is_target_done(lane)) {
        request->final_status = get_flush_status(request, UCS_OK);
        ucp_transfer_complete_on_tx(request, is_tx_complete(lane) ? UCS_OK : UCS_INPROGRESS);
        clear_order_flags_if_idle(lane);
        return UCS_OK;
    }
    if (send_flush(lane) != UCS_OK)
        return UCS_ERR_NO_RESOURCE;
    ucp_rma_wait_result(request);
    return UCS_OK;
}

static bool needs_flush(const ucp_lane_t *lane)
{
    return lane->status == UCS_OK &&
           (!is_idle(lane) || lane->peer->rma.has_rdma_writes || !is_tx_complete(lane));
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    ucs_full_fence(); /* orders direct stores before later accesses */
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    ucp_lane_t *lane = ep->lane;

    ucp_ep_update_stats(ep, UCS_OP_FLUSH, 0);
    if (!needs_flush(lane)) {
        /* A graceful disconnect that lost no operation is not an error. */
        ucs_status_t status = consume_error(lane);
        return ucp_request_return_status(
            ep->worker, param, status != UCS_OK || lane->peer->is_graceful ? status : lane->status);
    }

    ucp_request_t *request = ucp_request_new(ep->worker, param, param->op_attr_mask);
    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_transfer_start(request, ep, &flush_proto);
    return ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
}

static void record_close_status(ucp_request_t *flush, ucs_status_t status)
{
    ucp_request_t *close_request = flush->user_data;

    close_request->final_status = ucs_first_error(close_request->final_status, status);
}

void ucp_rma_flush_for_close(ucp_ep_t *ep)
{
    ucp_lane_t *lane = ep->lane;
    ucs_status_t status;

    ucs_full_fence(); /* direct stores are visible before the close completes */
    if (lane->status != UCS_OK) {
        status = lane->peer->may_have_lost_data ? lane->status : UCS_OK;
    } else if (is_target_done(lane) && !lane->peer->rma.has_rdma_writes) {
        status = consume_error(lane);
    } else {
        ucp_request_t *flush = ucp_request_new_internal(ep->worker);
        if (flush) {
            ucp_request_set_internal_callback(flush, record_close_status, ep->close_request);
            ucp_transfer_start(flush, ep, &flush_proto);
            return;
        }
        status = UCS_ERR_NO_MEMORY;
    }
    ep->close_request->final_status = ucs_first_error(ep->close_request->final_status, status);
}

void ucp_rma_release_parent(ucp_request_t *parent, ucs_status_t status)
{
    ucs_assert(parent->parent_refcount > 0);
    parent->final_status = ucs_first_error(parent->final_status, status);
    if (--parent->parent_refcount == 0)
        ucp_request_complete(parent, parent->final_status);
}

static void complete_child(ucp_request_t *child, ucs_status_t status)
{
    ucp_rma_release_parent(child->user_data, status);
}

static void add_child(ucp_request_t *parent, ucp_request_t *child)
{
    parent->parent_refcount++;
    ucp_request_set_internal_callback(child, complete_child, parent);
}

ucp_request_t *ucp_rma_new_child(ucp_request_t *parent)
{
    ucp_request_t *child = ucp_request_new_internal(parent->worker);

    if (child)
        add_child(parent, child);
    else
        parent->final_status = ucs_first_error(parent->final_status, UCS_ERR_NO_MEMORY);
    return child;
}

ucs_status_t ucp_rma_put_as_child(ucp_request_t *parent, ucp_ep_t *ep, const void *buffer,
                                  size_t count, uint64_t address, ucp_rkey_t *rkey,
                                  const ucp_request_param_t *param)
{
    ucp_request_param_t put_param = *param;

    put_param.op_attr_mask &=
        ~(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    ucs_status_ptr_t result = ucp_put_nbx(ep, buffer, count, address, rkey, &put_param);
    if (!UCS_PTR_IS_PTR(result))
        return UCS_PTR_STATUS(result);
    add_child(parent, ucp_request_from_handle(result));
    return UCS_INPROGRESS;
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    ucs_full_fence(); /* orders direct stores before later accesses */
    UCP_WORKER_LOCK_SCOPE(worker);
    ucp_worker_update_stats(worker, UCS_OP_FLUSH, 0);
    if (ucs_list_is_empty(&worker->unflushed))
        return ucp_request_return_status(worker, param, UCS_OK);

    ucp_request_t *parent = ucp_request_new(worker, param, param->op_attr_mask);
    if (!parent)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    parent->parent_refcount = 1;
    ucs_list_for_each(ucp_lane_t, lane, &worker->unflushed, unflushed_link) {
        ucp_request_t *child;
        if (!needs_flush(lane)) {
            ucs_list_detach(&lane->unflushed_link);
            parent->final_status = ucs_first_error(parent->final_status, consume_error(lane));
        } else if ((child = ucp_rma_new_child(parent))) {
            ucp_transfer_start_on_lane(child, lane, &flush_proto);
        }
    }
    ucp_rma_release_parent(parent, UCS_OK);
    return ucp_request_return(parent, param, UCP_REQUEST_CB_SEND);
}

ucs_status_ptr_t ucpx_put_delivered_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                        uint64_t remote_addr, ucp_rkey_h rkey,
                                        const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    if ((param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        ((rkey && !rkey->local) || needs_flush(ep->lane)))
        return ucp_request_reject(param, UCS_ERR_NO_RESOURCE);
    ucp_request_t *flush, *parent = ucp_request_new(ep->worker, param, param->op_attr_mask);
    if (!parent)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    parent->parent_refcount = 1;
    ucs_status_t status = ucp_rma_put_as_child(parent, ep, buffer, count, remote_addr, rkey, param);
    if (!UCS_STATUS_IS_ERR(status) && needs_flush(ep->lane) &&
        (flush = ucp_rma_new_child(parent))) {
        flush->flags |= UCP_REQUEST_KEEP_ERRORS;
        ucp_transfer_start(flush, ep, &flush_proto);
    }
    ucs_full_fence(); /* orders a direct store before later accesses */
    ucp_rma_release_parent(parent, UCS_STATUS_IS_ERR(status) ? status : UCS_OK);
    return ucp_request_return(parent, param, UCP_REQUEST_CB_SEND);
}

/* The target sends a long get's data in fragments, and executes later frames in between. */
static ucs_status_t progress_get_barrier(ucp_request_t *request)
{
    if (request->lane->peer->rma.get_count > 0)
        return UCS_ERR_NO_RESOURCE;
    ucp_transfer_complete(request, UCS_OK);
    return UCS_OK;
}

static const ucp_proto_t get_barrier_proto = {.name = "rma/get_barrier",
                                              .progress = progress_get_barrier};

ucs_status_t ucp_rma_order_after_gets(ucp_lane_t *lane)
{
    const ucs_list_t *ordered = &lane->queues[UCP_QUEUE_ORDERED];

    if (ucs_list_is_empty(ordered)
            ? lane->peer->rma.get_count > 0
            : ucs_container_of(ordered->prev, ucp_request_t, link)->proto != &get_barrier_proto) {
        ucp_request_t *barrier = ucp_request_new_internal(lane->worker);
        if (!barrier)
            return UCS_ERR_NO_MEMORY;
        ucp_transfer_start_on_lane(barrier, lane, &get_barrier_proto);
    }
    lane->peer->rma.has_unordered_get = false;
    return UCS_OK;
}

static ucs_status_t fence_lane(ucp_lane_t *lane)
{
    if (lane->status != UCS_OK || is_idle(lane)) {
        if (!needs_flush(lane) && lane->peer->rma.error == UCS_OK)
            ucs_list_detach(&lane->unflushed_link);
        return UCS_OK;
    }
    ucp_rma_add_order_flags(lane->peer, UCP_RMA_ORDER_FENCE);
    return ucp_rma_order_after_gets(lane);
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    ucs_status_t status = UCS_OK;

    ucs_full_fence(); /* orders direct accesses, whose readers order their own loads */
    UCP_WORKER_LOCK_SCOPE(worker);
    ucs_list_for_each(ucp_lane_t, lane, &worker->unflushed, unflushed_link) {
        if (status == UCS_OK)
            status = fence_lane(lane);
    }
    return status;
}
