#include <ucp/core/ep.h>
#include <ucs/arch/copy.h>
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

/* The limits of one batch of sends on a lane, so that receives and other lanes progress too. */
constexpr size_t BATCH_BYTES = 256UL * UCS_KIB;
constexpr unsigned BATCH_STEPS = 1024;

/* Covers the longest tagged send that UCX 1.22 was measured to complete without a receive:
 * 256 KiB - 1 with UCP_OP_ATTR_FLAG_FAST_CMPL, and 567 KiB on shared memory without CMA. */
constexpr size_t MAX_BUFFERED_SEND = 576UL * UCS_KIB;

static void update_short_limits(ucp_lane_t *lane)
{
    const uct_conn_t *conn = lane->conn;
    bool is_idle = conn && !ucp_lane_has_queued(lane, UCP_QUEUE_CTRL) &&
                   !ucp_lane_has_queued(lane, UCP_QUEUE_ORDERED);

    lane->max_frame_short = is_idle ? conn->sizes.max_frame + 1 : 0;
    lane->max_eager_short = is_idle && !lane->worker->is_instrumented && !lane->is_paused
                                ? ucs_min(conn->sizes.fragment + 1, lane->rndv_thresh)
                                : 0;
}

static void schedule_lane(ucp_lane_t *lane)
{
    ucp_worker_t *worker = lane->worker;

    worker->rescheduled = true;
    if (ucs_list_is_empty(&lane->schedule_link))
        ucs_list_append(&worker->scheduled, &lane->schedule_link);
}

void ucp_lane_set_pending_error(ucp_lane_t *lane, ucs_status_t status)
{
    lane->pending_error = status;
    schedule_lane(lane);
}

void ucp_lane_set_paused(ucp_lane_t *lane, bool is_paused)
{
    ucs_list_t *ordered = &lane->queues[UCP_QUEUE_ORDERED];

    if (!is_paused) {
        /* The UCT_FRAME_DATA of a message that has begun must precede any other message. */
        bool has_begun =
            !ucs_list_is_empty(ordered) && ucp_request_get_first(ordered)->proto->is_mid_message;
        ucs_list_splice(has_begun ? ordered->next->next : ordered->next,
                        &lane->queues[UCP_QUEUE_PAUSED]);
        ucp_lane_mark_unflushed(lane);
        schedule_lane(lane);
    }
    lane->is_paused = is_paused;
    update_short_limits(lane);
}

ucp_lane_t *ucp_lane_new(ucp_peer_t *peer)
{
    ucp_lane_t *lane = calloc(1, sizeof(*lane));
    if (!lane) {
        ucs_fail_errno("allocating a lane");
        return nullptr;
    }

    ucs_assert(!peer->lanes[UCP_MAX_LANES - 1]);
    lane->worker = peer->worker;
    lane->peer = peer;
    lane->transport = "none";
    for (int queue = 0; queue < UCP_QUEUE_COUNT; queue++)
        ucs_list_init(&lane->queues[queue]);
    ucs_list_init(&lane->schedule_link);
    ucs_list_init(&lane->unflushed_link);
    peer->lanes[peer->lanes[0] ? 1 : 0] = lane;
    return lane;
}

void ucp_lane_attach(ucp_lane_t *lane, uct_conn_t *conn)
{
    const ucs_size_pair_t *setting = &lane->worker->context->settings->rndv_thresh;
    uint64_t thresh = conn->iface->tl->reach == UCT_REACH_NETWORK ? setting->inter : setting->intra;

    conn->user = lane;
    conn->iface_user = lane->worker;
    lane->conn = conn;
    lane->rndv_thresh = thresh == UCS_SETTING_AUTO ? conn->sizes.eager_size + 1 : thresh;
    lane->in_place_rndv_thresh = thresh == UCS_SETTING_AUTO && conn->sizes.eager_size_in_place
                                     ? conn->sizes.eager_size_in_place + 1
                                     : lane->rndv_thresh;
    lane->buffered_thresh = thresh == UCS_SETTING_AUTO ? MAX_BUFFERED_SEND + 1 : 0;
    lane->transport = conn->iface->tl->name;
    snprintf(lane->device, sizeof(lane->device), "%s", conn->device);
    update_short_limits(lane);
    if (!lane->max_frame_short)
        schedule_lane(lane);
}

void ucp_transfer_init(ucp_request_t *request, ucp_lane_t *lane, const ucp_proto_t *proto)
{
    request->lane = lane;
    request->ep = nullptr;
    request->proto = proto;
    request->id = request->remote_id = 0;
    ucs_list_append(&lane->queues[UCP_QUEUE_WAIT_REMOTE], &request->link);
}

static void init_ep_transfer(ucp_request_t *request, ucp_ep_t *ep, const ucp_proto_t *proto)
{
    ucp_transfer_init(request, ep->lane, proto);
    request->ep = ep;
    ep->refcount++;
    ucp_lane_mark_unflushed(ep->lane);
}

void ucp_transfer_move(ucp_request_t *request, ucp_queue_t queue)
{
    ucs_list_remove(&request->link);
    ucs_list_append(&request->lane->queues[queue], &request->link);
    if (queue <= UCP_QUEUE_TX_COMPLETION)
        schedule_lane(request->lane);
}

static inline void enqueue_ordered(ucp_request_t *request)
{
    ucp_lane_t *lane = request->lane;
    ucs_list_t *ordered = &lane->queues[UCP_QUEUE_ORDERED];

    if (ucs_unlikely(lane->status != UCS_OK)) {
        ucp_transfer_complete(request, lane->status);
        return;
    }

    ucs_list_remove(&request->link);
    ucs_list_append(ordered, &request->link);
    if (lane->max_frame_short) {
        lane->batch_bytes = 0;
        while (request->proto->progress(request) == UCS_OK && !ucs_list_is_empty(ordered) &&
               lane->batch_bytes < BATCH_BYTES) {
        }
        if (ucs_list_is_empty(ordered))
            return;
    }
    lane->max_frame_short = lane->max_eager_short = 0;
    schedule_lane(lane);
}

void ucp_transfer_start(ucp_request_t *request, ucp_ep_t *ep, const ucp_proto_t *proto)
{
    init_ep_transfer(request, ep, proto);
    enqueue_ordered(request);
}

void ucp_transfer_start_on_lane(ucp_request_t *request, ucp_lane_t *lane, const ucp_proto_t *proto)
{
    ucp_transfer_init(request, lane, proto);
    enqueue_ordered(request);
}

void ucp_transfer_start_wait_tx(ucp_request_t *request, ucp_ep_t *ep)
{
    init_ep_transfer(request, ep, nullptr);
    ucp_transfer_complete_on_tx(request, UCS_INPROGRESS);
}

bool ucp_transfer_alloc_id(ucp_request_t *request)
{
    if (request->id || (request->id = ucs_ids_add(&request->worker->ids, request)))
        return true;
    ucp_transfer_complete(request, UCS_ERR_NO_MEMORY);
    return false;
}

/* Afterwards neither a frame from the peer nor ucp_request_cancel can find `request`. */
static void release_protocol_state(ucp_request_t *request)
{
    if (request->proto && request->proto->cleanup)
        request->proto->cleanup(request);
    if (request->id)
        ucs_ids_remove(&request->worker->ids, request->id);
    request->proto = nullptr;
    request->id = 0;
}

static bool abort_sent_ack(ucp_request_t *)
{
    return true;
}

static const ucp_proto_t wait_tx_proto = {.name = "wait_tx"};
static const ucp_proto_t ack_wait_tx_proto = {
    .name = "ack/wait_tx", .abort = abort_sent_ack, .has_final_status = true};

void ucp_transfer_complete_on_tx(ucp_request_t *request, ucs_status_t tx_status)
{
    if (ucs_likely(tx_status == UCS_OK)) {
        ucp_transfer_complete(request, request->final_status);
        return;
    }
    bool is_ack = request->proto && request->proto->has_final_status;
    release_protocol_state(request);
    request->proto = is_ack ? &ack_wait_tx_proto : &wait_tx_proto;
    request->tx_sequence = request->lane->conn->tx_posted;
    ucp_transfer_move(request, UCP_QUEUE_TX_COMPLETION);
}

void ucp_transfer_complete(ucp_request_t *request, ucs_status_t status)
{
    ucp_ep_t *ep = request->ep;

    release_protocol_state(request);
    ucs_list_remove(&request->link);
    /* ep->refcount is decremented afterwards, so that `ep` outlives a callback that closes it. */
    ucp_request_complete(request, status);
    if (ep)
        ucp_ep_put(ep);
}

static ucs_status_t progress_ctrl(ucp_request_t *request)
{
    ucs_status_t status =
        uct_conn_send(request->lane->conn, request->op.ctrl.type, request->op.ctrl.imm,
                      request->ctrl_payload, request->op.ctrl.length);
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    ucp_transfer_complete(request, UCS_OK);
    return UCS_OK;
}

static const ucp_proto_t ctrl_proto = {.name = "ctrl", .progress = progress_ctrl};

static UCS_F_NOINLINE void queue_ctrl(ucp_lane_t *lane, unsigned type, uint64_t imm,
                                      const void *payload, size_t length)
{
    ucp_request_t *request = ucp_request_new_internal(lane->worker);
    if (!request) { /* the peer would otherwise wait forever */
        ucp_lane_set_pending_error(lane, UCS_ERR_NO_MEMORY);
        return;
    }

    ucp_transfer_init(request, lane, &ctrl_proto);
    request->op.ctrl = (typeof(request->op.ctrl)){.type = type, .length = length, .imm = imm};
    ucs_assert(length <= UCP_MAX_CTRL);
    ucs_copy(request->ctrl_payload, payload, length);
    ucp_transfer_move(request, UCP_QUEUE_CTRL);
    update_short_limits(lane);
}

ucs_status_t ucp_lane_send_ctrl(ucp_lane_t *lane, unsigned type, uint64_t imm, const void *payload,
                                size_t length)
{
    if (ucs_likely(lane->conn && !ucp_lane_has_queued(lane, UCP_QUEUE_CTRL))) {
        ucs_status_t status = uct_conn_send(lane->conn, type, imm, payload, length);
        if (ucs_likely(status != UCS_ERR_NO_RESOURCE))
            return status;
    }
    if (lane->status == UCS_OK)
        queue_ctrl(lane, type, imm, payload, length);
    return UCS_OK;
}

static ucs_status_t progress_ack(ucp_request_t *request)
{
    ucs_status_t ack_status = UCS_OK;
    ucs_status_t status = uct_conn_send(request->lane->conn, UCP_FRAME_ACK, request->remote_id,
                                        &ack_status, sizeof(ack_status));
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    ucp_transfer_complete_on_tx(request, status);
    return UCS_OK;
}

static bool abort_queued_ack(ucp_request_t *request)
{
    ucp_lane_send_ack(request->lane, request->remote_id, UCS_OK);
    return true;
}

static const ucp_proto_t ack_proto = {
    .name = "ack", .progress = progress_ack, .abort = abort_queued_ack, .has_final_status = true};

bool ucp_transfer_abort_remote(ucp_request_t *request)
{
    ucp_lane_send_ack(request->lane, request->remote_id, UCS_ERR_CANCELED);
    return true;
}

void ucp_transfer_ack_and_complete(ucp_request_t *request, ucs_status_t final_status)
{
    ucp_lane_t *lane = request->lane;

    release_protocol_state(request);
    request->final_status = final_status;
    request->proto = &ack_proto;
    if (ucp_lane_has_queued(lane, UCP_QUEUE_CTRL) || progress_ack(request) != UCS_OK) {
        ucp_transfer_move(request, UCP_QUEUE_CTRL);
        update_short_limits(lane);
    }
}

static bool has_tx_completion(const ucp_lane_t *lane)
{
    return ucp_lane_has_queued(lane, UCP_QUEUE_TX_COMPLETION) &&
           ucp_request_get_first(&lane->queues[UCP_QUEUE_TX_COMPLETION])->tx_sequence <=
               lane->conn->tx_completed;
}

static unsigned complete_transmitted(ucp_lane_t *lane)
{
    unsigned work_count = 0;

    for (; has_tx_completion(lane); work_count++) {
        ucp_request_t *request = ucp_request_get_first(&lane->queues[UCP_QUEUE_TX_COMPLETION]);
        ucp_transfer_complete(request, request->final_status);
    }
    return work_count;
}

static bool progress_queue(ucp_lane_t *lane, ucp_queue_t queue)
{
    if (!ucp_lane_has_queued(lane, queue))
        return false;
    ucp_request_t *request = ucp_request_get_first(&lane->queues[queue]);
    return request->proto->progress(request) == UCS_OK;
}

/* A control frame may abort the previous message, so operations wait for UCP_QUEUE_CTRL. Bulk data
 * is sent while an operation is blocked, because the peer may need that data in order to reply. */
static unsigned send_batch(ucp_lane_t *lane)
{
    unsigned work_count = 0;

    lane->batch_bytes = 0;
    for (; work_count < BATCH_STEPS && lane->batch_bytes < BATCH_BYTES; work_count++) {
        bool has_progressed =
            ucp_lane_has_queued(lane, UCP_QUEUE_CTRL)
                ? progress_queue(lane, UCP_QUEUE_CTRL)
                : progress_queue(lane, UCP_QUEUE_ORDERED) || progress_queue(lane, UCP_QUEUE_BULK);
        if (!has_progressed)
            return work_count;
    }
    lane->worker->rescheduled = true;
    return work_count;
}

static unsigned progress_lane(ucp_lane_t *lane)
{
    if (ucs_unlikely(lane->pending_error != UCS_OK)) {
        ucp_peer_on_lane_error(lane, lane->pending_error, lane->pending_error == UCS_ERR_CANCELED);
        return 1;
    }
    if (!lane->conn) { /* ucp_lane_attach schedules the lane again */
        ucs_list_detach(&lane->schedule_link);
        return 0;
    }

    unsigned work_count = send_batch(lane);
    work_count += complete_transmitted(lane);
    update_short_limits(lane);
    if (lane->max_frame_short && !ucp_lane_has_queued(lane, UCP_QUEUE_BULK) &&
        !ucp_lane_has_queued(lane, UCP_QUEUE_TX_COMPLETION) && lane->pending_error == UCS_OK)
        ucs_list_detach(&lane->schedule_link);
    return work_count;
}

unsigned ucp_worker_progress_lanes(ucp_worker_t *worker)
{
    ucs_list_t pending_lanes;
    unsigned work_count = 0;

    worker->rescheduled = false;
    ucs_list_init(&pending_lanes);
    ucs_list_splice(&pending_lanes, &worker->scheduled);
    while (!ucs_list_is_empty(&pending_lanes)) {
        ucp_lane_t *lane = ucs_list_first(&pending_lanes, ucp_lane_t, schedule_link);
        ucs_list_remove(&lane->schedule_link);
        ucs_list_append(&worker->scheduled, &lane->schedule_link);
        work_count += progress_lane(lane);
    }
    worker->loop.work |= work_count;
    return work_count;
}

ucs_status_t ucp_worker_arm_loop(ucp_worker_t *worker)
{
    /* No descriptor signals new output, or frames that a later send has written out. */
    ucs_list_for_each(ucp_lane_t, lane, &worker->scheduled, schedule_link) {
        if (worker->rescheduled || has_tx_completion(lane))
            return UCS_ERR_BUSY;
    }
    return ucs_loop_arm(&worker->loop);
}

/* Makes the close of the request's endpoint return `status`, if the close has started or if the
 * user cannot observe the request. */
static void record_loss(const ucp_request_t *request, ucs_status_t status)
{
    if (request->ep->is_closing)
        request->ep->close_request->final_status = status;
    else if ((request->flags & UCP_REQUEST_RELEASED) && !(request->flags & UCP_REQUEST_CB_USER))
        request->lane->peer->may_have_lost_data = true;
}

void ucp_lane_close(ucp_lane_t *lane, ucs_status_t status)
{
    uct_conn_t *conn = lane->conn;

    if (lane->status != UCS_OK)
        return;
    while (conn && lane->worker->is_destroying && progress_queue(lane, UCP_QUEUE_CTRL)) {
    }
    lane->status = status;
    lane->max_frame_short = lane->max_eager_short = 0;
    lane->pending_error = UCS_OK;
    ucs_list_detach(&lane->schedule_link);
    if (ucp_lane_is_ordered(lane)) {
        ucp_rma_state_t *rma = &lane->peer->rma;
        ucs_store_relaxed(&rma->order_flags, UCP_RMA_ORDER_ALWAYS);
        /* After a timeout, it is unknown which completed sends have reached the peer's host. */
        lane->peer->may_have_lost_data = status == UCS_ERR_ENDPOINT_TIMEOUT || rma->has_sw_writes ||
                                         rma->has_rdma_writes ||
                                         rma->results_requested != rma->results_received;
    }
    UCP_CALL_SERVICES(lane->worker, on_lane_close, lane, status);

    for (int queue = UCP_QUEUE_COUNT - 1; queue >= 0; queue--) {
        while (ucp_lane_has_queued(lane, queue)) {
            ucp_request_t *request = ucp_request_get_first(&lane->queues[queue]);
            bool is_transmitted = queue == UCP_QUEUE_TX_COMPLETION && conn &&
                                  request->tx_sequence <= conn->tx_completed;
            bool has_final_status = is_transmitted || request->proto->has_final_status;
            /* A peer that disconnects gracefully need not acknowledge the last frames. */
            if (!has_final_status && request->ep &&
                !(queue == UCP_QUEUE_TX_COMPLETION && lane->peer->is_graceful))
                record_loss(request, status);
            ucp_transfer_complete(request, has_final_status ? request->final_status : status);
        }
    }
    lane->conn = nullptr;
    if (conn)
        conn->ops.close(conn);
}

void ucp_lane_cancel_ep_requests(ucp_lane_t *lane, const ucp_ep_t *ep)
{
    ucs_list_t cancelled;

    if (lane->status != UCS_OK) /* ucp_lane_close is completing the transfers */
        return;

    /* Callbacks may change the queues, so they run only after the search. */
    ucs_list_init(&cancelled);
    for (int queue = UCP_QUEUE_COUNT - 1; queue >= 0; queue--) {
        ucs_list_for_each(ucp_request_t, request, &lane->queues[queue], link) {
            const ucp_proto_t *proto = request->proto;
            /* A request of no endpoint is cancelled only if its protocol can abort. */
            if (request->ep != ep || (request->flags & UCP_REQUEST_UNMATCHED) ||
                (proto->abort ? !proto->abort(request) : !ep))
                continue;
            release_protocol_state(request);
            if (!proto->has_final_status)
                request->final_status = UCS_ERR_CANCELED;
            ucs_list_remove(&request->link);
            ucs_list_append(&cancelled, &request->link);
        }
    }
    schedule_lane(lane);
    while (!ucs_list_is_empty(&cancelled)) {
        ucp_request_t *request = ucp_request_get_first(&cancelled);
        ucp_transfer_complete(request, request->final_status);
    }
}
