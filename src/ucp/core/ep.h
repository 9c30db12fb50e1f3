/* An endpoint. It is allocated by ucp_ep_create, or earlier, when the peer's paired endpoint sends
 * stream data or requests a reply. */
#pragma once

#include <ucp/core/lane.h>

struct ucp_ep {
    ucp_lane_t *lane; /* peer->lanes[0], cached for the send path */
    ucp_peer_t *peer;
    ucp_worker_t *worker;
    uint32_t id, remote_id;
    size_t refcount; /* the outstanding transfers, plus temporary references; see ucp_ep_put */

    struct {
        ucs_list_t receives, rdescs;
        size_t bytes;             /* in the rdescs */
        bool has_excess;          /* some of `bytes` were stored past UCX_MAX_UNEXPECTED */
        ucs_list_t readable_link; /* in the worker, until ucp_stream_worker_poll reports it */
        ucs_status_t status;      /* why no more bytes will arrive, or UCS_OK */
    } stream;

    ucs_list_t directed; /* posted tag receives with this endpoint as their source */

    ucs_status_t status;  /* why nothing more will arrive, or UCS_OK */
    bool is_user_visible; /* the user has received the handle */
    bool is_user_created;
    bool has_reply_ep; /* the peer may hold a reply endpoint that is paired with this one */
    bool is_closing;
    bool is_forced;          /* closing with UCP_EP_CLOSE_FLAG_FORCE */
    bool needs_flush;        /* closing must still flush RMA operations */
    bool needs_confirmation; /* closing must still confirm that the peer's host has all frames */
    ucp_request_t *close_request;
    ucp_err_handler_cb_t error_handler;
    void *user_data;         /* also the argument of error_handler */
    ucs_list_t link;         /* in the peer */
    ucs_list_t retired_link; /* in the peer's retired_eps */
    size_t reuse_count;      /* earlier reply endpoints with this handle that were never closed */
    ucs_deferred_free_t deferred_free;
    char name[UCP_ENTITY_NAME_MAX];
    ucs_stats_t stats;
};

/* Returns nullptr if out of memory. `peer` has a lane. */
ucp_ep_t *ucp_ep_new(ucp_peer_t *peer, uint32_t id);

/* Returns the next endpoint in `range` to the worker at params->address. Connects if needed. */
ucs_status_t ucp_ep_create_by_address(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                      ucp_ep_range_t range, ucp_ep_t **ep_p);

/* Sets the error handler, user data and name of a new `ep`, and makes `ep` visible to the user. */
void ucp_ep_apply_params(ucp_ep_t *ep, const ucp_ep_params_t *params);

/* `request` completes after `ep` is freed, which may happen inside the call. */
void ucp_ep_start_close(ucp_ep_t *ep, ucp_request_t *request, bool is_forced);

/* ucp_ep_create, by address, in UCP_EP_RANGE_PRIVATE. */
ucs_status_t ucp_ep_create_private(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                   ucp_ep_t **ep_p);

/* Returns the endpoint with `id`, and allocates it if the user has not created it yet. For a closed
 * `id`, allocates only with `reopen`, and otherwise returns nullptr. Sets *no_memory. */
ucp_ep_t *ucp_ep_resolve(ucp_peer_t *peer, uint32_t id, bool reopen, bool *no_memory);

/* The handlers of UCP_FRAME_EP_CLOSED and UCP_FRAME_EP_QUERY. */
uct_rx_status_t ucp_ep_handle_closed_frame(ucp_lane_t *lane, uint64_t id, void *, size_t);
uct_rx_status_t ucp_ep_handle_query_frame(ucp_lane_t *lane, uint64_t id, void *, size_t);

/* Completes the receives of `ep` with `status` and runs its error handler, at most once. */
void ucp_ep_fail(ucp_ep_t *ep, ucs_status_t status);

/* Continues the close of `ep` after its last transfer has completed. */
void ucp_ep_finish_closing(ucp_ep_t *ep);

/* Decrements ep->refcount. A nonzero count keeps `ep` alive through callbacks that close it. */
static inline void ucp_ep_put(ucp_ep_t *ep)
{
    if (--ep->refcount == 0 && ep->is_closing)
        ucp_ep_finish_closing(ep);
}

/* ep->refcount is 0. */
void ucp_ep_free(ucp_ep_t *ep);

static inline void ucp_ep_update_stats(ucp_ep_t *ep, ucs_op_t op, size_t bytes)
{
    if (ucs_unlikely(ep->worker->is_instrumented))
        ucs_stats_update(&ep->stats, ep->name, op, bytes);
}
