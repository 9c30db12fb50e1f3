/* Streams. Data that no posted receive accepts is buffered in the endpoint's rdescs. */
#pragma once

#include <ucp/core/ep.h>

uct_rx_status_t ucp_stream_on_frame(ucp_lane_t *lane, uint64_t ep_id, void *data, size_t length);

/* Completes the posted receives of `ep` with `status`. If `is_closed`, also frees buffered data. */
void ucp_stream_on_ep_close(ucp_ep_t *ep, ucs_status_t status, bool is_closed);
