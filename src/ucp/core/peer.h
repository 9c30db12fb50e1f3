/* A remote worker, with its lanes, its endpoints, and the state of RMA and rendezvous.
 *
 * lanes[0] carries all ordered frames of this worker. If both workers connect at once, each sends
 * on the connection that it initiated, and lanes[1] carries the peer's ordered frames. A reply is
 * sent on the lane of its request, and a request id is valid on any lane.
 *
 * A ucp_peer_t lasts until the first failure of a lane; a reconnect creates a new one, in which
 * endpoints are numbered from 1 again. The hello of each connection carries two epochs, by which
 * the acceptor distinguishes a reconnect from a simultaneous connect:
 *
 *   epoch         increases with each connection that a worker initiates;
 *   failed_epoch  the `epoch` of the acceptor's last connection that failed at the initiator.
 *
 * The initiator must not mix the acceptor's new frames with those of a connection that has already
 * failed at the acceptor. UCP_FRAME_FAILED_EPOCH identifies such a connection. */
#pragma once

#include <ucp/core/address.h>
#include <ucp/core/request.h>

/* An endpoint id has the range in its top bits, and a number in that range, counted from 1. */
typedef enum {
    UCP_EP_RANGE_ADDRESS,       /* the n-th endpoint pairs with the peer's n-th */
    UCP_EP_RANGE_LOOPBACK_PAIR, /* to the same worker with NO_LOOPBACK: 2n - 1 pairs with 2n */
    UCP_EP_RANGE_LISTENER,      /* of a sockaddr connection; both ends have the same id */
    UCP_EP_RANGE_PRIVATE,       /* internal, and so outside the pairing of the user's endpoints */
    UCP_EP_RANGE_COUNT
} ucp_ep_range_t;

constexpr unsigned UCP_EP_RANGE_SHIFT = 30;
constexpr size_t UCP_MAX_LANES = 2;

/* The reasons why RMA on mapped memory cannot be a direct load or store. */
enum {
    UCP_RMA_ORDER_FENCE = 1,   /* operations from before a fence are outstanding */
    UCP_RMA_ORDER_ATOMICS = 2, /* atomics are outstanding, which blocks only other atomics */
    UCP_RMA_ORDER_ALWAYS = 4   /* lanes[0] is closed, or the worker is instrumented */
};

typedef struct {
    uint8_t order_flags;
    bool has_sw_writes;        /* the target was sent writes that no flush has followed */
    bool has_rdma_writes;      /* the same for writes by the local NIC, which flushes them alone */
    bool has_unordered_get;    /* a get has started since the last wait for gets */
    ucs_status_t error;        /* for this worker's next flush to report */
    ucs_status_t target_error; /* for the peer's next flush */
    size_t get_count;          /* outstanding gets, and flushes by the NIC, which are RDMA reads */
    uint64_t results_requested, results_received; /* counts of UCP_FRAME_RESULT */
} ucp_rma_state_t;

typedef struct {
    ucs_map_t rts_rdescs;       /* the peer's request id -> rdesc of an RTS that awaits a reply */
    const ucp_lane_t *rts_lane; /* the one lane on which the peer sends RTS frames, once known */
    /* Receives that can copy their data themselves, and the stall detector; see proto/stall.h. */
    ucs_list_t stall_recvs;
    ucs_list_t stall_peer_link; /* in the worker's stall_peers */
    uint64_t activity_count, last_activity_count, last_activity_time, stalled_since;
    uint64_t recv_position; /* for the id of the next receive; see ucp_recv_alloc_id */
    /* The peer has sent nothing since CMA read a whole message, or since a get was cancelled. */
    bool is_sender_stalled, is_target_stalled;
    bool cannot_map;       /* mapping the peer's memory has failed, and is not tried again */
    bool copied_backwards; /* the direction of the last copy_half */
    ucs_map_t mappings;    /* generation -> mapped block of the peer; see proto/shm_cache.h */
    struct {
        ucs_list_t rts_rdescs; /* with UCP_RTS_BUFFERABLE, oldest first */
        ucs_timer_t timer;
        size_t recv_count;       /* receives that await data */
        bool has_recv_completed; /* since `timer` was started */
    } buffering;                 /* see tag/buffering.c */
} ucp_rndv_state_t;

struct ucp_peer {
    ucp_worker_t *worker;
    uint64_t id;
    ucp_rma_state_t rma;
    uint32_t tag_source; /* the peer's number in tag/sources.h, or 0 until first needed */
    size_t excess_count; /* unexpected tagged messages past the limit; see proto/flow_control.h */
    ucp_lane_t *lanes[UCP_MAX_LANES + 1]; /* ends with nullptr */
    ucp_rndv_state_t rndv;
    uint32_t epoch, remote_epoch; /* of the connection that we, and the peer, initiated; or 0 */
    uint32_t stale_remote_epoch;  /* from UCP_FRAME_FAILED_EPOCH, or 0 */
    char name[UCT_NAME_SIZE];
    ucs_list_t link; /* in the worker */
    ucs_list_t eps;
    ucs_map_t eps_by_id;
    uint32_t ep_counts[UCP_EP_RANGE_COUNT];
    uint32_t max_closed_number[UCP_EP_RANGE_COUNT]; /* in any UCP_FRAME_EP_CLOSED received */
    ucs_list_t retired_eps; /* reply endpoints whose paired endpoint is closed, oldest first */
    size_t retired_ep_count;
    ucs_status_t status;     /* why a lane closed, or UCS_OK */
    bool may_have_lost_data; /* lanes[0] closed before its frames were known to be delivered */
    bool is_graceful;        /* a lane closed by a close or an exit, not by a failure */
    bool is_disconnected;    /* all lanes are closed, and the endpoints have failed */
    bool is_notifying;       /* callbacks are running, so the peer must not be destroyed */
    bool is_disconnect_logged;
    ucp_cm_conn_t *cm_conn;        /* owned; non-null for a sockaddr connection */
    struct ucp_fallback *fallback; /* owned; see peer_connect.c */
    ucs_timer_t disconnect_timer;  /* closes the remaining lanes and fails the endpoints */
    ucs_deferred_free_t deferred_free;
};

#define ucp_peer_for_each_lane(lane, peer) \
    for (ucp_lane_t *const *lane##_p = (peer)->lanes, *lane; (lane = *lane##_p); lane##_p++)

static inline ucp_peer_t *ucp_peer_find(const ucp_worker_t *worker, uint64_t id)
{
    return (ucp_peer_t *)ucs_map_get(&worker->peers_by_id, id);
}

/* Returns the peer with identity->id, or a new one if there is none or its status is an error.
 * Returns nullptr if out of memory. */
ucp_peer_t *ucp_peer_get(ucp_worker_t *worker, const uct_identity_t *identity);

/* Adds a lane for `conn`. On an error, the caller closes `conn`. */
[[nodiscard]] ucs_status_t ucp_peer_add_conn(ucp_peer_t *peer, uct_conn_t *conn);

/* Marks `peer` as failed. The next progress call closes its lanes with UCS_ERR_CANCELED. */
void ucp_peer_abort(ucp_peer_t *peer);

/* The next two functions run error handlers, so only a progress call may use them. */

/* Closes `lane`, and fails the endpoints of its peer once no other lane is receiving. */
void ucp_peer_on_lane_error(ucp_lane_t *lane, ucs_status_t status, bool is_graceful);
/* Fails `peer` at once with UCS_ERR_CONNECTION_RESET, and hides it from ucp_peer_find. */
void ucp_peer_reset(ucp_peer_t *peer);

/* Destroys `peer` if it has no endpoint and no open lane. */
void ucp_peer_release_if_unused(ucp_peer_t *peer);
void ucp_peer_destroy(ucp_peer_t *peer);

/* peer_connect.c */

/* Stores the epochs of `peer`, because the remote worker may not have detected the failure yet. */
void ucp_peer_record_failed_epochs(const ucp_peer_t *peer);
uct_rx_status_t ucp_peer_handle_failed_epoch_frame(ucp_lane_t *lane, uint64_t epoch, void *,
                                                   size_t);

/* Starts a new epoch, and connects over the best transport that reaches `remote`. Logs errors. */
[[nodiscard]] ucs_status_t ucp_peer_connect(ucp_peer_t *peer, ucp_address_view_t *remote,
                                            uct_conn_t **conn_p);

/* For uct_conn_callbacks_t. */
ucs_status_t ucp_peer_on_conn_accept(uct_conn_t *conn);
void ucp_peer_on_conn_disconnect(uct_conn_t *conn, ucs_status_t status, bool is_graceful);
