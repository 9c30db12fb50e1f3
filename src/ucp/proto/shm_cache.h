/* A worker's cache of its peers' allocated memory, for messages that are copied only once. */
#pragma once

#include <ucp/core/lane.h>

/* Returns the local address of the peer's buffer, or nullptr if it cannot be mapped. The address is
 * valid until the next call, or while it is the recv.mapped_source of a request. */
char *ucp_shm_cache_get(ucp_lane_t *lane, const ucp_shm_ref_t *shm_ref, size_t length);

void ucp_shm_cache_clear(ucp_peer_t *peer);
