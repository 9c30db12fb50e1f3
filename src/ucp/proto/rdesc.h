/* The receive descriptor: a message that has begun to arrive before its receive buffer is known. */
#pragma once

#include <ucp/proto/rndv.h>

typedef enum {
    UCP_RDESC_COMPLETE,  /* holds all of the data, unless `status` is an error */
    UCP_RDESC_RECEIVING, /* an internal request is receiving the data */
    UCP_RDESC_RTS,       /* the sender waits, and may still cancel */
    UCP_RDESC_CLAIMED,   /* the sender waits, and can no longer cancel */
    UCP_RDESC_CANCELLED  /* by a sender that disconnected before its UCP_FRAME_RNDV_CANCEL */
} ucp_rdesc_state_t;

typedef struct ucp_rdesc {
    ucs_list_t link; /* in the worker */
    ucp_worker_t *worker;
    size_t size; /* of the allocation */
    ucp_rdesc_state_t state;
    ucs_status_t status;
    unsigned refcount;
    char *data; /* preceded by space for a pointer to the rdesc */
    size_t length;
    ucp_lane_t *lane;          /* valid until the sender has completed */
    ucp_request_t *transfer;   /* the internal request, in UCP_RDESC_RECEIVING */
    ucp_request_t *waiter;     /* a receive that matched in UCP_RDESC_RECEIVING */
    ucs_list_t buffering_link; /* in the peer; see tag/buffering.c */
    uint64_t buffering_deadline;
    union { /* the service's state */
        void *entry;
        bool is_consumed;
        struct {
            ucs_list_t link;
            size_t free_length;
        } stream;
    };
    ucp_msg_info_t msg_info; /* with a copy of the header */
} ucp_rdesc_t;

/* Returns an rdesc for `length` bytes in UCP_RDESC_COMPLETE, or nullptr if out of memory. */
ucp_rdesc_t *ucp_rdesc_new(ucp_worker_t *worker, size_t length, size_t alignment);

/* Stores `rts` for a later receive. Returns nullptr if out of memory. */
ucp_rdesc_t *ucp_rdesc_new_rts(ucp_lane_t *lane, const ucp_msg_info_t *rts);

/* Receives a message into a new rdesc. `callback` runs on completion, possibly before this returns,
 * with the rdesc in user_data. If `callback` is nullptr, the rdesc waits for ucp_rdesc_receive. */
uct_rx_status_t
ucp_rdesc_start_recv(ucp_lane_t *lane, const ucp_msg_info_t *msg_info, size_t alignment,
                     void (*callback)(ucp_request_t *recv_request, ucs_status_t status),
                     ucp_rdesc_t **rdesc_p);

/* Prevents the sender from cancelling `rdesc`. Returns false if it has cancelled already. */
[[nodiscard]] bool ucp_rdesc_claim(ucp_rdesc_t *rdesc);

static inline bool ucp_rdesc_is_cancelled(const ucp_rdesc_t *rdesc)
{
    return rdesc->state == UCP_RDESC_RTS
               ? ucp_rndv_is_cancelled(rdesc->lane, rdesc->msg_info.hdr.id)
               : rdesc->state == UCP_RDESC_CANCELLED;
}

/* Removes `rdesc` from the peer's rts_rdescs. Returns false if its sender is not waiting. */
bool ucp_rdesc_remove_rts(ucp_rdesc_t *rdesc);

/* Makes `request` receive the claimed `rdesc`, and releases `rdesc`. */
void ucp_rdesc_receive(ucp_rdesc_t *rdesc, ucp_request_t *request);

/* Releases `rdesc`. A sender that still waits completes with `status`. */
void ucp_rdesc_reject(ucp_rdesc_t *rdesc, ucs_status_t status);

void ucp_rdesc_release(ucp_rdesc_t *rdesc);

/* Returns the data of `rdesc` as a pointer that ucp_rdesc_from_user_data accepts. */
static inline void *ucp_rdesc_to_user_data(ucp_rdesc_t *rdesc)
{
    memcpy(rdesc->data - sizeof(void *), &rdesc, sizeof(void *));
    return rdesc->data;
}

static inline ucp_rdesc_t *ucp_rdesc_from_user_data(const void *data)
{
    ucp_rdesc_t *rdesc;
    memcpy(&rdesc, (const char *)data - sizeof(void *), sizeof(void *));
    return rdesc;
}

/* Makes the receive of each RTS from `peer` that awaits a reply complete with `status`. */
void ucp_rdescs_fail_pending(ucp_peer_t *peer, ucs_status_t status);

void ucp_rdescs_cleanup(ucp_worker_t *worker);
