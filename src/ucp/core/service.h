/* The hooks by which the core calls the layers above it. ../services.c has the table. */
#pragma once

#include <ucp/core/types.h>
#include <ucp/core/wire.h>

/* Handles a frame that arrived on `lane`. `payload` is valid only during the call. */
typedef uct_rx_status_t (*ucp_frame_handler_t)(ucp_lane_t *lane, uint64_t imm, void *payload,
                                               size_t length);

/* Every member is optional. */
typedef struct {
    ucp_frame_handler_t frame_handlers[UCP_FRAME_COUNT]; /* each type has exactly one service */
    void (*init)(ucp_worker_t *worker);
    void (*cleanup)(ucp_worker_t *worker); /* after all peers are destroyed */
    /* `lane` is closing with `status`, and its requests complete next. */
    void (*on_lane_close)(ucp_lane_t *lane, ucs_status_t status);
    /* All lanes of `peer` are closed, by an error or by its destruction. May be called again. */
    void (*on_peer_error)(ucp_peer_t *peer);
    /* `ep` is closing without FORCE: starts a transfer on `ep` for any operations that must be
     * flushed. An error goes to ep->close_request->final_status. */
    void (*on_ep_flush)(ucp_ep_t *ep);
    /* The peer has closed the endpoint that is paired with `ep`. */
    void (*on_ep_remote_close)(ucp_ep_t *ep);
    /* Nothing more arrives for `ep`. With `is_released`, the user has closed `ep` too. */
    void (*on_ep_close)(ucp_ep_t *ep, ucs_status_t status, bool is_released);
} ucp_service_t;

/* What all workers have in common. */
typedef struct {
    size_t worker_size; /* of a struct that begins with ucp_worker_t */
    uct_conn_callbacks_t conn_callbacks;
    const ucp_service_t *const *services; /* ends with nullptr */
} ucp_worker_class_t;

/* Calls the member `hook` of each service of `worker`, in table order. */
#define UCP_CALL_SERVICES(worker, hook, ...)                                   \
    for (auto service = (worker)->worker_class->services; *service; service++) \
    (*service)->hook ? (*service)->hook(__VA_ARGS__) : (void)0
