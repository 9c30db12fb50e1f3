/* A lane: one connection to a peer, with its send queues and limits. A transfer is a request that
 * is in exactly one queue of a lane, from ucp_transfer_init until ucp_transfer_complete. */
#pragma once

#include <ucp/core/peer.h>

typedef enum {
    /* The send queues, in order of priority. */
    UCP_QUEUE_CTRL,    /* control frames, which never wait behind data */
    UCP_QUEUE_ORDERED, /* the user's operations, in the order of their calls */
    UCP_QUEUE_BULK,    /* data that the peer has requested */

    UCP_QUEUE_TX_COMPLETION, /* sent, and waiting for conn->tx_completed */
    UCP_QUEUE_PAUSED,        /* unsent tagged and stream sends, while `is_paused` */
    UCP_QUEUE_WAIT_REMOTE,   /* waiting for a frame from the peer */
    UCP_QUEUE_WAIT_RESULT,   /* waiting for a UCP_FRAME_RESULT, in order */
    UCP_QUEUE_COUNT
} ucp_queue_t;

struct ucp_lane {
    uct_conn_t *conn; /* nullptr before ucp_lane_attach, and after ucp_lane_close */
    /* A payload shorter than this may bypass the queues; 0 while frames are queued for sending. */
    size_t max_frame_short;
    size_t max_eager_short; /* the same for the data of a tagged message */
    bool is_paused;      /* the peer accepts no tagged or stream sends; see proto/flow_control.h */
    ucs_status_t status; /* UCS_OK until ucp_lane_close */
    ucp_worker_t *worker;
    ucp_peer_t *peer;
    size_t rndv_thresh;
    size_t in_place_rndv_thresh; /* for a message that the receiver reads from its frame */
    size_t buffered_thresh;      /* a shorter tagged rendezvous completes without a receive */
    ucs_list_t queues[UCP_QUEUE_COUNT];
    size_t batch_bytes;         /* sent in the current batch */
    ucs_status_t pending_error; /* see ucp_lane_set_pending_error */
    ucs_list_t schedule_link, unflushed_link;

    /* The receive for UCT_FRAME_DATA with id 0, which belongs to the last UCP_FRAME_BEGIN in this
     * connection's FIFO. */
    ucp_request_t *eager_recv;
    /* Throttles the frames of this connection, whose FIFO a rejected frame blocks. */
    struct {
        uint64_t quota_interval; /* 0 unless the peer is paused */
        uint64_t next_quota_time;
        int64_t quota; /* bytes that may still be admitted */
        ucs_timer_t timer;
    } flow; /* see proto/flow_control.h */

    const char *transport;
    char device[32];
};

/* Adds a lane to `peer`, or returns nullptr if out of memory. Sends queue until ucp_lane_attach. */
ucp_lane_t *ucp_lane_new(ucp_peer_t *peer);
void ucp_lane_attach(ucp_lane_t *lane, uct_conn_t *conn);

/* Closes the connection and completes all transfers, which runs their callbacks. */
void ucp_lane_close(ucp_lane_t *lane, ucs_status_t status);

/* Makes the next progress call run ucp_peer_on_lane_error. UCS_ERR_CANCELED is a graceful close. */
void ucp_lane_set_pending_error(ucp_lane_t *lane, ucs_status_t status);

/* Cancels the transfers of `ep`, and notifies the peer of those that have begun. If `ep` is
 * nullptr, cancels the receives that have matched a message from the peer. */
void ucp_lane_cancel_ep_requests(ucp_lane_t *lane, const ucp_ep_t *ep);

/* Sets `is_paused`. Resuming moves UCP_QUEUE_PAUSED ahead of the operations not yet begun. */
void ucp_lane_set_paused(ucp_lane_t *lane, bool is_paused);

/* Sends the queued frames of all scheduled lanes, and returns the amount of work done. */
unsigned ucp_worker_progress_lanes(ucp_worker_t *worker);
/* ucs_loop_arm, or UCS_ERR_BUSY if a scheduled lane has work. */
ucs_status_t ucp_worker_arm_loop(ucp_worker_t *worker);

/* Sends or queues a control frame whose `length` is at most UCP_MAX_CTRL. Returns UCS_INPROGRESS if
 * the transport accepted the frame without local completion. */
ucs_status_t ucp_lane_send_ctrl(ucp_lane_t *lane, unsigned type, uint64_t imm, const void *payload,
                                size_t length);

static inline ucs_status_t ucp_lane_send_ack(ucp_lane_t *lane, uint64_t id, ucs_status_t status)
{
    return ucp_lane_send_ctrl(lane, UCP_FRAME_ACK, id, &status, sizeof(status));
}

/* Whether `lane` carries the operations that this worker initiates. */
static inline bool ucp_lane_is_ordered(const ucp_lane_t *lane)
{
    return lane == lane->peer->lanes[0];
}

static inline bool ucp_lane_has_queued(const ucp_lane_t *lane, ucp_queue_t queue)
{
    return !ucs_list_is_empty(&lane->queues[queue]);
}

/* Makes the worker's next flush or fence include `lane`. */
static inline void ucp_lane_mark_unflushed(ucp_lane_t *lane)
{
    if (ucs_unlikely(ucs_list_is_empty(&lane->unflushed_link)))
        ucs_list_append(&lane->worker->unflushed, &lane->unflushed_link);
}

/* Stores `status` for the next flush, because the user may have freed the failed RMA request. */
static inline void ucp_lane_record_rma_error(ucp_lane_t *lane, ucs_status_t status)
{
    lane->peer->rma.error = ucs_first_error(lane->peer->rma.error, status);
    ucp_lane_mark_unflushed(lane);
}

/* Makes `request` a transfer on `lane`, in UCP_QUEUE_WAIT_REMOTE. */
void ucp_transfer_init(ucp_request_t *request, ucp_lane_t *lane, const ucp_proto_t *proto);

/* Appends `request` to UCP_QUEUE_ORDERED as an operation of `ep`, and sends at once if no frame is
 * queued before it. Runs no callback of another request. */
void ucp_transfer_start(ucp_request_t *request, ucp_ep_t *ep, const ucp_proto_t *proto);

/* The same for an operation that belongs to no endpoint. */
void ucp_transfer_start_on_lane(ucp_request_t *request, ucp_lane_t *lane, const ucp_proto_t *proto);

/* For an operation whose frames the transport has just accepted with UCS_INPROGRESS. */
void ucp_transfer_start_wait_tx(ucp_request_t *request, ucp_ep_t *ep);

void ucp_transfer_move(ucp_request_t *request, ucp_queue_t queue);

/* Whether `request` is the only one in its queue. */
static inline bool ucp_transfer_is_only_queued(const ucp_request_t *request)
{
    return request->link.next == request->link.prev;
}

/* Sets request->id unless already set. Returns false, and completes `request`, if out of memory. */
bool ucp_transfer_alloc_id(ucp_request_t *request);

/* Returns the transfer with `id` on any lane of the peer of `lane`, or nullptr. */
static inline ucp_request_t *ucp_transfer_find(const ucp_lane_t *lane, uint64_t id)
{
    ucp_request_t *request = (ucp_request_t *)ucs_ids_find(&lane->worker->ids, id);
    return request && request->lane->peer == lane->peer ? request : nullptr;
}

/* Completes `request` with its `final_status` on the local completion of its last frame, for which
 * the transport returned `tx_status`. */
void ucp_transfer_complete_on_tx(ucp_request_t *request, ucs_status_t tx_status);

/* Sends an ACK to request->remote_id. Completes `request` with `final_status` only on the local
 * completion of that ACK, because the user may make no further progress call. */
void ucp_transfer_ack_and_complete(ucp_request_t *request, ucs_status_t final_status);

/* An `abort` function that completes the peer's request `remote_id` with UCS_ERR_CANCELED. */
bool ucp_transfer_abort_remote(ucp_request_t *request);

/* `request` may be freed on return. */
void ucp_transfer_complete(ucp_request_t *request, ucs_status_t status);
