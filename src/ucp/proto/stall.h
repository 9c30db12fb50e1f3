/* Detects that a peer has stopped sending, so that its receivers can copy their data themselves. */
#pragma once

#include <ucp/core/lane.h>

/* Calls `on_stall` from progress while the peer of the receive `request` is stalled, until
 * ucp_stall_remove. Receives from one peer are served in order. */
void ucp_stall_add(ucp_request_t *request, void (*on_stall)(ucp_request_t *));

/* Does nothing if `request` was not added. */
void ucp_stall_remove(ucp_request_t *request);

/* Records that a frame for a transfer has arrived on `lane`. */
static inline void ucp_stall_record_activity(ucp_lane_t *lane)
{
    ucp_rndv_state_t *rndv = &lane->peer->rndv;

    rndv->activity_count++;
    rndv->is_sender_stalled = rndv->is_target_stalled = false;
}
