/* Backpressure for tagged messages and stream data past UCX_MAX_UNEXPECTED.
 *
 * A frame that gets UCT_RX_AGAIN blocks every frame behind it, so the receiver instead sends
 * UCP_FRAME_FLOW to pause the sender, and stores the excess that is already in flight. A paused
 * sender keeps flow-controlled sends in UCP_QUEUE_PAUSED; all other operations continue.
 *
 * The short send path counts nothing, so a sender learns of the pause only in a progress call. The
 * receiver therefore admits the excess in fixed quotas, at intervals that double, and returns
 * UCT_RX_AGAIN in between. A sender soon fills the connection, and has to make a progress call. */
#pragma once

#include <ucp/core/lane.h>

/* Pauses the peer, and returns whether a message of `length` bytes may be stored past the limit.
 * On true, the caller increments `peer->excess_count` or sets `stream.has_excess`. */
bool ucp_flow_admit_excess(ucp_lane_t *lane, size_t length);

/* Decrements `peer->excess_count` for a tagged message from `peer`, which may be nullptr. */
void ucp_flow_release_message(ucp_peer_t *peer);

uct_rx_status_t ucp_flow_on_frame(ucp_lane_t *lane, uint64_t is_paused, void *payload,
                                  size_t length);
